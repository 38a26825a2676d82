"""A copy of the recorder and the plug-in, for a container that has Python but no vprof."""

import argparse
import shlex
import shutil
import sys
from dataclasses import fields
from pathlib import Path

from vprof.errors import VprofError
from vprof.record.command import check_command
from vprof.record.files import make_new_folder
from vprof.record.options import RecordOptions
from vprof.record.plan import PLUGIN_FOLDER
from vprof.record.session import recorded_words
from vprof.record.terminal import say
from vprof.record.window import Window

_COPIED = (
    *("errors.py", "phrases.py", "redact.py", "scratch.py", "catalog/error_lines.py"),
    *("nsys/find.py", "nsys/importer.py", "nsys/probe.py", "record/*.py"),
    *("plugin/vprof_plugin/*.py", "plugin/*.dist-info/*"),
)
_MAIN = "from vprof.record.script import main\n\nmain()\n"
_SCRIPT = """#!/bin/sh
# Records a command under nsys, as `vprof record` does. Needs nsys and Python 3.10 or later.
# usage: record.sh [OPTIONS] -- COMMAND...
exec "${{VPROF_PYTHON:-python3}}" -B "$(dirname -- "$0")/lib" {defaults} "$@"
"""
_WINDOW = [item.name for item in fields(Window)]


def write_script(folder: Path, given: RecordOptions) -> Path:
    """The options, and the command if there is one, become the script's defaults."""
    if given.dry_run or given.again:
        flag = "--again" if given.again else "--dry-run"
        raise VprofError(f"--script runs nothing. Give {flag} to the record.sh that it writes.")
    if given.command:
        check_command(given.command)
    defaults = [f"--{name}={path}" for name, path in (("output", given.output), ("nsys", given.nsys)) if path]
    defaults += [*given.window.options(), *["--keep"] * given.keep, *["--experts"] * given.experts]
    defaults += ["--", *given.command]
    make_new_folder(folder)
    script = folder / "record.sh"
    try:
        _copy_recorder(folder / "lib")
        script.write_text(_SCRIPT.format(defaults=shlex.quote(shlex.join(defaults))))
        script.chmod(0o755)
    except BaseException:  # leave the folder empty, so that the same command can be run again
        shutil.rmtree(folder / "lib", ignore_errors=True)
        script.unlink(missing_ok=True)
        raise
    return script


def _copy_recorder(lib: Path) -> None:
    package, copy = PLUGIN_FOLDER.parent, lib / "vprof"
    for pattern in _COPIED:
        for source in package.glob(pattern):
            target = copy / source.relative_to(package)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes())  # shutil would blame the source for a full disk
    (copy / "__init__.py").touch()
    (lib / "__main__.py").write_text(_MAIN)


def main() -> None:
    """The first argument holds the script's defaults."""
    # Beside the script is the one place known to be mounted, and so to outlive the container.
    home = PLUGIN_FOLDER.parents[2]
    try:
        options = _options(shlex.split(sys.argv[1]), sys.argv[2:])
        outcome = options.carry_out(shlex.quote(str(home / "record.sh")), parent=home)
        if outcome.unsummarized:
            say(recorded_words(outcome.unsummarized))
        if outcome.failure:
            raise VprofError(outcome.failure)
    except (VprofError, OSError) as error:
        say(str(error))
        sys.exit(2)


def _options(defaults: list[str], arguments: list[str]) -> RecordOptions:
    """The defaults are those of a launch, so --again takes none of them."""
    given = _parse(arguments)
    if not given.again:
        written = _parse(defaults)
        command = given.command or written.command
        given = _parse(arguments, written)
        given.command = command
    values = vars(given)
    return RecordOptions(window=Window(**{name: values.pop(name) for name in _WINDOW}), **values)


def _parse(arguments: list[str], defaults: argparse.Namespace | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="record.sh", description="Record a command under nsys, for vprof.")
    parser.add_argument("-o", "--output", type=Path, help="a new folder; by default one beside this script")
    parser.add_argument("--load", metavar="N[,N]", help="send requests, so many at once, and record those")
    parser.add_argument("--prompt-tokens", type=int, help="the length of each prompt of --load")
    parser.add_argument("--reply-tokens", type=int, help="the length of each reply")
    parser.add_argument("--keep", action="store_true", help="leave the server running, until Ctrl-C")
    parser.add_argument("--again", type=Path, metavar="NAME", help="record another window of the server kept there")
    parser.add_argument("--experts", action="store_true", help="count the tokens routed to each expert")
    parser.add_argument("--skip", type=int, help="busy steps to let pass first")
    parser.add_argument("--steps", type=int, help="steps to record")
    parser.add_argument("--seconds", type=float, help="seconds to record, in place of --steps")
    parser.add_argument("--startup", action="store_true", help="record from launch to ready")
    parser.add_argument("--dry-run", action="store_true", help="print the command and run nothing")
    parser.add_argument("--nsys", type=Path, help="the nsys to use")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args(arguments, defaults)
    given.command = given.command[1:] if given.command[:1] == ["--"] else given.command
    return given
