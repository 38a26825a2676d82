"""What communication costs, and how much of that is waiting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from vprof.analysis.comm.lateness import Lateness, find_late_rank
from vprof.analysis.comm.matching import UNSPLIT
from vprof.analysis.comm.sizes import SIZE_SOURCES, by_size, bytes_per_token, message_sizes
from vprof.analysis.joined import Joined
from vprof.analysis.result import NOT_IN_JSON, Result
from vprof.analysis.steps import COMPUTE_ROWS, IDLE_ROWS
from vprof.analysis.thresholds import GRAPHS_UNTRACED
from vprof.catalog.kernels import classify
from vprof.tables.bench import LinkTest

_KINDS = ["operation", "backend", "group"]


@dataclass(frozen=True, eq=False)
class Comm(Result):
    matched: int  # collectives, each counted once however many ranks took part
    unmatched: int  # on the rank that has most
    spoiled_steps: int  # left unsplit because an event was lost
    unsplit_reason: str | None  # "missing-ranks", "steps-unpaired" or "ends-disagree"
    total_ms: float  # of the whole capture, on the mean rank
    transfer_ms: float | None
    late_rank: int | None
    lateness: Lateness | None
    fused: bool  # some all-reduces include a norm
    ranks: pd.DataFrame  # rank, collectives, transfer_ms, wait_ms, unsplit_ms, hidden_ms
    phases: pd.DataFrame  # means of a step: phase, steps, collectives, transfer_ms, wait_ms, late_rank, late_cause
    waits: pd.DataFrame  # means of a step: phase, rank, transfer_ms, wait_ms
    operations: pd.DataFrame  # on the mean rank: operation, backend, group, calls, total_ms, transfer_ms, wait_ms
    sizes: (
        pd.DataFrame
    )  # operation, backend, bytes, bytes_source, ranks, calls, latency_us, bus_gb_per_s, link_us, times_link
    clocks: pd.DataFrame  # rank, host, correction_ms beyond the wall clock, error_us left
    untraced: tuple[str, ...] = field(default=(), metadata=NOT_IN_JSON)  # phases whose graphs hide their collectives


def no_comm() -> Comm:
    return Comm(0, 0, 0, None, 0.0, None, None, None, False, *(pd.DataFrame() for _ in range(6)))


def collective_frames(joined: Joined, token_bytes: int | None) -> Iterator[pd.DataFrame]:
    """For each rank, one row for each call. What is not known is missing, never zero."""
    token_bytes = token_bytes or (bytes_per_token(joined.tables) if joined.tables else None)
    for index, table in enumerate(joined.tables):
        calls, transfer = table.collectives, joined.matching.transfer_ns[index]
        size, source = message_sizes(table, token_bytes)
        step = np.append(joined.pairing.step_numbers[index], -1)[calls["step"].to_numpy()]
        unsplit, time = transfer == UNSPLIT, calls["time_ns"].to_numpy()
        yield pd.DataFrame(
            {
                "rank": np.full(len(calls), joined.ranks[index].rank, np.int32),
                "start_ns": calls["start_ns"] + joined.shifts[index],
                "end_ns": calls["end_ns"] + joined.shifts[index],
                **{name: calls[name] for name in ("name", *_KINDS)},
                "step": pd.arrays.IntegerArray(step, step < 0),
                "ranks": pd.arrays.IntegerArray(joined.matching.peers[index], unsplit),
                "bytes": pd.arrays.IntegerArray(size, source < 0),
                "bytes_source": pd.Categorical.from_codes(source, SIZE_SOURCES),
                "own_ns": calls["own_ns"],
                "hidden_ns": time - calls["own_ns"],
                "transfer_ns": pd.arrays.IntegerArray(transfer, unsplit),
                "wait_ns": pd.arrays.IntegerArray(time - transfer, unsplit),
            },
            copy=False,
        )


def analyse_comm(joined: Joined, token_bytes: int | None, links: Sequence[LinkTest]) -> Comm | None:
    if not any(len(table.collectives) for table in joined.tables):
        return None
    parts, sizes = [], None
    for calls in collective_frames(joined, token_bytes):
        sizes = by_size(calls[calls["transfer_ns"].notna()], links) if sizes is None or sizes.empty else sizes
        parts.append(_sums(calls))
    sums = pd.concat(parts, ignore_index=True)
    ranks = sums.drop(columns=_KINDS).groupby("rank").sum(min_count=1).reindex([member.rank for member in joined.ranks])
    ranks = (
        ranks.fillna({"calls": 0, "split": 0, "total_ms": 0, "unsplit_ms": 0, "hidden_ms": 0})
        .rename_axis("rank")
        .reset_index()
    )
    operations = sums.groupby(_KINDS)[["calls", "total_ms", "transfer_ms", "wait_ms"]].mean()
    waiting = joined.split_steps if len(joined.steps) else _whole_capture(joined, ranks)
    lateness = None if joined.pipelined else find_late_rank(waiting)
    phases, waits = _by_phase(joined)
    assert sizes is not None
    return Comm(
        matched=round(ranks["split"].sum()),
        unmatched=int(sums.groupby("rank")["unsplit"].sum().max()),
        spoiled_steps=len(joined.matching.spoiled_steps - {-1}),
        unsplit_reason=joined.matching.unsplit_reason,
        total_ms=float(ranks["total_ms"].mean()),
        transfer_ms=float(ranks["transfer_ms"].mean()) if ranks["split"].any() else None,
        late_rank=lateness.rank if lateness else None,
        lateness=lateness,
        fused=any(classify(name).fused for name in joined.tables[0].collectives["name"].cat.categories),
        ranks=ranks.assign(collectives=ranks["calls"].astype(int))[
            ["rank", "collectives", "transfer_ms", "wait_ms", "unsplit_ms", "hidden_ms"]
        ],
        phases=phases,
        waits=waits,
        operations=operations.sort_values("total_ms", ascending=False).reset_index(),
        sizes=sizes,
        clocks=_clocks(joined),
        untraced=tuple(
            name for name, phase in joined.phases.items() if phase and phase.share("graph") >= GRAPHS_UNTRACED
        ),
    )


def _sums(calls: pd.DataFrame) -> pd.DataFrame:
    def floats(name: str) -> np.ndarray:
        return calls[name].to_numpy(float, na_value=np.nan)

    total_ms, transfer_ms = (floats("own_ns") + floats("hidden_ns")) / 1e6, floats("transfer_ns") / 1e6
    unsplit = np.isnan(transfer_ms)
    figures = calls[["rank", *_KINDS]].assign(
        calls=1,
        split=np.nan_to_num(1 / floats("ranks")),
        unsplit=unsplit,
        total_ms=total_ms,
        transfer_ms=transfer_ms,
        wait_ms=total_ms - transfer_ms,
        unsplit_ms=total_ms * unsplit,
        hidden_ms=floats("hidden_ns") / 1e6,
    )
    sums = figures.groupby(["rank", *_KINDS], observed=True).sum(min_count=1).reset_index()
    return sums.astype(dict.fromkeys(_KINDS, object))


def _whole_capture(joined: Joined, ranks: pd.DataFrame) -> pd.DataFrame:
    """With no steps the ranks' windows differ, so their idle time says nothing of who was late."""
    busy_ms = [table.totals["own_ns"].sum() / 1e6 for table in joined.tables]
    unknown = dict.fromkeys([*COMPUTE_ROWS, *IDLE_ROWS, "kernels", "blocks"], np.nan)
    return ranks[["rank", "wait_ms"]].assign(step=0, ms=busy_ms, **unknown)


