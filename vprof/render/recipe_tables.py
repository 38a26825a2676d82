"""A recipe's tables."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from vprof.render.blocks import Block, Column, Heading, Table, Text

# Where a recipe's tables are easily taken for something else.
_CAUTIONS = {
    "cuda_gpu_kern_sum": "Kernels that overlap each count in full here. For the time that each owns: vprof kernels",
    "nccl_sum": "These are the host's times in NCCL's calls, not the GPU's. For transfer and waiting: vprof comm",
    "nccl_gpu_overlap_trace": "Only kernels named nccl* count as communication here. For all collectives: vprof comm",
}


def recipe_blocks(name: str, tables: Mapping[str, pd.DataFrame], folder: Path | None) -> list[Block]:
    blocks: list[Block] = []
    for title, frame in tables.items():
        if "Sum" in frame:
            frame = frame.sort_values("Sum", ascending=False)
        columns = [Column(key, str(key), _format(values)) for key, values in frame.items()]
        blocks += [Heading(title), Table(frame, columns)]
    notes = [f"Times are nanoseconds. {_CAUTIONS[name]}"] if name in _CAUTIONS else []
    if any("Rank" in frame for frame in tables.values()):
        notes.append("A recipe's Rank is a report's place in the table of files, not a GPU or a tensor-parallel rank.")
    notes.append(
        f"The recipe's files are in {folder}."
        if folder
        else "For whole tables add --json. For the recipe's own files and notebook add -o FOLDER."
    )
    return [*blocks, *(Text(note, "muted") for note in notes)]


def _format(values: pd.Series) -> str | None:
    if pd.api.types.is_float_dtype(values):
        return ",.0f" if (values.fillna(0) % 1 == 0).all() or values.abs().min() >= 100 else ",.2f"
    if pd.api.types.is_integer_dtype(values):
        return "d" if str(values.name).upper().endswith("ID") else ",d"
    return None
