"""Blocks and charts to the terminal, pages, JSON and exports. It knows no topic."""
