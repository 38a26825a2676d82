"""Bytes over bandwidth, set beside the measured rate."""

import pandas as pd

from vprof import thresholds
from vprof.catalog.gpus import Gpu, find_gpu
from vprof.deployment import Deployment
from vprof.errors import VprofError
from vprof.model.traffic import Traffic, logged_traffic, model_traffic
from vprof.phrases import byte_size, figure, milliseconds
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.tables.model import BadSize, Model
from vprof.topics.ceiling.measured import Measured, as_measured
from vprof.topics.ceiling.result import Ceiling
from vprof.topics.ceiling.waterfall import waterfall

_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


ADD_THE_MODEL = "To learn whether this is all that the hardware can do, add the model's folder or its config.json."


@once_per_run
def ceiling_of(run: LoadedRun) -> Ceiling:
    """Raises VprofError, asking for what is missing."""
    return analyse_ceiling(run.model, *as_measured(run))


@once_per_run
def ceiling_or_need(run: LoadedRun) -> Ceiling | str:
    """For answers that go on without a ceiling."""
    try:
        ceiling = ceiling_of(run)
    except BadSize:
        raise
    except VprofError as error:
        return str(error)
    # From a log alone it holds only for a dense model, which is worth saying only beside a measured rate.
    return ceiling if run.model or ceiling.measured_tokens_per_s_per_request else ADD_THE_MODEL


def known_ceiling(run: LoadedRun) -> Ceiling | None:
    ceiling = ceiling_or_need(run)
    return ceiling if isinstance(ceiling, Ceiling) else None


def analyse_ceiling(model: Model | None, deployment: Deployment, measured: Measured | None = None) -> Ceiling:
    traffic = model_traffic(model, deployment, deployment.tp or 1) if model else logged_traffic(deployment)
    gpu, bandwidth = _hardware(deployment, needs_tp=model is not None)
    size = int(traffic.parts["bytes"].sum())
    shares = traffic.parts["bytes"] / size
    # A token passes through the pipeline's stages one after another.
    step_ms = size * (deployment.pp or 1) / bandwidth / 1e6
    rate = (deployment.acceptance_length or 1) * 1000 / step_ms
    parts = traffic.parts.assign(share=shares, ms=shares * step_ms)

    share, steps = _compare(parts, rate, deployment, measured)
    is_moe = model.experts is not None if model else deployment.is_moe
    if is_moe is None and measured and share and share > 1:
        raise VprofError(
            f"The measured {figure(measured.tokens_per_s_per_request)} tokens/s is above the {figure(rate)} that "
            f"reading all {byte_size(size)} of a rank's weights would allow, so a step reads only part of them, "
            "as in an MoE model. For the ceiling, add the model's folder or its config.json to the inputs."
        )
    return Ceiling(
        parameters=traffic.layout.parameters if traffic.layout else None,
        active_parameters=traffic.layout.active_parameters if traffic.layout else None,
        bytes_per_step=size,
        tokens_per_s_per_request=rate,
        tokens_per_s=rate * (deployment.batch or 1),
        step_ms=step_ms,
        quantised_tokens_per_s_per_request=rate * size / traffic.quantised_bytes if traffic.quantised_bytes else None,
        gpu=gpu.name if gpu else deployment.gpu,
        bandwidth_gb_s=bandwidth,
        tp=deployment.tp,
        batch=deployment.batch or 1,
        context=deployment.context,
        speculative=deployment.may_draft,
        counts_steps=deployment.may_draft and not deployment.acceptance_length,
        has_draft_layers=bool(model.config.size(*_DRAFT_LAYERS)) if model else None,
        is_moe=is_moe,
        parts=parts.sort_values("bytes", ascending=False, ignore_index=True),
        assumptions=[_bandwidth_words(deployment, bandwidth), *traffic.assumptions, *_serving_words(deployment)],
        measured_tokens_per_s_per_request=measured.tokens_per_s_per_request if measured else None,
        measured_source=measured.source if measured else None,
        share_of_ceiling=share,
        mismatch=_mismatch(traffic, deployment, gpu, share, steps),
        waterfall=steps,
    )


