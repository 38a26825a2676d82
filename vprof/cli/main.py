"""The `vprof` command."""

import signal
import sys
from typing import Annotated

import typer

from vprof import __version__
from vprof.cli import analyses, cache, compare, export, record
from vprof.errors import VprofError
from vprof.progress import warn

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    *(
        analyses.summarize,
        analyses.steps,
        analyses.kernels,
        analyses.comm,
        analyses.moe,
        analyses.startup,
        analyses.ceiling,
    ),
    *(compare.scaling, compare.diff, export.export, record.record, cache.cache),
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vprof {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Why is my vLLM slow? Start with: vprof summarize report.nsys-rep"""


def main() -> None:
    # Stopped like this, vprof still ends its nsys and removes what is half written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="vprof")
    except VprofError as error:
        warn(str(error))
        sys.exit(BAD_INPUT)
    except MemoryError:
        warn("out of memory. Record fewer steps, or spread the ranks over a cluster with --dask.")
        sys.exit(BAD_INPUT)
