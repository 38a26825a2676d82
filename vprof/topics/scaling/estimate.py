"""The speed-up at twice the largest TP size that was measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from vprof import thresholds
from vprof.errors import VprofError
from vprof.model.hardware import hardware_of
from vprof.predict.calibration import Predictor
from vprof.predict.links import tested_link
from vprof.predict.setup import setup_of
from vprof.run.loaded import LoadedRun
from vprof.topics.plan.changes import changed
from vprof.topics.plan.measured import Evidence, evidence_of


@dataclass(frozen=True)
class Estimate:
    tp: int
    speedup: float
    low: float
    high: float
    basis: Literal["plan", "trend"]  # the formula of `vprof plan`, or without a config the runs' trend alone
    link: str | None = None  # that the plan takes so many GPUs to have


def next_size(loaded: Sequence[LoadedRun], runs: pd.DataFrame, of_decoding: bool) -> Estimate | None:
    """`runs` has the TP size and the speed-up of each run, the smallest first."""
    planned = _by_the_plan(loaded, runs) if of_decoding else None
    return planned or (_by_the_trend(runs) if len(runs) >= thresholds.FEWEST_SIZES_TO_ESTIMATE else None)


def _by_the_plan(loaded: Sequence[LoadedRun], runs: pd.DataFrame) -> Estimate | None:
    """Calibrated on all the sizes, and so on what more GPUs have cost in communication so far."""
    evidence = [_evidence(run, int(tp), loaded) for run, tp in zip(loaded, runs["tp"], strict=True)]
    if not all(each and each.step_ms and not each.setup.eager for each in evidence):
        return None
    largest, *others = [each for each in reversed(evidence) if each]
    doubled = changed(largest.setup, {"tp": 2 * largest.setup.tp})
    if not doubled.holding.has_valid_tp:
        return None
    tested = tested_link([link for run in loaded for link in run.documents.links], largest.setup)
    measurements = [each.measurements[0] for each in (largest, *others)]
    predicted = Predictor(measurements, tested, largest.assumed_context).predict(doubled)
    first_step_ms = measurements[0].step_ms * runs["speedup"].iloc[-1]
    speedups = (float(first_step_ms / ms) for ms in (predicted.step_ms, predicted.high_ms, predicted.low_ms))
    return Estimate(doubled.tp, next(speedups), next(speedups), next(speedups), "plan", doubled.link)


def _evidence(run: LoadedRun, tp: int, all_runs: Sequence[LoadedRun]) -> Evidence | None:
    """One run's config serves them all."""
    model, hardware = next((each.model for each in all_runs if each.model), None), hardware_of(run.deployment)
    if not (model and hardware) or run.disagreements:
        return None
    try:
        return evidence_of(run, setup_of(model, replace(run.deployment, tp=tp), hardware))
    except VprofError:  # a config that vprof cannot lay out
        return None


def _by_the_trend(runs: pd.DataFrame) -> Estimate | None:
    """The formula's terms, with unknown sizes: a part that splits, a part that does not, and communication.

    That may grow with each doubling or not. A few sizes cannot settle which, so the fits that need no negative
    part give a range.
    """
    ratio = np.append(runs["tp"], 2 * runs["tp"].iloc[-1]) / runs["tp"].iloc[0]
    terms, time = (
        np.column_stack([1 / ratio, np.ones(len(ratio)), np.log2(ratio), ratio * runs["tp"].iloc[0] > 1]),
        1 / runs["speedup"].to_numpy(),
    )
    guesses = []
    for chosen in ([0, 1, 2], [0, 1, 3], [0, 1], [0, 2]):
        weights = np.linalg.lstsq(terms[:-1, chosen], time, rcond=None)[0]
        fitted = terms[:, chosen] @ weights
        if (weights >= -1e-9).all():
            guesses.append(float(fitted[-2] / fitted[-1] / time[-1]))
    return (
        Estimate(2 * int(runs["tp"].iloc[-1]), float(np.median(guesses)), min(guesses), max(guesses), "trend")
        if guesses
        else None
    )
