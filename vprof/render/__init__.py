"""Results in, text, pages, plots and exports out; no arithmetic."""
