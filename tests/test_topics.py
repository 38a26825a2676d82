"""A topic is one folder and one line, and all its outputs agree."""

import ast
import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import vprof
from tests.logs.support import API, say, server
from tests.support.cli import finding_ids, vprof_json
from tests.support.cli import vprof as command
from tests.support.simulator import Scenario, Stall, decode, simulate
from tests.support.source import PACKAGE, finding_homes
from tests.support.torch_trace import ATTENTION, GEMM, NORM, decoding
from vprof.log import starts
from vprof.topics import TOPICS

TOY = """
from dataclasses import dataclass

import pandas as pd

from vprof.finding import Finding
from vprof.render.blocks import Column, Table, Text
from vprof.render.display import shows
from vprof.render.section import Section
from vprof.result import Result
from vprof.topics.topic import Answer, Topic, needs_a_trace


@dataclass(frozen=True, eq=False)
class Toy(Result):
    hosts: pd.DataFrame


def toy_of(run):
    hosts = run.trace.rank_frame.groupby("host").size().reset_index(name="gpus")
    return Toy(hosts.assign(host=hosts["host"].astype("category"), alone=hosts["gpus"] == 1, share=0.5))


@shows(Toy)
def toy_view(toy):
    return [Text(f"The toy counts {len(toy.hosts)} hosts."), Table(toy.hosts, [Column("host", "host")])]


TOPIC = Topic(
    answer=Answer(toy_of, toy_view, csv=lambda run: toy_of(run).hosts),
    lacks=needs_a_trace("hosts"),
    rules=[lambda run: Finding("toy-found", "note", "A toy was found.", "Put it away.")],
    sections=lambda run: [Section("Toys", toy_view(toy_of(run)))],
    tables={"toy_hosts": lambda run: toy_of(run).hosts},
)
"""
HOSTS = [{"host": f"spark-{node}", "gpus": 1, "alone": True, "share": 0.5} for node in (0, 1)]


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """Runs Python beside a copy of vprof that has one more folder, and one more line."""
    folder = tmp_path_factory.mktemp("toy")
    topics = shutil.copytree(PACKAGE, folder / "vprof") / "topics"
    (topics / "toy").mkdir()
    (topics / "toy/__init__.py").write_text(TOY)
    listing = topics / "__init__.py"
    listing.write_text(listing.read_text().replace("TOPICS = (\n", 'TOPICS = (\n    Listed("toy", "Counts hosts."),\n'))

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def sparks(samples):
    return samples / "simulated-two-sparks"


def test_a_new_topic_has_a_command(with_toy, sparks, samples):
    assert "toy Counts hosts." in " ".join(with_toy("-m", "vprof", "--help").stdout.split())
    text = with_toy("-m", "vprof", "toy", sparks).stdout
    assert "The toy counts 2 hosts." in text and "[toy-found]" in text
    assert with_toy("-m", "vprof", "toy", sparks, "--csv").stdout.splitlines()[1] == "spark-0,1,True,0.5"
    refused = with_toy("-m", "vprof", "toy", samples / "simulated-two-nodes")
    assert (refused.returncode, "only a trace holds hosts" in refused.stderr) == (2, True)


def test_a_new_topic_has_json_and_its_findings_are_in_the_summary(with_toy, sparks):
    own, summary = (json.loads(with_toy("-m", "vprof", name, sparks, "--json").stdout) for name in ("toy", "summarize"))
    assert (own["schema"], own["hosts"], finding_ids(own)) == (1, HOSTS, ["toy-found"])
    assert {"toy-found", "socket-transport"} <= set(finding_ids(summary))


def test_a_new_topic_has_a_method_and_a_table_for_sql(with_toy, sparks):
    script = (
        "import sys, vprof; run = vprof.load(sys.argv[1]); print(run.toy(), run.sql('select * from toy_hosts').shape)"
    )
    printed = with_toy("-c", script, sparks).stdout
    assert printed.startswith("The toy counts 2 hosts.") and printed.endswith("(2, 4)\n")


def test_a_new_topic_has_a_section_of_the_report(with_toy, sparks, tmp_path):
    with_toy("-m", "vprof", "report", sparks, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert '<a href="#toys">Toys</a>' in page
    assert "The toy counts 2 hosts." in page.partition('<section id="toys">')[2]


def test_a_new_topic_is_in_exports_which_open_without_it(with_toy, sparks, tmp_path):
    for form in ("sqlite", "parquet"):
        with_toy("-m", "vprof", "export", sparks, "-o", tmp_path / form, "--format", form)
        assert vprof_json("steps", tmp_path / form)["phases"] == vprof_json("steps", sparks)["phases"]
    assert pd.read_parquet(tmp_path / "parquet/toy_hosts.parquet").to_dict("records") == HOSTS
    with closing(sqlite3.connect(tmp_path / "sqlite")) as database:
        assert pd.read_sql("SELECT * FROM toy_hosts", database).to_dict("records") == HOSTS


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        (["plan", "sample_traces/simulated-moe", "--gpu", "GB10", "--tp", "2"], "vprof.topics.startup.analysis"),
        (["--help"], "pandas"),
        (["summarize", "sample_traces/simulated-tp1.sqlite"], "matplotlib"),
    ],
)
def test_a_command_loads_no_library_that_it_does_not_need(samples, arguments, unneeded):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vprof", *arguments],
        cwd=samples.parent,
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in loaded, unneeded in loaded) == (0, True, False)


