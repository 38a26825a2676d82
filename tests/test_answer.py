"""The answer comes first, whatever the inputs, and programs can read it."""

import csv
import io
import json
import math

import pytest
from rich.text import Text as Styled

import vprof
from tests.logs.support import error, server, stats
from tests.report.test_corpus_pages import FOLDERS, inputs_in
from tests.support.cli import vprof as command
from tests.support.cli import vprof_json
from tests.support.simulator import Late, Scenario, decode, simulate
from tests.support.torch_trace import decoding
from vprof.render.blocks import Text
from vprof.render.fitting import Form, Need, fitted, part

MOST_LINES = 45


def saved(path, lines):
    path.write_text("\n".join(lines))
    return path


def answer(*inputs):
    return vprof_json("summarize", *inputs)["answer"]


def test_the_rate_whether_it_is_normal_and_one_change_open_the_summary(samples):
    inputs = samples / "simulated-two-sparks", samples / "simulated-moe"
    lines = command("summarize", *inputs).out.splitlines()
    assert lines[0].startswith("13.1 tokens/s per request")
    assert "is well below normal" in lines[1]
    in_order = ["What to do first", "What ran", "Where a decode step goes", "Other findings"]
    assert [line for line in lines if line in in_order] == in_order
    told = answer(*inputs)
    assert (told["about"], told["is_normal"], told["next_step"]["finding"]) == ("rate", False, "socket-transport")
    assert told["next_step"]["gain"].startswith("Expect about +52%")
    assert f"  {told['next_step']['commands'][0]}" in lines[:10]


def test_a_spark_owners_files_open_with_the_rate_and_say_what_ran(corpus):
    inputs = [corpus / name for name in ("tables/2spark-dsv4", "logs/2spark-dsv4", "models/DeepSeek-V4-Flash")]
    printed, told = command("summarize", *inputs), answer(*inputs)
    assert printed.out.startswith("27.5 tokens/s for one request")
    assert len(printed.out.splitlines()) <= MOST_LINES
    assert (told["is_normal"], told["next_step"]["finding"]) == (True, None)
    assert '"method": "mtp"' in told["next_step"]["commands"][0]
    for words in ("vLLM 0.25.2", "2 x NVIDIA GB10 on 2 hosts, TP 2 over RDMA", "--max-num-seqs 12", "NCCL uses RDMA"):
        assert words in printed.words


def test_it_fits_a_narrow_terminal_too(samples, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "70")
    lines = Styled.from_ansi(
        command("summarize", samples / "simulated-two-sparks", samples / "simulated-moe").out
    ).split()
    assert 40 <= sum(max(math.ceil(len(line) / 70), 1) for line in lines) <= MOST_LINES
    assert lines[-1].plain.startswith("This is cut to fit one screen")


def test_a_failure_outranks_the_rate(tmp_path):
    serving = [stats(40 + 10 * window, 30.0, 1) for window in range(5)]
    crash = [
        error(100, "RuntimeError: CUDA error: an illegal memory access was encountered"),
        error(100, "EngineCore encountered a fatal error."),
    ]
    assert answer(saved(tmp_path / "up.log", [*server(), *serving]))["about"] == "rate"
    told = answer(saved(tmp_path / "down.log", [*server(), *serving, *crash]))
    assert (told["about"], told["text"]) == ("failure", "The server crashed 70 s after it was ready.")
    assert "illegal memory access" in told["next_step"]["text"]


def test_a_start_alone_is_told_what_shortens_it_and_not_what_speeds_serving(tmp_path):
    slow = answer(saved(tmp_path / "slow.log", server(compile=200, config="enforce_eager=True, ")))
    assert (slow["about"], slow["next_step"]["finding"]) == ("start", "cold-compile")
    quick = answer(saved(tmp_path / "quick.log", server()))
    assert (quick["next_step"]["finding"], quick["comparison"]) == (
        None,
        "vprof finds nothing that would shorten it much.",
    )
    tail = answer(saved(tmp_path / "tail.log", server()[-4:]))
    assert (tail["comparison"], tail["next_step"]["text"]) == (None, "These inputs show only part of the start.")


