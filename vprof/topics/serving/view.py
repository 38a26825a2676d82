"""How fast a log says that the server ran."""

import pandas as pd

from vprof.log.quote import place
from vprof.log.serving import Serving
from vprof.phrases import counted, figure, listed
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows

_BRIEF_BATCHES = 3


def serving_brief(serving: Serving) -> list[Block]:
    return [Text(serving_words(serving), "strong")] if serving.busy_windows else []


def serving_words(serving: Serving) -> str:
    commonest = serving.by_batch.nlargest(_BRIEF_BATCHES, "windows").sort_values("requests")
    rates = [
        f"{figure(row.tokens_per_s)} tokens/s for one request"
        if row.requests == 1
        else f"{figure(row.tokens_per_s_per_request)} tokens/s each for {row.requests:,} "
        f"({figure(row.tokens_per_s)} in all)"
        for row in commonest.itertuples()
    ]
    text = f"{listed(rates)}, from the log."
    if not rates:
        text = (
            f"{figure(serving.mean_tokens_per_s or 0)} tokens/s in all on average while busy, from the log. No window "
            "shows steady decoding, so this includes prefill and changing load."
        )
    each = f" The figures are for each of {serving.engines} data-parallel engines." if serving.engines > 1 else ""
    return text + each


@shows(Serving)
def serving_view(serving: Serving) -> list[Block]:
    return [Heading("Serving"), *serving_brief(serving), *serving_details(serving)]


def serving_details(serving: Serving) -> list[Block]:
    blocks: list[Block] = []
    if serving.steady_windows:
        columns = [
            Column("requests", "requests", ",.0f"),
            Column("tokens_per_s", "tokens/s in all", figure),
            Column("tokens_per_s_per_request", "per request", figure),
            Column("windows", "windows", ",.0f"),
        ]
        used = f"{serving.steady_windows:,} of {counted(serving.busy_windows, 'busy window')}"
        blocks += [
            Table(serving.by_batch, columns),
            Text(f"Medians of {used}; the rest held prefill or a changing number of requests.", "muted"),
        ]
    if serving.peak_kv_percent is not None:
        waiting = f", and the queue at {counted(serving.peak_waiting, 'request')}" if serving.peak_waiting else ""
        blocks.append(Text(f"The KV cache peaked at {serving.peak_kv_percent:.0f}% full{waiting}."))
    if serving.acceptance_length is not None:
        blocks.append(Text(f"Speculative decoding yields {serving.acceptance_length:.2f} tokens a step."))
    if serving.jit_stalls:
        columns = [
            Column("kernel", "compiled while serving"),
            Column("compiler", "by", minor=True),
            Column("seconds", "seconds", ",.0f"),
            Column("line", "at", minor=True),
        ]
        rows = [vars(stall) | {"line": place(stall.line)} for stall in serving.jit_stalls]
        blocks.append(Table(pd.DataFrame(rows), columns))
    return blocks
