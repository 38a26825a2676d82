"""The headline is what a streaming user got. The traces here are simulated."""

import pytest

import vprof
from tests.logs.support import server, stats
from tests.support.cli import vprof as command
from tests.support.server import SEND_RECV, Worker
from tests.support.simulator import Scenario, decode, mixed, prefill, simulate
from tests.support.torch_trace import ARGMAX, ATTENTION, GEMM, Trace

EXPERTS = "fused_moe_kernel"
DISPATCH = "ncclDevKernel_AllGather_RING_LL"


@pytest.fixture
def load(tmp_path):
    def save_and_load(*traces, **options):
        return vprof.load(*(trace.save(tmp_path / f"{index}.json") for index, trace in enumerate(traces)), **options)

    return save_and_load


def marked(trace, marker, ms, *more):
    """A step of exactly this length."""
    trace.range(marker, trace.now, 5).then(ATTENTION, *more, each=100)
    return trace.then(GEMM, each=1000 * ms - 100 * (1 + len(more)))


def vllm(prompts, decoding):
    return f"execute_context_{prompts}({500 * prompts})_generation_{decoding}({decoding})"


def plugin(number, decoding):
    sizes = f"generation_requests={decoding} generation_tokens={decoding}"
    return f"vprof/1 step n={number} context_requests=0 context_tokens=0 {sizes}"


def rates(run):
    rate = run.summary().rate
    return rate.tokens_per_s_per_request, rate.tokens_per_s


def test_steps_with_other_requests_prompts_count(load, tmp_path):
    trace = marked(Trace(), vllm(2, 0), 300)  # before its first token, a request is not decoding
    for _ in range(3):
        for _ in range(9):
            marked(trace, vllm(0, 2), 10)
        marked(trace, vllm(3, 2), 110)
    run = load(marked(trace, vllm(0, 2), 10))
    assert rates(run) == pytest.approx((50, 100))
    assert run.summary().phases["decode"].tokens_per_s_per_request == pytest.approx(100)
    words = command("summarize", tmp_path / "0.json").words
    assert "50.0 tokens/s per request (100 in all), counting 3 steps" in words
    assert "Pure decode: 100 tokens/s per request (200 in all)" in words


@pytest.mark.parametrize("markers", ["vllm", "plugin", "none"])
def test_mixed_load_with_markers_and_without(tmp_path, markers):
    schedule = prefill(64) + (decode(9) + mixed(900, 1)) * 4 + decode(1)
    truth = simulate(Scenario(schedule, markers=markers), tmp_path)
    waited_ms = sum(step.duration_ms for step in truth.steps[1:-1])
    assert rates(vprof.load(tmp_path))[0] == pytest.approx(40_000 / waited_ms, rel=0.01)


@pytest.mark.parametrize("markers", ["vllm", "none"])
def test_a_request_after_another_waited_for_no_prompt(tmp_path, markers):
    simulate(Scenario((prefill(900) + decode(9)) * 3, markers=markers), tmp_path)
    summary = vprof.load(tmp_path).summary()
    assert summary.rate.tokens_per_s_per_request == pytest.approx(summary.phases["decode"].tokens_per_s_per_request)


@pytest.mark.parametrize(("batch_after", "expected"), [(2, 15 / 0.2), (1, 100)])
def test_sglang_makes_decoding_requests_wait_for_a_prompt(load, batch_after, expected):
    trace = Trace()
    for _ in range(5):
        marked(trace, "step[DECODE bs=1]", 10)
    marked(trace, "step[EXTEND bs=1 toks=900]", 50)
    for _ in range(6):
        marked(trace, f"step[DECODE bs={batch_after}]", 10)
    assert rates(load(trace))[0] == pytest.approx(expected)


def replica(index, steps, ms, batch, *more, begins_ms=0, dp=2):
    trace = Trace(pid=10 + index, device=index)
    trace.now = 1000 * begins_ms
    trace.range(f"vprof/1 rank rank={index} world={dp} tp=1 pp=1 dp={dp} ep=1", trace.now, 1)
    for number in range(steps):
        marked(trace, plugin(number + 1 + 7 * index, batch), ms, *more)
    return trace


def test_replicas_are_summed_and_each_keeps_its_own_steps(load):
    run = load(replica(0, 40, 10, 1), replica(1, 20, 20, 4))
    assert rates(run) == pytest.approx((300 / 5, 100 + 200), rel=0.015)
    assert run.steps().groupby("replica")["duration_ms"].median().tolist() == [10, 20]
    assert run.ranks[["replica", "stage", "tp_index"]].to_numpy().tolist() == [[0, 0, 0], [1, 0, 0]]
    assert "sums 2 data-parallel replicas" in run.summary().notes[0]


def scheduler(index, steps, tokens, says_whose=True):
    """In a process of its own, as at TP 2 or on CPU."""
    trace = Trace(pid=20 + index)
    for number in range(steps):
        output = f"vprof/1 output n={number + 1 + 7 * index} tokens={tokens}"
        trace.range(output + f" engine={index}" * says_whose, 1000 * number, 1)
    return trace


