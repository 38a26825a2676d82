import pytest

import vprof
from tests.report.notebooks import FOLDER, code_cells, executed, outputs_of, saved

MOST_BYTES = 150_000
NOTEBOOKS = [
    "1-tour",
    "2-two-sparks",
    "3-tp-scaling",
    "4-expert-load",
    "5-startup",
    "6-operations",
    "7-plan",
    "8-requests",
]


def test_no_notebook_is_left_untested():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == NOTEBOOKS


def what_vprof_says(notebook):
    shown = [output.get("data", {}) for output in outputs_of(notebook)]
    return [data["text/plain"] for data in shown if 'class="vprof' in data.get("text/html", "")]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_from_top_to_bottom_and_ships_with_what_it_gives(name):
    shipped, notebook = saved(name), executed(name)
    code = code_cells(notebook)
    assert [cell for cell in code if "sample_traces" in cell.source] == code[:1]
    assert "simulated" in notebook.cells[0].source
    assert [output.text for output in outputs_of(notebook) if "text" in output] == []
    assert any("image/png" in output.get("data", {}) for output in outputs_of(shipped))
    assert what_vprof_says(shipped) == what_vprof_says(notebook) != [], "run python -m tests.report.notebooks"
    assert (FOLDER / f"{name}.ipynb").stat().st_size < MOST_BYTES


@pytest.mark.parametrize("name", ["1-tour", "2-two-sparks", "5-startup", "6-operations", "7-plan"])
def test_a_notebook_runs_on_two_sparks_logs_tables_and_config(name, corpus):
    inputs = [str(corpus / part) for part in ("logs/2spark-dsv4", "tables/2spark-dsv4", "models/DeepSeek-V4-Flash")]
    outputs = outputs_of(executed(name, f"INPUTS, OPTIONS = {inputs!r}, {{}}"))
    missing = [output.text for output in outputs if "text" in output]
    assert all("trace" in text for text in missing)
    assert len(missing) == {"1-tour": 2, "2-two-sparks": 3, "6-operations": 2}.get(name, 0)


def test_only_what_the_inputs_lack_is_passed_over(samples, capsys):
    with vprof.if_possible():
        vprof.plot.step(vprof.load(samples / "simulated-two-nodes"))
    assert "That needs a trace." in capsys.readouterr().out
    with pytest.raises(KeyError), vprof.if_possible():
        raise KeyError


def test_results_show_their_view_and_never_their_frames(run, samples):
    sizes = [samples / f"simulated-tp{tp}.sqlite" for tp in (1, 2)]
    summary = run.summary()
    results = [summary, summary.kernels, summary.phases["decode"], run.comm(), run.moe(), run.startup(), run.ceiling()]
    for result in (*results, run.ops(), run.plan(), run.requests(), vprof.scaling(sizes), vprof.diff(*sizes)):
        assert repr(result) == str(result)
        assert not repr(result).startswith(f"{type(result).__name__}(")
        assert "<p" in result._repr_html_()
    assert "13.1 tokens/s per request" in run._repr_html_()
