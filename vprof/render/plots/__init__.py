"""Figures, each described once for the report and for `vprof.plot`."""
