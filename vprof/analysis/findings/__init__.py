"""One small rule for each thing worth telling the user."""
