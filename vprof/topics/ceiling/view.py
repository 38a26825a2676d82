"""What memory bandwidth allows, and how the measured rate stands beside it."""

from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import byte_size, figure, milliseconds
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.ceiling.result import Ceiling

_PARTS = (
    Column("part", "read in a step"),
    Column("dtype", "stored as"),
    Column("bytes", "per GPU", byte_size),
    Column("share", "share", ".0%"),
    Column("ms", "ms", figure),
)
_WATERFALL = (
    Column("row", "budget row"),
    Column("measured_ms", "measured ms", ",.2f"),
    Column("ceiling_ms", "at the ceiling", ",.2f"),
    Column("beyond_ms", "beyond it", ",.2f"),
)


@shows(Ceiling)
def ceiling_view(ceiling: Ceiling) -> list[Block]:
    return [Heading("Ceiling"), *ceiling_opening(ceiling), *ceiling_details(ceiling)]


def ceiling_opening(ceiling: Ceiling) -> list[Block]:
    return [Text(_limit(ceiling), "strong"), *_measured(ceiling), Text(_setting(ceiling))]


def ceiling_details(ceiling: Ceiling) -> list[Block]:
    blocks: list[Block] = [Table(ceiling.parts, _PARTS)]
    if ceiling.waterfall is not None and not ceiling.mismatch:
        steps = ceiling.waterfall.assign(row=ceiling.waterfall["row"].map(ROW_LABELS))
        left = Column("tokens_per_s_per_request", f"{'steps' if ceiling.counts_steps else 'tokens'}/s after", figure)
        blocks += [Heading("From the ceiling down to the measured rate"), Table(steps, (*_WATERFALL, left))]
    return [*blocks, Heading("Assumptions"), *(Text(f"- {sentence}", "muted") for sentence in ceiling.assumptions)]


def ceiling_brief(ceiling: Ceiling) -> list[Block]:
    return [Text(_limit(ceiling)), *_measured(ceiling)]


def _limit(ceiling: Ceiling) -> str:
    opening = "If the model is dense, memory" if ceiling.is_moe is None else "Memory"
    rate = f"{figure(ceiling.tokens_per_s_per_request)} {ceiling.unit}"
    total = f" ({figure(ceiling.tokens_per_s)} in all)" if ceiling.batch > 1 and not ceiling.counts_steps else ""
    return f"{opening} bandwidth allows at most {rate}{total} at batch {ceiling.batch:,}."


def _measured(ceiling: Ceiling) -> list[Block]:
    if ceiling.measured_tokens_per_s_per_request is None:
        standing = []
    else:
        seen = f"Measured, from {ceiling.measured_source}: {figure(ceiling.measured_tokens_per_s_per_request)}"
        if ceiling.share_of_ceiling is None:
            standing = [Text(f"{seen} tokens/s per request with speculation. To compare them, pass --acceptance N.")]
        else:
            standing = [Text(f"{seen}, which is {ceiling.share_of_ceiling:.0%} of that.")]
    doubt = [Text(f"An assumption is wrong. {ceiling.mismatch}", "warning")] if ceiling.mismatch else []
    return [*standing, *doubt]


def _setting(ceiling: Ceiling) -> str:
    gpu = f"{ceiling.gpu or 'GPU'}{f' (TP {ceiling.tp})' if (ceiling.tp or 1) > 1 else ''}"
    text = (
        f"Each {gpu} reads {byte_size(ceiling.bytes_per_step)} a step at {ceiling.bandwidth_gb_s:,.0f} GB/s, "
        f"so a step takes {milliseconds(ceiling.step_ms)} or more."
    )
    if ceiling.parameters and ceiling.active_parameters:
        active = f", {_in_words(ceiling.active_parameters)} active for each token" if ceiling.is_moe else ""
        text += f" The model has {_in_words(ceiling.parameters)} parameters{active}."
    return text


def _in_words(parameters: int) -> str:
    return f"{figure(parameters / 1e9)} billion" if parameters >= 1e9 else f"{figure(parameters / 1e6)} million"
