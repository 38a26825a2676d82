"""What memory bandwidth allows, and how the measured rate stands beside it."""

from dataclasses import replace

from vprof.catalog.roles import ROW_LABELS
from vprof.deployment import Origin
from vprof.phrases import byte_size, figure, listed, milliseconds
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.ceiling.result import Ceiling

_WATERFALL = (
    Column("row", "budget row"),
    Column("measured_ms", "measured ms", figure),
    Column("ceiling_ms", "at the ceiling", figure, minor=True),
    Column("beyond_ms", "beyond the ceiling", figure),
)


@shows(Ceiling)
def ceiling_view(ceiling: Ceiling) -> list[Block]:
    return [Heading("Ceiling"), *ceiling_opening(ceiling), *ceiling_details(ceiling)]


def ceiling_opening(ceiling: Ceiling) -> list[Block]:
    return [
        Text(limit_words(ceiling), "strong"),
        *_measured(ceiling),
        Text(_setting(ceiling)),
        *(Text(sentence) for sentence in ceiling.refuted if ceiling.basis != "fewest"),
        *_fewest(ceiling),
    ]


def ceiling_details(ceiling: Ceiling) -> list[Block]:
    blocks: list[Block] = [Table(ceiling.parts, _part_columns(ceiling))]
    if ceiling.waterfall is not None and not ceiling.mismatch:
        steps = ceiling.waterfall.assign(row=ceiling.waterfall["row"].map(ROW_LABELS))
        left = Column("tokens_per_s_per_request", f"{'steps' if ceiling.counts_steps else 'tokens'}/s after", figure)
        needs = Column("needs_gb_s", "GB/s needed", figure, minor=True)
        heading = f"From the ceiling down to the measured rate{'' if ceiling.counts_steps else ', per request'}"
        blocks += [Heading(heading), Table(steps, (*_WATERFALL, left, needs))]
    return [*blocks, Heading("Assumptions"), *(Text(f"- {sentence}", "muted") for sentence in ceiling.assumptions)]


def ceiling_brief(ceiling: Ceiling) -> list[Block]:
    """The measured rate is a share "of that", so the two stay in one paragraph."""
    measured, *cautions = _measured(ceiling) or [Text("")]
    return [Text(f"{limit_words(ceiling)} {measured.text}".strip(), measured.tone), *cautions]


def _part_columns(ceiling: Ceiling) -> list[Column]:
    """The bytes that the ceiling counts come last, beside their share and time."""
    likely, fewest = Column("likely_bytes", "likely", byte_size), Column("fewest_bytes", "fewest", byte_size)
    sizes = {
        "likely": [fewest, likely],
        "bounded": [fewest, likely, Column("bytes", "counted", byte_size)],
        "fewest": [likely, fewest],
    }[ceiling.basis]
    return [
        Column("part", "read in a step, per GPU"),
        Column("dtype", "stored as", minor=True),
        *(
            [*(replace(size, minor=True) for size in sizes[:-1]), sizes[-1]]
            if ceiling.fewer_if
            else [Column("bytes", "bytes", byte_size)]
        ),
        Column("share", "share", ".0%"),
        Column("ms", "ms", figure),
    ]


def limit_words(ceiling: Ceiling) -> str:
    opening = "If the model is dense, memory" if ceiling.is_moe is None else "Memory"
    if ceiling.deployment.is_from(Origin.ASSUMED, "tp"):
        is_one_gpu = (ceiling.deployment.pp or 1) * ceiling.replicas == 1
        opening = "On one GPU, memory" if is_one_gpu else "At TP 1, memory"
    rate = f"{'at most' if ceiling.is_highest else 'about'} {figure(ceiling.tokens_per_s_per_request)} {ceiling.unit}"
    several = ceiling.batch * ceiling.replicas > 1
    total = f" ({figure(ceiling.tokens_per_s)} in all)" if several and not ceiling.counts_steps else ""
    replicas = f" on each of {ceiling.replicas} replicas" if ceiling.replicas > 1 else ""
    return f"{opening} bandwidth allows {rate}{total} at batch {ceiling.batch:,}{replicas}."


def _measured(ceiling: Ceiling) -> list[Text]:
    lines = []
    if ceiling.measured_tokens_per_s_per_request is not None:
        seen = f"Measured, from {ceiling.measured_source}: {figure(ceiling.measured_tokens_per_s_per_request)}"
        if ceiling.share_of_ceiling is None:
            lines.append(Text(f"{seen} tokens/s per request with speculation. To compare them, pass --acceptance N."))
        elif ceiling.mismatch:
            lines.append(Text(f"{seen} {ceiling.unit}."))
        else:
            lines.append(Text(f"{seen} {ceiling.unit}, which is {ceiling.share_of_ceiling:.0%} of that."))
    if ceiling.basis == "fewest":
        lines += map(Text, ceiling.refuted)
    if ceiling.mismatch:
        lines.append(Text(f"An assumption is wrong. {ceiling.mismatch}", "warning"))
    return lines


def _fewest(ceiling: Ceiling) -> list[Block]:
    highest, fewest = ceiling.highest_tokens_per_s_per_request, ceiling.fewest_bytes_per_step
    if not (highest and fewest and ceiling.fewer_if):
        return []
    text = f"The fewest possible bytes are {byte_size(fewest)} a step, if {listed(ceiling.fewer_if)}."
    return [Text(text if ceiling.is_highest else f"{text} They allow at most {figure(highest)} {ceiling.unit}.")]


def _setting(ceiling: Ceiling) -> str:
    gpu = f"{ceiling.gpu or 'GPU'}{f' (TP {ceiling.tp})' if (ceiling.tp or 1) > 1 else ''}"
    amount = "at least " if ceiling.basis == "fewest" else "" if ceiling.is_highest else "about "
    stages = ceiling.deployment.pp or 1
    takes = f"a token's way through {stages} stages takes" if stages > 1 else "a step takes"
    time = milliseconds(ceiling.step_ms) + (" or more" if ceiling.is_highest else " at the ceiling")
    text = (
        f"Each {gpu} reads {amount}{byte_size(ceiling.bytes_per_step)} a step at {ceiling.bandwidth_gb_s:,.0f} GB/s, "
        f"so {takes} {time}."
    )
    if ceiling.parameters and ceiling.active_parameters:
        active = f", {_in_words(ceiling.active_parameters)} active for each token" if ceiling.is_moe else ""
        text += f" The model has {_in_words(ceiling.parameters)} parameters{active}."
    return text


def _in_words(parameters: int) -> str:
    return f"{figure(parameters / 1e9)} billion" if parameters >= 1e9 else f"{figure(parameters / 1e6)} million"
