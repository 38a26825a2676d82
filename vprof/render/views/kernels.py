"""Kernels by own time."""

from vprof.analysis.kernels import Kernels
from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import figure
from vprof.render.blocks import Block, Column, Table, Text
from vprof.render.views.budget import row_bars

_COLUMNS = (
    Column("short_name", "kernel"),
    Column("role", "role"),
    Column("calls", "calls", ","),
    Column("own_ms", "own ms", figure),
    Column("raw_ms", "raw ms", figure),
    Column("mean_us", "mean us", figure),
    Column("share", "share", ".1%"),
)


def kernel_table(kernels: Kernels, limit: int) -> Table:
    return Table(kernels.kernels.assign(role=kernels.kernels["role"].map(ROW_LABELS)), _COLUMNS, limit)


def kernels_view(kernels: Kernels) -> list[Block]:
    if not kernels.roles_ms:
        return [Text("The capture holds no kernels.", "strong")]
    blocks: list[Block] = [
        Text("Time on the GPUs over the whole capture, all ranks together.", "strong"),
        row_bars(kernels.roles_ms),
    ]
    if len(kernels.kernels):
        note = "Raw time sums durations. Own time counts each instant once, where kernels overlap."
        blocks += [kernel_table(kernels, 25), Text(note, "muted")]
    return blocks
