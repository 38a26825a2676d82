"""The timeline and the copy buttons, used as a reader would, in Chromium and in Firefox."""

import re
import shutil

import pytest

import vprof
from tests.conftest import skip_unless_ci
from tests.logs.support import error, server
from tests.report.browser import MOST_BYTES, PHONE, TIMELINES_ARE_DRAWN
from tests.report.drivers import Chromium, open_firefox
from tests.report.test_page import AS_TEXT, HOSTILE, report
from tests.support.simulator import Late, Scenario, Stall, decode, simulate
from tests.support.torch_trace import ALL_REDUCE, ARGMAX, ATTENTION, GEMM, NORM, Trace
from vprof.topics.steps import explorer

NAME = "</script><img src=x onerror=alert(1)>"
LANES, DETAIL, TITLE = "#timeline .lanes", "#timeline .detail", "#timeline .scene-title"
NAMES_PX = 52  # left of the lanes
USUAL_US, SLOWEST_US = 440, 820


@pytest.fixture(scope="module")
def _firefox():
    with open_firefox(shutil.which("firefox-esr") or skip_unless_ci("firefox-esr is not on PATH")) as firefox:
        yield firefox


@pytest.fixture(params=["chromium", "firefox"])
def browser(request):
    if request.param == "chromium":
        yield Chromium(request.getfixturevalue("tab"))
        return
    firefox = request.getfixturevalue("_firefox")
    firefox.faults.clear()
    yield firefox
    firefox.js("0")  # so that the last events arrive
    assert firefox.faults == []


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """In step 2 one kernel takes 400 us for 20. Rank 1 reaches each all-reduce 50 us late, from a cudaMalloc."""
    folder = tmp_path_factory.mktemp("two-ranks")
    for rank in (0, 1):
        trace = Trace(7 + rank, rank, distributedInfo={"rank": rank, "world_size": 2})
        for step in range(6):
            trace.range("execute_context_0(0)_generation_2(2)", trace.now, 5)
            trace.then("Memcpy HtoD", *(NORM, GEMM, ATTENTION, GEMM) * 8)
            length = 400 if step == 2 else 20
            trace.op(NAME, trace.now, length).now += length
            if rank:
                trace.call("cudaMalloc", trace.now, 48)
            trace.op(ALL_REDUCE, trace.now + 50 * rank, 60 - 50 * rank).now += 60
            trace.then(ARGMAX, "Memcpy DtoH", HOSTILE)
        trace.save(folder / f"rank{rank}.json")
    return report(folder.parent / "two-ranks.html", folder)


def opened(browser, path):
    browser.open(path)
    browser.wait_for(TIMELINES_ARE_DRAWN)
    return browser


def choose_the_slowest(browser):
    browser.click_on("#timeline .shortcuts button", "Slowest")
    browser.wait_for(f'document.querySelector("{TITLE}").textContent.startsWith("Step 2:")')
    browser.wait_for(TIMELINES_ARE_DRAWN)


def in_view_ms(browser):
    return [float(number) for number in re.findall(r"[\d.]+", browser.text("#timeline .range"))]


def spot(browser, us, lane):
    """On the screen, of an instant of the step."""
    left, top, width, _ = browser.place(LANES)
    low, high = in_view_ms(browser)
    return left + NAMES_PX + (us / 1000 - low) / (high - low) * (width - NAMES_PX), top + 22 + 44 * lane + 10


def test_the_slowest_step_is_chosen_and_its_kernel_named_by_hovering(browser, two_ranks):
    assert opened(browser, two_ranks).text(TITLE).endswith(f"decode, {USUAL_US / 1000:.2f} ms")
    choose_the_slowest(browser)
    assert browser.text(TITLE) == f"Step 2: decode, {SLOWEST_US / 1000:.2f} ms"
    browser.move(*spot(browser, 530, lane=1))
    assert browser.text(f"{DETAIL} .time") == "400 us"
    assert NAME in browser.text(DETAIL) and "rank 1, from 0.328 ms" in browser.text(DETAIL)
    assert browser.texts("#timeline .longest tr td.number")[0] == "400 us"
    assert browser.js('document.querySelectorAll("img").length') == 0


def test_a_collective_names_who_came_last_and_a_gap_what_the_host_did(browser, two_ranks):
    choose_the_slowest(opened(browser, two_ranks))
    browser.move(*spot(browser, 750, lane=0))
    said = browser.text(DETAIL)
    assert "communication: waiting 50.0 us; communication: transfer 10.0 us. Rank 1 came last." in said
    browser.move(*spot(browser, 750, lane=1))
    assert browser.text(f"{DETAIL} .name").startswith("Gap before ncclDevKernel_AllReduce")
    assert browser.text(f"{DETAIL} .time") == "50.0 us"
    assert "The CPU was mostly in cudaMalloc." in browser.text(DETAIL)


