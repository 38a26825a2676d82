"""What the rules about a trace may look at."""

from dataclasses import dataclass

from vprof.analysis import thresholds
from vprof.analysis.comm.report import Comm
from vprof.analysis.health import Health
from vprof.analysis.joined import Joined
from vprof.analysis.kernels import Kernels
from vprof.analysis.moe import MoeTime


@dataclass(frozen=True)
class Evidence:
    joined: Joined
    health: Health
    kernels: Kernels
    comm: Comm | None
    moe: MoeTime | None
    windowed: bool

    @property
    def host_bound(self) -> bool:
        """Kernels that went unrecorded look like idle time, which then proves nothing."""
        phase, launches = self.joined.main_phase, self.health.launches
        unrecorded = launches.unrecorded_kernels + launches.unrecorded_graphs - launches.unrecorded_at_end
        complete = unrecorded <= thresholds.KERNELS_LOST * launches.launched
        return complete and phase is not None and phase.share("idle_host") > thresholds.HOST_BOUND
