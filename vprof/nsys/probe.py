"""What nsys and nvidia-smi say about themselves and the GPUs."""

import re
import subprocess
from pathlib import Path

_TIMEOUT_S = 30


def nsys_version(nsys: Path) -> str | None:
    version = re.search(r"version (\d+(?:\.\d+)+)", _answer(nsys, "--version") or "")
    return version[1] if version else None


def release(version: str) -> tuple[int, ...]:
    """A version without its build number."""
    return tuple(int(part) for part in version.split(".")[:3])


def profile_help(nsys: Path) -> str:
    return _answer(nsys, "profile", "--help") or ""


def gpu_names() -> list[str] | None:
    """One name for each GPU, or None where nvidia-smi is missing or fails."""
    answer = _answer("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return None if answer is None else [line.strip() for line in answer.splitlines() if line.strip()]


def _answer(*command: str | Path) -> str | None:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