def test_it_zooms_by_button_and_wheel_and_pans_by_dragging(browser, two_ranks):
    choose_the_slowest(opened(browser, two_ranks))
    assert in_view_ms(browser) == [0, 0.82]
    browser.click_on("#timeline .tools button", "Zoom in")
    assert in_view_ms(browser) == [0.205, 0.615]
    width = browser.place(LANES)[2] - NAMES_PX
    browser.drag(*spot(browser, 300, lane=0), by=width / 4)
    assert in_view_ms(browser) == pytest.approx([0.1025, 0.5125], abs=0.002)
    browser.turn_wheel(*spot(browser, 300, lane=0), by=-100)
    browser.wait_for('!document.querySelector("#timeline .range").textContent.startsWith("0.10")')
    low, high = in_view_ms(browser)
    assert high - low < 0.35 and (0.3 - low) / (high - low) == pytest.approx(0.48, abs=0.02)
    browser.click_on("#timeline .tools button", "Show all")
    assert in_view_ms(browser) == [0, 0.82]


def test_the_keyboard_walks_from_kernel_to_kernel_and_rank_to_rank(browser, two_ranks):
    choose_the_slowest(opened(browser, two_ranks))
    browser.click(*spot(browser, 530, lane=0))
    browser.press("ArrowRight")
    assert "AllReduce" in browser.text(DETAIL) and "(rank 0" in browser.text(DETAIL)
    browser.press("ArrowDown")
    assert "Gap before" in browser.text(DETAIL) and "(rank 1" in browser.text(DETAIL)
    browser.press("=")
    assert in_view_ms(browser)[0] > 0
    for _ in range(7):
        browser.press("ArrowRight")
    assert AS_TEXT in browser.text(DETAIL)


def test_shift_and_an_arrow_pan_by_a_quarter_of_the_view(browser, two_ranks):
    choose_the_slowest(opened(browser, two_ranks))
    browser.click(*spot(browser, 530, lane=0))
    browser.press("=")
    low, high = in_view_ms(browser)
    browser.press("Shift", "ArrowLeft")
    quarter = (high - low) / 4
    assert in_view_ms(browser) == pytest.approx([low - quarter, high - quarter], abs=0.002)


def test_the_steps_sort_and_are_chosen_in_the_list_and_in_the_chart(browser, two_ranks):
    numbers = "#timeline .step-list tbody td:first-child"
    assert opened(browser, two_ranks).texts(numbers) == list("012345")
    browser.click_on("#timeline .step-list th:nth-child(3)", "ms")
    assert browser.texts(numbers)[0] == "2"
    browser.click_on(numbers, "2")
    browser.wait_for(f'document.querySelector("{TITLE}").textContent.startsWith("Step 2:")')
    left, top, _, height = browser.place("#timeline .step-chart")
    browser.click(left + 72, top + height / 2)
    browser.wait_for(f'document.querySelector("{TITLE}").textContent.startsWith("Step 0:")')
    assert browser.texts("#timeline [aria-current] td")[0] == "0"


@pytest.fixture(scope="module")
def sparks_page(tmp_path_factory, two_sparks):
    return report(tmp_path_factory.mktemp("page") / "report.html", *two_sparks)


def test_a_command_is_copied_whole(browser, sparks_page, run):
    opened(browser, sparks_page).click_on("#answer .command button")
    browser.wait_for('document.querySelector("#answer .command button").textContent === "Copied"')
    browser.js('document.body.append(document.createElement("textarea"))')
    browser.click_on("textarea")
    browser.press("Control", "v")
    assert [browser.js('document.querySelector("textarea").value')] == run.summary().answer.next_step.commands


def test_a_kernel_has_its_operation_and_layer(browser, sparks_page):
    opened(browser, sparks_page).click_on("#timeline .longest tr", "experts")
    assert re.search(r"MoE, experts, layer \d+\.", browser.text(DETAIL))


def test_a_start_shows_its_lines_and_opens_at_the_cause(browser, tmp_path):
    log = tmp_path / "server.log"
    lines = [*server(weights=60)[:8], error(75, f"RuntimeError: {NAME}"), error(75, "EngineCore failed to start.")]
    log.write_text("\n".join(lines))
    said = opened(browser, report(tmp_path / "page.html", log)).text("#startup .detail")
    assert NAME in said and "from 75 s" in said and re.search(r"Line 9 of .*It is the cause", said)
    browser.click_on("#startup .longest tr")
    assert browser.text("#startup .detail .name") == "Starting to load model ours/tiny..."
    assert "The next line comes 60 s later" in browser.text("#startup .detail")


def test_firefox_would_report_an_error_on_the_console(_firefox, tmp_path):
    (page := tmp_path / "page.html").write_text("<!doctype html><script>missing()</script>")
    _firefox.faults.clear()
    _firefox.open(page)
    _firefox.js("0")
    assert ["missing" in fault for fault in _firefox.faults] == [True]


