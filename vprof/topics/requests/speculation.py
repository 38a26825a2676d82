"""Draft tokens that cost a step's time and are seldom accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

from vprof import thresholds
from vprof.finding import Finding
from vprof.loads.choice import acceptance_of
from vprof.phrases import counted, figure
from vprof.run.loaded import LoadedRun
from vprof.tables.load import Load
from vprof.topics.plan.planner import known_planner
from vprof.topics.rate import FROM_A_BENCHMARK, FROM_THE_LOG, FROM_THE_METRICS, source_of

_WITHOUT = "Compare a run without --speculative-config, or use a drafter made for this model."


@dataclass(frozen=True)
class _Best:
    drafts: int
    length: float  # tokens a step, with that many
    gain_percent: float | None = None  # where the plan weighed it
    tokens_per_s_per_request: float | None = None


def poor_speculation(run: LoadedRun) -> Finding | None:
    loads = _drafting_loads(run)
    length, rates = acceptance_of(loads)
    if length is None:
        return None
    if sum(load.drafts or 0 for load in loads) < thresholds.FEWEST_DRAFTS:
        rates = ()
    best = _best(run, rates) if rates else None
    is_poor, wastes = length < thresholds.POOR_ACCEPTANCE, bool(rates) and rates[-1] < thresholds.SELDOM_ACCEPTED
    would_gain = (
        best is not None
        and (best.gain_percent or 0) >= thresholds.WORTH_A_CHANGE_PERCENT
        and rates[-1] < thresholds.WELL_ACCEPTED
    )
    if not (is_poor or wastes or would_gain):
        return None
    text = f"Speculative decoding yields {length:.2f} tokens a step" + (
        f" of a possible {1 + len(rates)}" if rates else ""
    )
    text += ", where 1 is no gain, so the drafting may cost more than it brings." if is_poor else "."
    text += _positions_words(rates)
    evidence = {"acceptance_length": length, "acceptance_by_position": rates, "best_draft_tokens": best and best.drafts}
    fewer = best if best and best.drafts < len(rates) else None
    gain = fewer.gain_percent if fewer else None
    return Finding(
        "poor-speculation", "slow", text, _remedy(fewer, is_poor), expected_gain_percent=gain, evidence=evidence
    )


def _drafting_loads(run: LoadedRun) -> list[Load]:
    """Those of one source, as the others count the same drafts."""
    logged = [] if run.log.main_failed else [load for load in run.logged if load.kind == "log"]
    drafting = [load for load in [*run.measured, *logged] if load.acceptance_length]
    by_source = (
        [load for load in drafting if source_of(load) == source]
        for source in (FROM_THE_LOG, FROM_THE_METRICS, FROM_A_BENCHMARK)
    )
    return next(filter(None, by_source), [])


def _best(run: LoadedRun, rates: Sequence[float]) -> _Best:
    """A draft is checked only if those before it were accepted, so dropping the last ones leaves the others' rates."""

    def length(drafts: int) -> float:
        return 1 + sum(min(rate, 1) for rate in rates[:drafts])

    planner = known_planner(run)
    if planner and not planner.setup.eager:
        options = [
            planner.option({"draft_tokens": drafts, "acceptance": length(drafts)}) for drafts in range(1 + len(rates))
        ]
        speeds = [option.tokens_per_s_per_request or 0 for option in options]
        if all(speeds):
            drafts = speeds.index(max(speeds))
            rate = speeds[drafts] if planner.is_calibrated else None
            return _Best(drafts, length(drafts), 100 * (speeds[drafts] / speeds[-1] - 1), rate)
    drafts = sum(rate >= thresholds.WORTH_DRAFTING for rate in rates)
    return _Best(drafts, length(drafts))


def _positions_words(rates: Sequence[float]) -> str:
    for limit, how_often in (
        (thresholds.NEVER_ACCEPTED, "never accepted"),
        (thresholds.SELDOM_ACCEPTED, f"accepted less than {thresholds.SELDOM_ACCEPTED:.0%} of the time"),
    ):
        first = 1 + sum(rate >= limit for rate in rates)
        if first <= len(rates):
            almost = "almost " if limit == thresholds.NEVER_ACCEPTED and any(rates[first - 1 :]) else ""
            which = f"positions {first} to {len(rates)} are" if first < len(rates) else f"position {first} is"
            return f" Draft {which} {almost}{how_often}."
    return f" The last draft position is accepted {rates[-1]:.0%} of the time." if rates else ""


def _remedy(best: _Best | None, is_poor: bool) -> str:
    if best is None:
        return _WITHOUT
    rate = (
        f", at about {figure(best.tokens_per_s_per_request)} tokens/s per request"
        if best.tokens_per_s_per_request
        else ""
    )
    if not best.drafts:
        return _WITHOUT if best.gain_percent is None else f"By vprof plan, no speculation is fastest{rate}. {_WITHOUT}"
    keeps = f"That keeps {best.length:.2f} tokens a step"
    if best.gain_percent is None:
        why = (
            f"{keeps}, from the positions accepted at least {thresholds.WORTH_DRAFTING:.0%} of the time. "
            "With the model's config.json, --gpu and --tp, vprof weighs what each position costs."
        )
    else:
        why = f"{keeps}, and by vprof plan {counted(best.drafts, 'draft')} is the fastest number{rate}."
    return (
        f'Draft fewer. In --speculative-config, set:\n  "num_speculative_tokens": {best.drafts}\n{why}'
        + f" {_WITHOUT}" * is_poor
    )
