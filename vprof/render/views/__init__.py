"""What each result says, as blocks that the terminal, the report and a notebook all show."""
