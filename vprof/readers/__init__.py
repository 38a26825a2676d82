"""One file format each, in; the common tables, out."""
