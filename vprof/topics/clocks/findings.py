"""A GPU that works far below its usual clock."""

from dataclasses import asdict

from vprof.catalog.roles import COMPUTE_ROWS
from vprof.finding import Finding
from vprof.phrases import listed
from vprof.run.loaded import LoadedRun
from vprof.topics.clocks.analysis import HARDWARE, HEAT, LOCKED, POWER_BRAKE, GpuClock, clocks_of
from vprof.topics.gains import step_gain
from vprof.trace.phases import Phase

_RESET = "sudo nvidia-smi --reset-gpu-clocks"
# The first reason that applies gives the remedy.
_REMEDIES = {
    HEAT: "Check its fans and the air around it, and let it cool.",
    POWER_BRAKE: "Check its power supply and cables.",
    HARDWARE: "Check its cooling and its power supply. For the counters of each cause:\n  nvidia-smi -q -d PERFORMANCE",
    LOCKED: f"Unless that is meant, free the clock:\n  {_RESET}\n  sudo nvidia-smi --reset-applications-clocks",
}
_STUCK = (
    "A Spark can stick in a low-power state that a reboot does not clear. Shut it down, unplug its power supply for a "
    f"minute, and start it again. If its clock was ever limited on purpose, try this first:\n  {_RESET}"
)


def low_clock(run: LoadedRun) -> Finding | None:
    low = sorted((clock for clock in clocks_of(run) if clock.is_low), key=_share_of_usual)
    if not low:
        return None
    slowest, *others = low
    power = f", drawing {slowest.watts:.0f} W" if slowest.watts else ""
    usual = "a healthy Spark runs near" if slowest.is_a_spark else "it is rated for"
    text = (
        f"{_named(slowest)} ({slowest.gpu}) worked at {slowest.mhz:,.0f} MHz{power}, where {usual} "
        f"{slowest.usual_mhz:,.0f}."
    )
    if slowest.throttled_by:
        text += f" nvidia-smi says that it is held down by {listed(slowest.throttled_by)}."
    if others:
        text += f" {listed(map(_named, others))} {'are' if others[1:] else 'is'} slow too."
    fix = next((remedy for reason, remedy in _REMEDIES.items() if reason in slowest.throttled_by), _STUCK)
    return Finding("low-clock", "slow", text, fix, _gain(run, slowest), evidence={"gpus": list(map(asdict, low))})


def _named(clock: GpuClock) -> str:
    return f"GPU {clock.index} of {clock.host}"


def _share_of_usual(clock: GpuClock) -> float:
    return (clock.mhz or 0) / (clock.usual_mhz or 1)


def _gain(run: LoadedRun, slowest: GpuClock) -> float | None:
    """If every kernel ran in proportion to the clock. Those that wait for memory gain less."""

    def saved_ms(phase: Phase) -> float:
        busiest_rank_ms = run.trace.budget_by_rank(phase.name)[list(COMPUTE_ROWS)].sum(axis=1).max()
        return float(busiest_rank_ms) * (1 - _share_of_usual(slowest))

    return (step_gain(run, saved_ms) or None) if run.has_trace else None
