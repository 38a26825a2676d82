"""Inputs to results: rank by rank, then across ranks."""
