"""The sizes of a checkpoint's tensors, from the headers of its safetensors files. The weights are never read."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from vprof.errors import VprofError
from vprof.readers.source import Source
from vprof.tables.model import EXPERT_NUMBER, LAYER_NUMBER, tensor_frame

LARGEST_JSON = 64 << 20
_LARGEST_TENSOR = 1 << 40
_INDEX = "model.safetensors.index.json"
_SHARD_COUNT = re.compile(r"-of-(\d{1,6})\.safetensors$")


class _Entry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]


def read_json_object(source: Source) -> dict[str, Any]:
    # Not msgspec: real configs hold Infinity, which Python writes and strict JSON forbids.
    try:
        value = json.loads(source.read_text(LARGEST_JSON, "a model's JSON file"))
    except (ValueError, RecursionError) as error:
        raise source.error(f"is not valid JSON ({error}). Download it again.") from None
    if not isinstance(value, dict):
        raise source.error("is not a JSON object. Download it again.")
    return value


def read_tensors(folder: Path, layers: int) -> pd.DataFrame:
    """Empty where the folder has no checkpoint. Part of one is an error, as its sum would be too small."""
    sizes: Counter[tuple[str, str]] = Counter()
    for name in _shards(folder):
        for tensor, entry in _header(Source(folder / name, name)).items():
            start, end = entry.data_offsets
            sizes[EXPERT_NUMBER.sub("0", tensor), entry.dtype] += end - start
    numbers = {int(match[1]) for name, _ in sizes if (match := LAYER_NUMBER.search(name))}
    if sizes and not numbers >= set(range(layers)):
        raise VprofError(f"they do not hold the config's {layers} layers.")
    if sizes and not 0 <= min(sizes.values()) <= max(sizes.values()) <= _LARGEST_TENSOR:
        raise VprofError("they give a tensor an impossible size.")
    return tensor_frame((*key, size) for key, size in sizes.items())


def _shards(folder: Path) -> list[str]:
    present = sorted(path.name for path in folder.glob("*.safetensors") if path.is_file())
    if present and (folder / _INDEX).is_file():
        # The index leaves out second copies of the weights, such as consolidated.safetensors.
        files = read_json_object(Source(folder / _INDEX, _INDEX)).get("weight_map")
        wanted = {str(name) for name in files.values()} if isinstance(files, dict) else set()
        shards, count = [name for name in present if name in wanted], len(wanted)
    elif "model.safetensors" in present:
        shards, count = ["model.safetensors"], 1
    else:
        counts = {name: int(match[1]) for name in present if (match := _SHARD_COUNT.search(name))}
        shards, count = list(counts), max(counts.values(), default=0)
    # Some checkpoints number their shards from 0 to the count itself.
    if not count <= len(shards) <= count + 1:
        raise VprofError(f"the folder has {len(shards)} shards of {count}.")
    return shards


def _header(source: Source) -> dict[str, _Entry]:
    with source.open_bytes() as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise source.error("is a Git LFS pointer.")
        if length > LARGEST_JSON:
            raise source.error("does not start with a safetensors header.")
        header = file.read(length)
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        return {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items() if name != "__metadata__"}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise source.error("its header is cut short or damaged.") from None
