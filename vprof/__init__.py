"""Why is my vLLM slow? Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from vprof.errors import VprofError

if TYPE_CHECKING:
    from vprof import plot
    from vprof.api import Run, diff, if_possible, load, recipe, scaling

__version__ = "0.1.0"
__all__ = ["Run", "VprofError", "diff", "if_possible", "load", "plot", "recipe", "scaling"]


def __getattr__(name: str) -> Any:
    # Lazily, so that the command starts without pandas.
    if name == "plot":
        return importlib.import_module("vprof.plot")
    if name in __all__:
        return getattr(importlib.import_module("vprof.api"), name)
    raise AttributeError(f"module 'vprof' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
