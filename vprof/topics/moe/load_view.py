"""Expert load from measured routes."""

import pandas as pd

from vprof.phrases import counted, listed
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.moe.load import ExpertLoad

_HOT_ROWS = 10


def experts_words(load: ExpertLoad) -> str:
    sample = counted(load.tokens, "token") if load.tokens else f"{counted(load.choices_per_layer, 'choice')} a layer"
    verdict = "uneven" if load.beyond_chance else "as even as chance allows"
    return f"Expert load is {verdict}: {counted(load.layers, 'MoE layer')} of {load.experts} experts, {sample}."


def experts_brief(load: ExpertLoad) -> list[Block]:
    return [
        Text(experts_words(load), "strong"),
        Text(
            f"A layer's busiest expert gets {load.max_over_mean:.2f} times the mean; chance alone gives "
            f"{load.chance_max_over_mean:.2f}. Unused (layer, expert) pairs: {load.unused:,}; by chance, "
            f"{load.chance_unused:,.0f}."
        ),
        Text(_ranks(load)),
    ]


@shows(ExpertLoad)
def experts_view(load: ExpertLoad) -> list[Block]:
    return [*experts_brief(load), *experts_details(load)]


def experts_details(load: ExpertLoad) -> list[Block]:
    blocks: list[Block] = []
    if load.dense_layers:
        blocks.append(Text(f"Left out as dense: {listed(f'layer {layer}' for layer in load.dense_layers)}.", "muted"))
    layer_columns = [
        Column("layer", "layer", "d"),
        Column("hot_expert", "busiest expert", "d"),
        Column("max_over_mean", "x mean", ".2f"),
        Column("unused", "unused", "d", minor=True),
    ]
    if (load.ep or 1) > 1:
        blocks += _placements(load)
        layer_columns += [Column("hot_rank", "busiest rank", "d"), Column("rank_max_over_mean", "x mean rank", ".2f")]
    hot_columns = [
        Column("layer", "layer", "d"),
        Column("expert", "expert", "d"),
        Column("count", "tokens", ",d"),
        Column("over_mean", "x mean", ".2f"),
    ]
    return [
        *blocks,
        Heading("Busiest experts"),
        Table(load.hot.head(_HOT_ROWS), hot_columns),
        Heading("Expert load by layer"),
        Table(load.by_layer, layer_columns, limit=load.layers),
    ]


def _ranks(load: ExpertLoad) -> str:
    if (load.ep or 1) == 1:
        ask = " Give --ep to see the load by rank." if load.ep is None else ""
        return f"Uneven load makes ranks wait only under expert parallelism.{ask}"
    return (
        f"At EP {load.ep}, a layer's busiest rank gets {load.rank_max_over_mean:.2f} times the mean; chance alone "
        f"gives {load.chance_rank_max_over_mean:.2f}."
    )


def _placements(load: ExpertLoad) -> list[Block]:
    if not load.rank_beyond_chance:
        return [Text("The ranks differ by no more than chance, so these routes give no reason to move experts.")]
    rows = {
        "in blocks, as vLLM starts": load.rank_max_over_mean,
        "moved to balance the ranks": load.placed_rank_max_over_mean,
        f"moved, with {load.redundant_experts} redundant a layer": load.redundant_rank_max_over_mean,
    }
    frame = pd.DataFrame(rows.items(), columns=["placement", "ratio"])
    return [
        Heading(f"Placement at EP {load.ep}"),
        Table(frame, [Column("placement", "experts"), Column("ratio", "busiest rank, x mean", ".2f")]),
        Text("The placements are fitted to these routes. Other traffic, and any one step, will be less even.", "muted"),
    ]
