"""HOST.json: what a capture knows beyond its events. docs/capture/description.md gives the format."""

import itertools
import json
from pathlib import Path
from typing import Any

from vprof.record.signals import Signals
from vprof.redact import without_secrets

FORMAT = 1
_SIZES = ("tp", "pp", "dp", "ep")

Counts = list[list[int]]  # by layer and expert


def write_description(path: Path, signals: Signals, measured: dict[str, Any]) -> None:
    """`measured` is what belongs to this window alone."""
    workers = sorted(signals.workers(), key=lambda worker: worker["rank"])
    first = workers[0] if workers else {}
    # The ranks of one stage hold like shares under the same names, and other stages hold other layers.
    weights = {weight["name"]: weight for worker in reversed(workers) for weight in worker.get("weights", ())}
    description = {
        "vprof_capture": FORMAT,
        "host": path.stem,
        "version": first.get("version"),
        # Each replica of a dense model counts only itself and those before it.
        "settings": first.get("settings", {}) | {size: max(w[size] for w in workers) for size in _SIZES if workers},
        "workers": [{"rank": worker["rank"], **worker.get("device", {})} for worker in workers],
        "config": first.get("config"),
        "weights": list(weights.values()),
        **measured,
    }
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(without_secrets(description)) + "\n")
    draft.replace(path)


def expert_counts(signals: Signals, before: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Of all the engines on this node, less what had been counted `before`."""
    tallies = signals.read_all("experts-")
    if not tallies:
        return None
    total: Counts = []
    for sign, tally in [*((1, tally) for tally in tallies), *([(-1, before)] if before else [])]:
        total = [
            [own + sign * other for own, other in itertools.zip_longest(so_far, layer, fillvalue=0)]
            for so_far, layer in itertools.zip_longest(total, tally["counts"], fillvalue=())
        ]
    return {"top_k": tallies[0]["top_k"], "counts": total} if any(map(any, total)) else None
