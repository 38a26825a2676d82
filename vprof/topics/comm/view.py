"""Communication: transfer, waiting, and who is late."""

import pandas as pd

from vprof.phrases import counted, figure, milliseconds
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.comm.analysis import Comm

_CAUSES = {
    "slower kernels": ": its kernels run slower",
    "more work": ": it has more work",
    "late launches": ": its host launches late",
    "unknown": "",
}
_UNSPLIT = {
    "missing-ranks": "ranks are missing",
    "steps-unpaired": "the ranks' steps could not be paired",
    "ends-disagree": "the ranks' collectives do not end together",
    None: "these calls need not end together on all ranks, or their counts differ",
}
_UNTRACED = "The collectives inside the graphs were not traced, so their cost, and who is late, are unknown."
_TRANSFER, _WAIT = Column("transfer_ms", "transfer ms", figure), Column("wait_ms", "waiting ms", figure)
_RANKS = (
    Column("rank", "rank", "d"),
    Column("collectives", "calls", ","),
    _TRANSFER,
    _WAIT,
    Column("unsplit_ms", "unsplit ms", figure),
    Column("hidden_ms", "hidden by compute, ms", figure),
)
_OPERATIONS = (
    Column("operation", "operation"),
    Column("backend", "backend"),
    Column("group", "communicator"),
    Column("calls", "calls", ",.0f"),
    Column("total_ms", "ms", figure),
    _TRANSFER,
    _WAIT,
)
_SIZES = (
    Column("operation", "operation"),
    Column("backend", "backend"),
    Column("bytes", "bytes", ","),
    Column("bytes_source", "size from"),
    Column("calls", "calls", ","),
    Column("latency_us", "median us", figure),
    Column("bus_gb_per_s", "bus GB/s", figure),
)
_LINK = (Column("link_us", "nccl-tests us", figure), Column("times_link", "times that", ".1f"))
_CLOCKS = (
    Column("rank", "rank", "d"),
    Column("host", "host"),
    Column("correction_ms", "moved by ms", "+,.3f"),
    Column("error_us", "error left, us", figure),
)


def comm_brief(comm: Comm, phase: str | None) -> list[Block]:
    rows = comm.phases[comm.phases["phase"] == phase]
    return [Text(_phase_words(comm, rows.iloc[0]) if len(rows) else _capture_words(comm))]


@shows(Comm)
def comm_view(comm: Comm) -> list[Block]:
    if not comm.matched and not comm.unmatched:
        return [Text("No collectives were recorded.", "strong")]
    return [comm_opening(comm), *comm_details(comm)]


def comm_opening(comm: Comm) -> Block:
    return Text(_capture_words(comm), "strong")


def comm_details(comm: Comm) -> list[Block]:
    blocks: list[Block] = []
    for _, row in comm.phases.iterrows():
        waits = comm.waits[comm.waits["phase"] == row["phase"]]
        title = "Steps of unknown phase" if row["phase"] == "unknown" else f"A {row['phase']} step"
        blocks += [Heading(title), Text(_phase_words(comm, row))]
        if row["phase"] not in comm.untraced:
            blocks.append(Table(waits, (_RANKS[0], _TRANSFER, _WAIT)))
    operations = comm.operations.assign(group=comm.operations["group"].replace("", None))
    blocks += [Heading("The whole capture"), Table(comm.ranks, _RANKS), Table(operations, _OPERATIONS)]
    if len(comm.sizes):
        blocks += [
            Heading("Transfer by size"),
            Table(comm.sizes, _SIZES + (_LINK if comm.sizes["link_us"].notna().any() else ())),
        ]
    if len(comm.clocks):
        blocks += [Heading("Clocks, against the first rank's"), Table(comm.clocks, _CLOCKS)]
    return blocks + [Text(note, "muted") for note in _notes(comm)]


def _late_words(rank: int | None, cause: str | None) -> str:
    return (
        "No rank is clearly late."
        if rank is None or pd.isna(rank)
        else f"Rank {rank} is late{_CAUSES[cause or 'unknown']}."
    )


def _phase_words(comm: Comm, row: pd.Series) -> str:
    if row["phase"] in comm.untraced:
        return _UNTRACED
    return (
        f"{counted(round(row['collectives']), 'collective')} a step: {milliseconds(row['transfer_ms'])} of transfer,"
        f" and {milliseconds(row['wait_ms'])} of waiting on the mean rank."
        f" {_late_words(row['late_rank'], row['late_cause'])}"
    )


def _capture_words(comm: Comm) -> str:
    if comm.transfer_ms is None:
        return (
            f"{counted(comm.unmatched, 'collective')}, {milliseconds(comm.total_ms)} a rank, not split into transfer"
            f" and waiting: {_UNSPLIT[comm.unsplit_reason]}."
        )
    unmatched = f" ({comm.unmatched:,} not)" if comm.unmatched else ""
    longest = comm.ranks.loc[comm.ranks["wait_ms"].idxmax()]
    words = (
        f"{counted(comm.matched, 'collective')} matched across the ranks{unmatched}: {milliseconds(comm.transfer_ms)}"
        f" of transfer, and up to {milliseconds(longest['wait_ms'])} of waiting (rank {longest['rank']:.0f})."
    )
    if comm.untraced:
        return f"{words} That leaves out those in untraced graphs."
    # Where the phases blame different ranks, no one sentence is true of the whole capture.
    if comm.phases["late_rank"].nunique(dropna=False) > 1:
        return words
    return f"{words} {_late_words(comm.late_rank, comm.lateness.cause if comm.lateness else None)}"


def _notes(comm: Comm) -> list[str]:
    notes = []
    if comm.matched:
        fused = " Some all-reduces are fused with a norm, whose time is in their transfer." if comm.fused else ""
        notes.append(
            f"Transfer is the least time that any rank spent in a call, so an upper bound; the rest is waiting.{fused}"
        )
    if comm.spoiled_steps:
        notes.append(
            f"In {counted(comm.spoiled_steps, 'step')} the ranks' calls differ, as when an event is lost, and are left"
            " unsplit."
        )
    if (
        comm.matched
        and "all_reduce" in comm.operations["operation"].to_numpy()
        and "all_reduce" not in comm.sizes["operation"].to_numpy()
    ):
        notes.append(
            "The all-reduces' sizes are not in the capture. To work them out from tokens, add the model's config.json."
        )
    return notes
