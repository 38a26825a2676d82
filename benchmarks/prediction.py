"""Fits the costs of a decode step to published measurements, and scores the predictions.

    python -m benchmarks.prediction CORPUS

It prints the constants for `vprof/catalog/step_costs.py`, and the tables of `docs/prediction.md`. Each source is scored
with constants that were fitted without it.
"""

import math
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.published import Pair, Published, pairs_of, pure_steps
from vprof.catalog.step_costs import StepCosts
from vprof.predict.calibration import Measurement, Prediction, Predictor
from vprof.predict.demand import demand_of
from vprof.predict.step_time import budget_for

# Where each fit starts, and how loosely it is held there (a standard deviation of the logarithm). A constant on which
# the other sources are silent stays at its start: only one has pipelines, and only one has TCP.
START = {
    "weight_read_share": (0.8, 0.3),
    "cache_read_share": (0.8, 0.3),
    "arithmetic_share": (0.5, 0.5),
    "kernel_us": (4, 0.7),  # as in vprof ops
    "token_us": (10, 0.7),
    "step_us": (200, 0.7),
    "routing_evenness": (1.5, 0.7),
    "stage_share": (0.75, 0.15),  # halfway between an even split and none
    "stage_us": (1000, 0.5),
    "draft_us": (500, 0.5),
    "launch_us": (75, 0.7),
    "nvlink_us": (6, 0.5),
    "nvlink_gb_s": (200, 0.5),
    "pcie_us": (20, 0.5),
    "pcie_gb_s": (15, 0.5),
    "roce_us": (30, 0.3),  # nccl-tests between two Sparks
    "roce_gb_s": (11, 0.3),
    "tcp_us": (250, 0.3),  # from one published run with RDMA and without
    "tcp_gb_s": (2, 0.3),
}
_HOLD = 2  # rows of one source repeat each other's errors, so the starts weigh more than one row each
_OUTLIER = 0.1  # a log error beyond this counts less and less, as some runs had slow kernels
_SECOND_BATCH = 8


