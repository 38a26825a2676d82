"""The folder that `vprof record` puts on vLLM's PYTHONPATH."""
