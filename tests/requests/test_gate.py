"""`diff` and `scaling` on what requests got."""

import pytest

from tests.logs.support import server, stats
from tests.requests.support import benchy_table, page, printed, result, saved
from tests.support.cli import vprof, vprof_json


@pytest.fixture
def gate(tmp_path):
    def judge(before, after, *flags):
        paths = saved(tmp_path, "before", *before), saved(tmp_path, "after", *after)
        return vprof("diff", *paths, "--fail-above", 5, *flags)

    return judge


@pytest.mark.parametrize("form", [lambda figures: figures, printed], ids=["json", "printed"])
@pytest.mark.parametrize(
    ("after", "reason", "words"),
    [
        (result(ttft=500), "ttft is 400.0% slower", "The first token takes 400.0% longer"),
        (result(requests=50, failed=50), "failures rose by 50.0%", "50.0% more of the requests fail"),
        (result(requests=0, failed=100, output_throughput=0), "failures rose by 100.0%", "more of the requests fail"),
        (result(median_tpot_ms=30), "tpot is 50.0% slower", "Each later token takes 50.0% longer"),
        (result(p99_itl_ms=400), "itl is 1900.0% slower", "The longest gaps take"),
    ],
)
def test_the_gate_fails_on_latency_and_failures_at_the_same_total(gate, form, after, reason, words):
    outcome = gate([form(result())], [form(after)])
    assert outcome.status == 1 and reason in outcome.err
    assert words in outcome.words and "as long as before" not in outcome.words


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (result(), result(ttft=104)),
        (result(ttft=20), result(ttft=28)),
        (result(std_ttft_ms=150), result(ttft=120, std_ttft_ms=150)),
        (result(failed=30), result(failed=20)),
    ],
    ids=["within the limit", "jitter", "within the noise", "fewer failures"],
)
def test_the_gate_passes(gate, before, after):
    assert gate([before], [after]).status == 0


def test_what_is_chosen_is_judged_and_failures_with_it(gate):
    assert gate([result()], [result(ttft=500)], "--judge", "benchmark").status == 0
    assert gate([result()], [result(failed=50)], "--judge", "benchmark").status == 1


def test_unlike_loads_are_not_judged(gate):
    assert gate([result(4)], [result(8, ttft=500)]).status == 2
    assert gate([result(request_rate=1)], [result(request_rate=9, ttft=500)]).status == 2


def test_sweeps_are_compared_load_for_load_and_the_worst_decides(gate):
    outcome = gate([result(1), result(8, rate=40), result(64, rate=9)], [result(8, rate=20), result(1)])
    assert outcome.status == 1 and "benchmark is 100.0% slower at 8 at once" in outcome.err
    tables = [benchy_table((1, 40, 42), (4, total, 120)) for total in (100, 80)]
    assert "25.0% slower at pp512 tg32 @ d1000, 4 at once" in gate(tables[:1], tables[1:]).err


def test_a_load_that_the_later_run_lacks_does_not_pass(gate):
    outcome = gate([result(1), result(32, rate=20)], [result(1)], "--judge", "ttft")
    assert outcome.status == 2 and "no like load for: 32 at once" in outcome.err


def test_a_loose_limit_or_another_load_does_not_excuse_failures(gate):
    assert gate([result()], [result(failed=3)]).status == 1
    assert gate([result()], [result(8, failed=50)]).status == 1


def test_logs_too_busy_for_steady_windows_are_judged(gate):
    before, after = (
        [*server(), *(stats(second, rate, 64, prompt=5000.0) for second in range(40, 100, 10))]
        for rate in (2700.0, 900.0)
    )
    outcome = gate(before, after)
    assert outcome.status == 1 and "tpot is 200.1% slower" in outcome.err


def test_real_pages_of_the_same_clients_are_alike(samples):
    mended, capped = (samples / "vllm-cpu-server" / name for name in ("uncapped", "capped"))
    assert vprof("diff", mended, capped, "--fail-above", 5, "--judge", "ttft").status == 1


def test_two_servers_pages_are_compared(gate):
    outcome = gate([page()], [page(gaps=[0.04] * 100, started=9000)])
    assert outcome.status == 1 and "tpot is 100.0% slower" in outcome.err


@pytest.mark.parametrize(
    "contents",
    [
        [benchy_table((1, rate, 99), (4, 50, 99)) for rate in (20, 30)],
        [printed(result(1, rate=rate)) for rate in (20, 30)],
        [page(gaps=[1 / rate] * 100) for rate in (20, 30)],
    ],
    ids=["llama-benchy", "printed", "metrics"],
)
def test_every_source_scales(tmp_path, contents):
    paths = [saved(tmp_path, str(number), text) for number, text in enumerate(contents)]
    assert vprof_json("scaling", *paths, "--tp-sizes", "1,2")["runs"][1]["speedup"] == pytest.approx(1.5)
