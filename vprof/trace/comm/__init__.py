"""Collectives across ranks: which are the same one, how much was transfer and how much waiting, and who was late."""