def fit(steps: list[Published], pairs: list[Pair]) -> StepCosts:
    """Least squares on the log error of each step, and of the ratio within each pair."""
    start, looseness = np.log([first for first, _ in START.values()]), np.array([held for _, held in START.values()])
    demands = [demand_of(step.setup.holding, step.setup.hardware, step.setup.context) for step in steps]
    measured, place = np.log([step.step_ms for step in steps]), {step: index for index, step in enumerate(steps)}
    before, after = [place[pair.before] for pair in pairs], [place[pair.after] for pair in pairs]
    weights = np.concatenate([_weights(steps), _weights([pair.before for pair in pairs])])

    def costs_at(logs: np.ndarray) -> StepCosts:
        return StepCosts(**dict(zip(START, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        costs = costs_at(logs)
        budgets = (budget_for(step.setup, demand, costs) for step, demand in zip(steps, demands, strict=True))
        errors = np.log([sum(budget.values()) for budget in budgets]) - measured
        errors = np.concatenate([errors, errors[after] - errors[before]])
        softened = np.sign(errors) * np.sqrt(weights * np.log1p((errors / _OUTLIER) ** 2))
        return np.concatenate([softened, _HOLD * (logs - start) / looseness])

    return costs_at(least_squares(residuals, start, xtol=1e-4, ftol=1e-5).x)


def _weights(steps: list[Published]) -> np.ndarray:
    """A source counts by the root of its size."""
    sizes = Counter(step.source for step in steps)
    own = np.array([sizes[step.source] for step in steps])
    return np.sqrt(own.mean() / own)


def costs_without_each_source(steps: list[Published], pairs: list[Pair]) -> dict[str, StepCosts]:
    return {
        source: fit([step for step in steps if step.source != source], [p for p in pairs if p.before.source != source])
        for source in sorted({step.source for step in steps})
    }


def score_pairs(pairs: list[Pair], costs: dict[str, StepCosts]) -> pd.DataFrame:
    """The second of each pair, predicted blind and from the first."""
    rows = []
    for pair in pairs:
        own = costs[pair.before.source]
        blind = Predictor(costs=own).predict(pair.after.setup)
        calibrated = Predictor([_measurement(pair.before)], costs=own).predict(pair.after.setup)
        scores = _scored("blind", blind, pair.after) | _scored("calibrated", calibrated, pair.after)
        rows.append({"change": pair.change, "source": pair.before.source, **scores})
    return pd.DataFrame(rows)


def score_second_batch(pairs: list[Pair], costs: dict[str, StepCosts]) -> pd.DataFrame:
    """MoE models at other batch sizes: from the first of a pair alone, and with its measurement at 8 requests."""
    of_moe = [pair for pair in pairs if pair.change == "concurrency MoE"]
    seconds = {pair.before: pair.after for pair in of_moe if pair.after.setup.batch == _SECOND_BATCH}
    rows = []
    for pair in of_moe:
        if (second := seconds.get(pair.before)) and second != pair.after:
            row = {"source": pair.before.source}
            for name, given in (("one batch", [pair.before]), ("two batches", [pair.before, second])):
                predictor = Predictor([*map(_measurement, given)], costs=costs[pair.before.source])
                row |= _scored(name, predictor.predict(pair.after.setup), pair.after)
            rows.append(row)
    return pd.DataFrame(rows)


def score_steps(steps: list[Published], costs: dict[str, StepCosts]) -> pd.DataFrame:
    """Every step blind, and whether it would be called below what a healthy deployment gives."""
    rows = []
    for step in steps:
        blind = Predictor(costs=costs[step.source]).predict(step.setup)
        mode = "eager" if step.setup.eager else "graphs"
        rows.append({"mode": mode, "source": step.source, **_scored("blind", blind, step)})
    return pd.DataFrame(rows)


def _measurement(step: Published) -> Measurement:
    return Measurement(step.setup, step.step_ms)


def _scored(name: str, predicted: Prediction, truth: Published) -> dict[str, float]:
    return {
        name: 100 * abs(predicted.step_ms / truth.step_ms - 1),
        f"{name} in range": predicted.low_ms <= truth.step_ms <= predicted.high_ms,
    }


def table(scores: pd.DataFrame, by: str | None = None) -> str:
    """Errors in percent, as median / 90th percentile, and the share inside the ranges."""
    columns = [name for name in scores if name not in ("change", "source", "mode")]
    groups = [*(scores.groupby(by) if by else ()), ("all", scores)]
    lines = [[by or "", "count", "sources", *columns], ["---"] * (3 + len(columns))]
    for name, rows in groups:
        cells = [
            f"{rows[column].mean():.0%}"
            if column.endswith("in range")
            else f"{rows[column].median():.1f} / {rows[column].quantile(0.9):.0f}"
            for column in columns
        ]
        lines.append([name, str(len(rows)), str(rows["source"].nunique()), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rounded(costs: StepCosts) -> StepCosts:
    """To three significant digits."""
    return replace(costs, **{name: round(x, 2 - math.floor(math.log10(x))) for name, x in asdict(costs).items()})


def main(corpus: Path) -> None:
    pairs = pairs_of(corpus)
    steps = pure_steps(corpus, pairs)
    folds = costs_without_each_source(steps, pairs)
    print(f"Fitted on {len(steps)} steps and {len(pairs)} pairs, with the least and most over the sources left out:")
    for name, value in asdict(rounded(fit(steps, pairs))).items():
        others = [getattr(rounded(costs), name) for costs in folds.values()]
        print(f"    {name}={value:g},  # {min(others):g} to {max(others):g}")
    scores = score_pairs(pairs, folds)
    tables = [table(scores, "change"), table(scores, "source"), table(score_second_batch(pairs, folds))]
    print("", *tables, table(score_steps(steps, folds), "mode"), sep="\n\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
