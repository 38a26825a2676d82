"""Gathers a run's inputs, settles its deployment, and works each thing out once."""
