"""How the run was set up, from whichever input says so. Flags outrank the trace, and the trace the log."""

import dataclasses
from collections.abc import Sequence

from vprof.analysis.ceiling import Measured, Setup
from vprof.analysis.joined import Joined
from vprof.analysis.serving import Serving
from vprof.analysis.settings import Settings
from vprof.analysis.steps import ROWS, TokenHints
from vprof.options import Options
from vprof.pipeline.traces import Traced
from vprof.tables.bench import Bench
from vprof.tables.model import Model


def settle(logged: Settings, options: Options, traced: Traced) -> Settings:
    ranks = [
        (member.process, table)
        for member, table in zip(traced.members, traced.tables, strict=True)
        if member.rank is not None
    ]
    facts = next((process.plugin_facts for process, _ in ranks if process.plugin_facts), {})
    # The number of ranks is not the TP size, but one rank that talks to nobody has no peers.
    alone = (
        len(ranks) == 1
        and ranks[0][1].collectives.empty
        and (ranks[0][0].claimed_world == 1 or "graph" not in ranks[0][1].totals["role"].to_numpy())
    )
    return dataclasses.replace(
        logged,
        tp=options.tp or facts.get("tp") or logged.tp or (1 if alone else None),
        ep=options.ep or facts.get("ep") or logged.ep,
        pp=facts.get("pp") or logged.pp,
        dp=facts.get("dp") or logged.dp,
        gpu=options.gpu or next((process.gpu for process, _ in ranks if process.gpu), logged.gpu),
        acceptance_length=options.acceptance or logged.acceptance_length,
    )


def token_hints(options: Options, settings: Settings, serving: Serving | None) -> TokenHints:
    hints = TokenHints(
        options.batch, "--batch", options.acceptance, settings.acceptance_length, bool(settings.speculative)
    )
    # A log that served several batch sizes does not say which one was captured.
    if options.batch is None and serving and len(serving.by_batch) == 1:
        return dataclasses.replace(hints, batch=int(serving.by_batch["requests"].iloc[0]), batch_source="the log")
    return hints


def ceiling_setup(
    options: Options, joined: Joined, serving: Serving | None, benches: Sequence[Bench], model: Model | None
) -> tuple[Setup, Measured | None]:
    settings, decode = joined.settings, joined.phases["decode"]
    batch, acceptance, measured = options.batch, settings.acceptance_length, None
    if decode and decode.budget_ms and not joined.pipelined:
        batch = batch or decode.batch
        steps = joined.steady_steps("decode")
        steps = steps[(steps["requests"] == batch) | steps["requests"].isna()]
        if len(steps):
            step_ms = float(steps["ms"].mean())
            if decode.speculative and decode.tokens_per_s and steps["per_request"].notna().any():
                acceptance = float(steps["per_request"].mean())
            measured = Measured(
                1000 * (acceptance or 1) / step_ms, "the trace", step_ms, steps[list(ROWS)].mean().to_dict()
            )
    elif serving and len(serving.by_batch):
        rates = serving.by_batch.set_index("requests")["tokens_per_s_per_request"]
        batch = batch or int(rates.index.min())
        measured = Measured(float(rates[batch]), "the log") if batch in rates.index else None
    elif len(benches) == 1 and benches[0].tokens_per_s_per_request and benches[0].concurrency:
        batch = batch or benches[0].concurrency
        measured = (
            Measured(benches[0].tokens_per_s_per_request, "the benchmark") if batch == benches[0].concurrency else None
        )
    # vLLM can quantise a plain checkpoint as it loads it, which the config cannot show.
    on_loading = (
        not options.weights and settings.quantization == "fp8" and model and not model.config.get("quantization_config")
    )
    setup = Setup(
        gpu=settings.gpu,
        bandwidth_gb_s=options.bandwidth,
        tp=settings.tp,
        ep=settings.ep,
        pp=settings.pp,
        batch=batch,
        context=options.context or joined.context,
        weights="fp8" if on_loading else options.weights,
        weights_source="the server's --quantization" if on_loading else "--weights",
        kv_cache_dtype=settings.kv_cache_dtype,
        acceptance=acceptance,
        weights_gib_per_rank=settings.weights_gib_per_rank,
        is_moe=True if any(len(table.moe) for table in joined.tables) else settings.is_moe,
        speculative=bool(decode and decode.speculative) or settings.speculative,
        model_name=settings.model,
    )
    return setup, measured
