"""Each GPU's clock, power and throttle reasons under load, from the samples that nvidia-smi gave during the window."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from vprof import thresholds
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.tables.description import Contents, WatchedGpu

SPARK_MHZ = 2400  # under load; its rated 3,003 is never reached
LOCKED, POWER_CAP, HEAT, POWER_BRAKE = "a set clock", "its power cap", "heat", "its power supply"
HARDWARE = "a hardware slowdown"
# By NVML's bit. The others, such as idling, hold no working GPU back.
_REASONS = {0x2: LOCKED, 0x4: POWER_CAP, 0x8: HARDWARE, 0x20: HEAT, 0x40: HEAT, 0x80: POWER_BRAKE}


@dataclass(frozen=True)
class GpuClock:
    """Over the samples in which the GPU was busy: an idle one lowers its clock to save power."""

    host: str
    index: int
    gpu: str
    samples: int
    mhz: float | None  # the median, as are watts and celsius
    highest_mhz: float | None
    max_mhz: float | None  # that it is rated for
    watts: float | None
    celsius: float | None
    throttled_by: list[str]  # in most of them

    @property
    def is_a_spark(self) -> bool:
        return "GB10" in self.gpu.split()

    @property
    def usual_mhz(self) -> float | None:
        return SPARK_MHZ if self.is_a_spark else self.max_mhz

    @property
    def is_low(self) -> bool:
        """Small cards live at their power cap, far under their rated clock. A stuck Spark names no reason at all."""
        if not (self.highest_mhz and self.usual_mhz) or self.samples < thresholds.FEWEST_CLOCK_SAMPLES:
            return False
        if set(self.throttled_by) - {POWER_CAP}:
            return (self.mhz or 0) < thresholds.LOW_CLOCK * self.usual_mhz
        return self.is_a_spark and self.highest_mhz < thresholds.LOW_CLOCK * self.usual_mhz

    @property
    def is_usual(self) -> bool:
        return bool(self.mhz and self.usual_mhz and self.mhz >= thresholds.USUAL_CLOCK * self.usual_mhz)


@once_per_run
def clocks_of(run: LoadedRun) -> list[GpuClock]:
    described = [item.contents for item in run.documents.descriptions]
    return [_under_load(contents.host, gpu) for contents in described for gpu in _in_use(contents)]


def _in_use(contents: Contents) -> list[WatchedGpu]:
    """Other GPUs of the machine may be someone else's. A MIG slice has a name of its own, and matches none."""
    ours = {worker.uuid.removeprefix("GPU-") for worker in contents.workers if worker.uuid}
    if any(worker.read_gb_s for worker in contents.workers):  # it ran on CPU
        return []
    return [gpu for gpu in contents.gpus if not ours or gpu.uuid.removeprefix("GPU-") in ours]


def _under_load(host: str, gpu: WatchedGpu) -> GpuClock:
    busy = [
        sample
        for sample in gpu.samples
        if sample.busy_percent is None or sample.busy_percent >= thresholds.BUSY_GPU_PERCENT
    ]
    reasons = [
        reason
        for bit, reason in _REASONS.items()
        if 2 * sum(bool((sample.reasons or 0) & bit) for sample in busy) > len(busy)
    ]
    return GpuClock(
        host=host,
        index=gpu.index,
        gpu=gpu.name,
        samples=len(busy),
        mhz=_median(sample.mhz for sample in busy),
        highest_mhz=max((sample.mhz for sample in busy if sample.mhz), default=None),
        max_mhz=_median(sample.max_mhz for sample in gpu.samples),
        watts=_median(sample.watts for sample in busy),
        celsius=_median(sample.celsius for sample in busy),
        throttled_by=list(dict.fromkeys(reasons)),
    )


def _median(values: Iterable[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
