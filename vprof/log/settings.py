"""How the server was set up, from its log and from the command that started it."""

import re
import shlex

from vprof.deployment import Deployment
from vprof.log.starts import StartLog
from vprof.redact import redact
from vprof.tables.line_kinds import LineKind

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


def read_settings(start_log: StartLog, command_line: str = "") -> Deployment:
    """The log outranks the command. The result names no sources."""
    flags = _flags(redact(command_line))
    args, config = (_logged(start_log, kind) for kind in (LineKind.ARGS, LineKind.ENGINE))
    given = flags | args | config
    # A whole list of arguments shows the defaults too, unless a file supplies more.
    complete = "model" in args or ("model" in flags and not flags.keys() & {"config", "ep_size"})

    def size(name: str) -> int | None:
        return _count(given.get(name)) or (1 if complete and name not in given else None)

    def switch(name: str) -> bool | None:
        return given[name] not in ("False", "None") if name in given else False if complete else None

    tp, dp = size("tensor_parallel_size"), size("data_parallel_size")
    speculating = bool(start_log.lines_of(LineKind.STATS)) and start_log.acceptance_length
    ep = _count(start_log.value(LineKind.EXPERT_PARALLEL, "size"))
    if ep is None and (expert_parallel := switch("enable_expert_parallel")) is not None:
        ep = tp and tp * (dp or 1) if expert_parallel else 1
    backends = start_log.value(LineKind.ALL_REDUCE, "backends")
    gpu = start_log.value(LineKind.GPU, "gpu") or start_log.value(LineKind.UNTUNED, "gpu")
    versions = (start_log.value(kind, "version") for kind in (LineKind.ENGINE, LineKind.HEADLESS, LineKind.BANNER))
    return Deployment(
        # Other programs print a banner or their arguments too.
        engine="vLLM" if start_log.lines_of(LineKind.ENGINE, LineKind.HEADLESS) else None,
        version=next(filter(None, versions), None),
        model=given.get("model"),
        tp=tp,
        pp=size("pipeline_parallel_size"),
        dp=dp,
        ep=ep,
        eager=True if start_log.lines_of(LineKind.EAGER) else switch("enforce_eager"),
        quantization=_named(given.get("quantization")),
        kv_dtype=_named(given.get("kv_cache_dtype")),
        speculative=True if speculating else switch("speculative_config"),
        acceptance_length=speculating or None,
        transport=_transport(start_log),
        all_reduce_backend=backends.split(",")[0].strip("' ") if backends else None,
        nodes=_nodes(start_log, given),
        gpu=gpu and gpu.replace("_", " "),
        weights_gib_per_rank=max(
            (float(line.values["gib"]) for line in start_log.lines_of(LineKind.LOADED)), default=None
        ),
        is_moe=_is_moe(start_log),
        capture_sizes=_capture_sizes(start_log),
    )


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


def _logged(start_log: StartLog, kind: LineKind) -> dict[str, str]:
    found: dict[str, str] = {}
    for line in start_log.lines_of(kind)[:1]:
        for name, *forms in _SETTING.findall(_NOT_SETTINGS.sub("", line.text)):
            found.setdefault("model" if name == "model_tag" else name, "".join(forms))
        if kind is LineKind.ARGS and not line.text.endswith(("}", ")")):
            found.pop("model", None)  # cut short, so it does not show what was left at its default
    return found


def _count(text: str | None) -> int | None:
    return int(text) or None if text and re.fullmatch(r"[0-9]{1,6}", text) else None


def _named(text: str | None) -> str | None:
    return None if text in (None, "None", "auto") else str(text).removeprefix("torch.")


def _transport(start_log: StartLog) -> str | None:
    used = {re.sub(r"^NET/IB.*", "NET/IB", line.values["transport"]) for line in start_log.lines_of(LineKind.CHANNEL)}
    return min(used, key=lambda name: (name != "NET/Socket", not name.startswith("NET"), name != "SHM"), default=None)


def _nodes(start_log: StartLog, given: dict[str, str]) -> int | None:
    counts = [int(line.values["nodes"]) for line in start_log.lines_of(LineKind.COMMUNICATOR)]
    remote = {line.node for line in start_log.lines if line.node}
    return max([*counts, _count(given.get("nnodes")) or 0, len(remote) + 1 if remote else 0]) or None


def _is_moe(start_log: StartLog) -> bool | None:
    layers = {line.values["layer"] for line in start_log.lines_of(LineKind.GPU, LineKind.UNTUNED)}
    named = "moe" in (start_log.value(LineKind.ARCHITECTURE, "architecture") or "").lower()
    if named or "MoE" in layers or start_log.lines_of(LineKind.MOE, LineKind.EXPERT_PARALLEL):
        return True
    # Newer versions give a dense model's ranks no expert group.
    return False if any("EP rank N/A" in line.text for line in start_log.lines_of(LineKind.JOINED)) else None


def _capture_sizes(start_log: StartLog) -> tuple[int, ...] | None:
    for line in start_log.lines_of(LineKind.ENGINE):
        if match := _CAPTURE_SIZES.search(line.text):
            return tuple(sorted(map(int, re.findall(r"\d{1,9}", match[1]))))
    return None
