"""Small logs, one for each kind of paste that is easy to misread, through the command."""

from pathlib import Path

import pytest

from tests.support.cli import vprof, vprof_json

FOLDER = Path(__file__).parent / "cases"
DRIVER = ["Error 803", "do not match", "compat"]
FLAG = ["unrecognized arguments: --no-such-flag", "Remove the argument, or change to a version"]

# The outcomes, the findings, words that must be there, and words that must not.
CASES = {
    "aiter-build-wait": (
        ["unfinished"],
        ["start-unfinished"],
        ["rank 0 is building AITER's module_rmsnorm, and rank 1 waits on its lock", "Wait", "aiter/jit"],
        ["all-reduce"],
    ),
    "bad-flag": (["failed"], ["start-failed"], FLAG, []),
    "batch-collapse": (
        ["ready"],
        ["throughput-collapse"],
        ["from 19.0 tokens/s with 1 request to 0.40 with 2", "quantization=gguf", "another format"],
        [],
    ),
    "driver-803-no-remedy": (["failed"], ["start-failed"], ["line 9", *DRIVER], []),
    "driver-803-paste": (["failed"], ["start-failed"], DRIVER, []),
    "gloo-error-outside-traceback": (
        ["failed"],
        ["start-failed"],
        ["Gloo connectFullMesh failed", "On every node", "GLOO_SOCKET_IFNAME="],
        [],
    ),
    "inspect-hides-real-error": (
        ["failed"],
        ["start-failed"],
        ["ModuleNotFoundError: No module named 'torchvision'", "pip install torchvision"],
        ["CalledProcessError"],
    ),
    "launcher-line-read-as-ready": (["failed"], ["start-failed"], FLAG, [" ready"]),
    "no-remedy-moe-backend": (["failed"], ["start-failed"], ["Unsupported mxfp4_backend", "Remove --moe-backend"], []),
    "no-remedy-ray-timeout": (
        ["crashed"],
        ["server-crashed"],
        ["RayChannelTimeoutError", "now 10 s", "before starting", "export RAY_CGRAPH_get_timeout=600"],
        [],
    ),
    "preemption-warnings-only": ([], ["kv-cache-full"], ["at least 451 preemptions"], []),
    "queue-at-max-num-seqs": (
        ["ready"],
        ["queueing"],
        ["queue at --max-num-seqs 64", "KV cache 14% full", "Raise it: --max-num-seqs 128"],
        ["most likely"],
    ),
    "ray-memory-monitor-wrong-fix": (
        ["failed"],
        ["start-failed"],
        ["Ray's memory monitor killed", "RAY_memory_monitor_refresh_ms=0", "every node", "The risk is"],
        ["dmesg"],
    ),
    "requests-all-fail": (["ready"], ["requests-failing"], ["3 of 3 requests failed", "--chat-template"], []),
    "silent-end-after-compile": (["unfinished"], ["start-unfinished"], ["dmesg", "cicc", "MAX_JOBS=1"], []),
    "speed-advice-on-failed-load": (["failed"], ["start-failed"], ["The weights do not fit"], []),
    "thread-quotes-other-issues": (["crashed"], ["server-crashed"], ["replay of a CUDA graph"], [" after "]),
    "wasted-draft-tokens": (
        ["ready"],
        ["poor-speculation"],
        ["2.00 tokens a step of a possible 16", "positions 5 to 15 are never accepted", '"num_speculative_tokens": 3'],
        [],
    ),
}
SGLANG = ["sglang-failure-refused", "sglang-ready-read-as-unfinished"]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    outcomes, ids, present, absent = CASES[name]
    path = FOLDER / f"{name}.log"
    answer = vprof_json("summarize", path)
    assert [start["outcome"] for start in answer["starts"]] == outcomes
    assert [finding["id"] for finding in answer["findings"]] == ids
    text = " ".join(vprof("summarize", path).out.replace(str(path), "").split())
    assert [words for words in present if words not in text] == []
    assert [words for words in absent if words in text] == []


@pytest.mark.parametrize("name", SGLANG)
@pytest.mark.parametrize("command", ["summarize", "startup"])
def test_sglang_is_refused_by_name(name, command):
    outcome = vprof(command, FOLDER / f"{name}.log")
    assert (outcome.status, outcome.out) == (2, "")
    assert "this is SGLang's log, and only vLLM's are read" in outcome.err


def test_every_case_is_tested():
    assert sorted(path.stem for path in FOLDER.iterdir()) == sorted([*CASES, *SGLANG])
