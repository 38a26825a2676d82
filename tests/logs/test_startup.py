from datetime import timedelta

import pytest

from tests.logs.support import (
    API,
    ENGINE,
    NOON,
    error,
    findings,
    frame,
    logs_of,
    only_start,
    phases,
    say,
    server,
    startup_in,
    stats,
    up_to,
    without_init_line,
)
from vprof.readers.log import read_log
from vprof.readers.source import Source
from vprof.render.terminal import as_text
from vprof.topics.diff.starts import diff_startup
from vprof.topics.diff.view import startup_diff_view
from vprof.topics.startup.spans import Span, flatten
from vprof.topics.startup.view import startup_view

LOADING = up_to(server(), "Starting to load")
OTHER = "Worker_TP1 pid=4"


def second_node(since=NOON):
    return [
        say(2, "Launching vLLM (v0.20.0) headless multiproc executor", "", since=since),
        say(10, "rank 1 in world size 2 is assigned as DP rank 0", OTHER, since=since),
        say(50, "Loading weights took 40 seconds", OTHER, since=since),
        say(50, "Model loading took 10 GiB memory and 40 seconds", OTHER, since=since),
    ]


def test_the_earlier_span_keeps_shared_time():
    spans = [Span("a", 2, 4), Span("b", 0, 9), Span("a", 3, 12)]
    assert flatten(spans, 1, 10) == [("b", 1, 2), ("a", 2, 4), ("b", 4, 9), ("a", 9, 10)]


def test_planted_phases_come_back():
    planted = {"launch": 9, "distributed": 3, "download": 100, "weights": 20, "compile": 30, "memory_profile": 4}
    planted |= {"kv_cache": 2, "warmup": 5, "graphs": 11, "server": 6}
    startup = startup_in(logs_of(server(**planted)))
    assert phases(startup.starts[0]) == planted
    whole = startup.timeline[startup.timeline["process"] == "all"]
    assert whole["phase"].tolist() == list(planted)
    assert whole["start_s"].tolist() == [0, *whole["end_s"][:-1]]


def test_a_kernels_jit_inside_torch_compile_counts_as_jit():
    lines = server(compile=30)  # from 15 s to 45
    lines[8:8] = [say(20, "Loading JIT ops: sampling"), say(32, "Finished loading JIT ops: sampling")]
    start = only_start(lines)
    assert (start.phases_s["jit"], start.phases_s["compile"], start.logged_s["compile"]) == (12, 18, 30)


def test_a_silence_is_unexplained_and_quoted():
    lines = without_init_line(server(memory_profile=90))
    lines.insert(10, say(80, "No available shared memory broadcast block found in 60 seconds.", ENGINE))
    start = only_start(lines)
    (gap,) = start.gaps
    assert (start.phases_s["unexplained"], gap.during) == (90, "memory_profile")
    assert (gap.before.text[:13], gap.after.text[:12]) == ("torch.compile", "Available KV")


def test_missing_lines_are_not_given_to_a_phase():
    assert only_start([*LOADING, *server(weights=20)[-2:]]).phases_s["weights"] == 0
    assert phases(only_start([*server()[:3], *server(weights=20)[-2:]])) == {
        "launch": 1,
        "server": 2,
        "engine": 13,
        "unexplained": 29,
    }


def test_a_silence_that_a_later_line_accounts_for_is_not_unexplained():
    lines = [line.replace("took 13 s", "took 101 s") for line in server(memory_profile=90)]
    start = only_start(lines)
    assert (start.phases_s["unexplained"], start.phases_s["memory_profile"]) == (0, 90)
    assert "Silent" not in as_text(startup_view(startup_in(logs_of(lines))))
    found = findings(logs_of(lines))
    assert list(found) == ["slow-warmup"]
    assert "silent for 90 s of that" in found["slow-warmup"].text


@pytest.mark.parametrize("clock", [timedelta(0), timedelta(hours=-5), timedelta(seconds=20)])
def test_two_nodes_are_one_start_whatever_their_clocks(clock):
    start = only_start(second_node(NOON + clock), server(memory_profile=40))
    assert (start.total_s, start.slowest_rank, start.phases_s["weights"]) == (68, 1, 40)


def test_compose_services_are_nodes():
    lines = [*(f"head | {line}" for line in server(memory_profile=40)), *(f"b | {line}" for line in second_node())]
    assert "The slowest to load was rank 1 on b." in as_text(startup_view(startup_in(logs_of(lines))))


def test_files_may_be_different_starts_or_copies_of_one():
    starts = startup_in(logs_of(server(at=5, weights=9), server(), server())).starts
    assert [start.total_s for start in starts] == [30, 34]


