"""What a start was doing, as a person would say it."""

from vprof.catalog.startup_phases import PHASE_WORDS

ACTIVITY_WORDS = {
    "nccl_setup": "NCCL set-up",
    "module_load": "loading CUDA modules",
    "copy_to_gpu": "copies to the GPU",
    "graph_capture": "graph capture",
    "file_read": "file reads",
    "compiler": "child compilers",
}


def during(phase: str | None) -> str:
    return "" if phase in (None, "unexplained") else f" during {PHASE_WORDS[str(phase)]}"
