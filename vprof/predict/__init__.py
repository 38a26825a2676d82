"""What a decode step should take on a given setup, and whether that setup fits in memory."""