def test_a_fault_of_the_capture_follows_the_answer_unless_it_voids_it(corpus, nsys):
    printed = command("summarize", corpus / "nsys/decode-graph-level.nsys-rep").out
    assert printed.index("98.9 steps/s") < printed.index("[graphs-not-traced]") < printed.index("Where a decode step")
    for name, fault in (("vllm-gb10-no-kernels", "kernels-lost"), ("client-profiled", "no-gpu-work")):
        told = answer(corpus / f"nsys/{name}.nsys-rep")
        assert (told["about"], told["next_step"]["finding"]) == ("capture", fault)


def test_a_host_that_the_profiler_may_have_slowed_is_not_the_thing_to_change(corpus):
    told = answer(corpus / "torch/sglang-gb300-qwen30b-tp4", corpus / "models/Qwen3-30B-A3B")
    assert (told["is_normal"], told["next_step"]["finding"]) == (True, "profiler-overhead")


def test_with_no_fault_the_change_is_the_plans_and_never_rests_on_ngram(corpus):
    run = vprof.load(corpus / "models/Qwen3-32B", gpu="GB10", rate=3.5)
    step, planned = run.summary().answer.next_step, run.plan({"weights": "nvfp4"}).options.iloc[0]
    assert "NVFP4 weights" in step.text and f"+{planned['gain_percent']:.0f}%" in step.gain
    small = vprof.load(corpus / "models/Qwen3-32B", gpu="GB10", weights="nvfp4", rate=11).summary().answer.next_step
    assert "4 requests at once" in small.text and "in all" in small.gain


def test_speculation_that_would_lose_has_no_command(corpus):
    findings = vprof.load(corpus / "models/Qwen3-30B-A3B", gpu="GB10", tp=2, rate=13).findings().set_index("id")
    assert "needs a better drafter" in findings.loc["below-ceiling", "fix"]
    assert not any("ngram" in line for line in findings.loc["below-ceiling", "commands"])


def test_only_what_the_inputs_show_is_called_good(tmp_path):
    def known_good(**scenario):
        files = simulate(Scenario(decode(8, 2), ranks=2, layers=8, **scenario), tmp_path).files
        return vprof.load(*files).summary().what_ran.get("Known good", "")

    assert known_good() == "CUDA graphs are on; the CPU keeps up; no rank is late"
    assert "late" not in known_good(late=Late(1, "slow_kernels")) + known_good(graph_trace="graph")
    assert not {"graphs", "CPU"} & set(known_good(graphs="none", python_us=80).split())


def test_a_headline_on_communication_names_the_late_rank_and_its_scope(tmp_path):
    files = simulate(Scenario(decode(8, 2), ranks=2, layers=2, late=Late(1, "slow_kernels")), tmp_path).files
    assert (
        command("comm", *files)
        .words.partition("hardware does. ")[2]
        .startswith("Rank 1 is late: its kernels run slower. In the whole capture,")
    )
    run = vprof.load(*files)
    in_a_step = run.comm().phases.iloc[0]["wait_ms"]
    assert in_a_step == pytest.approx(run.summary().phases["decode"].budget_ms["comm_wait"], rel=1e-3)


