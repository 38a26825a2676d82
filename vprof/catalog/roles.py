"""The rows of a budget, in the order in which they are told."""

from typing import Literal, get_args

# The rows that a kernel's name can settle.
Role = Literal["attention", "gemm", "moe", "norm_act", "sampling", "memory", "comm", "other"]
ROLES: tuple[Role, ...] = get_args(Role)

ROW_LABELS = {
    "attention": "attention",
    "gemm": "dense GEMM",
    "moe": "MoE",
    "norm_act": "norms, activations",
    "sampling": "sampling",
    "memory": "memory copies",
    "comm_transfer": "communication: transfer",
    "comm_wait": "communication: waiting",
    "comm": "communication",
    "graph": "untraced CUDA graphs",
    "other": "other kernels",
    "idle_host": "idle: waiting for the CPU",
    "idle_gpu": "idle: between kernels",
}

ROWS = tuple(ROW_LABELS)
IDLE_ROWS = ("idle_host", "idle_gpu")
COMM_ROWS = ("comm_transfer", "comm_wait", "comm")
COMPUTE_ROWS = tuple(row for row in ROWS if row not in IDLE_ROWS + COMM_ROWS)
