"""A trace's events to ranks, steps, budgets and matched collectives. No I/O, and no knowledge of file formats."""