def _by_phase(joined: Joined) -> tuple[pd.DataFrame, pd.DataFrame]:
    split = joined.split_steps
    waits = split.groupby(["phase", "rank"])[["transfer_ms", "wait_ms"]].mean().reset_index()
    rows = []
    for name, group in split.groupby("phase"):
        late = joined.lateness[name]
        means = group[["calls", "transfer_ms", "wait_ms"]].mean()
        rows.append((name, group["step"].nunique(), *means, late.rank if late else None, late.cause if late else None))
    phases = pd.DataFrame(
        rows, columns=["phase", "steps", "collectives", "transfer_ms", "wait_ms", "late_rank", "late_cause"]
    )
    return phases.astype({"late_rank": "Int64"}), waits


def _clocks(joined: Joined) -> pd.DataFrame:
    base = joined.shifts[0] - joined.ranks[0].shift_ns
    rows = [
        (
            member.rank,
            joined.captures[member.capture].host or None,
            (joined.shifts[index] - member.shift_ns - base) / 1e6,
            None if fit.error_ns is None else fit.error_ns / 1e3,
        )
        for index, fit in sorted(joined.matching.clocks.items())
        if (member := joined.ranks[index]).capture != joined.ranks[0].capture
    ]
    return pd.DataFrame(rows, columns=["rank", "host", "correction_ms", "error_us"]).astype({"error_us": float})
