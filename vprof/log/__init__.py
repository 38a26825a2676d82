"""A log's lines to starts, settings and serving windows."""
