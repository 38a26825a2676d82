"""How the server was set up, from its log and from the command that started it."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from vprof.analysis.startup.attempts import Attempt, find_attempts, main_attempt
from vprof.redact import redact
from vprof.tables.log import Log

_SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "n": "nnodes",
    "sc": "speculative_config",
    "tp_size": "tensor_parallel_size",
    "model_tag": "model",
    "model_path": "model",
}
_SETTING = re.compile(r"""(?<![\w.])(\w{1,60})['"]?(?:=|: ?)(?:'([^']{0,500})'|"([^"]{0,500})"|([\w./+-]{1,500}|\{))""")
_NOT_SETTINGS = re.compile(r"config: |(?<=SpeculativeConfig)\([^)]{0,1000}\)|(?<=speculative_config': \{)[^}]{0,1000}")
_CAPTURE_SIZES = re.compile(r"""capture_sizes['"]?: ?\[([\d, ]{1,4000})\]""")


@dataclass(frozen=True)
class Settings:
    """What is not shown is None."""

    model: str | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None  # ranks that the experts are dealt among; 1 without expert parallelism
    eager: bool | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    speculative: bool | None = None
    acceptance_length: float | None = None
    transport: str | None = None  # the slowest that NCCL's channels use: "NET/Socket", "NET/IB", "SHM" or "P2P"
    all_reduce_backend: str | None = None  # the first in vLLM's order of choice, such as "CUSTOM" or "PYNCCL"
    nodes: int | None = None
    gpu: str | None = None
    weights_gib_per_rank: float | None = None  # of the rank that holds most
    is_moe: bool | None = None
    capture_sizes: tuple[int, ...] | None = None


def read_settings(logs: Sequence[Log], command_line: str = "") -> Settings:
    """Of several starts, this describes the last that served. The log outranks the command."""
    attempt = main_attempt(find_attempts(logs)) or Attempt([])
    flags = _flags(redact(command_line))
    args, config = (_logged(attempt, kind) for kind in ("args", "engine"))
    given = flags | args | config
    # A whole list of arguments shows the defaults too, unless a file supplies more.
    complete = "model" in args or ("model" in flags and not flags.keys() & {"config", "ep_size"})

    def size(name: str) -> int | None:
        return _count(given.get(name)) or (1 if complete and name not in given else None)

    def switch(name: str) -> bool | None:
        return given[name] not in ("False", "None") if name in given else False if complete else None

    tp, dp = size("tensor_parallel_size"), size("data_parallel_size")
    speculating = bool(attempt.all("stats")) and acceptance_length(attempt)
    ep = _count(attempt.value("expert_parallel", "size"))
    if ep is None and (expert_parallel := switch("enable_expert_parallel")) is not None:
        ep = tp and tp * (dp or 1) if expert_parallel else 1
    backends = attempt.value("all_reduce", "backends")
    gpu = attempt.value("gpu", "gpu") or attempt.value("untuned", "gpu")
    return Settings(
        model=given.get("model"),
        tp=tp,
        pp=size("pipeline_parallel_size"),
        dp=dp,
        ep=ep,
        eager=True if attempt.all("eager") else switch("enforce_eager"),
        quantization=_named(given.get("quantization")),
        kv_cache_dtype=_named(given.get("kv_cache_dtype")),
        speculative=True if speculating else switch("speculative_config"),
        acceptance_length=speculating or None,
        transport=_transport(attempt),
        all_reduce_backend=backends.split(",")[0].strip("' ") if backends else None,
        nodes=_nodes(attempt, given),
        gpu=gpu and gpu.replace("_", " "),
        weights_gib_per_rank=max((float(line.values["gib"]) for line in attempt.all("loaded")), default=None),
        is_moe=_is_moe(attempt),
        capture_sizes=_capture_sizes(attempt),
    )


def acceptance_length(attempt: Attempt) -> float | None:
    """Output tokens per step under speculation, with each window weighed by the tokens drafted in it."""
    stats = attempt.stats()
    windows = stats.loc[stats["acceptance_length"] >= 1, ["acceptance_length", "drafted_tokens"]].astype(float)
    weights = windows["drafted_tokens"].fillna(1)
    return round(float((windows["acceptance_length"] * weights).sum() / weights.sum()), 3) if weights.sum() else None


def _flags(command_line: str) -> dict[str, str]:
    if not re.search(r"vllm|sglang", command_line, re.IGNORECASE):
        return {}
    try:
        words = shlex.split(command_line)
        if "-c" in words[:-1] and "vllm" in (script := words[words.index("-c") + 1]):  # bash -c "vllm serve ..."
            words = shlex.split(script)
    except ValueError:
        words = command_line.split()
    flags = {}
    for word, following in zip(words, [*words[1:], "-"], strict=True):
        value = "True" if following.startswith("-") else following
        if word == "serve" and value != "True":
            flags["model"] = value
        elif word.startswith("-"):
            name, _, attached = word.lstrip("-").partition("=")
            name = name.partition(".")[0].replace("-", "_")
            if name.startswith("no_"):
                name, attached = name[3:], "False"
            flags[_SHORT_FLAGS.get(name, name)] = attached or value
    if not re.search(r"vllm (?:serve|bench (?:latency|throughput))|vllm\.entrypoints", command_line):
        flags["config"] = "unknown"  # a script may set anything
    return flags


def _logged(attempt: Attempt, kind: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for line in attempt.all(kind)[:1]:
        for name, *forms in _SETTING.findall(_NOT_SETTINGS.sub("", line.text)):
            found.setdefault("model" if name == "model_tag" else name, "".join(forms))
        if kind == "args" and not line.text.endswith(("}", ")")):
            found.pop("model", None)  # cut short, so it does not show what was left at its default
    return found


def _count(text: str | None) -> int | None:
    return int(text) or None if text and re.fullmatch(r"[0-9]{1,6}", text) else None


def _named(text: str | None) -> str | None:
    return None if text in (None, "None", "auto") else str(text).removeprefix("torch.")


def _transport(attempt: Attempt) -> str | None:
    used = {re.sub(r"^NET/IB.*", "NET/IB", line.values["transport"]) for line in attempt.all("channel")}
    return min(used, key=lambda name: (name != "NET/Socket", not name.startswith("NET"), name != "SHM"), default=None)


def _nodes(attempt: Attempt, given: dict[str, str]) -> int | None:
    counts = [int(line.values["nodes"]) for line in attempt.all("communicator")]
    remote = {line.node for line in attempt.lines if line.node}
    return max([*counts, _count(given.get("nnodes")) or 0, len(remote) + 1 if remote else 0]) or None


def _is_moe(attempt: Attempt) -> bool | None:
    layers = {line.values["layer"] for line in attempt.all("gpu", "untuned")}
    named = "moe" in (attempt.value("architecture", "architecture") or "").lower()
    if named or "MoE" in layers or attempt.all("moe", "expert_parallel"):
        return True
    # Newer versions give a dense model's ranks no expert group.
    return False if any("EP rank N/A" in line.text for line in attempt.all("joined")) else None


def _capture_sizes(attempt: Attempt) -> tuple[int, ...] | None:
    for line in attempt.all("engine"):
        if match := _CAPTURE_SIZES.search(line.text):
            return tuple(sorted(map(int, re.findall(r"\d{1,9}", match[1]))))
    return None
