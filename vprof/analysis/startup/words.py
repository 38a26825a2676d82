"""Phases and activities as a person would name them."""

from vprof.analysis.startup.result import Quote

PHASE_WORDS = {
    "launch": "process launch",
    "distributed": "GPU and rank set-up",
    "download": "download",
    "weights": "loading weights",
    "compile": "torch.compile",
    "jit": "kernel JIT",
    "memory_profile": "memory profiling",
    "kv_cache": "KV cache set-up",
    "warmup": "warm-up",
    "graphs": "CUDA graph capture",
    "server": "API server set-up",
    "unexplained": "unexplained",
    "serving": "serving",
}

ACTIVITY_WORDS = {
    "nccl_setup": "NCCL set-up",
    "module_load": "loading CUDA modules",
    "copy_to_gpu": "copies to the GPU",
    "graph_capture": "graph capture",
    "file_read": "file reads",
    "compiler": "child compilers",
}


def duration(seconds: float) -> str:
    if seconds >= 600:
        return f"{seconds:,.0f} s ({seconds / 60:,.0f} min)"
    return f"{seconds:.1f} s" if 0 < seconds < 9.95 and seconds % 1 else f"{seconds:.0f} s"


def during(phase: str | None) -> str:
    return "" if phase in (None, "unexplained") else f" during {PHASE_WORDS[str(phase)]}"


def place(quote: Quote) -> str:
    return f"line {quote.line:,} of {quote.file}"
