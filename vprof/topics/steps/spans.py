"""A rank's kernels and gaps in some stretches of time, as the spans of a timeline."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vprof.arrays import look_up
from vprof.catalog.kernel_names import short_name
from vprof.intervals import Array
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.run.op_names import layers_and_ops
from vprof.topics.steps.typical import Stretch
from vprof.trace.comm.matching import UNSPLIT
from vprof.trace.rank.frames import layer_and_op_columns
from vprof.trace.rank.host import doing_in_waits
from vprof.trace.rank.tables import steps_in_window
from vprof.trace.rank.timeline import NO_CALL, OP_ROLES, Timeline

KERNELS, GAPS = "Longest kernels", "Longest gaps"
_ALREADY_LAUNCHED = "The CPU had already launched the next kernel."
_NO_LAUNCH = "The capture does not show what the CPU was doing."


def rank_spans(run: LoadedRun, index: int, stretches: Sequence[Stretch], most: int) -> list[tuple[pd.DataFrame, int]]:
    """For each stretch, its `most` longest kernels and as many gaps, on the run's clock; and its count of kernels."""
    trace = run.trace
    timeline, shift_ns = Timeline(run.trace_files.events(trace.ranks[index])), trace.shifts[index]
    bounds = [(stretch.start_ns - shift_ns, stretch.end_ns - shift_ns) for stretch in stretches]
    gap_start, following = timeline.gaps
    ops = _longest_within(timeline.start, timeline.end, bounds, most)
    gaps = _longest_within(gap_start, timeline.start[following], bounds, most)
    short_names = np.array([short_name(kind.name) for kind in timeline.types], object)
    op_spans = _op_spans(run, index, timeline, short_names, np.unique(np.concatenate([rows for rows, _ in ops])))
    gap_spans = _gap_spans(timeline, short_names, np.unique(np.concatenate([rows for rows, _ in gaps])))
    found = []
    for (op_rows, count), (gap_rows, _) in zip(ops, gaps, strict=True):
        spans = pd.concat([op_spans.loc[op_rows], gap_spans.loc[gap_rows]]).sort_values("start", kind="stable")
        found.append((spans.assign(start=spans["start"] + shift_ns, end=spans["end"] + shift_ns), count))
    return found


def _longest_within(start: Array, end: Array, bounds: Sequence[tuple[int, int]], most: int) -> list[tuple[Array, int]]:
    """For each pair of bounds, the rows of the longest intervals that reach into it, and how many do."""
    latest_end, found = np.maximum.accumulate(end), []
    for low, high in bounds:
        rows = np.arange(np.searchsorted(latest_end, low, side="right"), np.searchsorted(start, high))
        rows = rows[end[rows] > low]
        found.append((np.sort(rows[np.argsort(start[rows] - end[rows], kind="stable")[:most]]), len(rows)))
    return found


def _op_spans(run: LoadedRun, index: int, timeline: Timeline, short_names: Array, rows: Array) -> pd.DataFrame:
    """A kernel may start before the one ahead of it on its stream has ended. It is drawn from that end."""
    steps, _ = steps_in_window(timeline, run.trace_files.plans[index])
    in_the_model = layer_and_op_columns(timeline, steps.step_of, layers_and_ops(run, index))
    names = np.array([kind.name for kind in timeline.types], object)
    drawn_from = timeline.end[rows] - timeline.ownership.on_stream_ns[rows]
    spans = pd.DataFrame(
        {
            "start": drawn_from,
            "end": timeline.end[rows],
            "early": drawn_from - timeline.start[rows],
            "first": 0,
            "layer": in_the_model["layer"][rows].to_numpy(int, na_value=-1),
            "name": short_names[timeline.type_of[rows]],
            "full_name": names[timeline.type_of[rows]],
            "row": np.array(OP_ROLES, object)[timeline.role[rows]],
            "first_row": "",
            "op": pd.Series(in_the_model["op"][rows]).astype(object).fillna("").to_numpy(),
            "note": "",
            "list": KERNELS,
        },
        index=rows,
    )
    return _with_waiting(run, index, timeline, spans)


def _with_waiting(run: LoadedRun, index: int, timeline: Timeline, spans: pd.DataFrame) -> pd.DataFrame:
    """A collective that was matched across the ranks first waits, and then transfers."""
    calls = _split_calls(run, index)
    own = pd.DataFrame({"start_ns": timeline.start[spans.index], "end_ns": spans["end"], "span": spans.index})
    own = own[timeline.is_comm[spans.index]].merge(calls.drop_duplicates(["start_ns", "end_ns"]))
    if own.empty:
        return spans
    # The last to arrive waited for nobody: its call took just the transfer's time, and ended with this one.
    own = own.assign(at_ns=own["end_ns"] + run.trace.shifts[index]).sort_values("at_ns")
    own = pd.merge_asof(own, _last_arrivals(run), on="at_ns", by="transfer_ns", direction="nearest").set_index("span")
    spans.loc[own.index, "first"] = own["wait_ns"]
    spans.loc[own.index, ["first_row", "row"]] = ("comm_wait", "comm_transfer")
    last = own["last"].mask(own["wait_ns"] == 0, run.trace.ranks[index].rank)
    spans.loc[own.index, "note"] = [f"Rank {rank:.0f} came last." for rank in last]
    return spans


def _split_calls(run: LoadedRun, index: int) -> pd.DataFrame:
    calls, transfer_ns = run.trace.tables[index].collectives, run.trace.matching.transfer_ns[index]
    split = calls[["start_ns", "end_ns"]].assign(transfer_ns=transfer_ns, wait_ns=calls["time_ns"] - transfer_ns)
    return split[transfer_ns != UNSPLIT]


@once_per_run
def _last_arrivals(run: LoadedRun) -> pd.DataFrame:
    arrivals = []
    for index, process in enumerate(run.trace.ranks):
        calls = _split_calls(run, index).query("wait_ns == 0")
        arrivals.append(
            calls[["transfer_ns"]].assign(at_ns=calls["end_ns"] + run.trace.shifts[index], last=process.rank)
        )
    return pd.concat(arrivals).sort_values("at_ns", kind="stable")


def _gap_spans(timeline: Timeline, short_names: Array, rows: Array) -> pd.DataFrame:
    """A gap first waits for the host, until the next launch has returned."""
    start, following = (values[rows] for values in timeline.gaps)
    wait_start, wait_end, _ = timeline.host_waits
    wait = np.searchsorted(wait_start, start)
    has_waited = np.isin(start, wait_start)
    notes = np.where(timeline.call[following] == NO_CALL, _NO_LAUNCH, _ALREADY_LAUNCHED).astype(object)
    notes[has_waited] = [f"The CPU was mostly in {doing}." for doing in doing_in_waits(timeline, wait[has_waited])]
    return pd.DataFrame(
        {
            "start": start,
            "end": timeline.start[following],
            "early": 0,
            "first": look_up(wait_end - wait_start, np.where(has_waited, wait, -1), 0),
            "layer": -1,
            "name": "Gap before " + short_names[timeline.type_of[following]],
            "full_name": "",
            "row": "idle_gpu",
            "first_row": np.where(has_waited, "idle_host", ""),
            "op": "",
            "note": notes,
            "list": GAPS,
        },
        index=rows,
    )
