from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import vprof

FOLDER = Path(__file__).parents[2] / "notebooks"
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


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_from_top_to_bottom(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    assert [cell for cell in code if "sample_traces" in cell.source] == code[:1]
    assert "simulated" in notebook.cells[0].source
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in code for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any('class="vprof' in output.get("data", {}).get("text/html", "") for output in outputs)


def test_results_show_their_view_and_never_their_frames(run, samples):
    sizes = [samples / f"simulated-tp{tp}.sqlite" for tp in (1, 2)]
    summary = run.summary()
    results = [summary, summary.kernels, summary.phases["decode"], run.comm(), run.moe(), run.startup(), run.ceiling()]
    for result in (*results, run.ops(), run.plan(), run.requests(), vprof.scaling(sizes), vprof.diff(*sizes)):
        assert repr(result) == str(result)
        assert not repr(result).startswith(f"{type(result).__name__}(")
        assert "<p" in result._repr_html_()
    assert "13.1 tokens/s per request" in run._repr_html_()
