"""The only code that starts NVIDIA's programs."""
