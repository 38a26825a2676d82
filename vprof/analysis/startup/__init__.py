"""Where a start's time went, and how it ended."""
