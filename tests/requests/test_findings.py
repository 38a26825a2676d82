"""Each finding where it is true, and not where something else looks like it."""

import pytest

from tests.logs.support import API, answered, findings, logs_of, say, server, stats
from tests.logs.support import serving_in as log_serving
from tests.requests.support import NEW_FINDINGS, benchy_table, found_in, page, result, saved
from tests.support.cli import vprof_json

CAP = ", 'max_num_seqs': 32"


def windows(*rows, start=()):
    """Each row is the keywords of one stats line."""
    return [*start, *(stats(40 + 10 * number, **row) for number, row in enumerate(rows))]


def queue(requests=32, waiting=20, tokens=900.0, **more):
    return {"tokens": tokens, "requests": requests, "waiting": waiting, **more}


@pytest.mark.parametrize(
    ("lines", "cause", "words"),
    [
        (windows(*[queue()] * 4, start=server(args=CAP)), "max-num-seqs", "Raise it:\n  --max-num-seqs 64"),
        (windows(*[queue(), queue(31)] * 2), "max-num-seqs", "most likely --max-num-seqs 32"),
        (windows(*[queue(waiting=200, kv=60.0)] * 4, start=server(args=CAP)), "max-num-seqs", "--max-num-seqs 48\n"),
        (windows(*[queue(kv=98.0)] * 4, start=server(args=CAP)), "kv-cache", "see kv-cache-full"),
        (windows(*[queue(2, kv=75.0)] * 4, start=server()), "kv-cache", "Raise --gpu-memory-utilization"),
        (windows(*[queue(12, tokens=30.0, prompt=5000.0)] * 4), "overload", "--data-parallel-size"),
        (windows(*map(queue, (9, 20, 14, 11)), start=server(args=CAP)), "overload", "will not help"),
        (windows(*[queue()] * 4, start=server()), "overload", "will not help"),  # the default cap is far higher
    ],
)
def test_a_queues_cause(lines, cause, words):
    finding = findings(logs_of(lines))["queueing"]
    assert finding.evidence["cause"] == cause
    assert words in f"{finding.text} {finding.fix}"


@pytest.mark.parametrize(
    "lines",
    [
        windows(queue(4, 16), queue(9, 11), queue(15, 5), *[queue(20, 0)] * 9),
        windows(*[queue(200, 3)] * 6),
        [line.replace(", GPU", ", Deferred: 20 reqs, GPU") for line in windows(*[queue()] * 6)],
        windows(*[queue(tokens=0.0)] * 6),
    ],
    ids=["a burst", "just come", "deferred", "stuck"],
)
def test_what_is_no_queue(lines):
    assert "queueing" not in findings(logs_of(lines))


def test_a_queue_in_a_small_part_of_a_long_log_counts_if_it_lasts():
    calm = [queue(5, 0)] * 300
    assert "queueing" in findings(logs_of(windows(*calm, *[queue()] * 20)))
    assert "queueing" not in findings(logs_of(windows(*calm, *[queue()] * 10)))


def test_a_client_sees_a_queue_but_only_the_server_its_cause(tmp_path):
    held = saved(tmp_path, "a.json", result(64, ttft=5000, requests=640, output_throughput=1600, duration=80))
    alone = found_in(held)["queueing"]
    assert (alone["evidence"]["cause"], alone["evidence"]["running"]) == ("unknown", 32)
    log = saved(tmp_path, "server.log", *windows(*[queue()] * 4, start=server(args=CAP)))
    together = found_in(held, log)["queueing"]
    assert (together["evidence"]["cause"], together["evidence"]["ttft_ms"]) == ("max-num-seqs", 5000)


def test_a_real_benchmark_queues_only_above_the_servers_cap(samples):
    folder = samples / "vllm-cpu-benchmarks"
    assert "16 at once" in found_in(folder)["queueing"]["text"]
    assert "queueing" not in found_in(*(folder / f"concurrency-{clients}.json.gz" for clients in (1, 2, 4)))


def test_one_long_prompt_is_no_queue(tmp_path):
    assert NEW_FINDINGS.isdisjoint(found_in(saved(tmp_path, "a.json", result(1, ttft=60_000, duration=6400))))


