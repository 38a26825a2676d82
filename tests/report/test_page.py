import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import matplotlib
import numpy as np
import pytest

import vprof
from tests.logs.support import server
from tests.report.browser import LAPTOP, MOST_BYTES, NARROW, PHONE, WIDE, bottom_of_the_answer
from tests.support import cli
from tests.support.simulator import Scenario, Stall, decode, simulate
from vprof.api import loaded_run

HOSTILE = "<script>alert(1)</script><img src=x>$\\frac{$[red]\x1b[31m=cmd()\"'{{7*7}}"
AS_TEXT = HOSTILE.replace("\x1b", "\\x1b")
SECRET = "plantedSecret0123456789"


def report(path, *arguments):
    outcome = cli.vprof("report", *arguments, "-o", path)
    assert outcome.status == 0, outcome.err
    assert path.stat().st_size < MOST_BYTES
    return path


def titles(page):
    return page.locator("figure [role=img]").evaluate_all("all => all.map(item => item.ariaLabel)")


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.fixture(scope="module")
def sample_page(tmp_path_factory, two_sparks):
    return report(tmp_path_factory.mktemp("page") / "report.html", *two_sparks)


def test_the_answer_and_every_finding_come_before_the_figures(tab, sample_page, run):
    page = tab.open(sample_page)
    assert page.locator("section").evaluate_all("all => all.map(item => item.id)")[:3] == [
        "answer",
        "overview",
        "other-findings",
    ]
    assert "13.1 tokens/s per request" in page.inner_text("#answer")
    assert sorted(page.locator("small.id").all_inner_texts()) == sorted("[" + run.findings()["id"] + "]")
    assert titles(page) == [
        "Where a decode step goes",
        "Step time through the run",
        "One typical decode step",
        "Close-up",
        "Transfer and waiting by rank",
        "Latency by message size",
        "Roofline",
        "From the ceiling to the measured rate",
        "What each change would give",
        "Gaps between tokens",
        "The start in time",
    ]
    assert all(len(text) > 30 for text in page.locator("figcaption").all_text_contents())
    assert "Simulated data" in page.inner_text("#answer")
    assert all("(simulated)" in text for text in page.locator("figure h3").all_text_contents())


@pytest.mark.parametrize(("width", "scheme"), [(WIDE, "light"), (NARROW, "dark")])
def test_figures_are_legible_at_any_width_and_in_either_scheme(tab, sample_page, width, scheme):
    page = tab.open(sample_page, width, scheme)
    assert not overflows(page)
    assert page.locator("svg:visible").count() == page.locator("figure:visible").count()
    labels = page.locator("svg:visible text").evaluate_all("""all => all.map(text => {
        const style = getComputedStyle(text);
        return [style.fill, parseFloat(style.fontSize) * text.ownerSVGElement.getScreenCTM().a];
    })""")
    ink = page.evaluate("getComputedStyle(document.body).color")
    assert {colour for colour, _ in labels} == {ink}
    assert (int(ink[4:].split(",")[0]) > 128) == (scheme == "dark")
    assert min(size_px for _, size_px in labels) >= 11


@pytest.mark.parametrize(("width", "height"), [LAPTOP, PHONE])
def test_the_answer_and_its_command_fit_the_first_screen(tab, sample_page, width, height):
    page = tab.open(sample_page, width, height=height)
    assert "docker run" in page.inner_text("#answer .action .command")
    assert bottom_of_the_answer(page) < height
    assert page.title() == "simulated-moe on 2 x NVIDIA GB10 (simulated data) - vprof"


def test_on_a_phone_no_flag_breaks_and_main_figures_show(tab, sample_page):
    page = tab.open(sample_page, PHONE[0])
    pieces = page.locator(".command span, code").evaluate_all("all => all.map(word => word.getClientRects().length)")
    assert set(pieces) == {1}
    too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.textContent)"
    assert page.locator(".scroll").evaluate_all(too_wide) == []
    table = page.locator("#operations .table").first
    assert table.get_by_text("lost ms").is_visible() and not table.get_by_text("weight").is_visible()
    table.get_by_role("button", name="More columns").click()
    assert table.get_by_text("weight").is_visible()
    assert tab.open(sample_page).locator(".more-columns:visible").count() == 0


