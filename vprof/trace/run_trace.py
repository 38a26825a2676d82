"""The ranks' small tables, joined on one clock: what every analysis of a trace starts from."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from vprof import thresholds
from vprof.catalog.roles import ROWS
from vprof.deployment import Deployment
from vprof.intervals import Array
from vprof.tables.capture import Capture
from vprof.tables.events import OpKind
from vprof.trace.comm.lateness import Lateness, find_late_rank
from vprof.trace.comm.matching import Matching, clock_shifts, match_collectives
from vprof.trace.comm.pairing import Pairing, pair_steps
from vprof.trace.concurrency import Concurrency, batches_in_flight, busy_replicas
from vprof.trace.phases import STEP_PHASES, Phase, describe_phase, main_phase
from vprof.trace.places import Place, find_places
from vprof.trace.processes import RunProcess, is_host_only
from vprof.trace.profiler_cost import ProfilerCost, Timings, measured_speedup, profiler_costs
from vprof.trace.rank.tables import RankTables
from vprof.trace.run_steps import join_steps, steps_by_rank
from vprof.trace.streaming import Streaming, find_streaming

_RANK_COLUMNS = ["rank", "host", "pid", "device", "gpu", "kernels", "kernel_ns", "busy_ns", "collectives"]


@dataclass(frozen=True, eq=False)
class RunTrace:
    captures: Sequence[Capture]
    processes: Sequence[RunProcess]  # the ranks first
    all_tables: Sequence[RankTables]  # for each process
    deployment: Deployment
    timings: Timings = field(default_factory=Timings)

    @functools.cached_property
    def ranks(self) -> list[RunProcess]:
        return [process for process in self.processes if process.rank is not None]

    @property
    def tables(self) -> Sequence[RankTables]:
        return self.all_tables[: len(self.ranks)]

    @functools.cached_property
    def expected_ranks(self) -> int | None:
        sizes = [process.claimed_world for process in self.ranks]
        sizes.append(self.deployment.tp and self.deployment.tp * (self.deployment.pp or 1))
        return max(filter(None, sizes), default=None)

    @functools.cached_property
    def pipelined(self) -> bool:
        if self.deployment.pp:
            return self.deployment.pp > 1
        return bool(self.tables) and all(map(_hands_over, self.tables))

    @functools.cached_property
    def known_places(self) -> list[Place] | None:
        return find_places(self.ranks, self.tables, self.deployment, self.pipelined)

    @property
    def places(self) -> list[Place]:
        """Where they are not known, the ranks are taken as one group."""
        return self.known_places or [Place(0, 0, index) for index in range(len(self.ranks))]

    @functools.cached_property
    def pairing(self) -> Pairing:
        return pair_steps(self.ranks, self.tables, [place.replica for place in self.places])

    @functools.cached_property
    def matching(self) -> Matching:
        tp = self.deployment.tp or (self._tp if self.known_places else None)
        return match_collectives(self.ranks, self.tables, self.pairing, self.expected_ranks, tp)

    @functools.cached_property
    def shifts(self) -> list[int]:
        return clock_shifts(self.processes, self.matching)

    @functools.cached_property
    def by_rank(self) -> pd.DataFrame:
        numbers = [process.rank or 0 for process in self.ranks]
        return steps_by_rank(numbers, self.places, self.tables, self.shifts, self.pairing, self.matching)

    @functools.cached_property
    def steps(self) -> pd.DataFrame:
        return join_steps(self.by_rank, self.matching, self.deployment, self._plugin_outputs())

    def _plugin_outputs(self) -> dict[int, dict[int, int]]:
        """By replica. A scheduler that does not say whose it is must be the only one, or share a rank's process."""
        schedulers = [table for table in self.all_tables if table.outputs]
        replicas = {place.replica for place in self.places}
        if len(schedulers) == len(replicas) == 1:
            return {replicas.pop(): schedulers[0].outputs}
        if not self.known_places:
            return {}
        named = {table.outputs_replica: table.outputs for table in schedulers if table.outputs_replica is not None}
        if len(named) == len(schedulers):
            return named
        own = zip(self.places, self.tables, strict=True)
        return {place.replica: table.outputs for place, table in own if table.outputs}

    @functools.cached_property
    def step_numbers(self) -> list[Array]:
        """For each rank, the run's number for each of its steps."""
        return [self.by_rank["step"][self.by_rank["rank"] == process.rank].to_numpy() for process in self.ranks]

    @functools.cached_property
    def concurrency(self) -> Concurrency:
        steps_a_token: int | None = 1
        if self.pipelined:
            stages = self.deployment.pp or max(self.expected_ranks or 0, len(self.ranks)) // self._tp
            decoding = self.steady_by_rank("decode")
            steps_a_token = batches_in_flight(decoding, stages if self.known_places and stages > 1 else None)
        return Concurrency(max(self.steps["replica"].nunique(), 1), busy_replicas(self.steps), steps_a_token)

    @property
    def _tp(self) -> int:
        return 1 + max(place.tp_index for place in self.places)

    @functools.cached_property
    def streaming(self) -> Streaming | None:
        deployment = self.deployment
        acceptance = deployment.acceptance_length if deployment.may_draft or self.steps["speculative"].any() else 1
        return find_streaming(self.steps, self.phases["decode"], self.concurrency, deployment.engine, acceptance)

    @property
    def step_source(self) -> str | None:
        return next((table.step_source for table in self.tables if len(table.steps)), None)

    def with_run_phase(self, by_group: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """A frame for each rank as one, with `rank`, and with the `phase` that the run gives each `phase_group`."""
        rows = pd.concat(by_group, ignore_index=True)
        ranks = [process.rank for process, own in zip(self.ranks, by_group, strict=True) for _ in range(len(own))]
        phases = [self._phase_of_group[key] for key in zip(ranks, rows["phase_group"].tolist(), strict=True)]
        return rows.assign(rank=ranks, phase=pd.Series(phases, dtype=object))

    @functools.cached_property
    def _phase_of_group(self) -> dict[tuple[int | None, int], str]:
        """By rank and group. Where a group's steps differ, as a data-parallel rank's dummies may, the commonest."""
        run_phases = self.steps["phase"].loc[self.by_rank["step"]]
        columns = (self.by_rank["rank"], self.by_rank["phase_group"], run_phases)
        counts = Counter(zip(*(column.tolist() for column in columns), strict=True))
        return {(rank, group): phase for (rank, group, phase), _ in reversed(counts.most_common())}

    def steady_steps(self, phase: str) -> pd.DataFrame:
        return self.steps[self.steps["steady"] & (self.steps["phase"] == phase)]

    def budget_by_rank(self, phase: str) -> pd.DataFrame:
        """Each rank's mean steady step, in milliseconds by budget row."""
        return self.steady_by_rank(phase).groupby("rank")[list(ROWS)].mean()

    def steady_by_rank(self, phase: str) -> pd.DataFrame:
        return self.by_rank[self.by_rank["step"].isin(self.steady_steps(phase).index)]

    @functools.cached_property
    def split_steps(self) -> pd.DataFrame:
        """The rows of `by_rank` whose collectives were split, with the run's phase. No stalls and no damage.

        Here `step` is shared by all the ranks that ran together, whatever their replica.
        """
        rows = self.by_rank[self.by_rank["split_calls"] > 0]
        rows = rows[~rows["paired_step"].isin(self.matching.spoiled_steps)]
        rows = rows[rows["step"].isin(self.steps.index[self.steps[["stall", "damage"]].isna().all(axis=1)])]
        return rows.assign(phase=rows["step"].map(self.steps["phase"]), step=rows["paired_step"])

    @functools.cached_property
    def lateness(self) -> dict[str, Lateness | None]:
        if len(self.ranks) < 2 or self.pipelined:  # stages wait for each other by design
            return dict.fromkeys(STEP_PHASES)
        return {name: find_late_rank(self.split_steps[self.split_steps["phase"] == name]) for name in STEP_PHASES}

    @functools.cached_property
    def phases(self) -> dict[str, Phase | None]:
        phases: dict[str, Phase | None] = dict.fromkeys(STEP_PHASES)
        if not self.ranks or self.steps.empty:  # joining no ranks' steps would take a tenth of a second
            return phases
        activity = self.with_run_phase([table.host_activity for table in self.tables])
        for name, steps in self.steps.groupby("phase"):
            own_activity = activity[activity["phase"] == name]
            phases[name] = describe_phase(
                name,
                steps,
                self.by_rank,
                own_activity,
                self.lateness[name],
                self.concurrency,
                self.captures[0].profiler,
                measured_speedup(self.profiler_costs) if name == "decode" else None,
            )
        return phases

    @functools.cached_property
    def profiler_costs(self) -> list[ProfilerCost]:
        is_timed = self.ranks and (self.timings.client or self.timings.skipped)
        return profiler_costs(self.timings, self.steady_steps("decode")) if is_timed else []

    @property
    def main_phase(self) -> Phase | None:
        return main_phase(self.phases)

    @property
    def headline_phases(self) -> list[tuple[Phase, float]]:
        """The phases that the run's rate rests on, each with its share of the time."""
        main, streaming = self.main_phase, self.streaming
        if streaming is None:
            return [(main, 1.0)] if main else []
        return [(phase, share) for name, share in streaming.time_shares.items() if (phase := self.phases[name])]

    @functools.cached_property
    def rank_frame(self) -> pd.DataFrame:
        rows = []
        for process, table in zip(self.ranks, self.tables, strict=True):
            kernels = table.totals[table.totals["kind"] == OpKind.KERNEL]
            place = (
                self.captures[process.capture].host or None,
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
            rows.append((process.rank, *place, *work))
        return pd.DataFrame(rows, columns=_RANK_COLUMNS).astype({"device": "Int64"}).join(self._place_frame())

    def _place_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.known_places or [], columns=list(Place._fields)).astype("Int64")

    @functools.cached_property
    def roles_ms(self) -> dict[str, float]:
        """Own time by role in the whole capture, all ranks together, the largest first."""
        if not self.tables:
            return {}
        totals = pd.concat(table.totals for table in self.tables)
        return (totals.groupby("role")["own_ns"].sum().sort_values(ascending=False) / 1e6).to_dict()

    @property
    def in_step(self) -> bool:
        """Whether the collectives show that all the ranks ran together."""
        return len(self.pairing.lockstep_groups) == 1 and all(peers.any() for peers in self.matching.peers)

    @property
    def simulated(self) -> bool:
        return any(capture.simulated for capture in self.captures)

    @property
    def host_only(self) -> bool:
        return bool(self.captures) and is_host_only(self.captures)


def _hands_over(table: RankTables) -> bool:
    calls, steps = table.collectives, len(table.steps)
    count = ((calls["operation"] == "send_recv") & (calls["step"] >= 0)).sum()
    fewest, most = thresholds.HANDOVERS
    return bool(fewest * steps < count <= most * steps)
