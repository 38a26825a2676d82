"""What changed between two runs, or two starts?"""

from vprof.topics.diff.analysis import Diff, analyse_diff
from vprof.topics.diff.view import diff_section, diff_view

__all__ = ["Diff", "analyse_diff", "diff_section", "diff_view"]
