from pathlib import Path

import pytest

from tests.logs.support import API, ENGINE, answered, error, findings, logs_of, say, server, stats, up_to

OFFLINE = [line for line in up_to(server(), "world_size") if "APIServer" not in line]
LOST = error(9, "Exception: WorkerProc initialization failed", ENGINE)
NSYS = "$ nsys profile -f true -o 'my run' python run.py"
NCCL = "node:3:3 [0] NCCL INFO "
TWO_NODES = ", 'nnodes': 2"
TIMEOUT = error(400, "TimeoutError: RPC call to sample_tokens timed out.", ENGINE)
SHM_WAIT = "No available shared memory broadcast block found in 60 seconds."
CANCELLED = "slurmstepd: error: *** JOB 1 ON node CANCELLED AT 2026-03-02T13:00:00"
SEGFAULT = ["*** SIGSEGV received at time=1 ***", "    @ 0x1 224 cudaGraphLaunch"]


def also(*messages, **settings):
    return [*server(**settings), *(say(40, message) for message in messages)]


def compiling(begin, end=None):
    lines = [say(begin, "TileLang begins to compile kernel `mix`")]
    return [*lines, say(end, "TileLang completes to compile kernel `mix`")] if end else lines


def channel(transport):
    return f"{NCCL}Channel 00/0 : 0[0] -> 1[0] [send] via {transport}/0"


def queue(kv):
    return [stats(10 * window, 9.0, 4, waiting=600, kv=kv) for window in range(5)]


def accepting(length):
    return [say(0, f"SpecDecoding metrics: Mean acceptance length: {length}, Drafted: 9 tokens", API)]


# For each finding: a log that must give it, and a like one that must not.
CASES = {
    "start-failed": ([*OFFLINE, LOST], OFFLINE),
    "server-crashed": ([*server(), TIMEOUT], [*OFFLINE, TIMEOUT]),
    "start-unfinished": (OFFLINE, [*OFFLINE, *server(at=500)]),
    "requests-failing": ([*server(), answered(500)], [*server(), answered(200), answered(404, "GET /favicon.ico")]),
    "server-stalled": (
        [*server(), stats(40, 9.0, 1), stats(50, 0.0, 1), say(110, SHM_WAIT, ENGINE)],
        [*server(), stats(40, 0.0, 1), say(100, SHM_WAIT, ENGINE), stats(110, 9.0, 1), stats(120, 0.0, 0)],
    ),
    "time-limit": ([*server(), f"{CANCELLED} DUE TO TIME LIMIT ***"], [*server(), f"{CANCELLED} ***"]),
    "forked-workers": ([NSYS, *OFFLINE, LOST], [*OFFLINE, LOST]),
    "stale-report": (["Failed to create '/a.nsys-rep': File exists."], ["Generated:", "  /a.nsys-rep"]),
    "nsys-import-failed": (["The importer binary and its dependencies were not found."], ["Generating '/a.qdstrm'"]),
    "nsys-too-old": (
        ["Report was created in Nsight Systems version (2026.2), newer than your current version (2025.1)."],
        ["NVIDIA Nsight Systems version 2025.1"],
    ),
    "slow-download": (server(download=300), server(download=3)),
    "slow-weights": (server(weights=40), server(weights=40, gib=160, download=300)),
    "cold-compile": (server(compile=40), server(compile=40, cached=True)),
    "slow-cached-compile": (server(compile=40, cached=True), server(cached=True)),
    "startup-jit": ([*server(memory_profile=40), *compiling(21, 55)], [*server(), *compiling(40, 80)]),
    "slow-warmup": (server(memory_profile=9, warmup=9), server()),
    "slow-graph-capture": (server(graphs=40), server(graphs=40, config="'cudagraph_capture_sizes': [1, 2], ")),
    "slow-launch": (server(launch=55), server(launch=30)),
    "slow-rendezvous": (server(distributed=55), server(distributed=20)),
    "silent-gap": (server(memory_profile=120), server(weights=120)),
    "eager-mode": (server(config="enforce_eager=True, "), server(config="enforce_eager=False, ")),
    "socket-transport": (
        [*server(args=TWO_NODES), channel("NET/Socket")],
        [*server(), f"{NCCL}Using network Socket", f"{NCCL}NET/IB : No device found.", channel("P2P/IPC")],
    ),
    "transport-unknown": (server(args=TWO_NODES), [*server(args=TWO_NODES), channel("NET/IBext_v11")]),
    "slow-all-reduce": (
        also("Custom allreduce is disabled because it's not supported on more than two PCIe-only GPUs."),
        also("Custom allreduce is disabled because this process group spans across nodes."),
    ),
    "untuned-kernels": (
        also("Using default MoE config. Performance might be sub-optimal!"),
        also("Using configuration from /c/device_name=L4.json for MoE layer."),
    ),
    "marlin-fallback": (
        also("Your GPU does not have native support for FP4 computation"),
        also("Using Marlin backend"),
    ),
    "deepgemm-disabled": (also("DeepGEMM kernels are disabled: no nvcc."), also("DeepGEMM E8M0 enabled")),
    "jit-stall": (
        also("Triton kernel JIT compilation during inference: _topk."),
        [*server(memory_profile=40), *compiling(21, 55), stats(90, 9.0, 1)],
    ),
    "kv-cache-full": (queue(99.0), queue(9.5)),
    "poor-speculation": (accepting(1.05), accepting(2.6)),
}


