import io
import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

import vprof
from tests.support.simulator import Late, Scenario, Stall, decode, simulate
from vprof.api import loaded_run
from vprof.catalog.roles import ROW_LABELS
from vprof.catalog.startup_phases import STARTUP_PHASES
from vprof.render.chart import MOST_POINTS, thinned
from vprof.render.colours import PHASE_COLOURS, ROW_COLOURS
from vprof.topics.steps.typical import typical_step

OF_A_RUN = sorted(set(vprof.plot.__all__) - {"scaling", "shortfall", "diff"})


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def sizes(samples):
    return [vprof.load(samples / f"simulated-tp{tp}.sqlite") for tp in (1, 2, 4)]


def widths_by_colour(ax):
    return (
        pd.Series([bar.get_width() for bar in ax.patches])
        .groupby([to_hex(bar.get_facecolor()) for bar in ax.patches])
        .mean()
    )


@pytest.mark.parametrize("name", sorted(set(OF_A_RUN) - {"experts", "serving", "first_tokens", "concurrency"}))
def test_a_plot_draws_on_the_axes_given_and_says_simulated(name, run, ax):
    assert getattr(vprof.plot, name)(run, ax=ax) is ax
    assert ax.has_data()
    assert ax.get_title("left").endswith("(simulated)")
    ax.figure.savefig(io.BytesIO())


@pytest.mark.parametrize("name", OF_A_RUN)
def test_a_plot_that_the_inputs_cannot_give_says_why(name, samples, ax):
    with pytest.raises(vprof.VprofError, match=r"holds|needs"):
        getattr(vprof.plot, name)(vprof.load(samples / "simulated-moe"), ax)
    assert not ax.has_data()


def test_the_wrong_argument_is_named(run):
    with pytest.raises(vprof.VprofError, match=r"vprof.scaling\(\) returns, not a Run"):
        vprof.plot.scaling(run)


def test_the_budgets_bars_are_its_figures_in_its_colours(run, ax):
    budget = run.budget().query("phase == 'decode' and ms > 0")
    wanted = dict(zip(budget["row"].map(ROW_COLOURS), budget["ms"], strict=True))
    assert widths_by_colour(vprof.plot.budget(run, ax)).to_dict() == pytest.approx(wanted)


def test_the_ceilings_steps_lead_down_to_the_measured_rate(run, ax):
    top, *drops, measured = (bar.get_width() for bar in vprof.plot.ceiling(run, ax).patches)
    assert top == run.ceiling().tokens_per_s_per_request
    assert top - sum(drops) == pytest.approx(measured, rel=0.01)


def test_scaling_shows_the_speed_ups_and_each_sizes_step(sizes, ax):
    result = vprof.scaling(sizes)
    lines = {line.get_label(): list(line.get_ydata()) for line in vprof.plot.scaling(result, ax).lines}
    assert (lines["measured"], lines["ideal"]) == (list(result.runs["speedup"]), [1, 2, 4, 8])
    bars = vprof.plot.shortfall(result, Figure().add_subplot()).patches
    ends = [max(bar.get_x() + bar.get_width() for bar in bars[lane::3]) for lane in range(3)]
    assert ends == pytest.approx(list(result.runs["step_ms"]))


def test_a_diff_shows_what_shrank_to_the_left(sizes, ax):
    widths = widths_by_colour(vprof.plot.diff(vprof.diff(*sizes[:2]), ax))
    assert widths[ROW_COLOURS["gemm"]] < 0 < widths[ROW_COLOURS["comm_transfer"]]


def test_the_heat_map_puts_each_expert_at_its_layer(samples, ax):
    routes = vprof.load(samples / "simulated-routes.npy", ep=4)
    hot, image = routes.moe().experts.hot.iloc[0], vprof.plot.experts(routes, ax).images[0]
    row, expert = np.unravel_index(image.get_array().argmax(), image.get_array().shape)
    assert (image.get_extent()[3] + 0.5 + row, expert) == (hot["layer"], hot["expert"])
    assert [line.get_xdata()[0] for line in ax.lines] == [7.5, 15.5, 23.5]


def test_a_stall_is_marked(tmp_path, ax):
    simulate(Scenario(markers="vllm", stalls=(Stall(7, "jit"),)), tmp_path)
    marks = {line.get_label(): line.get_ydata() for line in vprof.plot.step_times(vprof.load(tmp_path), ax).lines}
    assert len(marks["stall"]) == 1
    assert marks["stall"][0] > 800 > max(marks["decode"])


