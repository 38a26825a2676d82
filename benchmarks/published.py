"""The corpus's published measurements of vLLM, as setups that can be predicted."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from vprof.deployment import Deployment
from vprof.model.hardware import hardware_of
from vprof.predict.setup import Setup, setup_of
from vprof.readers.model import read_model
from vprof.readers.source import Source
from vprof.tables.model import Model

_MOST_REQUESTS = 32  # with more, the median gap between tokens may hold other requests' prompts
_LONGEST_PROMPT = 2048


@dataclass(frozen=True)
class Published:
    source: str
    setup: Setup
    step_ms: float


@dataclass(frozen=True)
class Pair:
    change: str
    before: Published
    after: Published


def pairs_of(corpus: Path) -> list[Pair]:
    pairs = []
    for row in _rows(corpus / "rates/pairs.csv"):
        after = {name.removeprefix("to_"): value for name, value in row.items() if name.startswith("to_")}
        pairs.append(
            Pair(row["change"], _published(corpus, row), _published(corpus, after | {"source": row["source"]}))
        )
    return pairs


def pure_steps(corpus: Path, pairs: list[Pair]) -> list[Published]:
    """Every measurement in which the figure is a decode step: those in pairs, and the others of measured.csv."""
    paired = dict.fromkeys(side for pair in pairs for side in (pair.before, pair.after))
    in_pairs = {(side.source, side.setup.batch, round(side.step_ms, 1)) for side in paired}
    others = []
    for row in _rows(corpus / "rates/measured.csv"):
        has_a_clean_gap = row["itl_median_ms"] and row["concurrency"] <= _MOST_REQUESTS
        if (has_a_clean_gap and row["input_len"] <= _LONGEST_PROMPT) or row["load"] == "offline":
            keywords = {
                "batch": round(row["concurrency"]),
                "context": row["input_len"] + row["output_len"] // 2,
                # The other rows have their own checkpoint's config, or one of the same types.
                "weights": row["weights"] if row["config_is"] == "sibling" and "+" not in row["weights"] else None,
                "draft_tokens": row["spec_tokens"],
                "acceptance": row["acceptance_length"],
                "step_ms": row["itl_median_ms"] or row["tpot_ms"],
            }
            found = _published(corpus, row | keywords)
            if row["eager"] or (found.source, found.setup.batch, round(found.step_ms, 1)) not in in_pairs:
                others.append(replace(found, setup=replace(found.setup, eager=bool(row["eager"]))))
    return [*paired, *others]


def _rows(path: Path) -> list[dict]:
    frame = pd.read_csv(path).astype(object)
    return frame.where(frame.notna(), None).to_dict("records")


@functools.cache
def _model(folder: Path) -> Model:
    return read_model(Source.at(folder / "config.json"))


def _published(corpus: Path, row: dict) -> Published:
    names = ("gpu", "tp", "pp", "nodes", "link", "batch", "context", "weights", "kv_dtype", "draft_tokens")
    deployment = Deployment(**{name: row[name] for name in names}, acceptance_length=row["acceptance"])
    setup = setup_of(_model(corpus / "models" / row["model"]), deployment, hardware_of(deployment))
    return Published(row["source"], setup, row["step_ms"])
