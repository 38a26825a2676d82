"""Where a start's time went, and how it ended."""

from vprof.analysis.startup.analyse import analyse_startup
from vprof.analysis.startup.diff import StartupDiff, diff_startup
from vprof.analysis.startup.result import Start, Startup

__all__ = ["Start", "Startup", "StartupDiff", "analyse_startup", "diff_startup"]
