"""`vprof export`."""

import itertools
import shutil
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vprof.cli.shared import Inputs, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.progress import warn, working

if TYPE_CHECKING:
    from vprof.run.loaded import LoadedRun


class Format(str, Enum):
    SQLITE = "sqlite"
    PARQUET = "parquet"
    PERFETTO = "perfetto"
    NSYS_SQLITE = "nsys-sqlite"


@with_shared_options
def export(
    shared: Shared,
    inputs: Inputs,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="A file; for parquet, a new folder.")],
    format: Annotated[
        Format, Option(help="sqlite and parquet are inputs to every command, and need no nsys.")
    ] = Format.SQLITE,
) -> None:
    """Write a run as SQLite, Parquet or a Perfetto trace."""
    if format is Format.NSYS_SQLITE and shared.window:
        raise VprofError("--format nsys-sqlite is the whole report, so it cannot be used with --window.")
    write_export(shared.load(*inputs), output, format)
    if format is Format.NSYS_SQLITE:
        warn(
            f"{output} holds the recorded environment and command line, tokens included. "
            "To share a run, use --format sqlite."
        )
    print(output)


def write_export(run: "LoadedRun", output: Path, form: Format) -> None:
    from vprof.render.exports.perfetto import write_perfetto
    from vprof.render.exports.tables import write_parquet, write_sqlite
    from vprof.render.output import whole_output
    from vprof.run.export_tables import export_pieces
    from vprof.run.frames import nsys_traces
    from vprof.topics.together import exported_tables

    with whole_output(output, run.inputs.files, folder=form is Format.PARQUET) as draft, working(f"Writing {output}"):
        if form is Format.NSYS_SQLITE:
            trace, *more = nsys_traces(run, "--format nsys-sqlite")
            if more:
                raise VprofError("--format nsys-sqlite takes one report at a time.")
            trace.with_database(lambda path: shutil.copyfile(path, draft), whole=True)
        elif form is Format.PERFETTO:
            write_perfetto(run, draft)
        else:
            write = write_parquet if form is Format.PARQUET else write_sqlite
            write(itertools.chain(export_pieces(run), exported_tables(run)), draft)
