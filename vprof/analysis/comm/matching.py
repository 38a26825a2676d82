"""The k-th collective of a group in a step is the same one on every rank, if their ends bear that out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vprof import intervals
from vprof.analysis.comm.pairing import Pairing
from vprof.analysis.rank.tables import RankTables
from vprof.analysis.ranks import Member
from vprof.intervals import Array

UNSPLIT = -1
_END_TOGETHER = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_FEWEST_TO_PROVE = 8  # calls, to show that an operation which need not end together did
_ENDS_AGREE_NS = 30_000
_STRAY_END_NS = 1_000_000
_MOST_DRIFT = 200e-6
_FEWEST_FOR_DRIFT = 30
_STEADY_DRIFT_NS = 10e9  # over longer than this, heat and NTP change a clock's rate
_WALL_CLOCKS_AGREE_NS = 5e9  # asked only where too few steps are there to show that the ranks ran together
_FEWEST_STEPS = 4
_SAMPLE = 5_000

_Key = tuple[str, str, str]  # group, backend, operation


@dataclass(frozen=True)
class ClockFit:
    leader: int
    offset_ns: float  # how far this rank's clock is ahead of the leader's, beyond what the wall clocks say
    error_ns: float | None  # the median gap left between matched ends; unknown from one or two calls
    calls: int


@dataclass(frozen=True)
class Matching:
    transfer_ns: list[Array]  # for each rank and collective, or UNSPLIT
    peers: list[Array]  # how many ranks took part
    spoiled_steps: set[int]
    clocks: dict[int, ClockFit]
    unsplit_reason: str | None = None


@dataclass(frozen=True)
class _Calls:
    """One rank's collectives of one key, in order."""

    rows: Array
    slot: Array  # the run's step plus one; zero outside any step
    counts: Array  # by slot; -1 where the rank has no such step


def match_collectives(
    members: Sequence[Member],
    tables: Sequence[RankTables],
    pairing: Pairing,
    expected_ranks: int | None,
    tp: int | None,
) -> Matching:
    matcher = _Matcher(members, tables, pairing, tp)
    reason = None
    if not any(len(table.collectives) for table in tables):
        pass
    elif len(tables) < (expected_ranks or 2):
        reason = "missing-ranks"
    elif len(pairing.teams) > 1 and not _whole_groups(pairing.teams, tp):
        reason = "steps-unpaired"
    elif not all([matcher.match(team) for team in pairing.teams]):  # noqa: C419 - every team is matched
        reason = "ends-disagree"
    return Matching(matcher.transfer_ns, matcher.peers, matcher.spoiled_steps, matcher.clocks, reason)


def _whole_groups(teams: Sequence[Sequence[int]], tp: int | None) -> bool:
    """Data- and pipeline-parallel runs hold several tensor-parallel groups. Any other split means lost peers."""
    return tp is not None and tp > 1 and all(len(team) % tp == 0 for team in teams)