def test_every_folder_that_defines_a_topic_is_listed():
    defined = {path.parent.name for path in PACKAGE.glob("topics/*/__init__.py") if "\nTOPIC = " in path.read_text()}
    assert defined == {listed.name for listed in TOPICS}
    assert [listed.name for listed in TOPICS if bool(listed.help) != bool(listed.topic.answer)] == []


def test_type_checkers_are_told_of_every_topics_method():
    (run,) = (node for node in ast.parse((PACKAGE / "api.py").read_text()).body if getattr(node, "name", "") == "Run")
    declared = {node.name for node in ast.walk(run) if isinstance(node, ast.FunctionDef)}
    assert [name for name in dir(vprof.Run) if not name.startswith("_") and name not in declared] == []


def test_a_run_that_has_answered_can_be_pickled(sparks):
    run = vprof.load(sparks)
    printed = repr(run.summary())
    assert repr(pickle.loads(pickle.dumps(run)).summary()) == printed


def test_every_finding_is_made_with_evidence():
    bare = {
        (path.parent.name, path.name)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "Finding"
        and "evidence" not in [keyword.arg for keyword in node.keywords]
    }
    assert bare == {("ceiling", "findings.py")}  # which adds the same to all its findings


def test_a_finding_belongs_to_one_topic():
    assert {name: homes for name, homes in finding_homes().items() if len(homes) != 1} == {}


def save_log(path, *more, **settings):
    lines = server(**settings)
    path.write_text("\n".join([*lines[:6], *(say(10, message) for message in more), *lines[6:]]))
    return path


def test_a_topics_command_shows_every_finding_of_its_own(tmp_path):
    trace = decoding(layer=(NORM, GEMM, ATTENTION, "mystery")).save(tmp_path / "trace.json")
    log = save_log(
        tmp_path / "server.log",
        "Custom allreduce is disabled because your platform lacks GPU P2P capability",
        "Custom allreduce is disabled because this process group spans across nodes",
        "Using default MoE config. Performance might be sub-optimal!",
        weights=60,
    )
    homes, summarized = finding_homes(), finding_ids(vprof_json("summarize", trace, log))
    assert {"unrecognised-kernels", "slow-all-reduce", "untuned-kernels", "slow-weights"} <= set(summarized)
    for name in ("steps", "startup", "comm", "kernels"):
        shown = [found for found in finding_ids(vprof_json(name, trace, log)) if homes[found] != {"capture"}]
        assert shown == [found for found in summarized if homes[found] == {name}]


def test_routes_keep_their_advice_beside_a_trace_and_get_its_figure(tmp_path, samples):
    routes = samples / "simulated-routes.npy"
    trace = simulate(Scenario(ranks=4, experts=32, expert_parallel=True, expert_skew=0.5), tmp_path).files

    def imbalance(*inputs):
        (found,) = vprof.load(*inputs, ep=4).findings().query("id == 'expert-imbalance'").itertuples()
        return found

    measured, timed, both = imbalance(routes), imbalance(*trace), imbalance(routes, *trace)
    assert "num_redundant_experts" in measured.fix
    assert (both.fix, both.gain_percent) == (measured.fix, timed.gain_percent)
    assert measured.text in both.text and timed.text in both.text


def test_a_logs_advice_stays_as_exact_beside_a_trace(tmp_path):
    trace = simulate(Scenario(decode(12), graphs="none", python_us=40, stalls=(Stall(3, "jit"),)), tmp_path).files
    log = tmp_path / "server.log"
    stall = say(90, "Triton kernel JIT compilation during inference: slow_one", API)
    log.write_text("\n".join([*server(config="enforce_eager=True, "), stall]))
    alone, both = (vprof.load(*inputs).findings().set_index("id") for inputs in ([log], [log, *trace]))
    assert both.index.is_unique
    assert (both.loc[["eager-mode", "jit-stall"], "fix"] == alone.loc[["eager-mode", "jit-stall"], "fix"]).all()
    assert both.loc["eager-mode", "gain_percent"] > 0
    assert "slow_one" in both.loc["jit-stall", "text"] and "1 step stalled" in both.loc["jit-stall", "text"]


def test_a_log_is_cut_into_starts_once(samples, tmp_path, monkeypatch):
    cut, split = [], starts._split
    monkeypatch.setattr(starts, "_split", lambda log: cut.append(Path(log.label).name) or split(log))
    assert command("report", samples / "simulated-two-nodes", "-o", tmp_path / "page.html").status == 0
    assert cut == ["head.log", "worker.log"]
