"""What readers hand to analyses: every column named, typed and described once."""
