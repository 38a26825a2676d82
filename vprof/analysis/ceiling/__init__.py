"""The most tokens/s that memory bandwidth allows: the bytes a rank reads in a decode step, over its bandwidth."""

from vprof.analysis.ceiling.analyse import analyse_ceiling
from vprof.analysis.ceiling.result import Ceiling, Measured, Setup

__all__ = ["Ceiling", "Measured", "Setup", "analyse_ceiling"]
