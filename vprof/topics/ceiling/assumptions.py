"""What the ceiling takes for granted about the GPU and the serving, in words."""

from vprof.deployment import Deployment, Origin, is_on_cpu
from vprof.model.traffic import verified_tokens
from vprof.phrases import counted, figure, listed

# Fields that change the ceiling, with the option that sets each. The KV cache's type has a sentence of its own.
_OPTIONS = {
    "gpu": "--gpu",
    "tp": "--tp",
    "pp": "--pp",
    "dp": "--dp",
    "ep": "--ep",
    "batch": "--batch",
    "context": "--context",
    "draft_tokens": "--draft-tokens",
    "acceptance_length": "--acceptance",
}


def bandwidth_words(deployment: Deployment, bandwidth: float) -> str:
    speed = f"{bandwidth:,.0f} GB/s"
    if is_on_cpu(deployment):
        return f"Memory delivers the {speed} at which a worker read it as it started. Nothing else takes any time."
    source = (
        f"the {speed} of --bandwidth" if deployment.bandwidth_gb_s else f"its nominal {speed}; real kernels get less"
    )
    return f"Memory delivers {source}. Arithmetic, communication and the host take no time."


def default_words(deployment: Deployment) -> list[str]:
    assumed = [
        f"{option} {getattr(deployment, name)}"
        for name, option in _OPTIONS.items()
        if deployment.is_from(Origin.ASSUMED, name)
    ]
    if not assumed:
        return []
    return [f"No input shows how the model was served, so defaults are assumed: {listed(assumed)}. Pass what differs."]


def serving_words(deployment: Deployment, replicas: int) -> list[str]:
    words = []
    if deployment.batch is None:
        words.append("One request decodes at a time. For more, pass --batch N.")
    if replicas > 1:
        words.append(f"Each of {replicas} data-parallel replicas serves a batch of this size.")
    if (deployment.pp or 1) > 1:
        words.append(f"Each token passes through {deployment.pp} equal pipeline stages in turn, which share the batch.")
    return [*words, *_speculation_words(deployment)]


def _speculation_words(deployment: Deployment) -> list[str]:
    if not deployment.may_draft:
        return ["A step yields one token for each request: no speculation."]
    if deployment.acceptance_length:
        gain = f"Speculation yields {figure(deployment.acceptance_length)} tokens a step, and drafting takes no time."
    else:
        gain = "Speculation is on, and its yield is unknown: rates are steps/s until you pass --acceptance N."
    verifies = f"A step verifies {counted(verified_tokens(deployment), 'token')} for each request"
    unknown = ", or more: pass --draft-tokens N." if not deployment.draft_tokens else "."
    return [gain, verifies + unknown]