def _hardware(deployment: Deployment, needs_tp: bool) -> tuple[Gpu | None, float]:
    """With a bandwidth given, the GPU need not be in the catalog, and is not looked up."""
    missing = []
    if not deployment.gpu and not deployment.bandwidth_gb_s:
        missing.append("the GPU: pass --gpu NAME, such as --gpu GB10, or --bandwidth in GB/s")
    if needs_tp and not deployment.tp:
        missing.append("the tensor-parallel size: pass --tp N, which is --tp 1 for one GPU")
    if missing:
        raise VprofError(f"The ceiling needs {'. It also needs '.join(missing)}.")
    if deployment.bandwidth_gb_s:
        return None, deployment.bandwidth_gb_s
    gpu = find_gpu(deployment.gpu or "")
    return gpu, gpu.bandwidth_gb_s


def _compare(
    parts: pd.DataFrame, rate: float, deployment: Deployment, measured: Measured | None
) -> tuple[float | None, pd.DataFrame | None]:
    # A log counts accepted drafts as tokens, so without their number its rate says nothing of a step's time.
    if not measured or (deployment.may_draft and not deployment.acceptance_length and not measured.step_ms):
        return None, None
    share = measured.tokens_per_s_per_request / rate
    if not (share and measured.step_ms and measured.budget_ms and sum(measured.budget_ms.values())):
        return share, None
    ceiling_ms = parts.groupby("row")["share"].sum() * share * measured.step_ms
    return share, waterfall(
        ceiling_ms.to_dict(), measured.budget_ms, measured.step_ms, measured.tokens_per_s_per_request
    )


def _mismatch(
    traffic: Traffic, deployment: Deployment, gpu: Gpu | None, share: float | None, steps: pd.DataFrame | None
) -> str | None:
    if share and share > 1:
        return f"The measured rate is {share:.0%} of the ceiling, which the memory cannot deliver."
    if steps is not None and steps["beyond_ms"].min() < -1e-6:
        early = milliseconds(-steps["beyond_ms"].min())
        return f"The kernels finish {early} sooner than the memory could deliver a step's bytes."
    if traffic.held_bytes and deployment.weights_gib_per_rank:
        loaded = deployment.weights_gib_per_rank * 2**30
        if not thresholds.LOGGED_SIZE_RANGE[0] <= loaded / traffic.held_bytes <= thresholds.LOGGED_SIZE_RANGE[1]:
            return (
                f"The log says that a rank loaded {byte_size(loaded)} of weights, "
                f"where this config and setup give {byte_size(traffic.held_bytes)}."
            )
    elif traffic.held_bytes and gpu and traffic.held_bytes > gpu.most_memory_gib * 2**30:
        return (
            f"Each {gpu.name} would hold {byte_size(traffic.held_bytes)} of weights, "
            f"and has no more than {gpu.most_memory_gib} GB of memory."
        )
    return None


def _bandwidth_words(deployment: Deployment, bandwidth: float) -> str:
    speed = f"{bandwidth:,.0f} GB/s"
    source = (
        f"the {speed} of --bandwidth" if deployment.bandwidth_gb_s else f"its nominal {speed}; real kernels get less"
    )
    return f"Memory delivers {source}. Arithmetic, communication and the host take no time."


def _serving_words(deployment: Deployment) -> list[str]:
    words = []
    if deployment.batch is None:
        words.append("One request decodes at a time. For more, pass --batch N.")
    if (deployment.pp or 1) > 1:
        words.append(f"Each token passes through {deployment.pp} equal pipeline stages in turn.")
    if deployment.may_draft and deployment.acceptance_length:
        words.append(
            f"Speculation yields {figure(deployment.acceptance_length)} tokens a step, and drafting takes no time."
        )
    elif deployment.may_draft:
        words.append("Speculation is on, and its yield is unknown: rates are steps/s until you pass --acceptance N.")
    else:
        words.append("A step yields one token for each request: no speculation.")
    return words
