"""What the words of the recorded command show, and which commands cannot be recorded."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from vprof.errors import VprofError

ROUTES_FLAG = "--enable-return-routed-experts"
_RAY_FLAG = re.compile(r"(--distributed[-_]executor[-_]backend|--data[-_]parallel[-_]backend|-dpb)[= ]ray\b")

RAY_REFUSAL = """Under Ray the workers are children of Ray, not of this command, so nsys would not reach them. \
Two ways can work:
1. The mp executor, with `vprof record` on each node (add --headless on all but the first):
     vprof record -- vllm serve MODEL --distributed-executor-backend mp --nnodes 2 --node-rank 0 --master-addr HEAD_IP
2. Let Ray start nsys, which must be on every node's PATH, and do not use `vprof record`:
     vllm serve MODEL --distributed-executor-backend ray --ray-workers-use-nsight
   Stop the server gracefully. Each node's reports land in /tmp/ray/session_latest/logs/nsight/."""


def check_command(command: Sequence[str]) -> None:
    """Refuse commands whose GPU work would happen in processes that nsys cannot see."""
    words = [Path(command[0]).name, *command[1:]]
    if words[0] == "ray" or _RAY_FLAG.search(" ".join(words)):
        raise VprofError(RAY_REFUSAL)
    if {"docker", "podman"} & set(words[:2]):
        raise VprofError(
            "nsys cannot see into a container from outside. Write a recorder to mount into it with: "
            "vprof record --script DIR"
        )
    if words[0] in ("curl", "wget") or words[:3] == ["vllm", "bench", "serve"]:
        raise VprofError(
            "This command is a client, and the GPU work happens in the server. Record the server with "
            "`vprof record -- vllm serve MODEL`, and run the client from another terminal."
        )


def option_value(command: Sequence[str], *names: str) -> str | None:
    """The first value of a flag or a variable by any of these names, also inside `sh -c '...'`."""
    words = _words(command)
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, attached = word.partition("=")
        if (name.replace("_", "-") if name.startswith("--") else name) in names:
            return attached if equals else following
    return None


def spans_nodes(command: Sequence[str]) -> bool:
    """Before vLLM's own words, -n may be that of `nice` or `srun`."""
    words = _words(command)
    own = words[words.index("serve") :] if "serve" in words else []
    return (option_value(words, "--nnodes") or option_value(own, "-n")) not in (None, "1")


def has_replicas_elsewhere(command: Sequence[str]) -> bool:
    replicas = option_value(command, "--data-parallel-size", "-dp")
    local = option_value(command, "--data-parallel-size-local", "-dpl")
    return replicas not in (None, "1") and (spans_nodes(command) or local not in (None, replicas))


def is_headless(command: Sequence[str]) -> bool:
    return "--headless" in _words(command)


def with_routes(command: Sequence[str]) -> list[str]:
    """A script's flags are its own, so there the user turns the routes on, and the plug-in says if they are off."""
    words = [Path(word).name for word in command]
    pairs = set(itertools.pairwise(words))
    is_vllms = pairs & {("vllm", "serve"), ("vllm", "bench")} or any(word.startswith("vllm.entry") for word in words)
    return [*command, ROUTES_FLAG] if is_vllms and option_value(command, ROUTES_FLAG) is None else list(command)


def _words(command: Sequence[str]) -> list[str]:
    words = list(command)
    for flag, script in itertools.pairwise(command):
        if re.fullmatch(r"-[a-z]{0,3}c", flag):
            with contextlib.suppress(ValueError):
                words += shlex.split(script)
    return words
