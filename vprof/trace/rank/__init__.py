"""One rank's events to small tables. Nothing here knows of other ranks."""
