"""The ranks' steps as the run's: their budgets, their output tokens, and which of them are steady."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.analysis.comm.matching import UNSPLIT, Matching
from vprof.analysis.comm.pairing import Pairing
from vprof.analysis.rank.steps import MOST_DRAFT_TOKENS, PADDED_GRIDS, padded_tokens
from vprof.analysis.rank.tables import RankTables
from vprof.analysis.thresholds import STALL_EXCESS_MS, STALL_TIMES_USUAL
from vprof.catalog.markers import PLUGIN
from vprof.catalog.roles import ROW_LABELS
from vprof.intervals import Array

ROWS = tuple(ROW_LABELS)
IDLE_ROWS = ("idle_host", "idle_gpu")
COMM_ROWS = ("comm_transfer", "comm_wait", "comm")
COMPUTE_ROWS = tuple(row for row in ROWS if row not in IDLE_ROWS + COMM_ROWS)
_BY_RANK = {
    **dict.fromkeys(("rank", "step", "team_size", "start_ns", "end_ns", "pause_ns", "kernels", "graphs"), "int64"),
    **dict.fromkeys(("ms", "requests", "tokens", "number", "blocks", *ROWS), "float64"),
    **dict.fromkeys(("calls", "split_calls", "transfer_ms", "wait_ms"), "float64"),
    **dict.fromkeys(("phase", "tokens_source", "pause_cause"), "object"),
    **dict.fromkeys(("speculative", "is_last"), "bool"),
}


@dataclass(frozen=True)
class TokenHints:
    """What flags, the log and the plug-in say of tokens, beyond the steps' own markers and grids."""

    batch: int | None = None
    batch_source: str = "--batch"
    acceptance: float | None = None
    logged_acceptance: float | None = None
    speculative: bool = False
    outputs: Mapping[int, int] | None = None


def steps_by_rank(
    ranks: Sequence[int], tables: Sequence[RankTables], shifts: Sequence[int], pairing: Pairing, matching: Matching
) -> pd.DataFrame:
    """One row for each step and rank, with the budget rows in milliseconds."""
    parts = []
    for index, table in enumerate(tables):
        steps = table.steps.assign(rank=ranks[index], step=pairing.step_numbers[index])
        steps = steps.assign(
            ms=(steps["end_ns"] - steps["start_ns"]) / 1e6,
            start_ns=steps["start_ns"] + shifts[index],
            end_ns=steps["end_ns"] + shifts[index],
            team_size=next(len(team) for team in pairing.teams if index in team),
        )
        if "comm" in steps:
            steps = steps.assign(**_split_comm(table, matching.transfer_ns[index]))
            steps = steps.assign(**{row: steps[row] / 1e6 for row in ROWS})
        parts.append(steps)
    joined = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return joined.reindex(columns=list(_BY_RANK)).astype(_BY_RANK)


def _split_comm(table: RankTables, transfer_ns: Array) -> dict[str, Array]:
    calls, count = table.collectives, len(table.steps)

    def per_step(values: Array) -> Array:
        return np.bincount(calls["step"].to_numpy() + 1, values, count + 1)[1:]

    own, time, split = calls["own_ns"].to_numpy(), calls["time_ns"].to_numpy(), transfer_ns != UNSPLIT
    # Waiting comes first and transfer last, so compute that overlaps a call hides its waiting first.
    exposed = np.minimum(own, transfer_ns) * split
    all_split = (per_step(split) > 0) & (per_step(~split) == 0)
    transfer = per_step(exposed) + table.steps["comm_tail_ns"].to_numpy() * all_split
    wait = per_step((own - exposed) * split)
    in_window = table.steps["comm"].to_numpy()
    fits = np.minimum(1, in_window / np.maximum(transfer + wait, 1))
    return {
        "comm_transfer": transfer * fits,
        "comm_wait": wait * fits,
        "comm": np.maximum(in_window - (transfer + wait) * fits, 0),
        # The same with what compute hid, which is what tells who was late.
        "calls": per_step(np.ones(len(calls))),
        "split_calls": per_step(split),
        "transfer_ms": per_step(transfer_ns * split) / 1e6,
        "wait_ms": per_step((time - transfer_ns) * split) / 1e6,
    }


def join_steps(by_rank: pd.DataFrame, spoiled: set[int], hints: TokenHints) -> pd.DataFrame:
    """One row for each step, indexed by its number: times are means over the ranks."""
    # An idle data-parallel rank runs dummy steps, which say nothing of what its peers serve.
    serving = by_rank[["requests", "tokens"]].mask(by_rank["requests"] == 0, axis=0)
    by_rank = by_rank.assign(phase=by_rank["phase"].mask(by_rank["phase"] == "unknown"), **serving)
    grouped = by_rank.groupby("step")
    steps = grouped[["phase", "requests", "tokens", "tokens_source", "number"]].first()
    steps["phase"] = steps["phase"].astype(object).where(steps["phase"].notna(), "unknown")
    if hints.batch is not None:
        steps = _decoding_at(steps, hints.batch, hints.speculative or hints.acceptance is not None)
    steps = steps.join(grouped[["ms", "kernels", "graphs", *ROWS]].mean())
    steps = steps.join(grouped[["speculative", "is_last"]].any()).assign(start_ns=grouped["start_ns"].min())
    paused_most = by_rank.sort_values("pause_ns").drop_duplicates("step", keep="last").set_index("step")
    timed = ~steps["is_last"] | (by_rank.groupby("rank").size().max() == 1)
    steps["stall"] = _stalls(steps, timed, paused_most.reindex(steps.index))
    steady = timed & steps["stall"].isna() & (steps["ms"] > 0)
    # A step that lost an event, or that a rank's capture missed, has a budget unlike the rest.
    whole = steady & (grouped.size() == grouped["team_size"].first()) & ~steps.index.isin(spoiled)
    enough = 2 * whole.groupby(steps["phase"]).transform("sum") >= steady.groupby(steps["phase"]).transform("sum")
    return _with_output(steps.assign(steady=whole.where(enough, steady)), hints)


