"""The ranges with which engines mark a step, in order of trust."""

import re
from collections.abc import Callable
from dataclasses import dataclass

PLUGIN_PREFIX = "vprof/1 "
_CONTEXT = re.compile(r"_generation_(\d{1,9})\(sq\d+sk(\d{1,15})|step\[DECODE bs=(\d{1,9}) .*g_sk=(\d{1,15})")
_PLUGIN_FIELD = re.compile(r" (\w+)=(\d{1,15})(?!\S)")


@dataclass(frozen=True)
class Label:
    """What a marker says of its step."""

    phase: str | None = None
    requests: int | None = None
    tokens: int | None = None  # scheduled, so with draft tokens
    number: int | None = None  # the same on every rank
    speculative: bool = False
    decoding: int | None = None  # of the requests, those that are past their prompts
    context: float | None = None  # tokens in a mean one of those


@dataclass(frozen=True)
class Marker:
    engine: str
    source: str
    pattern: re.Pattern[str]
    read: Callable[[re.Match[str]], Label]


def context_length(name: str) -> float | None:
    """The tokens in a mean decoding request, from the plug-in or the detailed form of an engine's marker."""
    if fields := plugin_fields(name, "step"):
        requests, tokens = fields.get("generation_requests"), fields.get("generation_length")
        return tokens / requests if requests and tokens else None
    match = _CONTEXT.search(name[:400]) if "sk" in name else None
    requests, tokens = (int(group) for group in match.groups() if group) if match else (0, 0)
    return tokens / requests if requests else None


def plugin_fields(name: str, kind: str) -> dict[str, int] | None:
    """The numbers in one of the plug-in's ranges, if it is of this kind."""
    if not name.startswith(f"{PLUGIN_PREFIX}{kind} "):
        return None
    return {key: int(value) for key, value in _PLUGIN_FIELD.findall(name)}


def _phase(prefilling: int, decoding: int) -> str | None:
    return {(True, True): "mixed", (True, False): "prefill", (False, True): "decode"}.get(
        (prefilling > 0, decoding > 0)
    )


def _counted(
    prefilling: int, prompt_tokens: int, decoding: int, decode_tokens: int, number: int | None = None
) -> Label:
    tokens = prompt_tokens + decode_tokens
    return Label(
        _phase(prefilling, decoding), prefilling + decoding, tokens, number, decode_tokens > decoding, decoding
    )


def _plugin(match: re.Match[str]) -> Label:
    """A dummy pass has none of these fields, and so no requests."""
    fields = plugin_fields(match.string, "step") or {}
    keys = ("context_requests", "context_tokens", "generation_requests", "generation_tokens")
    prefilling, prompt_tokens, decoding, decode_tokens = (fields.get(key, 0) for key in keys)
    return _counted(prefilling, prompt_tokens, decoding, decode_tokens, fields.get("n"))


def _tokens_and_requests(match: re.Match[str]) -> Label:
    prefilling, prompt_tokens, decoding, decode_tokens = map(int, match.groups())
    return _counted(prefilling, prompt_tokens, decoding, decode_tokens)


def _requests_only(match: re.Match[str]) -> Label:
    prefilling, decoding = map(int, match.groups())
    return Label(_phase(prefilling, decoding), prefilling + decoding, decoding=decoding)


def _sglang(match: re.Match[str]) -> Label:
    mode, requests, tokens = match[1], int(match[2]), int(match[3]) if match[3] else None
    if mode == "DECODE":
        return Label("decode", requests, requests)
    if mode.endswith("VERIFY"):
        return Label("decode", requests, tokens, speculative=True)
    return Label("prefill" if mode == "EXTEND" else "mixed", requests, tokens)


def _marker(engine: str, source: str, pattern: str, read: Callable[[re.Match[str]], Label]) -> Marker:
    return Marker(engine, source, re.compile(pattern.replace("#", r"\d{1,15}")), read)


PLUGIN = _marker("vLLM", "vprof's plug-in", f"{PLUGIN_PREFIX}(?:step|dummy) ", _plugin)
MARKERS = (
    PLUGIN,
    _marker(
        "SGLang", "SGLang's markers", r"step\[(DECODE|EXTEND|MIXED|(?:TARGET_)?VERIFY) bs=(#)(?: toks=(#))?", _sglang
    ),
    _marker(
        "vLLM",
        "vLLM's markers",
        r"execute_(?:#_)?context_(#)\((?:sq)?(#)[^)]{0,99}\)_generation_(#)\((?:sq)?(#)",
        _tokens_and_requests,
    ),
    _marker("vLLM", "vLLM's markers", r"execute_new_(#)_cached_(#)", _requests_only),
    _marker(
        "TensorRT-LLM",
        "TensorRT-LLM's markers",
        r"(?:\[Executor\] _forward_step #|executeStep): (#) ctx reqs, (?:# ctx tokens, )?(#) gen reqs",
        _requests_only,
    ),
    _marker("vLLM", "vLLM's scopes", r"(?:gpu_model_runner: preprocess|Preprocess)$", lambda _: Label()),
)
