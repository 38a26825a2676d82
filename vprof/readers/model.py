"""A model's config.json, with the quantisation settings and safetensors headers that lie beside it."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vprof.catalog.model_names import SNAPSHOT
from vprof.errors import VprofError
from vprof.readers.safetensors import read_json_object, read_tensors
from vprof.readers.source import Source
from vprof.tables.model import EXPERTS, HIDDEN_SIZE, LAYERS, VOCAB_SIZE, Config, Model, text_fields

_GENERATES_TEXT = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")
_OPENS_AS_CONFIG = re.compile(r'\{[^{}]{0,4000}"architectures"\s*:\s*\[')
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
# ModelOpt, and early GPTQ tools, keep their settings in a file of their own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


def looks_like_model_config(head: str) -> bool:
    head = head.lstrip("\ufeff \t\r\n")
    if not head.startswith("{"):
        return False
    try:
        fields = text_fields(json.loads(head))
    except (ValueError, RecursionError):
        # Longer than the head, or damaged, which reading it will report.
        return bool(_OPENS_AS_CONFIG.match(head) and _GENERATES_TEXT.search(head))
    sized = all(any(name in fields for name in names) for names in (HIDDEN_SIZE, LAYERS, VOCAB_SIZE))
    return sized or bool(_GENERATES_TEXT.search(str(fields.get("architectures"))))


def read_model(source: Source) -> Model:
    config = read_json_object(source)
    for name, method in _SIDE_FILES.items():
        if source.path.with_name(name).is_file():
            side = read_json_object(Source.at(source.path.with_name(name)))
            own = Config(source.label, text_fields(config)).within("quantization_config")
            config["quantization_config"] = side_file_settings(side, method) | dict(own.fields)
    model = Model(source.label, json.dumps(config))
    layers = checked_layers(model)
    try:
        return replace(model, tensors=read_tensors(source.path.parent, layers or 0))
    except VprofError as error:
        return replace(model, unread_shards=str(error))


def side_file_settings(side: Mapping[str, Any], method: str) -> dict[str, Any]:
    """As they would stand in a config's quantization_config."""
    return {"quant_method": method, **(Config("", side).within("quantization").fields or side)}


def checked_layers(model: Model) -> int | None:
    """Other analyses use these sizes, so an absurd one is refused here and not in the middle of theirs."""
    for names in (HIDDEN_SIZE, VOCAB_SIZE, EXPERTS):
        model.config.size(*names)
    return model.layers


def with_overrides(model: Model, overrides: Mapping[str, Any]) -> Model:
    """As vLLM's --hf-overrides changes it. The same object if that leaves its sizes as they are, or makes no sense."""
    config = json.loads(model.config_json)
    for name, value in overrides.items():
        nested = name.endswith("_config") and isinstance(config.get(name), dict) and isinstance(value, dict)
        if not name.startswith(("rope_", "max_")):
            config[name] = config[name] | value if nested else value
    if not overrides or json.dumps(config) == json.dumps(json.loads(model.config_json)):
        return model
    # The checkpoint's tensors are no longer those that were loaded.
    changed = Model(model.label, json.dumps(config))
    try:
        checked_layers(changed)
    except VprofError:
        return model
    return changed


def find_config(name: str, revision: str | None = None) -> Source | None:
    """The config of the model that a server was given by this name: in that folder, or in the Hugging Face cache."""
    path = os.path.expanduser(Path(name, "config.json"))  # noqa: PTH111 - Path's methods raise for some names
    if os.path.isfile(path):  # noqa: PTH113
        return Source.at(path)
    # A container has the cache in a place of its own.
    if snapshot := SNAPSHOT.search(name):
        return cached_config(snapshot["repo"].replace("--", "/"), snapshot["revision"])
    return cached_config(name, revision)


def cached_config(hub_id: str, revision: str | None = None) -> Source | None:
    """Only the local cache is looked at."""
    if not _HUB_ID.fullmatch(hub_id) or not _HUB_ID.fullmatch(revision or "main"):
        return None
    # The lookup takes a third of a second to import, which a machine with no cache is spared.
    from huggingface_hub import constants

    if not os.path.isdir(constants.HF_HUB_CACHE):  # noqa: PTH112
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Source.at(path) if isinstance(path, str) else None