def test_an_idle_page_has_the_queues_time_and_its_cause_only_with_preemptions(tmp_path):
    def cause(**series):
        return found_in(saved(tmp_path, "page", page(queued=[3, 4], **series)))["queueing"]["evidence"]["cause"]

    assert (cause(), cause(num_preemptions_total=5)) == ("unknown", "kv-cache")


def test_a_glance_or_a_stuck_server_shows_no_cap(tmp_path):
    def ids(waiting, pages):
        text = page(queued=[0.001] * 2, num_requests_running=8, num_requests_waiting=waiting)
        return set(found_in(saved(tmp_path, "pages", *[text] * pages)))

    assert (ids(20, pages=1), ids(1, pages=1), ids(20, pages=2)) == ({"queueing"}, set(), set())


def test_more_requests_are_not_advised_where_some_wait_already(tmp_path, samples):
    def advice(figures):
        inputs = saved(tmp_path, "a.json", figures), samples / "simulated-moe", "--gpu", "GB10", "--tp", 2
        return "".join(finding["fix"] for finding in found_in(*inputs).values())

    assert "send more requests" in advice(result(4, rate=5))
    assert "send more requests" not in advice(result(8, rate=5, ttft=40_000, output_throughput=20, duration=1000))


def paused(concurrency=8, **more):
    """A tenth of the gaps are 520 ms, and the rest 20."""
    gaps = {"median_itl_ms": 20, "mean_itl_ms": 70, "p99_itl_ms": 520}
    return result(concurrency, rate=1000 / 70, ttft=1500, total_input_tokens=400_000, **gaps) | more


def test_pauses_get_their_share_and_the_trade(tmp_path):
    finding = found_in(saved(tmp_path, "a.json", paused()))["prefill-interference"]
    evidence = finding["evidence"]
    assert evidence["lost_share"] == pytest.approx(5 / 7)
    # 400,000 prompt tokens took five sevenths of 175 s, so 500 ms hold 1,600 of them.
    assert evidence["prompt_tokens_a_step"] == pytest.approx(1600)
    assert evidence["predicted_gap_ms"] == pytest.approx(20 + 500 * 504 / 1600)
    assert "--max-num-batched-tokens 512" in finding["fix"] and "first token 100 ms later" in finding["fix"]


def test_a_size_is_not_advised_from_pauses_that_no_default_step_explains(tmp_path):
    finding = found_in(saved(tmp_path, "a.json", paused(p99_itl_ms=20_000)))["prefill-interference"]
    assert "A lower --max-num-batched-tokens" in finding["fix"] and "predicted_gap_ms" not in finding["evidence"]


@pytest.mark.parametrize(
    "figures",
    [paused(1), paused(median_tpot_ms=21), paused(mean_ttft_ms=30), paused(total_input_tokens=2000)],
    ids=["alone", "chunks held back", "quick first tokens", "tiny prompts"],
)
def test_pauses_that_prompts_cannot_explain(tmp_path, figures):
    assert "prefill-interference" not in found_in(saved(tmp_path, "a.json", figures))


def test_a_preempted_requests_pause_is_not_put_down_to_prompts(tmp_path):
    def ids(**series):
        text = page(gaps=[0.02] * 90 + [0.9] * 10, firsts=[1] * 10, prompt_tokens_total=20_000, **series)
        return set(found_in(saved(tmp_path, "page", text)))

    assert (ids(), ids(num_preemptions_total=10)) == ({"prefill-interference"}, {"kv-cache-full"})


ALONE = [{"tokens": 30.0, "requests": 1, "kv": 1.0}] * 5


def two(kv, tokens=1.0):
    return [{"tokens": tokens, "requests": 2, "kv": each} for each in kv]


@pytest.mark.parametrize(
    ("rows", "ids"),
    [
        (two([2.0] * 5), {"throughput-collapse"}),
        (two([2.0, 4.0, 6.0, 8.0, 10.0]), {"prefill-interference"}),
        (two([40.0] * 5, tokens=15.0), set()),  # far longer contexts
        (two([2.0] * 5, tokens=28.0), set()),
    ],
)
def test_the_kv_cache_tells_a_slow_batch_from_a_long_prompt(rows, ids):
    assert NEW_FINDINGS & set(findings(logs_of(windows(*ALONE, *rows)))) == ids


def test_windows_that_go_on_a_long_prompt_are_not_the_rate():
    reading = [{"tokens": 3.0, "requests": 1, "kv": kv} for kv in (3.0, 5.0, 1.5, 3.5, 5.5, 1.0, 3.0)]
    assert log_serving(logs_of(windows(*ALONE, *reading))).by_batch["tokens_per_s"].tolist() == [30]


