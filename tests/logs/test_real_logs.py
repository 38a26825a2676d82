import csv
import json
import random

import pytest

from tests.logs.support import findings, serving_in, settings_in, startup_in
from vprof.readers.log import parse_log, read_log
from vprof.readers.source import Source
from vprof.render.terminal import as_text
from vprof.topics.diff.starts import diff_startup
from vprof.topics.serving.view import serving_view
from vprof.topics.startup.view import largest_phases, startup_view


@pytest.fixture(scope="module")
def rows(corpus):
    with (corpus / "logs/expected.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@pytest.fixture(scope="module")
def read(corpus):
    def read(pattern):
        (path,) = (corpus / "logs").glob(pattern.rstrip("/"))
        return [read_log(Source.at(file)) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]

    return read


def lines_of(corpus, row):
    path = corpus / "logs" / row["file"]
    return (path / "head.log" if path.is_dir() else path).read_bytes().decode(errors="replace").split("\n")


def test_every_expected_row(rows, read):
    for row in rows:
        logs = read(row["file"])
        startup = startup_in(logs)
        json.dumps(startup.to_dict())
        assert as_text([*startup_view(startup), *(largest_phases(startup) if startup.starts else [])])
        if not row["outcome"]:
            continue
        start = startup.starts[0]
        assert start.outcome == row["outcome"], row
        assert row["cause"] in start.cause if row["cause"] else start.cause is None, row
        if row["to_ready_s"]:
            assert start.total_s == pytest.approx(float(row["to_ready_s"]), abs=2), row
        assert sum(start.phases_s.values()) == pytest.approx(start.total_s or 0, abs=0.01), row
        for name, seconds in start.logged_s.items():
            if expected := row[f"{name}_s"]:
                assert seconds == pytest.approx(float(expected.lstrip("~")), abs=2 if "~" in expected else 0.006), row


def test_restarts(read):
    def outcomes(pattern):
        return [start.outcome for start in startup_in(read(pattern)).starts]

    assert outcomes("*three-runs*") == ["ready", "ready", "crashed"]
    assert outcomes("*neuron*") == ["failed"] * 5 + ["unfinished"]
    assert outcomes("*free-memory*") == ["failed"] * 6
    assert outcomes("*rocm*") == ["crashed"]
    assert "sampled_token_ids" in startup_in(read("*three-runs*")).starts[2].cause


def test_two_sparks(read):
    logs = read("2spark-dsv4")
    (start,) = startup_in(logs).starts
    assert (start.total_s, start.slowest_rank) == (209, 0)
    serving = serving_in(logs)
    assert serving.by_batch[["requests", "tokens_per_s_per_request"]].to_numpy().tolist() == [[1, 27.5], [4, 19.3]]
    assert "27.5 tokens/s for one request" in as_text(serving_view(serving))
    settings = settings_in(logs)
    assert (settings.tp, settings.nodes, settings.transport) == (2, 2, "NET/IB")


def test_pasted_logs_get_their_answers(read):
    def told(pattern, finding):
        found = findings(read(f"pasted/{pattern}"))[finding]
        return f"{found.text} {found.fix}"

    assert "452 s earlier, so it is not the reason" in told("*rpc*", "server-crashed")
    assert "during loading weights. The cause is not in this log" in told("gemma*", "start-failed")
    assert "likely" in told("qwen*", "forked-workers")
    assert "=spawn nsys profile --trace-fork-before-exec=true" in told("qwen*", "forked-workers")
    assert "is stale" in told("qwen*", "stale-report")
    assert "--distributed-executor-backend mp" in told("ray*", "start-failed")
    assert "--enforce-eager" in told("segfault*", "server-crashed")
    assert "nsys" not in told("segfault*", "server-crashed")
    (start,) = startup_in(read("pasted/*warmup*")).starts
    assert start.phases_s["jit"] == 14
    assert "sparse MLA" in start.last_step.text


def test_ready_logs_cut_after_loading_are_unfinished(corpus, rows):
    tried = 0
    for row in rows:
        lines = lines_of(corpus, row)
        end = next((index for index, line in enumerate(lines) if "Model loading took" in line), None)
        if row["to_ready_s"] and end is not None:
            logs = [parse_log(lines[: end + 1], "cut.log")]
            (start,) = startup_in(logs).starts
            assert start.outcome == "unfinished", row
            assert start.next_phase in ("compile", "memory_profile"), row
            assert "py-spy dump" in findings(logs)["start-unfinished"].fix
            tried += 1
    assert tried >= 10


def test_a_cut_log_claims_no_cause_that_it_does_not_hold(corpus, rows):
    choose = random.Random(4)
    for row in rows:
        lines = lines_of(corpus, row)
        whole = startup_in([parse_log(lines, "whole.log")]).starts
        for end in choose.sample(range(len(lines)), min(len(lines), 5)):
            logs = [parse_log(lines[:end], "cut.log")]
            findings(logs)
            for start, full in zip(startup_in(logs).starts, whole, strict=False):
                if start.cause:
                    assert start.cause_line.line == full.cause_line.line <= end, (row, end)
                elif full.outcome == "ready":
                    assert start.outcome in ("ready", "unfinished"), (row, end)


def test_cold_against_warm_compile(read):
    diff = diff_startup(*(startup_in(read(f"v0.8.0*{cache}*")) for cache in ("cold", "warm")))
    assert (diff.before_s, diff.after_s, diff.phases["phase"][0]) == (48, 33, "compile")


def test_download_is_not_loading(read):
    (start,) = startup_in(read("v0.19.2*")).starts
    assert start.phases_s["download"] > 0.9 * start.total_s
    assert start.phases_s["weights"] < 240