def test_it_links_to_its_sections_and_the_menu_stays_in_view(tab, sample_page):
    page = tab.open(sample_page)
    assert re.findall(r"vprof (?:ops|plan|ceiling|startup|comm)\b", page.inner_text("main")) == []
    targets = page.locator("a").evaluate_all("all => all.map(link => document.querySelector(link.hash)?.tagName)")
    assert set(targets) == {"SECTION"}
    page.get_by_role("link", name="the Plan section").first.click()
    page.wait_for_selector('nav [aria-current][href="#plan"]')
    assert page.locator("nav").bounding_box()["y"] == 0 < page.locator("#plan h2").bounding_box()["y"] < 150


def test_a_term_is_explained_where_it_stands_and_on_the_screen(tab, sample_page):
    page = tab.open(sample_page, PHONE[0])
    term = page.locator("#answer dfn", has_text="RDMA").first
    meaning = """term => ["content", "left", "width"].map(name => getComputedStyle(term, "::after")[name])"""
    assert term.evaluate(meaning)[0] == "none"
    term.focus()
    words, left, width = term.evaluate(meaning)
    assert "InfiniBand" in words and 0 <= float(left[:-2]) <= PHONE[0] - float(width[:-2])


def test_a_simulated_log_has_the_banner_and_a_real_one_has_not(tab, samples, tmp_path):
    logs = samples / "simulated-two-nodes"
    assert "Simulated data" in tab.open(report(tmp_path / "page.html", logs / "worker.log")).inner_text("#answer")
    assert cli.vprof("export", logs, "-o", tmp_path / "run.sqlite").status == 0
    for command in (["summarize", tmp_path / "run.sqlite"], ["startup", logs], ["diff", logs, logs]):
        assert "Simulated data" in cli.vprof(*command).out
    (real := tmp_path / "real.log").write_text("\n".join(server()))
    assert not vprof.load(real).summary().simulated


def test_the_kernel_table_sorts_by_value_and_filters(tab, sample_page, run):
    page, kernels = tab.open(sample_page), run.summary().kernels.kernels
    table = page.locator("#kernels")

    def column(number):
        return table.locator(f"tbody tr:visible td:nth-child({number})").all_inner_texts()

    assert len(column(1)) == 15 < len(kernels)
    table.get_by_role("button", name="calls").click()
    assert column(3) == [f"{calls:,}" for calls in kernels["calls"].nlargest(15)]
    table.get_by_role("button", name="calls").click()
    assert column(3) == [f"{calls:,}" for calls in kernels["calls"].nsmallest(15)]
    table.get_by_role("searchbox").fill("NCCL")
    assert sorted(column(1)) == sorted(kernels["short_name"][kernels["name"].str.contains("nccl")]) != []
    table.get_by_role("searchbox").fill("no such kernel")
    assert "No row matches" in table.inner_text()
    table.get_by_role("searchbox").fill("")
    table.get_by_role("button", name="Show all").click()
    assert len(column(1)) == len(kernels)


def test_scaling_and_diff_write_a_page_and_still_print(tab, samples, tmp_path):
    sizes, path = [samples / f"simulated-tp{tp}.sqlite" for tp in (1, 2, 4)], tmp_path / "page.html"
    assert json.loads(cli.vprof("scaling", *sizes, "--html", path, "--json").out)["phase"] == "decode"
    assert titles(tab.open(path, NARROW)) == ["Speed-up", "A decode step at each size"]
    assert "Simulated data" in tab.page.inner_text("main")
    assert not overflows(tab.page)
    assert cli.vprof("diff", sizes[2], sizes[0], "--html", path, "--fail-above", 5).status == 1
    assert titles(tab.open(path, NARROW)) == ["What changed in a decode step"]


def test_a_log_diff_has_a_figure_of_the_start(tab, samples, tmp_path):
    logs, path = samples / "simulated-two-nodes", tmp_path / "page.html"
    assert cli.vprof("diff", logs / "head.log", logs, "--html", path).status == 0
    assert titles(tab.open(path)) == ["What changed in the start"]


