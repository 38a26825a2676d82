"""Arguments in, exit code out; no analysis."""
