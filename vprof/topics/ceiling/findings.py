"""Whether the speed is simply what the memory allows."""

from vprof import thresholds
from vprof.catalog.roles import ROW_LABELS
from vprof.finding import Finding, gain_percent
from vprof.model.traffic import KV_CACHE
from vprof.phrases import RECORD_COMMAND, byte_size, figure, listed, milliseconds
from vprof.run.loaded import LoadedRun
from vprof.topics.ceiling.analysis import known_ceiling
from vprof.topics.ceiling.result import Ceiling


def against_the_ceiling(run: LoadedRun) -> Finding | None:
    ceiling = known_ceiling(run)
    return ceiling_finding(ceiling) if ceiling else None


def ceiling_finding(ceiling: Ceiling) -> Finding | None:
    return _mismatch(ceiling) or _near(ceiling) or _below(ceiling)


def _mismatch(ceiling: Ceiling) -> Finding | None:
    if not ceiling.mismatch:
        return None
    if ceiling.parameters is None:
        fix = (
            "Add the model's folder or its config.json to the inputs: the log's size counts weights that no step reads."
        )
    else:
        fix = (
            "Check that the config is that of the model served, and that --gpu and --tp are right. If the weights "
            "were quantised, say how, as in --weights nvfp4. Under speculation, pass --acceptance N."
        )
        if ceiling.is_moe and ceiling.batch > 1:
            fix += " Requests that choose the same experts also read less than the ceiling assumes."
    text = f"The ceiling does not fit this run, so one of its assumptions is wrong. {ceiling.mismatch}"
    return Finding("ceiling-mismatch", "note", text, fix)


def _near(ceiling: Ceiling) -> Finding | None:
    if (ceiling.share_of_ceiling or 0) < thresholds.NEAR_CEILING:
        return None
    verdict = "Memory bandwidth is the limit"
    fixes = ["No tuning can pass that. What raises it is more tokens for each byte read:", *_fewer_bytes(ceiling)]
    if ceiling.is_moe is None:
        verdict = "If the model is dense (add its config.json to be sure), memory bandwidth is the limit"
    if ceiling.batch < thresholds.LARGE_BATCH:
        shared = "the weights other than experts" if ceiling.is_moe else "the weights"
        fixes.append(f"Batching: send more requests at once. They share one read of {shared}, so total tokens/s rises.")
    if ceiling.batch < thresholds.LARGE_BATCH and not ceiling.speculative:
        method = "mtp" if ceiling.has_draft_layers else "ngram"
        how = "with the model's own draft layer" if ceiling.has_draft_layers else "here from text that repeats"
        fixes += [
            f"Speculation: get several tokens from each step, {how}:",
            f"""  vllm serve ... --speculative-config '{{"method": "{method}", "num_speculative_tokens": 2}}'""",
        ]
    reads = f"each step reads {byte_size(ceiling.bytes_per_step)} a GPU at {ceiling.bandwidth_gb_s:,.0f} GB/s"
    return Finding("near-ceiling", "note", f"{verdict}: {reads}, and {_standing(ceiling)}.", "\n".join(fixes))


def _below(ceiling: Ceiling) -> Finding | None:
    share, steps = ceiling.share_of_ceiling, ceiling.waterfall
    if not share:
        return None
    text = f"Memory bandwidth alone does not explain the speed: {_standing(ceiling)}."
    if steps is None:
        fix = [
            "A trace shows where the rest goes. Record one on every node, then pass the reports with these inputs:",
            f"  {RECORD_COMMAND}",
        ]
        if ceiling.context is None:
            fix.append("If the prompts are long, pass --context TOKENS too: reading the KV cache lowers the ceiling.")
        # An MoE model's ceiling would be higher, so the dense one bounds nothing.
        gain = None if ceiling.is_moe is None else gain_percent(1, 1 - share)
        return Finding("below-ceiling", "note", text, "\n".join(fix), gain)
    if finding := _slow_kernels(ceiling, text):
        return finding
    largest = [f"{ROW_LABELS[step.row]} ({milliseconds(step.beyond_ms)})" for step in steps.head(2).itertuples()]
    text += f" The largest steps down from it are {listed(largest)}."
    return Finding("below-ceiling", "note", text, "For every step down from the ceiling:\n  vprof ceiling INPUT...")


def _slow_kernels(ceiling: Ceiling, opening: str) -> Finding | None:
    steps = ceiling.waterfall
    # Drafting and a large batch's arithmetic are real work that the ceiling leaves out.
    if steps is None or ceiling.speculative or ceiling.batch >= thresholds.LARGE_BATCH:
        return None
    step_ms = float(steps["measured_ms"].sum())
    slow = steps[
        steps["row"].isin(["gemm", "moe"] if ceiling.context is None else ["gemm", "moe", "attention"])
        & (steps["ceiling_ms"] > 0)
        & (steps["ceiling_ms"] < thresholds.SLOW_KERNELS * steps["measured_ms"])
        & (steps["beyond_ms"] >= thresholds.WORTH_NAMING * step_ms)
    ]
    if slow.empty:
        return None
    evidence = [
        f"{ROW_LABELS[step.row]} kernels take {milliseconds(step.measured_ms)} "
        f"to read what the memory could deliver in {milliseconds(step.ceiling_ms)}"
        for step in slow.itertuples()
    ]
    fix = (
        "A fallback kernel that was not written for this GPU and data type does this, as do a low GPU clock and "
        "matrices too small to fill the GPU. See which kernels ran, then try a newer vLLM or another quantisation:\n"
        "  vprof kernels INPUT..."
    )
    gain = gain_percent(step_ms, float(slow["beyond_ms"].sum()))
    return Finding("below-ceiling", "slow", f"{opening} In each step, {listed(evidence)}.", fix, gain)


def _standing(ceiling: Ceiling) -> str:
    return (
        f"the measured {figure(ceiling.measured_tokens_per_s_per_request or 0)} {ceiling.unit} is "
        f"{ceiling.share_of_ceiling:.0%} of the ceiling of {figure(ceiling.tokens_per_s_per_request)}"
    )


def _fewer_bytes(ceiling: Ceiling) -> list[str]:
    quantised, parts = ceiling.quantised_tokens_per_s_per_request, ceiling.parts.set_index("part")
    ways = []
    if quantised is None:
        ways.append("a 4-bit checkpoint (NVFP4, AWQ, GPTQ), if this is not one")
    elif quantised >= thresholds.WORTH_QUANTISING * ceiling.tokens_per_s_per_request:
        wide = parts[(parts["row"] != "attention") & ~parts["dtype"].str.fullmatch(r"\w*(FP4|INT[1-4])")]
        named = listed(wide.index[wide["share"] >= thresholds.WORTH_NAMING_FOR_4_BITS]) or "remaining weights"
        ways.append(f"a checkpoint with the {named} in 4 bits (NVFP4, AWQ), for a ceiling of {figure(quantised)}")
    cache = parts[(parts.index == KV_CACHE) & (parts["share"] >= thresholds.WORTH_NAMING)]
    if not cache.empty:
        ways.append("--kv-cache-dtype fp8" if "16" in cache["dtype"].iloc[0] else "shorter prompts")
    ways.append("a model with fewer active parameters" + ("" if ceiling.is_moe else ", such as an MoE one"))
    return [f"Fewer bytes: {'; or '.join(ways)}."]
