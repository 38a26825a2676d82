"""What changed between two runs, or two starts?"""

from vprof.topics.diff import view  # noqa: F401  importing it lets the result print itself
