"""`nsys recipe`, kept from its habits: it exits 0 on most failures, writes beside a report, and can empty a folder."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.process import run_watched
from vprof.nsys.to_sqlite import explain_failure
from vprof.phrases import listed
from vprof.progress import warn

_NAME = re.compile(r"\w[\w-]{0,100}", re.ASCII)
_OURS = ("--input", "--output", "--force-overwrite", "--export-dir", "--mode", "--clear-output", "--log-level")
_ERROR = re.compile(r"^(?:ERROR: |\S+: error: |\w*Error: )(.+)", re.MULTILINE)
_MISSING_PACKAGE = re.compile(r"No module named '(\w+)")
_LISTED_RECIPE = re.compile(r"^ +(\w+) -- ", re.MULTILINE)
_PACKAGES = re.compile(r"'(/[^'\n]{1,4096})/nsys_recipe/requirements/")


def check_request(name: str, arguments: Sequence[str]) -> None:
    if not _NAME.fullmatch(name):
        raise VprofError(f"'{name}' is not a recipe's name, such as cuda_gpu_kern_sum. For a list: nsys recipe --help")
    for argument in arguments:
        # A recipe takes any beginning of an option for the whole.
        option = argument.partition("=")[0]
        if len(option) > 2 and (ours := next((ours for ours in _OURS if ours.startswith(option)), None)):
            raise VprofError(
                f"vprof sets a recipe's {ours} itself. Use -o to keep its folder, and --dask for a cluster."
            )
        if option == "-h" or (len(option) > 2 and "--help".startswith(option)):
            raise VprofError(f"For the recipe's own arguments, run: nsys recipe {name} --help")


def run_recipe(
    nsys: Path, name: str, reports: Mapping[Path, str], arguments: Sequence[str], output: Path, scheduler: str | None
) -> None:
    """Make the folder `output`, in a folder that holds nothing of the user's.

    `reports` are links to the real ones, so that what is written beside them is ours too. Each has its label.
    """
    mode = "dask-futures" if scheduler else "concurrent"
    options = ["--mode", mode, "--output", output.name.replace("%", "%%"), "--input", *map(str, reports)]
    status, said = run_watched(
        [str(nsys), "recipe", name, *arguments, *options],
        f"Running the recipe {name}",
        max(reports, key=lambda report: report.stat().st_size),
        output.parent,
        _environment(scheduler),
    )
    for report, label in reports.items():
        if (failure := said.partition(f"{report}: Failed to export report:"))[1]:
            cause = re.split(r"\n(?:INFO|WARNING|ERROR|Generated):", failure[2])[0]
            raise VprofError(f"{label}: {explain_failure(1, cause, label, output.parent)}")
        said = said.replace(str(report), label)
    if package := _MISSING_PACKAGE.search(said):
        raise VprofError(
            f"the recipe {name} needs the Python package {package[1]}. Install it: pip install {package[1]}"
        )
    if "Unknown recipe" in said:
        known = ", ".join(_LISTED_RECIPE.findall(_help(nsys, output.parent)))
        raise VprofError(f"this nsys has no recipe named {name}. It has: {known}.")
    if (errors := _ERROR.findall(said)) or status:
        last_words = errors[-1] if errors else said.strip().rpartition("\n")[2] or f"exit status {status}"
        raise VprofError(f"the recipe {name} failed: {last_words[:500]}")
    if not output.is_dir():
        raise VprofError(
            f"{listed(reports.values())}: the recipe {name} found no data. "
            "What it looks for did not happen, or was not traced."
        )
    for label in reports.values():
        if f"{label}: Report was successfully processed, but no data" in said:
            warn(f"{label} holds no data for {name}, so the tables are of the other reports.")


def import_paths(nsys: Path, folder: Path) -> list[str]:
    """Where a Dask cluster finds the recipes' code. Only nsys knows, as `nsys` may be a script that starts it."""
    if not (packages := _PACKAGES.search(_help(nsys, folder))):
        raise VprofError(f"{nsys} does not say where its recipes are, which --dask needs. Try a newer nsys.")
    own = os.environ.get("NSYS_RECIPE_PATH")
    return [packages[1], f"{packages[1]}/nsys_recipe/recipes", *([own] if own else [])]


def _help(nsys: Path, folder: Path) -> str:
    return run_watched([str(nsys), "recipe", "--help"], "Asking nsys", nsys, folder, _environment(None))[1]


def _environment(scheduler: str | None) -> dict[str, str]:
    # With a scheduler's address and no settings of nsys's, Dask starts no cluster of its own, and so no dashboard.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("NSYS_DASK_")}
    # nsys runs the first `python` on PATH, and ours has pandas and pyarrow.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return environment | ({"DASK_SCHEDULER_ADDRESS": scheduler} if scheduler else {})
