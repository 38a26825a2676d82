"""`--fail-above`: whether anything got slower by more than a limit.

It fails only on what the runs show beyond doubt, and says what it could not judge.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vprof import thresholds
from vprof.errors import VprofError
from vprof.phrases import listed
from vprof.result import NOT_IN_JSON, Result
from vprof.topics.diff.changes import FAILURES, SUBJECTS, Change, Unprofiled

Outcome = Literal["passed", "failed", "undecided"]
_OF_REQUESTS = ("benchmark", "ttft", "tpot", "itl")


@dataclass(frozen=True)
class Verdict:
    subject: str
    outcome: Outcome
    reason: str  # whole sentences
    is_plain: bool = field(default=False, metadata=NOT_IN_JSON)  # a pass that needs nobody's attention
    is_suspect: bool = field(default=False, metadata=NOT_IN_JSON)  # undecided, but like work that looks slower


@dataclass(frozen=True, eq=False)
class Gate(Result):
    fail_above: float
    outcome: Outcome
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Limit:
    percent: float
    chosen: tuple[str, ...]  # of SUBJECTS; none means all that both runs timed


def limit_from(fail_above: float | None, judge: str | Iterable[str] | None) -> Limit | None:
    """Checks what the user asked for. Each name in `judge` may be several, with commas between them."""
    given = [judge] if isinstance(judge, str) else list(judge or ())
    names = [name.strip().lower() for item in given for name in item.split(",")]
    if unknown := [name for name in names if name not in SUBJECTS]:
        raise VprofError(f"--judge takes any of {listed(SUBJECTS)}, not '{unknown[0]}'.")
    if fail_above is None:
        if names:
            raise VprofError("--judge chooses what --fail-above judges: give that too, as in --fail-above 5.")
        return None
    if not 0 <= fail_above < math.inf:
        raise VprofError(f"--fail-above takes a percentage of 0 or more, not {fail_above}.")
    return Limit(fail_above, tuple(dict.fromkeys(names)))


def judge_changes(changes: Sequence[Change], limit: Limit, unpaired: str | None = None) -> Gate:
    """`unpaired` is a sentence on the loads that only the earlier run measured."""
    timed = {change.subject: change for change in changes}
    names = list(limit.chosen or timed)
    # A benchmark's figures leave out the requests that failed, so none of them is judged without those.
    if FAILURES in timed and FAILURES not in names and set(names) & set(_OF_REQUESTS):
        names.append(FAILURES)
    verdicts = [
        _verdict(timed[name], limit.percent)
        if name in timed
        else Verdict(name, "undecided", f"{name} is not judged: it was not timed in both runs.")
        for name in names
    ]
    if unpaired and set(names) & {FAILURES, *_OF_REQUESTS}:
        verdicts.append(Verdict("loads", "undecided", f"Not all loads are judged. {unpaired}", is_suspect=True))
    # That no more requests failed does not show that they are as fast.
    outcomes = {
        verdict.outcome
        for verdict in verdicts
        if limit.chosen or (verdict.subject, verdict.outcome) != (FAILURES, "passed")
    }
    # What the user chose must all be judged. Otherwise one is enough, as most captures hold a stray step or two.
    is_decided = outcomes == {"passed"} if limit.chosen else "passed" in outcomes
    if "failed" in outcomes:
        return Gate(limit.percent, "failed", verdicts)
    passes = is_decided and not any(verdict.is_suspect for verdict in verdicts)
    return Gate(limit.percent, "passed" if passes else "undecided", verdicts)


def _verdict(change: Change, limit: float) -> Verdict:
    name, percent, noise = change.subject, change.slower_percent, change.noise_percent or 0
    if obstacle := change.unlike or change.too_few:
        return Verdict(name, "undecided", f"{name} is not judged. {obstacle}")
    if change.unprofiled_percent:
        return _verdict_under_a_profiler(change, change.unprofiled_percent, limit)
    at = f" at {change.load}" if change.load else ""
    if name == FAILURES:
        return _verdict_on_failures(percent, at, limit)
    measured = f"{name} is {percent:.1f}% slower{at}"
    if percent <= limit:
        return Verdict(name, "passed", f"{name} is within the limit: its time changed by {percent:+.1f}%.", True)
    if percent <= noise:
        return Verdict(name, "passed", f"{measured}, but that is within the noise of {noise:.1f}%.")
    return Verdict(name, "failed", f"{measured}: over --fail-above {limit:g}.")


def _verdict_on_failures(points: float, at: str, limit: float) -> Verdict:
    if points <= 0:
        return Verdict(FAILURES, "passed", "failures did not rise.", True)
    rise = f"failures rose by {points:.1f}% of the requests{at}"
    most = min(limit, thresholds.MORE_FAILURES_PERCENT)
    if points <= most:
        return Verdict(FAILURES, "passed", f"{rise}, which is within the {most:g}% that passes.")
    return Verdict(FAILURES, "failed", f"{rise}: over the {most:g}% that passes.")


def _verdict_under_a_profiler(change: Change, unprofiled: Unprofiled, limit: float) -> Verdict:
    """The whole range must lie on one side of the limit."""
    name, percent, noise = change.subject, change.slower_percent, change.noise_percent or 0
    span = " to ".join(dict.fromkeys(f"{end:+.1f}%" for end in (unprofiled.low, unprofiled.high)))
    if unprofiled.high <= limit:
        return Verdict(name, "passed", f"{name} is within the limit: unprofiled, its time changed by {span}.", True)
    if unprofiled.low > limit and percent > noise:
        slower = f"{name} is {percent:.1f}% slower as traced, and its time changed by {span} unprofiled"
        return Verdict(name, "failed", f"{slower}: over --fail-above {limit:g}.")
    if unprofiled.of_gpu is None:
        is_noise = unprofiled.high <= noise
    else:  # a host is far noisier than a GPU, so its noise must not excuse slower kernels
        is_noise = percent <= noise and unprofiled.of_gpu <= limit
    if is_noise:
        return Verdict(
            name, "passed", f"{name} changed by {percent:+.1f}% as traced, within the noise of {noise:.1f}%."
        )
    return Verdict(
        name,
        "undecided",
        f"{name} is not judged. The profiler slowed the host, and without it the time changed by anything from {span}."
        " Compare benchmarks of runs with no profiler.",
        is_suspect=percent > max(limit, noise) or (unprofiled.of_gpu or 0) > limit,
    )
