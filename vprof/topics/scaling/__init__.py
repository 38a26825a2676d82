"""Why are more GPUs not that much faster?"""

from vprof.topics.scaling.analysis import Scaling, analyse_scaling
from vprof.topics.scaling.view import scaling_section, scaling_view

__all__ = ["Scaling", "analyse_scaling", "scaling_section", "scaling_view"]
