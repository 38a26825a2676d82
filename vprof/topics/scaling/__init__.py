"""Why are more GPUs not that much faster?"""

from vprof.topics.scaling import view  # noqa: F401  importing it lets the result print itself
