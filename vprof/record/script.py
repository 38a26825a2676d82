"""A copy of the recorder and the plug-in, for a container that has Python but no vprof."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from vprof.errors import VprofError
from vprof.record.plan import PLUGIN_FOLDER, Plan, Window, check_command, make_new_folder, make_plan
from vprof.record.session import record, say

_COPIED = ("errors.py", "nsys/find.py", "nsys/importer.py", "nsys/probe.py", "record/*.py", "plugin/*.py")
_MAIN = "from vprof.record.script import main\n\nmain()\n"
_SCRIPT = """#!/bin/sh
# Records a command under nsys, as `vprof record` does. Needs nsys and Python 3.10 or later.
# usage: record.sh [OPTIONS] -- COMMAND...
exec "${{VPROF_PYTHON:-python3}}" -B "$(dirname -- "$0")/lib" {options} "$@"
"""


def write_script(folder: Path, command: Sequence[str], window: Window, output: Path | None, nsys: Path | None) -> Path:
    """The options, and the command if there is one, become the script's defaults."""
    if command:
        check_command(command)
    given = {"output": output, "nsys": nsys, "skip": window.skip, "steps": window.steps, "seconds": window.seconds}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    options += ["--startup"] * window.startup
    options += [f"--default-command={shlex.join(command)}"] * bool(command)
    make_new_folder(folder)
    script = folder / "record.sh"
    try:
        _copy_recorder(folder / "lib")
        script.write_text(_SCRIPT.format(options=shlex.join(options)))
        script.chmod(0o755)
    except BaseException:  # leave the folder empty, so that the same command can be run again
        shutil.rmtree(folder / "lib", ignore_errors=True)
        script.unlink(missing_ok=True)
        raise
    return script


def _copy_recorder(lib: Path) -> None:
    package, copy = PLUGIN_FOLDER.parent, lib / "vprof"
    for pattern in (*_COPIED, "plugin/*.dist-info/*"):
        for source in package.glob(pattern):
            target = copy / source.relative_to(package)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes())  # shutil would blame the source for a full disk
    (copy / "__init__.py").touch()
    (lib / "__main__.py").write_text(_MAIN)


def show_plan(plan: Plan) -> None:
    """The answer to --dry-run."""
    print(plan.shell_command(), flush=True)
    start, stop = (shlex.join(plan.control(verb)) for verb in ("start", "stop"))
    begin = "" if plan.window.startup else f"`{start}` where the window begins, and "
    say(f"Nothing was run. vprof would make {plan.folder}, run this command, then {begin}`{stop}` at the window's end.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="record.sh", description="Record a command under nsys, for vprof.")
    parser.add_argument("-o", "--output", type=Path, help="a new folder; by default one beside this script")
    parser.add_argument("--skip", type=int, help="busy steps to let pass first")
    parser.add_argument("--steps", type=int, help="steps to record")
    parser.add_argument("--seconds", type=float, help="seconds to record, in place of --steps")
    parser.add_argument("--startup", action="store_true", help="record from launch to ready")
    parser.add_argument("--dry-run", action="store_true", help="print the command and run nothing")
    parser.add_argument("--nsys", type=Path, help="the nsys to use")
    parser.add_argument("--default-command", type=shlex.split, default=[], help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    try:
        window = Window(given.skip, given.steps, given.seconds, given.startup)
        # Beside the script is the one place known to be mounted, and so to outlive the container.
        plan = make_plan(
            command or given.default_command, window, given.output, given.nsys, parent=PLUGIN_FOLDER.parents[2]
        )
        if given.dry_run:
            show_plan(plan)
            return
        failure = record(plan)
        say(f"Recorded {plan.folder}. Where vprof is installed, run `vprof summarize` on that folder.")
        if failure:
            raise VprofError(failure)
    except VprofError as error:
        say(str(error))
        sys.exit(2)
