"""Tables in, results out; no I/O."""
