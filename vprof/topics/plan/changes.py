"""A change that the user wants to try: reading it, and making it to a setup."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vprof.catalog import step_costs
from vprof.catalog.dtypes import chosen_dtype, chosen_kv_dtype, is_auto
from vprof.catalog.gpus import find_gpu
from vprof.deployment import LINKS, Deployment, Origin
from vprof.errors import VprofError
from vprof.model.hardware import hardware_of
from vprof.phrases import counted, listed
from vprof.predict.setup import NETWORKS, Setup
from vprof.readers.model import find_config, read_model
from vprof.readers.source import Source
from vprof.tables.model import Model
from vprof.topics.plan.result import Change

MOST_CHANGES = 1000
# The least and the most of each whole number.
_SIZES = {
    "tp": (1, 1024),
    "pp": (1, 1024),
    "nodes": (1, 1024),
    "batch": (1, 100_000),
    "context": (1, 100_000_000),
    "draft_tokens": (0, 1000),
}
_KEYS = (*_SIZES, "link", "gpu", "weights", "kv_dtype", "acceptance", "eager", "model")
# For these, None or "auto" means the default, whatever the run had. For the others it means no change.
_HAVE_A_DEFAULT = ("weights", "kv_dtype")
_SWITCH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def parse_change(text: str) -> Change:
    """The value of one --try."""
    change: Change = {}
    for item in text.split(","):
        key, equals, value = (word.strip() for word in item.partition("="))
        key = key.lstrip("-").replace("-", "_").lower()
        if not (equals and value):
            raise VprofError(f"--try takes KEY=VALUE[,KEY=VALUE], such as tp=2,nodes=2, not {text:.80}.")
        if key in change:
            raise VprofError(f"--try {text:.80} gives {key} twice. To try both, repeat --try.")
        change[key] = value
    return change


def checked_change(given: object) -> Change:
    """With each value as JSON would hold it."""
    if not isinstance(given, Mapping):
        raise VprofError(f'A change is a dict, such as {{"tp": 2, "nodes": 2}}, not {given!r:.60}.')
    change: Change = {}
    for key, value in given.items():
        if key == "ep":
            raise VprofError("Expert parallelism is not predicted. Measure it, and compare the runs with vprof diff.")
        if key not in _KEYS:
            raise VprofError(f"--try takes the keys {listed(_KEYS)}, not {key!s:.60}.")
        if value not in (None, ""):
            change[key] = _checked_value(key, value)
        elif key in _HAVE_A_DEFAULT:
            change[key] = "auto"
    return change


def _checked_value(key: str, value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value).strip()

    def refusal(wanted: str) -> VprofError:
        return VprofError(f"--try {key} takes {wanted}, not {text:.60}.")

    if key in _SIZES:
        least, most = _SIZES[key]
        if not (least <= (number := _number(value)) <= most and number % 1 == 0):
            raise refusal(f"a whole number from {least} to {most:,}")
        return int(number)
    if key == "acceptance":
        if not 1 <= (number := _number(value)) <= _SIZES["draft_tokens"][1]:
            raise refusal("the tokens that a step gives a request, from 1 up")
        return number
    if key == "eager":
        if text.lower() not in _SWITCH:
            raise refusal("true or false")
        return _SWITCH[text.lower()]
    if key == "link":
        if text.lower() not in LINKS:
            raise refusal(f"{', '.join(LINKS[:-1])} or {LINKS[-1]}")
        return text.lower()
    if key == "gpu":
        try:
            find_gpu(text)
        except VprofError as error:
            # The catalog's advice is about the options that describe the run.
            cause = str(error).partition(" Pass the figure")[0].replace("--gpu ", "gpu=")
            raise VprofError(f"--try gpu: {cause}") from None
    if key == "weights" and not is_auto(text):
        chosen_dtype(text)
    if key == "kv_dtype":
        chosen_kv_dtype(text)
    return text


def _number(value: object) -> float:
    try:
        return float(value) if isinstance(value, str | numbers.Real) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def changed(setup: Setup, change: Change) -> Setup:
    """What the change does not name stays as it is, unless it has to follow: a second Spark is a second node."""
    after = _with_the_model(setup, change)
    if "gpu" in change:
        after = replace(after, hardware=hardware_of(Deployment(gpu=find_gpu(change["gpu"]).name)) or after.hardware)
    after = replace(after, **{key: change[key] for key in ("batch", "context", "eager") if key in change})
    return _with_the_drafts(_with_the_gpus(setup, after, change), change)


def _with_the_model(setup: Setup, change: Change) -> Setup:
    if "model" in change:
        setup = setup.holding_with(model=_read(change["model"]))
    if "model" in change or "weights" in change:
        weights = None if is_auto(change.get("weights", "auto")) else change["weights"]
        setup = setup.holding_with(weights=weights, weights_from=weights and Origin.FLAG, quantization=None)
    return setup.holding_with(kv_dtype=change["kv_dtype"]) if "kv_dtype" in change else setup


def _read(name: str) -> Model:
    path = os.path.expanduser(name)  # noqa: PTH111 - Path's methods raise for some names
    source = Source.at(path) if os.path.isfile(path) else find_config(name)  # noqa: PTH113
    if source is None:
        raise VprofError(f"--try model takes a model's folder or its config.json, and there is none at {name:.200}.")
    return read_model(source)


def _with_the_gpus(before: Setup, after: Setup, change: Change) -> Setup:
    if not change.keys() & {"tp", "pp", "nodes", "link", "gpu"}:
        return after
    tp, pp, nodes = change.get("tp", after.tp), change.get("pp", after.pp), change.get("nodes")
    if nodes and "tp" not in change and "pp" not in change:
        tp = max(tp * nodes // before.nodes, 1)  # more machines of the same kind
    holding = after.holding
    after = replace(after.holding_with(tp=tp, ep=tp * holding.dp if holding.ep > 1 else 1), pp=pp)

    same_gpus = after.hardware == before.hardware
    if nodes is None and same_gpus and before.nodes > 1 and change.get("link", "roce") in NETWORKS:
        nodes = math.ceil(after.gpus * before.nodes / before.gpus)
    after = after.placed(nodes, change.get("link"))
    # TCP stays TCP with more nodes, and PCIe stays PCIe with more GPUs.
    same_reach = (after.nodes > 1) == (before.nodes > 1) and (same_gpus or after.nodes > 1)
    if "link" not in change and same_reach and before.link and after.link:
        after = replace(after, link=before.link)

    if wrong := replace(after, nodes=change.get("nodes", after.nodes)).why_impossible:
        raise VprofError(f"--try asks for TP {tp} x PP {pp}, but {wrong}.")
    if after.gpus % change.get("nodes", 1):
        raise VprofError(f"--try asks for {after.gpus} GPUs, which cannot be dealt evenly among {after.nodes} nodes.")
    return after


def _with_the_drafts(setup: Setup, change: Change) -> Setup:
    acceptance, drafts = change.get("acceptance"), change.get("draft_tokens", setup.draft_tokens)
    if acceptance and not drafts and "draft_tokens" not in change:
        drafts = math.ceil(acceptance) - 1
    if acceptance and acceptance > 1 + drafts:
        raise VprofError(
            f"With {counted(drafts, 'draft token')} a step gives at most {1 + drafts}, so the acceptance cannot be "
            f"{acceptance:g}. Give draft_tokens too, as in --try draft_tokens={math.ceil(acceptance)},"
            f"acceptance={acceptance:g}."
        )
    if not acceptance:
        acceptance = setup.acceptance if drafts == setup.draft_tokens else _stated_acceptance(setup, drafts)
    return replace(setup, draft_tokens=drafts, acceptance=acceptance)


def _stated_acceptance(setup: Setup, drafts: int) -> float:
    """Each draft has the same chance, once those before it were accepted: the run's own chance, where it has one."""

    def tokens_a_step(chance: float, drafts: int) -> float:
        return sum(chance**position for position in range(1 + drafts))

    if setup.draft_tokens and (measured := setup.acceptance):
        chances = (percent / 100 for percent in range(101))
        chance = min(chances, key=lambda chance: abs(tokens_a_step(chance, setup.draft_tokens) - measured))
    elif setup.holding.model.has_draft_layers:
        chance = step_costs.DRAFT_CHANCE_WITH_DRAFT_LAYER
    else:
        chance = step_costs.DRAFT_CHANCE_OTHERWISE
    return round(tokens_a_step(chance, drafts), 1)
