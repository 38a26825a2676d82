"""`vprof record`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vprof.errors import VprofError


def record(
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="The vLLM server or script.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="NAME", help="A new folder; by default vprof-DATE-TIME.")
    ] = None,
    skip: Annotated[int | None, Option(metavar="N", help="Busy steps to let pass first; by default 20.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Steps to record; by default 100.")] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Seconds to record, in place of --steps; with --startup, a limit.")
    ] = None,
    startup: Annotated[bool, Option("--startup", help="Record from launch to ready, not steps.")] = False,
    script: Annotated[
        Path | None, Option(metavar="DIR", help="Run nothing: write a recorder to mount into a container.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Run nothing: print the nsys command.")] = False,
    nsys: Annotated[Path | None, Option(metavar="PATH", help="The nsys to use; also VPROF_NSYS.")] = None,
) -> None:
    """Run vLLM under nsys, record a window of steps, stop it, and summarize."""
    from vprof.record import plan as planning
    from vprof.record import session
    from vprof.record.script import show_plan, write_script

    window = planning.Window(skip, steps, seconds, startup)
    if script:
        if dry_run:
            raise VprofError(
                "--script runs nothing. To see the command, give --dry-run to the record.sh that it writes."
            )
        written = write_script(script, command or [], window, output, nsys)
        print(written)
        session.say(f"Mount {script} into the container at /vprof, and there run: /vprof/record.sh -- vllm serve MODEL")
        return
    plan = planning.make_plan(command or [], window, output, nsys)
    if dry_run:
        show_plan(plan)
        return
    failure = session.record(plan)

    from vprof.cli.record_end import finish

    try:
        finish(plan.folder, plan.name, plan.report, plan.log, plan.nsys)
    except VprofError as error:
        raise VprofError(
            " ".join(filter(None, [failure, f"The recording is in {plan.folder}.", str(error)]))
        ) from error
    if failure:
        raise VprofError(failure)
