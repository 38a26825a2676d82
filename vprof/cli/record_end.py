"""What `record` does once nsys has written its report. While it keeps a server, it runs this module as a program."""

from contextlib import suppress
from pathlib import Path

import typer

from vprof.cli.export import Format, write_export
from vprof.cli.main import run_app, with_exit_codes
from vprof.cli.printing import print_summary
from vprof.cli.shared import Shared
from vprof.errors import VprofError
from vprof.readers.log import UnreadableLog, read_log
from vprof.readers.source import Source
from vprof.record.files import CaptureFiles
from vprof.render.blocks import Advice
from vprof.render.terminal import show
from vprof.topics.startup.failures import failures


def finish(folder: Path, host: str, nsys: Path | None = None) -> None:
    files, logs = CaptureFiles(folder, host), []
    # The command may not have been vLLM, or may have died before it said anything.
    with suppress(UnreadableLog):
        logs = [str(files.log)] if files.log.is_file() and read_log(Source.at(files.log)) else []
    try:
        run = Shared(nsys=nsys).load(str(files.report), *logs)
        write_export(run, files.export, Format.SQLITE)
        print_summary(run)
    except VprofError as error:
        raise VprofError(f"The recording is in {folder}. {error}") from error


def print_the_cause(log: Path) -> None:
    """With its remedy. The log may be empty, or not vLLM's."""
    with suppress(VprofError):
        if found := list(failures(Shared().load(str(log)))):
            show([Advice(found)])


if __name__ == "__main__":
    program = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    program.command()(with_exit_codes(finish))
    run_app(program)