def edited_sample(samples, folder, statement, *values):
    path = shutil.copyfile(samples / "simulated-tp2.sqlite", folder / "edited.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        assert database.execute(statement, values).rowcount
    return path


def test_hostile_names_and_lines_stay_text(tab, samples, tmp_path):
    trace = edited_sample(
        samples, tmp_path, "UPDATE StringIds SET value = ? WHERE value LIKE '%cross_device%'", HOSTILE
    )
    log = tmp_path / "<b>&.log"
    start = (samples / "simulated-two-nodes" / "head.log").read_text().splitlines()[:6]
    log.write_text(
        "\n".join(
            [
                *start,
                f"ERROR 03-02 09:01:00 [core.py:1] RuntimeError: {HOSTILE}",
                "ERROR 03-02 09:01:00 [core.py:1] EngineCore failed to start.",
            ]
        )
    )
    page = tab.open(report(tmp_path / "page.html", trace, log))
    assert AS_TEXT in page.locator("#kernels td").evaluate_all("all => all.map(cell => cell.title || cell.textContent)")
    assert "<script>alert(1)</script><img src=x>$\\frac{$[red]" in page.inner_text("#startup")
    assert "<b>&.log" in page.inner_text("footer")
    assert (page.locator("script:not([type])").count(), page.locator("img").count()) == (1, 0)
    assert "\x1b" not in page.content()
    cell = vprof.load(trace, log).startup()._repr_html_()
    assert "&lt;script&gt;" in cell
    assert "<script" not in cell


def test_a_hostile_label_stays_text_in_a_figure(tab, tmp_path):
    table = tmp_path / "<img src=x>$\\frac{$\x1b\u4e2d.csv"
    table.write_text("Time (%),Total Time (ns),Instances,Avg (ns),Name\n100.0,5000,2,2500.0,gemm_kernel\n")
    label = "<img src=x>$\\frac{$\\x1b\u4e2d.csv"
    page = tab.open(report(tmp_path / "page.html", table))
    assert label in page.locator("svg:visible text").all_text_contents()
    assert page.locator("img").count() == 0


def test_planted_secrets_reach_no_page(samples, tmp_path):
    trace = shutil.copyfile(samples / "simulated-tp2.sqlite", tmp_path / "trace.sqlite")
    with closing(sqlite3.connect(trace)) as database, database:
        for name, value in (
            ("ARGUMENT_90", "--api-key"),
            ("ARGUMENT_91", SECRET),
            ("ENVIRONMENT_VARIABLE", f"HF_TOKEN={SECRET}"),
        ):
            database.execute("INSERT INTO META_DATA_CAPTURE VALUES (?, ?)", (f"PROCESS_0:{name}", value))
    first, arguments, *_ = (samples / "simulated-two-nodes" / "head.log").read_text().splitlines()
    arguments = arguments.replace("{", f"{{'api_key': ['{SECRET}'], ", 1)
    log = tmp_path / "server.log"
    log.write_text(
        "\n".join(
            [
                first,
                arguments,
                f"ERROR 03-02 09:05:00 [core.py:1] ValueError: bad --api-key {SECRET}",
                "ERROR 03-02 09:05:00 [core.py:1] EngineCore failed to start.",
            ]
        )
    )
    assert "--api-key" in loaded_run(trace).trace_files.captures[0].command
    text = report(tmp_path / "page.html", trace, log).read_text()
    assert "bad --api-key ***" in text
    assert SECRET not in text


def test_a_long_run_and_a_huge_model_are_thinned_and_say_so(tab, tmp_path):
    scenario = Scenario(schedule=decode(40, batch=4), repeat=60, layers=2, markers="vllm", stalls=(Stall(7, "jit"),))
    simulate(scenario, tmp_path / "run")
    routes = np.random.default_rng(0).integers(0, 2048, (400, 200, 8), np.int16)
    np.save(tmp_path / "run" / "routes.npy", routes)
    text = tab.open(report(tmp_path / "page.html", tmp_path / "run")).text_content("main")
    assert "are drawn: the extremes of each stretch" in text
    assert "Neighbouring cells are merged" in text


def test_a_page_is_never_written_over_an_input_nor_taken_for_one(samples, tmp_path):
    log = shutil.copyfile(samples / "simulated-two-nodes" / "head.log", tmp_path / "head.log")
    for command in (["report", log, "-o"], ["diff", log, log, "--html"]):
        outcome = cli.vprof(*command, log)
        assert (outcome.status, "is an input" in outcome.err) == (2, True)
    first = report(tmp_path / "page.html", tmp_path).read_bytes()
    assert report(tmp_path / "page.html", tmp_path).read_bytes() == first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head.log", "page.html"]


def test_only_what_draws_imports_matplotlib(samples):
    program = f"""
import sys, vprof, vprof.cli.main
run = vprof.load({str(samples / "simulated-two-nodes")!r})
run._repr_html_()
assert "matplotlib" not in sys.modules
assert callable(vprof.plot.budget) and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_page_neither_heeds_nor_changes_the_users_matplotlib_settings(samples, tmp_path):
    logs = samples / "simulated-two-nodes"
    plain = report(tmp_path / "page.html", logs).read_bytes()
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        assert report(tmp_path / "page.html", logs).read_bytes() == plain
        assert all(matplotlib.rcParams[name] == before[name] for name in before if name != "backend")
