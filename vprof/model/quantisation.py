"""Which data type each matrix is stored in, from the quantisation settings of the common tools."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vprof.catalog.dtypes import BF16, FP8, FP16, MXFP4, MXFP8, NVFP4, Dtype, find_dtype, integers
from vprof.errors import VprofError
from vprof.model.architecture import lay_out
from vprof.model.layout import Part, Weight
from vprof.tables.model import EXPERT_NUMBER, Config, Model

MOST_PATTERNS = 20_000
LONGEST_PATTERN = 1000
_PATTERNS_AT_ONCE = 200
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.")
_LEFT_OUT = (
    "ignore",
    "exclude_modules",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "exclude",
)


def plain_dtype(config: Config) -> Dtype:
    """That of what is not quantised. vLLM loads an FP32 checkpoint in 16 bits."""
    return FP16 if find_dtype(config.get("dtype", "torch_dtype")) == FP16 else BF16


def is_quantised(config: Config) -> bool:
    return bool(_settings(config).fields)


def quantisation_block(config: Config) -> int | None:
    """The side of the square blocks that share a scale, in an FP8 checkpoint that has such."""
    sides = _settings(config).items("weight_block_size")
    return sides[0] if sides and type(sides[0]) is int and sides[0] > 1 else None


def configured_kv_name(config: Config) -> str | None:
    """The KV cache's type, where the checkpoint asks for one."""
    settings = _settings(config)
    scheme = settings.within("kv_cache_scheme")
    if bits := scheme.size("num_bits"):
        return f"{'int' if scheme.get('type') == 'int' else 'fp'}{bits}"
    name = settings.get("kv_cache_quant_algo", "kv_cache_scheme")
    return name if isinstance(name, str) and name.lower() not in ("", "none") else None


@lru_cache(maxsize=32)
def matrix_dtypes(model: Model, chosen: Dtype | None) -> list[Dtype]:
    """A chosen type replaces the config's, but what the config leaves unquantised stays so.

    Looking up every matrix in the settings is slow. Callers share the list, so none may change it.
    """
    config, weights = model.config, lay_out(model).weights
    plain, settings = plain_dtype(config), _settings(config)
    if chosen and chosen.bits >= plain.bits:
        return [chosen] * len(weights)
    modules = _modules_of(model)
    in_layers = np.array([weight.layer is not None or settings.get("lm_head") is True for weight in weights])
    dtypes = np.full(len(weights), plain, dtype=object)
    try:
        rules, left_out = _rules(settings), modules.matching(_left_out(settings))
        for dtype, targets in rules:
            quantised = (in_layers if targets is None else modules.matching(targets)) & ~left_out
            if chosen and chosen != dtype:
                # Few checkpoints quantise the output head, so one of another type is taken not to.
                quantised &= np.array([weight.part != Part.HEAD for weight in weights])
            dtypes[quantised] = chosen or dtype
    except VprofError:
        if not chosen:
            raise
    if settings.get("quant_method") == "fp8" and settings.get("quantized_layers"):
        # An FP8 checkpoint of which ModelOpt converted a part: what it passed over is still FP8.
        dtypes[in_layers & (dtypes == plain)] = chosen or FP8
    # A matrix with no name escapes every exclusion, so it does not show that the settings were understood.
    named = np.array([weight.quantisable and bool(weight.names) for weight in weights])
    if (dtypes[named] == plain).all():
        if chosen:
            dtypes[in_layers] = chosen
        elif rules:
            raise _ask(settings, "its quantisation settings name no module that vprof knows")
    if config.get("expert_dtype") == "fp4" and not chosen:
        dtypes[np.array([weight.part == Part.EXPERTS for weight in weights]) & (dtypes == FP8)] = MXFP4
    return [dtype if weight.quantisable else plain for weight, dtype in zip(weights, dtypes, strict=True)]


def _settings(config: Config) -> Config:
    return config.within("quantization_config", "compression_config")


def _left_out(settings: Config) -> list[object]:
    skipped = [f"re:{key[2:]}" for key in settings.within("dynamic").fields if key.startswith("-:")]
    return [*skipped, *(pattern for name in _LEFT_OUT for pattern in settings.items(name))]