def _decoding_at(steps: pd.DataFrame, batch: int, speculative: bool) -> pd.DataFrame:
    """With the batch known, a step whose tokens fit it holds no prompt."""
    most = padded_tokens(pd.Series([batch * (MOST_DRAFT_TOKENS if speculative else 1)]))[0]
    fits = (steps["phase"] == "unknown") & steps["requests"].isna() & (steps["tokens"] <= most)
    return steps.assign(
        phase=steps["phase"].mask(fits, "decode"), requests=steps["requests"].mask(fits, steps["tokens"])
    )


def _stalls(steps: pd.DataFrame, timed: pd.Series, paused_most: pd.DataFrame) -> pd.Series:
    def far_beyond(usual_ms: pd.Series) -> pd.Series:
        return (steps["ms"] > STALL_TIMES_USUAL * usual_ms) & (steps["ms"] > usual_ms + STALL_EXCESS_MS)

    phase, pause_ms = steps["phase"], paused_most["pause_ns"] / 1e6
    alike = steps["ms"].where(timed).groupby(phase)
    beyond_like, mostly_pause = far_beyond(alike.transform("median")), far_beyond(steps["ms"] - pause_ms)
    # Prompts differ in length, so a long step that is busy throughout is no stall unless it only decodes.
    stalled = ((phase == "decode") & beyond_like) | (
        mostly_pause & (beyond_like | (alike.transform("count") < 3) | phase.isin(["prefill", "mixed"]))
    )
    cause = paused_most["pause_cause"]
    idle_server = (cause == "between steps") & (phase.shift(-1) != "decode")
    # Waiting for the next prompt is no part of a step. A pause after most steps of unknown phase may be a slow host.
    rare = idle_server.groupby(phase).transform("mean") < 0.5
    stalled |= idle_server & (phase.isin(["decode", "prefill"]) | ((phase == "unknown") & rare))
    return (
        cause.mask(cause.isin(["", "between steps"]), "unknown")
        .mask(idle_server, "no requests")
        .astype(object)
        .where(stalled, None)
    )


def _with_output(steps: pd.DataFrame, hints: TokenHints) -> pd.DataFrame:
    """Adds `per_request`, `output` and, for rates, `counted`: output tokens in decode, else those scheduled."""
    decode = steps["phase"] == "decode"
    generating = (
        decode if decode.any() or hints.batch is None else (steps["phase"] == "unknown") & steps["tokens"].isna()
    )
    source = steps["tokens_source"].astype(object)
    exact = source.notna() & ~source.astype(str).str.startswith("kernel grids")
    # Where the trace shows which steps had draft tokens, the others had none: n-gram lookup often finds nothing.
    seen = steps["speculative"].any()
    unseen = hints.speculative & ~(exact & (steps["tokens"] == steps["requests"]))
    speculative = generating & (steps["speculative"] if seen else unseen)
    requests = steps["requests"].mask(speculative & (source == PADDED_GRIDS))
    if hints.batch is not None:
        # A grid bounds the batch from above. Only the user may say that it is padded more than vLLM would pad it.
        most = np.inf if hints.batch_source == "--batch" else padded_tokens(pd.Series([hints.batch]))[0]
        guessed = generating & (requests.isna() | ((source == PADDED_GRIDS) & requests.between(hints.batch, most)))
        requests, source = requests.mask(guessed, hints.batch), source.mask(guessed, hints.batch_source)
    per_request = pd.Series(np.where(speculative, hints.logged_acceptance or np.nan, 1.0), steps.index)
    accepted = steps["number"].map(dict(hints.outputs or {})).astype(float)
    per_request = (accepted / requests).fillna(per_request)
    basis = pd.Series(np.where(speculative & accepted.isna(), " and the log's acceptance length", ""), steps.index)
    if hints.acceptance is not None:
        told = speculative | (not seen)
        per_request[told], basis[told] = hints.acceptance, " and --acceptance"
    per_request = per_request.clip(upper=(steps["tokens"] / requests).where(exact & steps["speculative"]))
    output = (requests * per_request).where(generating)
    source = source.mask(accepted.notna(), PLUGIN.source)
    source = source.mask(generating & source.notna(), source.fillna("") + basis.astype(object))
    return steps.assign(
        requests=requests,
        speculative=speculative,
        tokens_source=source,
        per_request=per_request.where(generating & output.notna()),
        output=accepted.fillna(output) if hints.acceptance is None else output,
        accepted=accepted,
        counted=output.where(generating, steps["tokens"].where(steps["phase"] != "unknown")),
    )