class _Matcher:
    def __init__(
        self, members: Sequence[Member], tables: Sequence[RankTables], pairing: Pairing, tp: int | None
    ) -> None:
        self._members, self._tables, self._pairing, self._tp = members, tables, pairing, tp
        self._slots = 2 + max((int(numbers.max(initial=-1)) for numbers in pairing.step_numbers), default=0)
        self.transfer_ns = [np.full(len(table.collectives), UNSPLIT) for table in tables]
        self.peers = [np.zeros(len(table.collectives), np.int16) for table in tables]
        self.spoiled_steps: set[int] = set()
        self.clocks: dict[int, ClockFit] = {}

    def match(self, team: Sequence[int]) -> bool:
        """False if the commonest collective does not fit, and then the rarer ones are no evidence."""
        by_key: dict[_Key, dict[int, _Calls]] = {}
        for rank in team:
            for key, calls in self._calls_by_key(rank).items():
                by_key.setdefault(key, {})[rank] = calls
        commonest_first = sorted(
            by_key,
            key=lambda key: (key[2] not in _END_TOGETHER, -sum(len(calls.rows) for calls in by_key[key].values())),
        )
        for key in commonest_first:
            groups = self._peer_groups(key, by_key[key])
            named = key[0] != ""
            if (len(groups) == 1 and len(groups[0]) >= (2 if named else len(team))) or _whole_groups(groups, self._tp):
                for group in groups:
                    self._split({rank: by_key[key][rank] for rank in group})
            elif key == commonest_first[0] and key[2] in _END_TOGETHER:
                return False
        return True

    def _calls_by_key(self, rank: int) -> dict[_Key, _Calls]:
        frame, numbers = self._tables[rank].collectives, self._pairing.step_numbers[rank]
        slot = np.append(numbers + 1, 0)[frame["step"].to_numpy()]
        absent = np.ones(self._slots, bool)
        absent[numbers + 1] = False
        absent[0] = len(numbers) > 0  # before the first step, ranks may have been at different places
        parts = [frame[name].array for name in ("group", "backend", "operation")]
        found = {}
        for rows in intervals.groups(
            np.ravel_multi_index([part.codes for part in parts], [max(len(part.categories), 1) for part in parts])
        ):
            rows = rows[np.argsort(slot[rows], kind="stable")].astype(np.int32)
            counts = np.where(absent, -1, np.bincount(slot[rows], minlength=self._slots))
            group, backend, operation = (part[rows[0]] for part in parts)
            found[group, backend, operation] = _Calls(rows, slot[rows].astype(np.int32), counts)
        return found

    def _peer_groups(self, key: _Key, calls: dict[int, _Calls]) -> list[list[int]]:
        groups: list[list[int]] = []
        for rank in calls:
            home = next((group for group in groups if self._are_peers(key, group[0], rank, calls)), None)
            if home is None:
                groups.append([rank])
            else:
                home.append(rank)
        return groups

    def _are_peers(self, key: _Key, leader: int, other: int, calls: dict[int, _Calls]) -> bool:
        agreed = (calls[leader].counts == calls[other].counts) & (calls[leader].counts > 0)
        rows = {rank: calls[rank].rows[agreed[calls[rank].slot]] for rank in (leader, other)}
        if not len(rows[leader]):
            return False
        rows = {rank: own[:: len(own) // _SAMPLE + 1] for rank, own in rows.items()}
        left, offset_ns = self._gaps_left(leader, other, rows)
        few_steps = agreed.sum() < _FEWEST_STEPS
        if few_steps and abs(offset_ns) > _WALL_CLOCKS_AGREE_NS:
            return False
        transfer = np.minimum(*(self._column(rank, "time_ns")[own] for rank, own in rows.items()))
        agree = left <= np.maximum(_ENDS_AGREE_NS, transfer / 2)
        return bool(
            agree.mean() >= 0.75
            if key[2] in _END_TOGETHER
            else len(left) >= _FEWEST_TO_PROVE and (left <= _ENDS_AGREE_NS).mean() >= 0.9
        )

    def _gaps_left(self, leader: int, other: int, rows: dict[int, Array]) -> tuple[Array, float]:
        """How far apart matched ends are once the clocks' offset and drift are taken out, and that offset."""
        ends = self._column(leader, "end_ns")[rows[leader]] + self._members[leader].shift_ns
        gaps = (self._column(other, "end_ns")[rows[other]] + self._members[other].shift_ns - ends).astype(float)
        if self._members[leader].capture == self._members[other].capture:
            return np.abs(gaps), 0.0
        stretches = int(np.clip(np.ptp(ends) // _STEADY_DRIFT_NS, 1, max(len(gaps) // (4 * _FEWEST_FOR_DRIFT), 1)))
        left = map(_off_the_line, np.array_split(ends, stretches), np.array_split(gaps, stretches))
        return np.concatenate(list(left)), float(np.median(gaps))

    def _split(self, calls: dict[int, _Calls]) -> None:
        counts = np.array([own.counts for own in calls.values()])
        shared = (counts >= 0).all(axis=0)
        sound = shared & (counts == counts[0]).all(axis=0)
        leader, *others = calls
        rows = {rank: own.rows[sound[own.slot]] for rank, own in calls.items()}
        slot = calls[leader].slot[sound[calls[leader].slot]]
        if len(slot):
            transfer = np.min([self._column(rank, "time_ns")[own] for rank, own in rows.items()], axis=0)
            for other in others:
                left, offset_ns = self._gaps_left(leader, other, rows)
                # Equal counts can hide two lost events, which shift the calls between them.
                stray = np.bincount(slot, left > np.maximum(_STRAY_END_NS, transfer), self._slots)
                sound &= stray <= counts[0] // 10
                if other not in self.clocks:
                    self.clocks[other] = ClockFit(
                        leader, offset_ns, float(np.median(left)) if len(left) > 2 else None, len(left)
                    )
            kept = sound[slot]
            for rank, own in rows.items():
                self.transfer_ns[rank][own[kept]] = transfer[kept]
                self.peers[rank][own[kept]] = len(calls)
        self.spoiled_steps.update((np.flatnonzero(shared & ~sound) - 1).tolist())

    def _column(self, rank: int, name: str) -> Array:
        return self._tables[rank].collectives[name].to_numpy()


def _off_the_line(ends: Array, gaps: Array) -> Array:
    if len(gaps) >= _FEWEST_FOR_DRIFT:
        third = len(gaps) // 3
        elapsed = max(float(np.median(ends[-third:]) - np.median(ends[:third])), 1.0)
        drift = np.clip((np.median(gaps[-third:]) - np.median(gaps[:third])) / elapsed, -_MOST_DRIFT, _MOST_DRIFT)
        gaps = gaps - drift * (ends - np.median(ends))
    return np.abs(gaps - np.median(gaps))


def clock_shifts(members: Sequence[Member], matching: Matching) -> list[int]:
    """What to add to each member's times to put it on one clock. The members of one capture move together."""
    corrections: dict[int, float] = {}
    for rank, fit in sorted(matching.clocks.items()):
        leader = corrections.setdefault(members[fit.leader].capture, 0.0)
        corrections.setdefault(members[rank].capture, leader - fit.offset_ns)
    shifts = [member.shift_ns + round(corrections.get(member.capture, 0)) for member in members]
    firsts = (
        shift + (member.process.first_ns or 0)
        for member, shift in zip(members, shifts, strict=True)
        if member.rank is not None
    )
    origin = min(firsts, default=0)
    return [shift - origin for shift in shifts]
