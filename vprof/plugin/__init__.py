"""The standalone module that runs inside vLLM."""