def test_each_replica_has_its_own_schedulers_count_of_tokens(load):
    workers = [replica(0, 20, 10, 4), replica(1, 20, 10, 4)]
    run = load(*workers, scheduler(1, 20, 3), scheduler(0, 20, 4))
    assert run.steps().groupby("replica")["output_tokens"].sum().tolist() == [80, 60]
    assert run.summary().output_tokens == 140
    unnamed = load(*workers, scheduler(1, 20, 3, says_whose=False), scheduler(0, 20, 4, says_whose=False))
    assert unnamed.summary().output_tokens is None


def test_replicas_that_take_turns_give_no_more_than_one(load):
    assert rates(load(replica(0, 20, 10, 1), replica(1, 20, 10, 1, begins_ms=300))) == pytest.approx((100, 100))


def test_a_missing_replica_is_said_to_be_missing(load):
    assert "1 replica of 2" in load(replica(0, 10, 10, 1)).summary().notes[0]


def test_replicas_that_share_experts_pair_by_time_and_not_by_number(load):
    run = load(*(replica(index, 20, 10, batch, DISPATCH, EXPERTS) for index, batch in enumerate((1, 3))))
    assert rates(run) == pytest.approx((100, 400), rel=0.01)
    assert (run.comm().matched, run.comm().unmatched) == (20, 0)


def pipeline(stage_ms, batches, steps=12):
    """Each batch of 3 requests passes the stages in turn, and then begins again."""
    stages = [Worker(rank=rank, ranks=len(stage_ms), reduces=False) for rank in range(len(stage_ms))]
    ready, token_times = [0] * batches, []
    for step in range(steps * batches):
        now = ready[step % batches]
        for stage, ms in zip(stages, stage_ms, strict=True):
            stage.now = max(stage.now, now)
            stage.range(vllm(0, 3), stage.now, 5).then(*[ATTENTION, GEMM] * 5, each=100 * ms).then(SEND_RECV)
            now = stage.now
        ready[step % batches] = stages[-1].then(ARGMAX).now + 200
        token_times += [now] * (step % batches == 0)
    return stages, 1e6 * (steps - 2) / (token_times[-1] - token_times[1])


@pytest.mark.parametrize(
    ("stage_ms", "batches"),
    [((10, 10), 1), ((10, 10), 2), ((14, 6), 1), ((14, 6), 2), ((5, 5, 5, 5), 2), ((8, 4, 4, 4), 4)],
)
def test_a_pipeline_gets_the_rate_that_a_request_sees(load, stage_ms, batches):
    stages, per_request = pipeline(stage_ms, batches)
    assert rates(load(*stages)) == pytest.approx((per_request, 3 * batches * per_request), rel=0.05)


def test_one_stage_of_a_pipeline_gives_no_rate_for_a_request(load):
    stages, per_request = pipeline((10, 10), 2)
    assert rates(load(stages[0], pp=2)) == (None, pytest.approx(6 * per_request, rel=0.05))


@pytest.mark.parametrize("graphs", ["full", "piecewise"])
def test_a_drafters_kernel_for_prompts_is_no_prompt(load, graphs):
    worker = Worker("v2", graphs)
    for prompt in (100, 0, 0, 0, 0):
        worker.step(1, prompt, drafts=2).then("_prepare_prefill_inputs_kernel").forward(3, graphs, layers=1, each=20)
    assert list(load(worker).steps()["phase"]) == ["prefill", *["decode"] * 4]


def test_a_batch_settles_steps_that_show_nothing_but_not_a_prompts(load):
    trace = Trace()
    for each in (400, 100, 100, 100, 100):
        trace.then("Memcpy HtoD", *[ATTENTION, GEMM] * 8, ARGMAX, "Memcpy DtoH", each=each)
    assert list(load(trace, batch=1).steps()["phase"]) == ["unknown", *["decode"] * 4]


def test_other_inputs_give_the_headline_too(tmp_path, samples):
    log = tmp_path / "server.log"
    log.write_text("\n".join([*server(), *(stats(second, 40.0, 4) for second in (40, 50, 60))]))
    rate = vprof.load(log).summary().to_dict()["rate"]
    assert rate == {"tokens_per_s_per_request": 10, "tokens_per_s": 40, "source": "the log"}
    rate = vprof.load(samples / "simulated-moe", rate=13, batch=2, dp=2).summary().to_dict()["rate"]
    assert rate == {"tokens_per_s_per_request": 13, "tokens_per_s": 52, "source": "--rate"}
    assert vprof.load(samples / "simulated-moe").summary().rate is None


def test_the_dp_size_alone_splits_ranks_into_replicas(load):
    workers = [Worker(rank=rank, ranks=4).idle(3 * (rank // 2)).serve(10, requests=1 + rank // 2) for rank in range(4)]
    run = load(*workers, dp=2)
    assert (run.ranks["replica"].tolist(), run.comm().unmatched) == ([0, 0, 1, 1], 0)