def test_a_diff_opens_with_the_change_and_its_reason(tmp_path, corpus):
    cold, warm = saved(tmp_path / "a.log", server(compile=90)), saved(tmp_path / "b.log", server(cached=True))
    assert command("diff", cold, warm).words.startswith(
        "Startup: 115 s before, 30 s after (-74%). The reason: torch.compile went from 90 s to 5 s, as its cache was "
        "cold before and warm after."
    )
    assert vprof.diff(cold, cold).reasons == {}
    eager, graphs = (corpus / f"torch/vllm-3060-qwen1.5b/{name}.json.gz" for name in ("eager", "graphs"))
    assert vprof.diff(graphs, eager).reasons["decode"].endswith("the run after has no CUDA graphs.")


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_summary_fits_and_every_finding_has_evidence_and_commands(corpus, folder, nsys, monkeypatch):
    monkeypatch.chdir(corpus)
    for given in inputs_in(corpus, folder):
        try:
            summary = vprof.load(given).summary()
        except vprof.VprofError:
            continue
        assert len(str(summary).splitlines()) <= MOST_LINES, given
        assert summary.answer.text, given
        for finding in json.loads(json.dumps(summary.to_dict(), allow_nan=False))["findings"]:
            assert finding["evidence"], (given, finding["id"])
            assert finding["commands"] == list(
                dict.fromkeys(line.strip() for line in finding["fix"].splitlines() if line[:1] == " ")
            )


def test_lesser_parts_give_way_and_the_order_stays():
    first, brief, whole, minor, cut = (Text(word) for word in ("first", "brief", "whole", "minor", "cut"))
    parts = [part(Need.LOW, minor), part(Need.ALWAYS, first), [Form(Need.HIGH, [brief]), Form(Need.LAST, [whole] * 3)]]
    assert fitted(parts, 5, len, cut) == [minor, first, whole, whole, whole]
    assert fitted(parts, 4, len, cut) == [minor, first, brief, cut]
    assert fitted(parts, 3, len, cut) == [first, brief, cut]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["summarize", "missing.log"], "missing.log"),
        (["steps", "{logs}"], "only a trace"),
        (["summarize", "{logs}", "--tp", "two"], "--tp"),
        (["summarize", "{logs}", "--no-such-flag"], "--no-such-flag"),
        (["no-such-command"], "no-such-command"),
        (["sql", "SELECT * FROM nothing", "{logs}"], "The tables are"),
    ],
)
def test_with_json_an_error_is_json(samples, arguments, cause):
    outcome = command(*(word.format(logs=samples / "simulated-two-nodes") for word in arguments), "--json")
    printed = json.loads(outcome.out)
    assert (outcome.status, list(printed), printed["schema"]) == (2, ["schema", "error"], 1)
    assert cause in printed["error"] and cause in outcome.err


def test_a_gate_that_cannot_decide_prints_one_object(samples):
    logs = samples / "simulated-two-nodes"
    outcome = command("diff", logs, logs, "--fail-above", 5, "--judge", "decode", "--json")
    assert (outcome.status, json.loads(outcome.out)["gate"]["outcome"]) == (2, "undecided")


def test_sql_prints_a_table_csv_or_json(tmp_path):
    trace = decoding(layer=("=cmd()", "kernel_unified_attention_2d")).save(tmp_path / "trace.json")
    query = "SELECT name, COUNT(*) AS calls, NULL AS none, x'ff' AS raw FROM kernels WHERE name LIKE '=%' GROUP BY 1"
    assert command("sql", query, trace).words == "name calls none raw =cmd() 32 - ff"
    assert list(csv.reader(io.StringIO(command("sql", query, trace, "--csv").out)))[1] == ["'=cmd()", "32", "", "ff"]
    assert vprof_json("sql", query, trace)["rows"] == [{"name": "=cmd()", "calls": 32, "none": None, "raw": "ff"}]
    empty = vprof_json("sql", "SELECT step FROM steps WHERE 0", trace)
    assert (empty["columns"], empty["rows"]) == (["step"], [])
    assert "Name one of them with AS" in command("sql", "SELECT step, step FROM steps", trace).err


@pytest.mark.parametrize("query", ["ATTACH '{}' AS other", "VACUUM INTO '{}'"])
def test_a_query_writes_no_file(samples, tmp_path, query):
    outcome = command("sql", query.format(tmp_path / "made.db"), samples / "simulated-tp1.sqlite")
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
