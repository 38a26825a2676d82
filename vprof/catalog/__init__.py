"""What engines and GPUs call things, as data."""