@pytest.mark.parametrize("name", CASES)
def test_fires_only_where_it_should(name):
    fires, quiet = CASES[name]
    assert findings(logs_of(fires))[name].fix
    assert name not in findings(logs_of(quiet))


def test_every_finding_is_documented():
    page = "".join((Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("startup", "requests"))
    assert [name for name in CASES if f"`{name}`" not in page] == []


def test_a_sound_log_has_no_findings():
    assert findings(logs_of([*server(), stats(40, 9.0, 1)])) == {}


def test_the_corrected_command_is_the_users_own():
    assert findings(logs_of(CASES["forked-workers"][0]))["forked-workers"].fix.splitlines()[1] == (
        "  VLLM_WORKER_MULTIPROC_METHOD=spawn nsys profile --trace-fork-before-exec=true --cuda-graph-trace=node "
        "-f true -o 'my run' python run.py"
    )


@pytest.mark.parametrize(
    "lines",
    [
        [NSYS, *OFFLINE, error(9, "ValueError: bad flag"), LOST],
        ["VLLM_WORKER_MULTIPROC_METHOD=spawn nsys profile python run.py", *OFFLINE, LOST],
    ],
)
def test_fork_is_not_blamed_against_the_evidence(lines):
    assert "forked-workers" not in findings(logs_of(lines))


def test_a_compile_is_blamed_for_a_timeout_only_while_it_is_open():
    assert "still compiling" in findings(logs_of([*server(), *compiling(100), TIMEOUT]))["server-crashed"].text
    assert "not the reason" in findings(logs_of([*server(), *compiling(100, 105), TIMEOUT]))["server-crashed"].text


def test_nsys_is_blamed_for_a_segfault_only_if_it_was_there():
    assert "cuda-sw" in findings(logs_of([NSYS, *server(), *SEGFAULT]))["server-crashed"].fix
    assert "cuda-sw" not in findings(logs_of([*server(), *SEGFAULT]))["server-crashed"].fix


def test_a_failure_that_was_mended_is_only_a_note():
    assert findings(logs_of([*OFFLINE, LOST, *server(at=500)]))["start-failed"].kind == "note"


def test_a_stop_at_nccl_suggests_peer_to_peer():
    fix = findings(logs_of([*OFFLINE, say(9, "vLLM is using nccl==2.27")]))["start-unfinished"].fix
    assert "py-spy dump --pid 3  # rank 0" in fix
    assert "NCCL_P2P_DISABLE=1" in fix


def test_a_nodes_gpus_share_one_drive():
    def advice(args):
        return findings(logs_of(server(weights=40, gib=20, args=args))).get("slow-weights")

    assert advice(", 'tensor_parallel_size': 8") is None  # 8 x 0.54 GB/s
    on_two = advice(", 'tensor_parallel_size': 8, 'nnodes': 2")
    assert ("2.15 GB/s for a node's 4 GPUs" in on_two.text, round(on_two.saves_s)) == (True, 11)


def test_preemptions_in_a_stats_line_show_a_full_cache():
    line = stats(40, 9.0, 4).replace("GPU KV", "Preemptions: 3, GPU KV")
    assert "set running requests aside" in findings(logs_of([*server(), line]))["kv-cache-full"].text


def test_the_saving_on_weights_is_what_a_fast_drive_would_give():
    assert findings(logs_of(server(weights=40, gib=30)))["slow-weights"].saves_s == pytest.approx(
        40 - 32.2 / 3, abs=0.1
    )


def test_no_advice_to_save_a_few_seconds():
    assert "slow-weights" not in findings(logs_of(server(weights=15, gib=34)))  # a fast drive would save 3 s
    assert "slow-weights" in findings(logs_of(server(weights=15, gib=10)))


def test_speed_advice_beside_a_failure_is_only_for_a_long_phase_that_ended():
    failure = error(900, "ValueError: no")
    loading = up_to(server(), "Starting to load")
    assert list(findings(logs_of([*loading, failure]))) == ["start-failed"]
    assert list(findings(logs_of([*loading, say(900, "Still here")]))) == ["start-unfinished"]
    for seconds, expected in ((40, ["start-failed"]), (400, ["start-failed", "slow-weights"])):
        lines = [*up_to(server(weights=seconds), "Available KV"), error(seconds + 20, "ValueError: no")]
        assert list(findings(logs_of(lines))) == expected