def test_on_a_phone_a_tap_names_a_kernel_and_a_pinch_zooms(tab, two_ranks):
    with tab.page.context.browser.new_context(
        has_touch=True, viewport=dict(zip(("width", "height"), PHONE, strict=True))
    ) as phone:
        touched = Chromium(type(tab)(phone.new_page()))
        touched.tab.open(two_ranks, PHONE[0])
        choose_the_slowest(touched)
        x, y = spot(touched, 530, lane=0)
        touched.tab.page.touchscreen.tap(x, y)
        assert touched.text(f"{DETAIL} .time") == "400 us"
        fingers = phone.new_cdp_session(touched.tab.page)
        for kind, apart in (("touchStart", 20), ("touchMove", 40), ("touchMove", 60), ("touchEnd", 0)):
            points = [{"x": x + side * apart, "y": y} for side in (-1, 1) if apart]
            fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        low, high = in_view_ms(touched)
        assert (high - low, touched.faults) == (pytest.approx(0.82 / 3, rel=0.1), [])


def test_without_scripts_the_pictures_remain(tab, sparks_page):
    with tab.page.context.browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto(sparks_page.as_uri())
        shown = page.locator(".explorer figure:visible h3").all_inner_texts()
        assert page.locator(".explorer canvas:visible").count() == 0
    titles = ["Step time through the run", "One typical decode step", "Close-up", "The start in time"]
    assert shown == [f"{title} (simulated)" for title in titles]


def test_in_print_the_pictures_take_the_timelines_place(tab, sparks_page):
    with tab.page.context.browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(sparks_page.as_uri())
        pictures, canvases = (page.locator(f".explorer {tag}:visible") for tag in ("figure", "canvas"))
        assert pictures.count() == 0 < canvases.count()
        page.emulate_media(media="print")
        assert (pictures.count(), canvases.count()) == (4, 0)


def test_sixteen_ranks_stay_small_and_hold_the_steps_that_matter(tab, tmp_path, monkeypatch):
    late, stall = Late(17, "slow_kernels"), Stall(20, "jit")
    scenario = Scenario(decode(30, 4), ranks=18, hosts=2, layers=2, markers="vllm", late=late, stalls=(stall,))
    simulate(scenario, tmp_path / "run")
    monkeypatch.setattr(explorer, "MOST_IN_A_SCENE", 16 * 20)
    path = report(tmp_path / "page.html", tmp_path / "run")
    browser = opened(Chromium(tab), path)
    assert path.stat().st_size < MOST_BYTES
    assert browser.texts(".shortcuts button") == ["Typical decode step", "Slowest decode step", "Stall at step 20"]
    assert "the page holds the kernels of 20 of the 30" in browser.text(".left-out")
    note = browser.text("#timeline .scene-note")
    assert "16 of its 18 ranks are shown" in note and "only the 20 longest are drawn" in note
    assert any("rank 17" in text for text in browser.texts("#timeline .longest small"))
    browser.click_on(".shortcuts button", "Stall")
    browser.wait_for(f'document.querySelector("{TITLE}").textContent.startsWith("Step 20:")')
    gaps = browser.texts("#timeline .longest > :last-child tr")
    assert re.search(r"The CPU was mostly in cu\w+Load\w*\.\d{3} ms", gaps[0]), gaps[0]

    left_out = browser.text("tr.not-held td")
    browser.click_on("tr.not-held")
    window = re.search(r"--window (\S+)", browser.text("#timeline .scene-note"))[1]
    whole = vprof.load(tmp_path / "run").steps().set_index("step").loc[int(left_out)]
    assert whole["duration_ms"] in vprof.load(tmp_path / "run", window=window).steps()["duration_ms"].tolist()


def test_scenes_past_the_pages_room_are_left_out_and_counted(tab, samples, tmp_path, monkeypatch):
    monkeypatch.setattr("vprof.render.html.packing.MOST_BYTES", 20_000)
    monkeypatch.setattr(explorer, "MOST_LISTED", 4)
    browser = opened(Chromium(tab), report(tmp_path / "page.html", samples / "simulated-tp2.sqlite"))
    held = len(browser.texts(".step-list tbody tr:not(.not-held)"))
    assert 0 < held < 12 and f"holds the kernels of {held} of the 12" in browser.text(".left-out")


def test_a_trace_that_only_a_cluster_could_read_still_gives_a_page(samples, tmp_path, monkeypatch):
    def unreadable(*_):
        raise vprof.VprofError("no nsys was found.")

    monkeypatch.setattr("vprof.run.trace_files.TraceFiles.events", unreadable)
    text = report(tmp_path / "page.html", samples / "simulated-tp2.sqlite").read_text()
    assert "Step time through the run" in text and "could not be read on this machine: no nsys" in text
