"""Findings from measured routes."""

from vprof.analysis import thresholds
from vprof.analysis.experts import ExpertLoad
from vprof.analysis.findings.finding import Finding, gain_percent


def expert_findings(load: ExpertLoad, moe_share: float | None) -> list[Finding]:
    """`moe_share` is the expert GEMMs' share of a step on the mean rank, where a trace gives it."""
    finding = expert_imbalance(load, moe_share)
    return [finding] if finding else []


def expert_imbalance(load: ExpertLoad, moe_share: float | None) -> Finding | None:
    """Without expert parallelism each rank holds a slice of every expert, and a hot expert delays no rank."""
    now, best = load.rank_max_over_mean, load.redundant_rank_max_over_mean
    if now is None or best is None or not load.rank_beyond_chance or now < thresholds.UNEVEN_RANKS:
        return None
    curable = 1 - best / now
    # Each layer lasts as long as its busiest rank, and that cannot be more than the whole step.
    gain = None if moe_share is None else gain_percent(1, min(moe_share * now, 1) * curable)
    if curable < thresholds.CURABLE_SHARE or (gain is not None and gain < thresholds.LEAST_GAIN_PERCENT):
        return None
    return Finding(
        "expert-imbalance",
        "slow",
        f"At EP {load.ep}, each layer's busiest rank gets {now:.2f} times the mean rank's tokens, where chance gives "
        f"{load.chance_rank_max_over_mean:.2f}, and the others wait for it. Balancing could bring that to {best:.2f}, "
        f"which is up to {curable:.0%} off the experts' time.",
        "Let vLLM move and copy the busy experts. The copies take memory from the KV cache:\n"
        "  vllm serve ... --enable-expert-parallel --enable-eplb"
        f" --eplb-config '{{\"num_redundant_experts\": {load.redundant_experts}}}'\n"
        "At small batches, try without --enable-expert-parallel: tensor parallelism splits every expert evenly.",
        gain,
    )
