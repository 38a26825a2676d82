"""--load and --experts, with the real nsys around the stand-in server."""

import pytest

import vprof
from tests.record import standin
from tests.record.support import VPROF, program

KEY = "a-key-of-the-users"
# Two GPUs as nvidia-smi lists them: the stand-in's, which is stuck, and someone else's.
NVIDIA_SMI = """case "$1" in
--query-gpu=name) echo NVIDIA GB10;;
*clocks_event_reasons*)
    echo "0, GPU-theirs, NVIDIA GB10, 208, 3003, [N/A], 99, 40, 0x0000000000000000"
    echo "1, GPU-ours, NVIDIA GB10, 721, 3003, 14.21, 96, 48, 0x0000000000000000";;
*) exit 2;;
esac"""


def test_one_command_goes_from_nothing_to_an_answer(start, tmp_path):
    program(tmp_path / "node" / "bin" / "nvidia-smi", NVIDIA_SMI)
    engine = f"--serve --tp 2 --api-key {KEY} --fills-memory --enable-return-routed-experts"
    server = start(
        "--load 1,4 --prompt-tokens 9 --reply-tokens 40 --keep --experts", engine, program=[*VPROF, "record"]
    )
    server.wait_for("The server keeps running")
    again = start("--again out --load 2 --reply-tokens 10", program=[*VPROF, "record"])
    assert "(2 at once)" in " ".join(again.finish().split())
    server.ctrl_c()
    said = server.finish()
    for text in ("--gpu-memory-utilization 0.85", "Expert load is uneven", "[low-clock]"):
        assert text in said

    summary = vprof.load(server.folder / "out").summary()
    loads = [
        (load.concurrency, load.requests, load.failed, load.input_tokens, load.output_tokens) for load in summary.loads
    ]
    assert loads == [(1, 2, 0, 9, 40), (4, 8, 0, 9, 40)]
    assert summary.rate.tokens_per_s_per_request == summary.loads[0].tokens_per_s_per_request
    assert summary.output_tokens == 5 * 40  # the recorded waves, and nothing else
    assert [cost.requests for cost in summary.profiler_cost] == [1, 4]
    assert [(clock.index, clock.mhz, clock.watts) for clock in summary.gpu_clocks] == [(1, 721, 14)]
    deployment = summary.deployment
    assert (deployment.version, deployment.gpu, deployment.tp, deployment.max_num_seqs) == (
        "0.35.0",
        "NVIDIA GB10",
        2,
        64,
    )
    assert "The weights' sizes are those that vLLM loaded." in summary.ceiling.assumptions

    # Warm-up, two waves without the profiler, the request that opens the window, and one wave inside it.
    tokens = 5 * (16 + 3 * 40) + 1
    assert server.description()["experts"]["counts"] == [[0, 0, 0, 0], [tokens // 2, tokens // 2 + 1, 0, tokens]]
    assert server.description("out-2")["experts"]["counts"][1][3] == 2 * (10 + 3 * 10) + 1
    for suffix in ("json", "sqlite"):
        stored = next(server.folder.glob(f"out/*.{suffix}")).read_bytes()
        assert KEY.encode() not in stored
        assert standin.SECRET.encode() not in stored


def test_replicas_share_the_load_and_the_window(start):
    server = start("--load 16 --reply-tokens 5", "--serve --dp 2 --quiet")
    server.finish()
    summary = vprof.load(server.folder / "out").summary()
    assert (summary.deployment.dp, summary.output_tokens, summary.loads[0].failed) == (2, 16 * 5, 0)


@pytest.mark.parametrize(
    ("stage", "status"), [("hanging", 2), ("Warming up", 2), ("without the profiler", 2), ("time, recorded", 0)]
)
def test_ctrl_c_at_any_stage_leaves_no_process(start, stage, status):
    server = start("--load 2 --reply-tokens 60 --keep", "--serve --tp 2" + " --hang" * (stage == "hanging"))
    server.wait_for(stage)
    server.ctrl_c()
    assert ("It was interrupted" if status else "ended early") in server.finish(status)


def test_a_load_that_does_not_fit_leaves_a_kept_server_for_another_try(start):
    server = start("--load 1 --prompt-tokens 999 --keep --experts", "--serve")
    server.wait_for("exceed the server's --max-model-len of 1,000")
    assert "no experts were counted" in start("--again out --load 1 --reply-tokens 4").finish()
    server.ctrl_c()
    assert "started without --enable-return-routed-experts" in server.finish()


def test_a_key_that_the_command_does_not_show_is_asked_for(start):
    server = start("--load 1", f"--serve --api={KEY}")
    assert "Set VLLM_API_KEY" in server.finish(2)
