"""What a kernel does, told from its name."""

import re
from dataclasses import dataclass
from functools import lru_cache

from vprof.catalog import kernel_patterns as patterns
from vprof.catalog.kernel_names import is_launcher, short_name, split_name
from vprof.catalog.roles import Role

__all__ = ["KernelClass", "classify", "short_name"]

_TELLING_LENGTH = 512  # further on, a name holds only tile shapes and types


@dataclass(frozen=True)
class KernelClass:
    role: Role
    # moe: routing, experts, activation or combine. attention: core (once a layer) or helper.
    # norm_act: norm, activation, rotary, quant, kv_write or elementwise.
    part: str = ""
    operation: str = ""  # this field and the next three are for communication only
    backend: str = ""
    is_call: bool = False  # one collective, rather than the tail or helper of one
    fused: bool = False  # its time includes a norm


@lru_cache(maxsize=1 << 16)
def classify(name: str) -> KernelClass:
    function, rest = split_name(name)
    subject = function.removeprefix("kernel_cutlass_kernel_") + (rest if is_launcher(function) else "")
    subject = subject[:_TELLING_LENGTH]
    return _communication(subject, rest) or _compute(subject, rest)


def _communication(subject: str, rest: str) -> KernelClass | None:
    backend = next((backend for pattern, backend in patterns.BACKENDS if _has(pattern, subject)), None)
    if backend is None or _has(patterns.NOT_COMM, subject):
        return None
    return KernelClass(
        "comm",
        operation=next((operation for pattern, operation in patterns.OPERATIONS if _has(pattern, subject)), "unknown"),
        backend=backend,
        is_call=not _has(patterns.COMM_HELPERS, subject),
        fused=_has(patterns.FUSED_WITH_NORM, subject) and not _has(patterns.PLAIN_FUSION, rest),
    )


def _compute(subject: str, rest: str) -> KernelClass:
    for pattern, role, part in patterns.COMPUTE:
        if _has(pattern, subject):
            if role == "gemm" and _has(patterns.GROUPED_GEMM, subject + rest):
                return KernelClass("moe", "experts")
            return KernelClass(role, part)
    return KernelClass("other")


def _has(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None
