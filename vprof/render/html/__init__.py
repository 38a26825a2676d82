"""Blocks and figures as HTML: a page of its own, or a cell's output in a notebook."""
