"""The ranks' small tables, joined: what every analysis of a trace starts from."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from vprof.analysis.comm.lateness import Lateness, find_late_rank
from vprof.analysis.comm.matching import Matching, clock_shifts, match_collectives
from vprof.analysis.comm.pairing import Pairing, pair_steps
from vprof.analysis.phases import PHASES, Phase, describe_phase, main_phase
from vprof.analysis.rank.tables import RankTables
from vprof.analysis.ranks import Member, is_host_only
from vprof.analysis.settings import Settings
from vprof.analysis.steps import ROWS, TokenHints, join_steps, steps_by_rank
from vprof.tables.capture import Capture
from vprof.tables.events import OpKind

_MOST_HANDOVERS = 8  # in a pipeline stage's step; other uses of send/receive have one in each layer
_RANK_COLUMNS = ["rank", "host", "pid", "device", "gpu", "kernels", "kernel_ns", "busy_ns", "collectives"]


@dataclass(frozen=True, eq=False)
class Joined:
    captures: Sequence[Capture]
    members: Sequence[Member]  # the ranks first
    all_tables: Sequence[RankTables]  # for each member
    settings: Settings
    hints: TokenHints

    @functools.cached_property
    def ranks(self) -> list[Member]:
        return [member for member in self.members if member.rank is not None]

    @property
    def tables(self) -> Sequence[RankTables]:
        return self.all_tables[: len(self.ranks)]

    @functools.cached_property
    def expected_ranks(self) -> int | None:
        sizes = [member.process.claimed_world for member in self.ranks]
        sizes.append(self.settings.tp and self.settings.tp * (self.settings.pp or 1))
        return max(filter(None, sizes), default=None)

    @functools.cached_property
    def pipelined(self) -> bool:
        if self.settings.pp:
            return self.settings.pp > 1
        return bool(self.tables) and all(map(_hands_over, self.tables))

    @functools.cached_property
    def pairing(self) -> Pairing:
        return pair_steps(self.ranks, self.tables)

    @functools.cached_property
    def matching(self) -> Matching:
        return match_collectives(self.ranks, self.tables, self.pairing, self.expected_ranks, self.settings.tp)

    @functools.cached_property
    def shifts(self) -> list[int]:
        return clock_shifts(self.members, self.matching)

    @functools.cached_property
    def by_rank(self) -> pd.DataFrame:
        numbers = [member.rank or 0 for member in self.ranks]
        return steps_by_rank(numbers, self.tables, self.shifts, self.pairing, self.matching)

    @functools.cached_property
    def steps(self) -> pd.DataFrame:
        outputs = {number: tokens for table in self.all_tables for number, tokens in table.outputs.items()}
        # Data-parallel engines each count their own steps.
        alone = sum(bool(table.outputs) for table in self.all_tables) == 1
        return join_steps(
            self.by_rank, self.matching.spoiled_steps, replace(self.hints, outputs=outputs if alone else None)
        )

    def steady_steps(self, phase: str) -> pd.DataFrame:
        return self.steps[self.steps["steady"] & (self.steps["phase"] == phase)]

    def budget_by_rank(self, phase: str) -> pd.DataFrame:
        """Each rank's mean steady step, in milliseconds by budget row."""
        rows = self.by_rank[self.by_rank["step"].isin(self.steady_steps(phase).index)]
        return rows.groupby("rank")[list(ROWS)].mean()

    @functools.cached_property
    def split_steps(self) -> pd.DataFrame:
        """The rows of `by_rank` whose collectives were split, stalls aside, with the run's phase."""
        rows = self.by_rank[(self.by_rank["split_calls"] > 0) & ~self.by_rank["step"].isin(self.matching.spoiled_steps)]
        rows = rows[rows["step"].isin(self.steps.index[self.steps["stall"].isna()])]
        return rows.assign(phase=rows["step"].map(self.steps["phase"]))

    @functools.cached_property
    def lateness(self) -> dict[str, Lateness | None]:
        if self.pipelined:  # stages wait for each other by design
            return dict.fromkeys(PHASES)
        return {name: find_late_rank(self.split_steps[self.split_steps["phase"] == name]) for name in PHASES}

    @functools.cached_property
    def phases(self) -> dict[str, Phase | None]:
        activity = [table.host_activity for table in self.tables]
        phases: dict[str, Phase | None] = dict.fromkeys(PHASES)
        for name, steps in self.steps.groupby("phase"):
            phases[name] = describe_phase(name, steps, self.by_rank, activity, self.lateness[name], self.pipelined)
        return phases

    @property
    def main_phase(self) -> Phase | None:
        return main_phase(self.phases)

    @functools.cached_property
    def rank_frame(self) -> pd.DataFrame:
        rows = []
        for member, table in zip(self.ranks, self.tables, strict=True):
            process, kernels = member.process, table.totals[table.totals["kind"] == OpKind.KERNEL]
            place = (
                self.captures[member.capture].host or None,
                process.pid,
                process.device if process.device >= 0 else None,
                process.gpu,
            )
            work = (
                kernels["calls"].sum(),
                kernels["raw_ns"].sum(),
                table.totals["own_ns"].sum(),
                len(table.collectives),
            )
            rows.append((member.rank, *place, *work))
        return pd.DataFrame(rows, columns=_RANK_COLUMNS).astype({"device": "Int64"})

    @property
    def in_step(self) -> bool:
        """Whether the collectives show that all the ranks ran together."""
        return len(self.pairing.teams) == 1 and all(peers.any() for peers in self.matching.peers)

    @property
    def context(self) -> int | None:
        return next((table.context for table in self.tables if table.context), None)

    @property
    def simulated(self) -> bool:
        return any(capture.simulated for capture in self.captures)

    @property
    def host_only(self) -> bool:
        return bool(self.captures) and is_host_only(self.captures)

    @property
    def engine(self) -> str | None:
        names = " ".join(
            [*(member.process.name for member in self.ranks), *(capture.command for capture in self.captures)]
        ).lower()
        by_name = next((engine for engine in ("vLLM", "SGLang") if engine.lower() in names), None)
        return next((table.engine for table in self.tables if table.engine), by_name)


def _hands_over(table: RankTables) -> bool:
    calls, steps = table.collectives, len(table.steps)
    count = ((calls["operation"] == "send_recv") & (calls["step"] >= 0)).sum()
    return bool(0 < steps / 2 < count <= _MOST_HANDOVERS * steps)
