"""What kernel tables show, and what they cannot."""

from vprof.analysis.kernel_tables import KernelShares
from vprof.catalog.kernels import short_name
from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import RECORD_COMMAND, counted, milliseconds
from vprof.render.blocks import Bar, Bars, Block, Code, Column, Heading, Table, Text

_WORTH_A_WORD = 0.01  # of GPU time
_UNSURE_GEMM = 0.1


def kernel_tables_view(shares: KernelShares, kernels: int = 25) -> list[Block]:
    """`kernels` is how many of the longest to list; 0 for none."""
    several = len(shares.tables) > 1
    bars = [
        Bar(role, ROW_LABELS[role], milliseconds(shares.roles_ms[role]), share)
        for role, share in sorted(shares.role_shares.items(), key=lambda item: -item[1])
        if share > 0
    ]
    opening = f"{counted(len(shares.tables), 'kernel table')}: {milliseconds(shares.total_ms)} of summed GPU time."
    blocks: list[Block] = [Text(opening, "strong"), Bars(bars), *_cautions(shares)]
    by_rank = shares.tables["rank"].notna().all() and shares.tables["rank"].is_unique
    where = Column("rank", "rank", "d") if by_rank else Column("table", "table")
    if several:
        blocks += [Heading("Side by side"), _side_by_side(shares, where)]
    if kernels:
        columns = [
            Column("name", "kernel"),
            Column("role", "role"),
            Column("calls", "calls", ",d"),
            Column("total_ms", "total ms", ",.1f"),
            Column("mean_us", "mean us", ",.1f"),
            Column("share", "share", ".1%"),
        ]
        frame = shares.kernels.assign(
            name=shares.kernels["name"].map(short_name), role=shares.kernels["role"].map(ROW_LABELS)
        )
        blocks += [Heading("Longest kernels"), Table(frame, [where, *columns] if several else columns, kernels)]
    return [*blocks, *_limits(shares)]


def _cautions(shares: KernelShares) -> list[Block]:
    notes = []
    if (shares.tables["unlisted_ms"] > _WORTH_A_WORD * shares.tables["total_ms"]).any():
        notes.append("A table lists only its longest rows. The time of the rest is under other kernels.")
    if shares.unsure_gemm_share > _UNSURE_GEMM and _experts_may_be_hidden(shares):
        notes.append(
            f"{shares.unsure_gemm_share:.0%} of the time is in GEMMs whose names the table cut short. They are counted "
            "as dense; in an MoE model some may be the experts'."
        )
    return [Text(note, "muted") for note in notes]


def _experts_may_be_hidden(shares: KernelShares) -> bool:
    return 0 < shares.role_shares["moe"] < shares.unsure_gemm_share


def _side_by_side(shares: KernelShares, where: Column) -> Table:
    wide = shares.roles.pivot_table(index="table", columns="role", values="share", fill_value=0)
    roles = [Column(role, label, ".1%") for role, label in ROW_LABELS.items() if role in wide]
    return Table(shares.tables.join(wide, on="table"), [where, Column("total_ms", "total ms", ",.0f"), *roles])


def _limits(shares: KernelShares) -> list[Block]:
    comm = ", nor transfer from waiting for a late rank" if shares.roles_ms["comm"] else ""
    return [
        Heading("What only a trace can tell"),
        Text(
            "A table has no timeline. It gives no tokens/s and no idle time, and cannot tell prefill from "
            f"decode{comm}. Kernels that overlap are each counted in full. Give vprof the trace that the table was "
            "made from (.nsys-rep or .pt.trace.json.gz), or record one:"
        ),
        Code(RECORD_COMMAND),
    ]
