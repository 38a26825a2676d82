"""The options of `vprof record` and of record.sh, and what they lead to."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vprof.errors import VprofError
from vprof.record.again import record_again
from vprof.record.plan import Plan, make_plan
from vprof.record.session import Outcome, record
from vprof.record.terminal import say
from vprof.record.window import Window


@dataclass(frozen=True)
class RecordOptions:
    command: Sequence[str]
    window: Window
    output: Path | None = None
    nsys: Path | None = None
    keep: bool = False
    experts: bool = False
    again: Path | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.again and (self.command or self.dry_run):
            raise VprofError("--again records the server that is running, so it takes no command and no --dry-run.")
        if self.again and self.experts:
            raise VprofError("Give --experts to the first `vprof record`. It then holds for every window.")

    def carry_out(self, program: str, parent: Path = Path(), summarize: Sequence[str] = ()) -> Outcome:
        """`program` is how the user called the recorder, and `parent` holds a folder that has no name of the user's."""
        if self.again:
            files, failure = record_again(self.again, self.window, self.output)
            return Outcome(files if files.report.exists() else None, failure)
        plan = make_plan(
            self.command, self.window, self.output, self.nsys, parent, keep=self.keep, experts=self.experts
        )
        if self.dry_run:
            _show(plan)
            return Outcome(None, None)
        return record(replace(plan, program=program), summarize)


def _show(plan: Plan) -> None:
    print(plan.shell_command(), flush=True)
    start, stop = (shlex.join(plan.control(verb)) for verb in ("start", "stop"))
    begin = "" if plan.window.startup else f"`{start}` where the window begins, and "
    say(f"Nothing was run. vprof would make {plan.folder}, run this command, then {begin}`{stop}` at the window's end.")
