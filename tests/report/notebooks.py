"""Runs the notebooks. `python -m tests.report.notebooks` saves each with its outputs."""

import base64
import io
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

FOLDER = Path(__file__).parents[2] / "notebooks"
_COLOURS = 64


def saved(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs_of(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def executed(name, first_cell=None):
    """`first_cell` stands for the one that a user changes."""
    notebook = saved(name)
    if first_cell:
        code_cells(notebook)[0].source = first_cell
    return NotebookClient(
        notebook, timeout=120, record_timing=False, resources={"metadata": {"path": FOLDER}}
    ).execute()


def _smaller(png):
    picture, file = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    picture.convert("RGB").quantize(_COLOURS, Image.Quantize.FASTOCTREE).save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for path in FOLDER.glob("*.ipynb"):
        notebook = executed(path.stem)
        for output in outputs_of(notebook):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = _smaller(output.data["image/png"])
        notebook.metadata.language_info = {"name": "python"}
        nbformat.write(notebook, path)
