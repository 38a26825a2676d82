"""Kernels by own time."""

from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import figure
from vprof.render.blocks import Block, Column, Table, Text, row_bars
from vprof.render.display import shows
from vprof.topics.kernels.analysis import Kernels
from vprof.topics.kernels.shares import KernelShares
from vprof.topics.kernels.shares_view import kernel_tables_view

_COLUMNS = (
    Column("short_name", "kernel"),
    Column("role", "role"),
    Column("calls", "calls", ",", minor=True),
    Column("own_ms", "own ms", figure),
    Column("raw_ms", "raw ms", figure, minor=True),
    Column("mean_us", "mean us", figure, minor=True),
    Column("share", "share", ".1%"),
)


def kernel_table(kernels: Kernels, limit: int) -> Table:
    return Table(kernels.kernels.assign(role=kernels.kernels["role"].map(ROW_LABELS)), _COLUMNS, limit)


@shows(Kernels)
def kernels_view(kernels: Kernels | KernelShares) -> list[Block]:
    if isinstance(kernels, KernelShares):
        return kernel_tables_view(kernels)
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
