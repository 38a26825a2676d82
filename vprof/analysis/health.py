"""What a capture holds and lacks."""

from collections import defaultdict
from dataclasses import dataclass

from vprof.analysis.joined import Joined
from vprof.analysis.rank.launches import Launches
from vprof.tables.events import OpKind


@dataclass(frozen=True)
class Health:
    kernels: int
    untraced_graphs: int  # replays recorded whole
    launches: Launches
    command: str
    warnings: tuple[str, ...]
    stacks: bool
    profiler: str


def check_health(joined: Joined) -> Health:
    def count(kind: OpKind) -> int:
        return sum(int(table.totals["calls"][table.totals["kind"] == kind].sum()) for table in joined.all_tables)

    by_process = defaultdict(list)
    for member, table in zip(joined.members, joined.all_tables, strict=True):
        by_process[member.capture, member.process.pid].append(table.launches)
    merged = [_of_process(views) for views in by_process.values()]
    return Health(
        kernels=count(OpKind.KERNEL),
        untraced_graphs=count(OpKind.GRAPH),
        launches=Launches(*(sum(getattr(item, name) for item in merged) for name in Launches.__annotations__)),
        command=next((capture.command for capture in joined.captures if capture.command), ""),
        warnings=tuple(warning for capture in joined.captures for warning in capture.warnings),
        stacks=any(joined.captures[member.capture].stacks for member in joined.ranks),
        profiler=joined.captures[0].profiler,
    )


def _of_process(views: list[Launches]) -> Launches:
    """A process that drives several GPUs is seen once from each, and each misses what went to the others."""
    if len(views) == 1:
        return views[0]
    launched = max(view.launched for view in views)
    recorded = sum(view.launched - view.unrecorded_kernels - view.unrecorded_graphs for view in views)
    lost = max(launched - recorded, 0)
    return Launches(launched, lost, 0, min(lost, *(view.unrecorded_at_end for view in views)))
