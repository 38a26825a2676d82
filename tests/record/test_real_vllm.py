"""`record`, then `summarize`, on real vLLM. Collected only when VPROF_TEST_VLLM_MODEL names a small model's folder.

VPROF_TEST_VLLM_PREFIX is a command that runs its arguments with that vLLM's `python` and `vllm` on PATH.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import vprof
from tests.record import vllm_keep, vllm_load, vllm_stream
from tests.record.support import VPROF
from tests.record.vllm_load import PORT, SKIP, STEPS

NGRAM = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}'
MODEL = os.environ.get("VPROF_TEST_VLLM_MODEL")
SERVE = ["vllm", "serve", MODEL, "--load-format=dummy", "--enforce-eager", "--host=127.0.0.1", f"--port={PORT}"]
SERVE += ["--max-model-len=512", f"--kv-cache-memory-bytes={1 << 27}"]


@pytest.fixture
def run(tmp_path, nsys):
    def run(mode, *arguments, window=f"--steps={STEPS}"):
        folder, result = tmp_path / "capture", tmp_path / "received"
        record = [*VPROF, "record", f"--nsys={nsys}", f"--output={folder}", f"--skip={SKIP}", window, "--"]
        load = ["python", vllm_load.__file__, mode, result]
        command = [*load, *record, *SERVE] if mode == "serve" else [*record, *load, MODEL]
        prefix = shlex.split(os.environ.get("VPROF_TEST_VLLM_PREFIX", ""))
        subprocess.run([*prefix, "env", "VLLM_NO_USAGE_STATS=1", *command, *arguments], check=True, timeout=900)
        summary = json.loads(subprocess.check_output([*VPROF, "summarize", "--json", folder]))
        steps = {name: phase["steps"] for name, phase in summary["phases"].items() if phase}
        assert summary["output_tokens"] == int(Path(result).read_text())
        return steps, summary

    return run


@pytest.mark.parametrize("tp", [1, 2])
def test_served(run, tp):
    steps, summary = run("serve", f"--tensor-parallel-size={tp}")
    assert steps == {"prefill": 1, "decode": STEPS - 1}
    assert len(summary["ranks"]) == tp


def test_served_with_speculation(run):
    steps, summary = run("serve", f"--speculative-config={NGRAM}", window="--seconds=15")
    assert sum(steps.values()) < summary["output_tokens"]


def test_offline(run):
    steps, _ = run("offline")
    assert steps == {"decode": STEPS}


def test_offline_with_speculation(run):
    steps, summary = run("offline", NGRAM)
    assert steps == {"decode": STEPS}
    assert summary["output_tokens"] > STEPS


DENSE = '{"architectures": ["Qwen3ForCausalLM"], "num_experts": 0}'


@pytest.mark.parametrize(
    ("streams", "prompts", "arguments"), [(1, 3, []), (2, 0, ["-dp=2", f"--hf-overrides={DENSE}"])], ids=["mixed", "dp"]
)
def test_the_headline_is_what_streaming_clients_got(tmp_path, nsys, streams, prompts, arguments):
    folder, result, skip, steps = tmp_path / "capture", tmp_path / "times", 40, 150
    record = [*VPROF, "record", f"--nsys={nsys}", f"--output={folder}", f"--skip={skip}", f"--steps={steps}", "--"]
    clients = ["python", vllm_stream.__file__, result, str(streams), str(prompts)]
    prefix = shlex.split(os.environ.get("VPROF_TEST_VLLM_PREFIX", ""))
    serve = [*SERVE, "--max-model-len=1024", *arguments]
    subprocess.run([*prefix, "env", "VLLM_NO_USAGE_STATS=1", *clients, *record, *serve], check=True, timeout=900)
    rate = json.loads(subprocess.check_output([*VPROF, "summarize", "--json", folder]))["rate"]
    # The engine pauses at each edge of the window, while nsys starts and stops.
    windows = [(times[skip], times[skip + steps - 2]) for times in json.loads(result.read_text())]
    tokens, (starts, ends) = streams * (steps - 2), zip(*windows, strict=True)
    assert rate["tokens_per_s_per_request"] == pytest.approx(tokens / (sum(ends) - sum(starts)), rel=0.05)
    assert rate["tokens_per_s"] == pytest.approx(tokens / (max(ends) - min(starts)), rel=0.05)


def scene(nsys, folder, name, *arguments):
    return [sys.executable, "-m", vllm_keep.__name__, str(nsys), str(folder), name, *SERVE, *arguments]


def play(command, **variables):
    prefix = shlex.split(os.environ.get("VPROF_TEST_VLLM_PREFIX", ""))
    variables |= {"VLLM_NO_USAGE_STATS": 1, "VPROF_CACHE": os.environ["VPROF_CACHE"]}
    settings = [f"{name}={value}" for name, value in variables.items()]
    subprocess.run([*prefix, "env", *settings, *command], check=True, timeout=900)


def needed(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def assert_answers(folders, ranks):
    for name, concurrencies in (("out", [1, 4]), ("out-2", [2]), ("out-3", [1]), ("out-4", [4])):
        summary = vprof.load(*(folder / name for folder in folders)).summary()
        assert [(load.concurrency, load.failed) for load in summary.loads] == [(each, 0) for each in concurrencies]
        assert summary.output_tokens == sum(load.concurrency * load.output_tokens for load in summary.loads)
        assert summary.deployment.tp * summary.deployment.dp == ranks
        assert 0 < summary.ceiling.share_of_ceiling < 1
        assert "The weights' sizes are those that vLLM loaded." in summary.ceiling.assumptions
        assert summary.plan.calibrated_on
        assert [start.outcome for start in summary.starts] == ["ready"]


@pytest.fixture(params=["one", "dp", "two-hosts"])
def layout(request):
    return request.param


@pytest.fixture
def play_on(tmp_path, nsys, layout):
    """Plays a scene on the head, and another on the second node if there is one. It returns each node's folder.

    VPROF_TEST_TWO_HOSTS is a command that runs two shell commands on two hosts, the first of them at 192.0.2.1.
    """
    head, other = tmp_path / "head", tmp_path / "other"

    def on_one_host(name, _, **variables):
        arguments = ["-dp=2", f"--hf-overrides={DENSE}"] if layout == "dp" else []
        play(scene(nsys, head, name, *arguments), **variables)
        return [head]

    def on_two_hosts(name, others_name, **variables):
        both = ["-tp=2", "--distributed-executor-backend=mp", "-n", "2", "--master-addr=192.0.2.1"]
        nodes = {
            head: scene(nsys, head, name, *both, "--node-rank=0"),
            other: scene(nsys, other, others_name, *both, "--node-rank=1", "--headless"),
        }
        commands = [f"{shlex.join(node)} && touch {path}-ok; touch {path}-ended" for path, node in nodes.items()]
        play([*shlex.split(needed("VPROF_TEST_TWO_HOSTS")), *commands], **variables)
        assert len(list(tmp_path.glob("*-ok"))) == 2
        return [head, other]

    return on_two_hosts if layout == "two-hosts" else on_one_host


def test_a_kept_server_answers_four_times(play_on, layout):
    folders = play_on("keep", "follow")
    assert_answers(folders, ranks=1 if layout == "one" else 2)
    assert [start.outcome for start in vprof.load(folders[-1] / "out").summary().starts] == ["ready"]


def test_a_killed_engine_is_given_as_the_cause(play_on):
    head = play_on("kill_the_engine", "outlive_the_head")[0]
    (terminal,) = head.glob("terminal-*.txt")
    assert re.search(r"vLLM's engine died|The command ended with exit status", terminal.read_text())
    assert [start.outcome for start in vprof.load(head / "out-2").summary().starts] == ["crashed"]


@pytest.mark.parametrize(
    ("stage", "status"),
    [
        ("Once vLLM is ready", 2),
        ("Initializing a V1 LLM engine", 2),
        ("4 requests at a time, without the profiler", 2),
        ("4 requests at a time, recorded", 0),
        ("Writing the report", 0),
    ],
)
def test_ctrl_c_leaves_no_process(play_on, stage, status):
    head = play_on("interrupt", "outlive_the_head", STAGE=stage, STATUS=status)[0]
    assert len(list(head.glob("out/*.nsys-rep"))) == (status == 0)


def test_experts_are_counted_as_the_replies_routes_give_them(tmp_path, nsys):
    """VPROF_TEST_VLLM_WITH_ROUTES is a PYTHONPATH for a vLLM that can return routes here: on CPU, 0.30."""
    play(scene(nsys, tmp_path, "routes"), PYTHONPATH=needed("VPROF_TEST_VLLM_WITH_ROUTES"))
    recorded, replied = (vprof.load(tmp_path / name).moe().experts for name in ("out", "routes.npy"))
    assert recorded.tokens == replied.tokens > 100
    assert recorded.load.equals(replied.load)


def test_a_preempted_requests_recompute_is_no_speculation(tmp_path, nsys):
    small = ["--num-gpu-blocks-override=7", "--max-num-batched-tokens=64", "--max-num-seqs=4"]
    play(scene(nsys, tmp_path, "preempt", *small, "--no-enable-prefix-caching"))
    steps = vprof.load(tmp_path / "out").steps()
    assert (steps["tokens"] - steps["requests"]).sum() > 4 * 100 + 100  # more than the prompts, so some were read again
    decoding = steps[steps["phase"] == "decode"]
    assert decoding["tokens"].equals(decoding["requests"])