def _rules(settings: Config) -> list[tuple[Dtype, list[object] | None]]:
    """Data types, each with the modules that it applies to (None: every layer's). A later rule outranks an earlier."""
    if not settings.fields:
        return []
    if (layers := settings.within("quantized_layers")).fields:
        by_dtype: dict[Dtype, list[object]] = {}
        for name in layers.fields:
            by_dtype.setdefault(_dtype(layers.within(name)), []).append(name)
        return list(by_dtype.items())
    if (groups := settings.within("config_groups")).fields:
        rules = [
            (_dtype(group.within("weights")), None if "Linear" in targets or not targets else targets)
            for group in map(groups.within, groups.fields)
            for targets in [group.items("targets")]
            if group.get("weights")
        ]
        return sorted(rules, key=lambda rule: rule[1] is not None)
    return [(_dtype(settings), None)]


def _dtype(settings: Config) -> Dtype:
    method, group = settings.get("quant_algo", "quant_method"), settings.size("group_size", "q_group_size")
    bits = settings.size("num_bits", "bits", "w_bit")
    if bits and settings.get("type") == "float":
        return (MXFP4 if group == 32 else NVFP4) if bits == 4 else MXFP8 if group == 32 else FP8
    if bits:
        return integers(bits, group, zero_points=settings.get("symmetric") is not True)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return integers(4 if settings.get("load_in_4bit") else 8, None, zero_points=False)
    if dtype := find_dtype(method):
        return dtype
    raise _ask(settings, f"the quantisation {method!r:.60} is new to vprof")


def _ask(settings: Config, cause: str) -> VprofError:
    return settings.error(f"{cause}. Give the model's folder with its safetensors files, or pass --weights DTYPE.")


class _Modules:
    """Matches the settings' names, wildcards and regular expressions against every spelling of each matrix."""

    def __init__(self, settings: Config, weights: Sequence[Weight]) -> None:
        self._settings, self._weights = settings, weights
        self._found: dict[frozenset[str], np.ndarray] = {}

    def matching(self, patterns: Iterable[object]) -> np.ndarray:
        """Callers share the result, so none may change it."""
        texts = frozenset(map(str, patterns))
        if texts not in self._found:
            self._found[texts] = self._search(sorted(set(map(_expression, texts))))
        return self._found[texts]

    def _search(self, expressions: list[str]) -> np.ndarray:
        found = np.zeros(len(self._weights), dtype=bool)
        if len(expressions) > MOST_PATTERNS or any(len(each) > LONGEST_PATTERN for each in expressions):
            limit = f"{MOST_PATTERNS:,} patterns of {LONGEST_PATTERN:,} characters"
            raise _ask(self._settings, f"its quantisation lists are over the limit of {limit}")
        if not expressions:
            return found
        owners, column = self._spellings
        for start in range(0, len(expressions), _PATTERNS_AT_ONCE):
            try:
                # Arrow's engine takes linear time whatever the expression.
                hits = pc.match_substring_regex(column, "|".join(expressions[start : start + _PATTERNS_AT_ONCE]))
            except (pa.ArrowInvalid, UnicodeError):
                raise _ask(self._settings, "a pattern in its quantisation settings is beyond vprof") from None
            found[owners[hits.to_numpy(zero_copy_only=False)]] = True
        return found

    @cached_property
    def _spellings(self) -> tuple[np.ndarray, pa.Array]:
        """Every full name that a matrix may have, and beside each the index of that matrix."""
        names: list[str] = []
        counts = []
        for weight in self._weights:
            in_layer = [f"{root}layers.{weight.layer}." for root in _ROOTS]
            prefixes = ["", "language_model."] if weight.layer is None else in_layer
            names += [prefix + name for prefix in prefixes for name in weight.names]
            counts.append(len(prefixes) * len(weight.names))
        return np.repeat(np.arange(len(counts)), counts), pa.array(names)


@lru_cache(maxsize=32)
def _modules_of(model: Model) -> _Modules:
    """A plan tries several types on one model, and its settings match the same matrices for each."""
    return _Modules(_settings(model.config), lay_out(model).weights)


def _expression(pattern: str) -> str:
    if pattern.startswith("re:"):
        return f"^(?:{pattern[3:]})"
    words = EXPERT_NUMBER.sub("0", pattern).strip(".").split("*")
    return rf"(?:^|\.){'.*'.join(map(re.escape, words))}(?:$|\.)"