def test_serving_shows_the_logs_rates(tmp_path, ax):
    line = "INFO 03-02 09:00:{}0 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {} tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%\n"  # noqa: E501
    (tmp_path / "server.log").write_text("".join(itertools.starmap(line.format, enumerate([4.0, 13.0, 13.5]))))
    marks = {line.get_label(): list(line.get_ydata()) for line in vprof.plot.serving(vprof.load(tmp_path), ax).lines}
    assert marks == {"other": [4.0], "steady decoding": [13.0, 13.5]}


def test_thinning_keeps_the_outliers():
    frame = pd.DataFrame({"ms": np.full(50_000, 10.0)})
    frame.loc[[123, 45_678], "ms"] = [99, 1]
    kept = thinned(frame, "ms")
    assert len(kept) <= MOST_POINTS
    assert {123, 45_678} <= set(kept.index)


def assert_the_slices_are_the_budget(run, within):
    loaded = loaded_run(run)
    typical, by_rank = typical_step(loaded), loaded.trace.by_rank
    assert len(typical.slices) == len(run.ranks)
    for _, step in by_rank[by_rank["step"] == typical.stretch.step].iterrows():
        slices = typical.slices[step["rank"]]
        times = slices[["start_ns", "end_ns"]].clip(step["start_ns"], step["end_ns"])
        ms = ((times["end_ns"] - times["start_ns"]) / 1e6).groupby(slices["row"]).sum()
        wanted = step[list(ROW_LABELS)].to_dict()
        assert ms.reindex(list(ROW_LABELS), fill_value=0).to_dict() == pytest.approx(wanted, abs=within * step["ms"])
    return typical


@pytest.mark.parametrize("cause", ["late_host", "slow_kernels"])
def test_the_typical_step_adds_up_to_its_budget_with_transfers_on_one_clock(tmp_path, cause):
    scenario = Scenario(
        schedule=decode(12), ranks=2, hosts=2, clock_offsets_s=(0, 3), utc_errors_ms=(0, 40), late=Late(1, cause)
    )
    simulate(scenario, tmp_path)
    slices = assert_the_slices_are_the_budget(vprof.load(tmp_path), 1e-4).slices
    first, second = (lane.loc[lane["row"] == "comm_transfer", "end_ns"].to_numpy() for lane in slices.values())
    assert np.abs(first - second).max() < 5_000


def test_a_window_too_short_for_a_step_is_drawn_on_the_runs_clock(two_sparks, ax):
    assert vprof.plot.step(vprof.load(*two_sparks, window="0.5:0.52"), ax).get_xlim() == pytest.approx((500, 520))


def test_a_step_with_too_many_slices_is_sampled(run, monkeypatch):
    monkeypatch.setattr("vprof.topics.steps.typical.MOST_SLICES", 1000)
    typical = assert_the_slices_are_the_budget(run, 0.03)
    assert typical.sampled
    assert all(len(lane) <= 1000 for lane in typical.slices.values())


@pytest.mark.parametrize("name", ["torch/sglang-gb300-qwen30b-tp4", "torch/vllm-gb10-qwen27b-decode"])
def test_a_real_typical_step_adds_up_to_its_budget(corpus, name):
    assert_the_slices_are_the_budget(vprof.load(corpus / name), 0.002)


def test_a_plot_leaves_matplotlibs_settings_alone(run, ax):
    before = {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name != "backend"}
    vprof.plot.step(run, ax)
    assert all(matplotlib.rcParams[name] == value for name, value in before.items())


# Machado, Oliveira and Fernandes (2009), at full severity, in linear RGB.
SIGHTS = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def cielab(colour, sight):
    rgb = np.array(to_rgb(colour))
    seen = (sight @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)).clip(0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(to_xyz @ seen / to_xyz.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("sight", SIGHTS)
def test_every_row_and_phase_has_a_colour_that_can_be_told_from_the_rest(sight):
    for colours, names in ((ROW_COLOURS, ROW_LABELS), (PHASE_COLOURS, STARTUP_PHASES)):
        assert list(colours) == list(names)
        for pair in itertools.combinations(colours, 2):
            one, other = (cielab(colours[name], SIGHTS[sight]) for name in pair)
            assert np.linalg.norm(one - other) > 9, pair
