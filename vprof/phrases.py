"""Figures as a person would say them, and text that is safe to show."""

import re
from collections.abc import Callable, Iterable

RECORD_COMMAND = "vprof record -- vllm serve MODEL"
RDMA_DOCKER_FLAGS = "--device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1"

# Escape sequences and direction overrides in a kernel name or a log line must not act on the terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def counted(number: float, noun: str, plural: str | None = None) -> str:
    return f"{number:,.0f} {noun if number == 1 else plural or noun + 's'}"


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2 if size >= 0.1 or size == 0 else 3}f}"


def milliseconds(value: float) -> str:
    return f"{figure(value / 1000)} s" if abs(value) >= 10_000 else f"{figure(value)} ms"


def byte_size(value: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= size:
            return f"{figure(value / size)} {unit}"
    return f"{value:.0f} B"


def listed(items: Iterable[object]) -> str:
    words = [str(item) for item in items]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def capitalised(words: str) -> str:
    """Unlike str.capitalize, it leaves "MoE" and "NCCL" as they are."""
    return words[0].upper() + words[1:]


def shortened(text: str, length: int = 160) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def step_noun(phase: str | None) -> str:
    return "step" if phase == "unknown" else f"{phase} step"


def seconds(value: float) -> str:
    """Of a start, whose log is stamped in whole seconds. Without the unit."""
    return f"{value:.1f}" if abs(value) < 9.95 and value % 1 else f"{value:,.0f}"


def duration(value_s: float) -> str:
    return f"{seconds(value_s)} s" + f" ({value_s / 60:,.0f} min)" * (value_s >= 600)


def signed(words: Callable[[float], str]) -> Callable[[float], str]:
    """For a change, rounded as the figures that it is a change of."""
    return lambda value: "+" * (value > 0) + words(value)


def first_sentence(text: str) -> tuple[str, str]:
    """It, and the rest."""
    first, *rest = re.split(r"(?<=\.) ", text, maxsplit=1)
    return first, "".join(rest)