def test_a_log_of_nothing_but_long_prompts_has_no_rate_of_decoding():
    rows = [{"tokens": out, "requests": 1, "prompt": read} for out, read in [(0.4, 0.0), (0.0, 0.0), (0.8, 9000.0)] * 4]
    assert log_serving(logs_of(windows(*rows))).by_batch.empty


def test_a_limit_that_the_requests_do_not_reach_is_not_the_load(tmp_path):
    few = result(2, requests=2) | {"max_concurrency": 64}
    assert "throughput-collapse" not in found_in(saved(tmp_path, "a.json", result(8), few))


def test_a_benchmarks_total_that_falls(tmp_path):
    sweep = [result(1, rate=50), result(4, rate=40), result(16, rate=2)]
    finding = found_in(saved(tmp_path, "a.json", *sweep))["throughput-collapse"]
    assert "from 160 tokens/s with 4 requests to 32.0 with 16" in finding["text"]
    assert finding["fix"].endswith("--max-num-seqs 4")
    longer = result(16, rate=2, total_input_tokens=5_000_000)
    assert "throughput-collapse" not in found_in(saved(tmp_path, "b.json", *sweep[:2], longer))


@pytest.mark.parametrize(("peak", "falls"), [(12, True), (120, False)])
def test_benchys_total_collapses_only_if_its_best_second_does(tmp_path, peak, falls):
    path = saved(tmp_path, "a.md", benchy_table((1, 40, 42), (4, 10, peak)))
    assert ("throughput-collapse" in found_in(path)) == falls


def drafting(rates, drafts=1000):
    figures = {"spec_decode_per_position_acceptance_rates": rates, "spec_decode_num_drafts": drafts}
    return result(
        1, rate=20, median_itl_ms=50 * (1 + sum(rates)), spec_decode_acceptance_length=1 + sum(rates), **figures
    )


def test_the_best_number_of_drafts_is_the_plans(tmp_path, samples):
    rates = [0.8, 0.6, 0.15, 0.1, 0, 0]
    inputs = [saved(tmp_path, "a.json", drafting(rates)), samples / "simulated-moe", "--gpu", "GB10", "--tp", 2]
    tries = [f"--try=draft_tokens={count},acceptance={1 + sum(rates[:count])}" for count in range(7)]
    speeds = [option["tokens_per_s_per_request"] for option in vprof_json("plan", *inputs, *tries)["options"]]
    finding = found_in(*inputs)["poor-speculation"]
    assert finding["evidence"]["best_draft_tokens"] == speeds.index(max(speeds)) < 4
    assert finding["expected_gain_percent"] == pytest.approx(100 * (max(speeds) / speeds[-1] - 1))
    assert found_in(inputs[0])["poor-speculation"]["evidence"]["best_draft_tokens"] == 4


@pytest.mark.parametrize("figures", [drafting([0.8, 0.6, 0.3]), drafting([0.8, 0.4, 0], drafts=5)], ids=["good", "few"])
def test_speculation_that_is_not_poor(tmp_path, figures):
    assert "poor-speculation" not in found_in(saved(tmp_path, "a.json", figures))


@pytest.mark.parametrize(
    ("figures", "kind", "words"),
    [
        (result(failed=100), "failure", "100 of 200 requests failed"),
        (result(failed=1), "note", "1 of 101 requests failed"),
        ({"completed": 0, "num_prompts": 9, "output_throughput": 0, "errors": ["Not Found"]}, "failure", '"Not Found"'),
    ],
)
def test_a_benchmarks_failures(tmp_path, figures, kind, words):
    finding = found_in(saved(tmp_path, "a.json", figures))["requests-failing"]
    assert finding["kind"] == kind and words in finding["text"]


def test_the_logs_cause_and_the_benchmarks_count_are_one_finding(tmp_path):
    lines = [*server(), say(40, "Application startup complete.", API), answered(400)]
    inputs = saved(tmp_path, "a.json", result(failed=100)), saved(tmp_path, "server.log", *lines)
    (finding,) = (each for each in vprof_json("summarize", *inputs)["findings"] if each["id"] == "requests-failing")
    assert "status 400" in finding["text"] and "100 of 200" in finding["text"]
