"""Predictions with a range, corrected by what the user measured.

A real deployment differs from the catalog's for several causes: its kernels read a little faster or slower, its link
is better or worse, its tokens choose experts more or less evenly. The catalog says how much each usually varies. The
gap between a measurement and the formula is shared among the causes, each by how much of it that cause could
account for, and the formula is then applied to the changed setup with those corrections.

So a run that is 10% slow on two GPUs blames its link for a part, and that part is gone on one GPU. One request says
nothing of how many experts a batch touches, but a second batch size does. A trace times each part of the step, and so
leaves little to guess. What the measurements leave open makes the range.

In the usual terms, the logarithms of the corrections have a normal prior, and Gauss-Newton finds their posterior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vprof.catalog import step_costs
from vprof.catalog.step_costs import COST_SPREADS, PART_SPREADS, STEP_COSTS, StepCosts
from vprof.deployment import LINKS
from vprof.predict.links import TestedLink
from vprof.predict.setup import Setup
from vprof.predict.step_time import Budget, step_budget

_WHOLE_STEP = "whole step"
_CONTEXT = "cache_read_share"  # a context that is longer than was assumed looks like slower reading
# Each link is a cause of its own: a slow TCP run says nothing of RDMA.
_PARTS = {part: spread for part, spread in PART_SPREADS.items() if part != "comm"}
_SPREADS = {**COST_SPREADS, **_PARTS, **dict.fromkeys(LINKS, PART_SPREADS["comm"])}
_CAUSES = (*_SPREADS, _WHOLE_STEP)

_NINE_IN_TEN = 1.645  # standard deviations
_ROUNDS = 6
_NUDGE = 0.01
_MOST_SPREADS = 4  # that a correction may reach, so that an absurd measurement cannot overflow
# A run far from the formula has a cause that the formula lacks. This share of its gap is the whole step's spread.
_UNKNOWN_CAUSE_SHARE = 0.5


@dataclass(frozen=True)
class Measurement:
    setup: Setup
    step_ms: float
    parts_ms: Budget | None = None  # from a trace; they add up to the step


@dataclass(frozen=True)
class Prediction:
    step_ms: float
    low_ms: float
    high_ms: float
    budget_ms: Budget


class Predictor:
    """With no measurement it predicts blind. The measurements are of one server, and the first is the main one."""

    def __init__(
        self,
        measurements: Sequence[Measurement] = (),
        tested: TestedLink | None = None,
        assumed_context: int | None = None,
        costs: StepCosts = STEP_COSTS,
    ) -> None:
        self._measurements, self._tested, self._costs = measurements, tested, costs
        self._assumed_context = assumed_context
        self._corrections = np.zeros(len(_CAUSES))
        spreads = _SPREADS | ({_CONTEXT: step_costs.UNKNOWN_CONTEXT_SPREAD} if assumed_context else {})
        gaps = {part: abs(error) for part, error in self._log_errors(measurements[0]).items()} if measurements else {}
        # Where each part was timed, only the gap that they all share is of unknown cause. The rest is each part's own.
        self._gap = min(gaps.values(), default=0)
        spreads[_WHOLE_STEP] = math.hypot(step_costs.WHOLE_STEP_SPREAD, _UNKNOWN_CAUSE_SHARE * self._gap)
        for part in gaps.keys() - {_WHOLE_STEP, "other"}:
            cause = _CONTEXT if part == "attention" and assumed_context else _cause_of(part, measurements[0].setup)
            spreads[cause] = max(spreads[cause], gaps[part])
        self._spreads = np.array([spreads[cause] for cause in _CAUSES])
        self._covariance = np.diag(self._spreads**2)
        if measurements:
            self._calibrate()

    def predict(self, setup: Setup) -> Prediction:
        carried = self._carried_to(setup)
        budget = self._budget(setup, carried * self._corrections)
        slopes = self._slopes(setup, carried * self._corrections, [_WHOLE_STEP])[0]
        # What does not carry over is as unknown as it was before any measurement.
        variance = (carried * slopes) @ self._covariance @ (carried * slopes)
        spreads = self._spreads.copy()
        if self._knows_the_context_better(setup):
            spreads[_CAUSES.index(_CONTEXT)] = _SPREADS[_CONTEXT]
        variance += np.sum((1 - carried**2) * (slopes * spreads) ** 2) + step_costs.FORMULA_SPREAD**2

        if self._measurements:
            # The corrections fit several measurements only nearly, and a setup that was measured must come out so.
            nearest = min(self._measurements, key=lambda measured: _distance(measured.setup, setup))
            left_over = self._log_errors(replace(nearest, parts_ms=None))[_WHOLE_STEP]
            scale = math.exp(carried[_CAUSES.index(_WHOLE_STEP)] * left_over)
            budget = {part: ms * scale for part, ms in budget.items()}
            # An unknown cause may be a fixed time or a factor. That matters the more, the more the step changes.
            change = min(abs(math.log(sum(budget.values()) / nearest.step_ms)), 1)
            variance += (_UNKNOWN_CAUSE_SHARE * self._gap * change) ** 2

        step_ms, factor = sum(budget.values()), math.exp(_NINE_IN_TEN * math.sqrt(variance))
        low_ms = step_ms / factor
        if setup.eager:  # however fast the host, the GPU has its work to do
            low_ms = max(low_ms, self.predict(replace(setup, eager=False)).low_ms)
        return Prediction(step_ms, low_ms, step_ms * factor, budget)

    def _knows_the_context_better(self, setup: Setup) -> bool:
        """A correction that makes up for an assumed context does not hold for one that is given."""
        return self._assumed_context not in (None, setup.context)

    def _calibrate(self) -> None:
        prior, limit = self._covariance, _MOST_SPREADS * self._spreads
        for _ in range(_ROUNDS):
            slopes, errors = self._held_against_the_measurements()
            noise = step_costs.MEASUREMENT_SPREAD**2 * np.eye(len(errors))
            gain = np.linalg.solve(slopes @ prior @ slopes.T + noise, slopes @ prior).T
            self._corrections = np.clip(gain @ (errors + slopes @ self._corrections), -limit, limit)
            self._covariance = prior - gain @ slopes @ prior

    def _held_against_the_measurements(self) -> tuple[np.ndarray, np.ndarray]:
        """For each time that was measured: how it depends on each cause, and the log of measured over predicted."""
        slopes, errors = [], []
        for measured in self._measurements:
            by_part = self._log_errors(measured)
            slopes.append(self._slopes(measured.setup, self._corrections, list(by_part)))
            errors.append(list(by_part.values()))
        return np.concatenate(slopes), np.concatenate(errors)

    def _log_errors(self, measured: Measurement) -> dict[str, float]:
        times_ms = measured.parts_ms or {_WHOLE_STEP: measured.step_ms}
        predicted = self._log_times(measured.setup, self._corrections, list(times_ms))
        return {part: math.log(ms) - log for (part, ms), log in zip(times_ms.items(), predicted, strict=True)}

    def _budget(self, setup: Setup, corrections: np.ndarray) -> Budget:
        factors = dict(zip(_CAUSES, np.exp(corrections).tolist(), strict=True))
        costs = replace(self._costs, **{name: getattr(self._costs, name) * factors[name] for name in COST_SPREADS})
        return {
            part: ms * factors.get(_cause_of(part, setup), 1) * factors[_WHOLE_STEP]
            for part, ms in step_budget(setup, costs, self._tested).items()
        }

    def _log_times(self, setup: Setup, corrections: np.ndarray, parts: Sequence[str]) -> np.ndarray:
        budget = self._budget(setup, corrections)
        return np.log([sum(budget.values()) if part == _WHOLE_STEP else budget[part] for part in parts])

    def _slopes(self, setup: Setup, corrections: np.ndarray, parts: Sequence[str]) -> np.ndarray:
        """By how many percent each part's time moves when each cause moves by one percent."""
        nudged = [self._log_times(setup, corrections + nudge, parts) for nudge in _NUDGE * np.eye(len(_CAUSES))]
        return (np.array(nudged) - self._log_times(setup, corrections, parts)).T / _NUDGE

    def _carried_to(self, setup: Setup) -> np.ndarray:
        """For each cause, the share of its correction that holds on this setup."""
        carried = dict.fromkeys(_CAUSES, 1.0)
        if self._measurements:
            measured = self._measurements[0].setup
            of_the_gpu = set(_CAUSES) - {"routing_evenness"}
            if setup.hardware != measured.hardware:
                carried |= dict.fromkeys(of_the_gpu, step_costs.CARRIED_TO_OTHER_KERNELS)
            elif setup.holding.shard.storage.sizes != measured.holding.shard.storage.sizes:
                # An unknown cause stays: else a slow run would seem to be mended by any other checkpoint.
                of_the_weights = of_the_gpu - {*LINKS, "attention", _CONTEXT, _WHOLE_STEP}
                carried |= dict.fromkeys(of_the_weights, step_costs.CARRIED_TO_OTHER_KERNELS)
        if self._knows_the_context_better(setup):
            carried[_CONTEXT] = 0
        return np.array(list(carried.values()))


def _cause_of(part: str, setup: Setup) -> str:
    return (setup.all_reduce_link or setup.link or "") if part == "comm" else part


def _distance(one: Setup, other: Setup) -> float:
    """In doublings of the sizes in which the measurements of one server can differ."""
    return sum(abs(math.log2(getattr(one, name) / getattr(other, name))) for name in ("tp", "batch", "context"))
