"""A sentence for each large budget row that no finding speaks of."""

from collections.abc import Collection

from vprof import thresholds
from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import capitalised
from vprof.run.loaded import LoadedRun
from vprof.trace.phases import Phase

_OF_THE_WEIGHTS = ("near-ceiling", "below-ceiling", "slow-op")
_FINDINGS_ON = {
    "gemm": _OF_THE_WEIGHTS,
    "moe": _OF_THE_WEIGHTS,
    "comm_transfer": ("slow-transfer", "slower-than-link", "socket-transport"),
    "comm_wait": ("late-rank", "comm-heavy", "expert-imbalance"),
    "comm": ("comm-heavy", "socket-transport"),
    "graph": ("graphs-not-traced",),
    "other": ("unrecognised-kernels",),
    "idle_host": ("host-bound", "profiler-overhead"),
}
_SMALL_KERNELS = "that is unusual, except in a small model. See which kernels with vprof kernels"
_WHY = {
    "attention": "it grows with the requests and the length of their context",
    "norm_act": _SMALL_KERNELS,
    "sampling": "that is unusual, except in a small model. Penalties, top-p and logprobs add to it",
    "memory": "that is unusual. Look for weights or a KV cache that are offloaded to the CPU",
    "other": "vprof does not know them. See them with vprof kernels",
    "comm_wait": "the ranks wait for whichever host is late",
    "idle_gpu": "the kernels are very short, or wait for an event or another process, or their records were lost",
}


def large_row_notes(run: LoadedRun, finding_ids: Collection[str]) -> list[str]:
    phase = run.trace.main_phase
    if phase is None:
        return []
    rows_by_reason: dict[str, list[str]] = {}
    for row in phase.budget_ms:
        if phase.share(row) > thresholds.LARGE_ROW and not set(_FINDINGS_ON.get(row, ())) & set(finding_ids):
            rows_by_reason.setdefault(_reason(run, row), []).append(row)
    return [_sentence(phase, rows, reason) for reason, rows in rows_by_reason.items()]


def _sentence(phase: Phase, rows: list[str], reason: str) -> str:
    labels = " and ".join(ROW_LABELS[row] for row in rows)
    return f"{capitalised(labels)}, {phase.share(*rows):.0%} of a step: {reason}."


def _reason(run: LoadedRun, row: str) -> str:
    if row in ("gemm", "moe"):
        return "a large share is expected, as multiplying by the weights is a model's main work"
    if run.trace.pipelined and row.startswith(("idle", "comm")):
        return "a pipeline's stages wait for each other, the more so with few requests"
    if row == "idle_gpu" and not run.health.launches.launched:
        return "the capture has no CUDA calls, so it cannot show whether the GPU waited for the CPU"
    if row == "idle_host":
        return "the capture lost records, so some of that may have been work"
    return _WHY.get(row, "see vprof steps")
