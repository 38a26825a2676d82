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
    rows = query_gpus("name")
    return None if rows is None else [row[0] for row in rows]


def query_gpus(*fields: str) -> list[list[str]] | None:
    answer = _answer("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    if answer is None:
        return None
    return [[cell.strip() for cell in line.split(",")] for line in answer.splitlines() if line.strip()]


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
