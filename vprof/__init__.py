"""Why is my vLLM slow? Only the names in `__all__` are public."""

from vprof.errors import VprofError

__version__ = "0.1.0"
__all__ = ["VprofError"]
