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
    holds_server: bool  # a start of vLLM is in the inputs

    @property
    def idle_is_real(self) -> bool:
        """Kernels that went unrecorded look like idle time, and so does a stage's wait for another."""
        launches = self.health.launches
        unrecorded = launches.unrecorded_kernels + launches.unrecorded_graphs - launches.unrecorded_at_end
        work = max(launches.launched, 0 if launches.unrecorded_graphs else self.health.kernels)
        return unrecorded <= thresholds.KERNELS_LOST * work and not self.joined.pipelined

    @property
    def host_bound(self) -> bool:
        phase = self.joined.main_phase
        return self.idle_is_real and phase is not None and phase.share("idle_host") > thresholds.HOST_BOUND