def test_a_separate_stderr_belongs_to_its_start():
    start = only_start(LOADING, [f"(Worker_TP0 pid=3) {line}" for line in (frame("load_model"), "KeyError: 'w'")])
    assert (start.outcome, start.cause) == ("failed", "KeyError: 'w'")


def test_a_restart_takes_its_own_first_lines():
    lines = [*LOADING, say(995, "Automatically detected platform cuda.", ""), *server(at=1000)]
    starts = startup_in(logs_of(lines)).starts
    assert [(start.outcome, start.total_s) for start in starts] == [("unfinished", 10), ("ready", 35)]


def test_the_first_specific_error_is_the_cause_on_every_rank():
    start = only_start(
        [
            *LOADING,
            error(11, "RuntimeError: Connection closed by peer", ENGINE),
            error(11, "Exception: WorkerProc initialization failed", ENGINE),
            *(error(12, line, OTHER) for line in (frame("load_model"), "ValueError: 3 is odd")),
            error(13, "ValueError: 5 is odd"),
            error(14, "TypeError: in clean-up"),
        ]
    )
    assert (start.cause, start.stopped_in) == ("ValueError: 3 is odd", "weights")
    assert start.cause_in == ("rank 0", "rank 1")


def test_a_wrapper_that_quotes_the_cause_gives_it():
    line = error(11, "RuntimeError: Worker failed with error 'bad shape', please check the stack trace", ENGINE)
    assert only_start([*LOADING, line]).cause == "bad shape"


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        ([*LOADING, error(11, "OSError: retrying"), say(15, "Loading weights took 5 seconds")], "unfinished"),
        ([*LOADING, say(11, "ImportError: optional", level="WARNING")], "unfinished"),
        ([*LOADING, "INFO:     Application startup complete."], "unfinished"),
        (server()[:-1], "unfinished"),
        ([*server(), error(40, "ValueError: prompt too long", API)], "ready"),
        ([*server(), say(40, "Shutdown initiated", ENGINE), error(41, "WorkerProc hit an exception.")], "ready"),
        ([*server(), error(40, "RuntimeError: CUDA out of memory"), stats(50, 9.0, 1)], "ready"),
        ([*server(), error(40, "RuntimeError: CUDA out of memory")], "crashed"),
    ],
)
def test_outcomes(lines, outcome):
    assert only_start(lines).outcome == outcome


STOPS_ENGINE = say(40, "[shutdown] Process manager: send sigterm to process EngineCore", API)
SIGNALLED = say(40, "[shutdown] EngineCore: trigger received signal=SIGTERM", ENGINE)
EXITED = say(40, "[shutdown] MPClient: engine core exited unexpectedly; starting cleanup", API, "WARNING")
ONE_OF_SEVERAL = "Exception occurred while running API servers: Engine core process EngineCore_DP0 died unexpectedly."


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ([STOPS_ENGINE, EXITED], "crashed"),
        ([EXITED], "crashed"),
        ([STOPS_ENGINE, SIGNALLED, error(44, ONE_OF_SEVERAL, API)], "crashed"),
        ([SIGNALLED, STOPS_ENGINE, EXITED], "ready"),
        ([STOPS_ENGINE, SIGNALLED], "ready"),
    ],
)
def test_the_cleanup_after_a_killed_engine_is_no_shutdown(ending, outcome):
    assert only_start([*server(), *ending, error(45, "AsyncLLM output_handler failed.", API)]).outcome == outcome


def test_an_old_error_is_not_blamed_for_a_silent_crash():
    start = only_start([*server(), error(40, "ValueError: x"), error(900, "Engine core proc E died unexpectedly", API)])
    assert (start.outcome, start.cause, start.served_s) == ("crashed", None, 870)


def test_stats_alone_are_no_start():
    assert startup_in(logs_of([stats(0, 9.0, 1)])).starts == ()


def test_diff():
    before = startup_in(logs_of(server(compile=35)))
    diff = diff_startup(before, startup_in(logs_of(server())))
    assert (diff.change_percent, diff.phases.iloc[0].tolist()) == (-50, ["compile", 35, 5, -30])
    assert "60 s before, 30 s after (-50%)" in as_text(startup_diff_view(diff))
    assert diff_startup(before, startup_in(logs_of(LOADING))).change_percent is None


def test_the_simulated_sample(samples):
    (start,) = startup_in([read_log(Source.at(path)) for path in samples.glob("simulated-two-nodes/*")]).starts
    assert (start.total_s, start.slowest_rank, start.phases_s["weights"]) == (240, 1, 100)


def test_an_unstamped_traceback_belongs_to_the_last_start_of_its_process():
    restarted = [*server(), *up_to(server(at=500), "Starting to load")]
    starts = startup_in(logs_of(restarted, ["(Worker_TP0 pid=3) ValueError: no room"])).starts
    assert [start.outcome for start in starts] == ["ready", "failed"]
