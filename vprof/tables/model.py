"""A model, as its config.json and the headers of its safetensors files describe it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from vprof.errors import VprofError

TENSORS = {
    "name": "object",  # as in the checkpoint, but a layer's experts are summed under "experts.0"
    "dtype": "object",  # as safetensors spells it: "BF16", "F8_E4M3", "U8"
    "bytes": "int64",
}
# In a tensor's name.
LAYER_NUMBER = re.compile(r"\.(\d{1,4})\.")
EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")

# What model families call the same field, the usual name first.
HIDDEN_SIZE = ("hidden_size", "n_embd", "d_model")
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
VOCAB_SIZE = ("vocab_size", "padded_vocab_size")
EXPERTS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")

MOST_LAYERS = 512
LARGEST_SIZE = 10**8
_TEXT_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")


class BadSize(VprofError):
    """The config is wrong, rather than incomplete or of a kind that vprof does not cover."""


def tensor_frame(rows: Iterable[tuple[str, str, int]] = ()) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(TENSORS)).astype(TENSORS)


def text_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's fields, which a multimodal config nests. A null field is a missing one."""
    fields = {key: value for key, value in config.items() if value is not None}
    for key in _TEXT_MODEL:
        if isinstance(inner := fields.pop(key, None), dict):
            fields |= {key: value for key, value in inner.items() if value is not None}
    return fields


@dataclass(frozen=True)
class Config:
    """Checked access to a config's fields. Each method takes the names that a field goes by."""

    label: str
    fields: Mapping[str, Any]
    layer: int = 0  # the entry to take from a field that lists a value for each layer

    def error(self, cause: str) -> VprofError:
        return VprofError(f"{self.label}: {cause}")

    def at(self, layer: int) -> "Config":
        overrides = self.within("per_layer_config")
        own = overrides.within(f"{layer}", f"{layer:02}", f"{layer:03}").fields
        return Config(self.label, {**self.fields, **own} if own else self.fields, layer)

    def within(self, *names: str) -> "Config":
        inner = self.get(*names)
        return Config(self.label, inner if isinstance(inner, dict) else {}, self.layer)

    def get(self, *names: str) -> Any:
        return next((self.fields[name] for name in names if self.fields.get(name) is not None), None)

    def items(self, *names: str) -> list[Any]:
        value = self.get(*names)
        return value if isinstance(value, list) else []

    def lists_layer(self, name: str, first: int = 0) -> bool:
        """Whether a list of layer numbers, or a text such as "3,4,5", holds this layer's."""
        value = self.get(name)
        if isinstance(value, str):
            return str(self.layer + first) in (word.strip() for word in value[: 8 * MOST_LAYERS].split(","))
        return self.layer + first in self.items(name)[:MOST_LAYERS]

    def of_layer(self, *names: str) -> Any:
        value = self.get(*names)
        if not isinstance(value, list):
            return value
        if self.layer >= len(value):
            raise self.error(f"{self._name(names)} lists {len(value)} layers, fewer than the model has.")
        return value[self.layer]

    def size(self, *names: str) -> int | None:
        """None where the field is missing, or is 0 or -1, which is how configs switch a feature off."""
        value = self.of_layer(*names)
        if value is None or value in (0, -1):
            return None
        if not isinstance(value, int | float) or not 1 <= value <= LARGEST_SIZE or value % 1:
            wanted = f"a whole number from 1 to {LARGEST_SIZE:,}"
            raise BadSize(f"{self.label}: {self._name(names)} must be {wanted}, not {value!r:.40}.")
        return int(value)

    def need(self, *names: str) -> int:
        if size := self.size(*names):
            return size
        raise self.missing(names[0])

    def missing(self, what: str) -> VprofError:
        return self.error(
            f"the ceiling needs {what}, which this config does not give. "
            "Complete a copy of the file from the model's card, or from its class's defaults in transformers."
        )

    def _name(self, names: tuple[str, ...]) -> str:
        return next(name for name in names if self.fields.get(name) is not None)


@dataclass(frozen=True, eq=False)
class LoadedWeights:
    """What one rank of each pipeline stage held."""

    sizes: Mapping[str, int]  # bytes, by vLLM's name for the weight
    tp: int
    expert_ways: int  # ranks that a layer's experts were split among
    widest_bits: int  # of the type that the model computes in


@dataclass(frozen=True, eq=False)
class Model:
    label: str  # the file, for messages
    config_json: str  # with hf_quant_config.json's settings merged into "quantization_config"
    tensors: pd.DataFrame = field(default_factory=tensor_frame)  # empty unless every shard was read
    unread_shards: str | None = None  # why safetensors files that the folder has, or should have, were not used
    loaded: LoadedWeights | None = None

    @cached_property
    def config(self) -> Config:
        return Config(self.label, text_fields(json.loads(self.config_json)))

    @property
    def hidden_size(self) -> int | None:
        return self.config.size(*HIDDEN_SIZE)

    @property
    def layers(self) -> int | None:
        layers = self.config.size(*LAYERS) or len(self.config.items("layers_block_type")) or None
        if layers and layers > MOST_LAYERS:
            raise self.config.error(f"{layers:,} layers is over the limit of {MOST_LAYERS}.")
        return layers

    @property
    def vocab_size(self) -> int | None:
        return self.config.size(*VOCAB_SIZE)

    @property
    def experts(self) -> int | None:
        """Routed experts in an MoE layer; None for a dense model."""
        experts = self.config.size(*EXPERTS)
        return experts if experts and experts > 1 else None

    @property
    def has_draft_layers(self) -> bool:
        return bool(self.config.size(*_DRAFT_LAYERS))

    @property
    def activation_bytes(self) -> int:
        """vLLM computes in 16 bits whatever the checkpoint holds, FP32 included, unless --dtype says otherwise."""
        return 2
