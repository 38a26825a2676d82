"""`vprof record`."""

import sys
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
    load: Annotated[
        str | None, Option(metavar="N[,N]", help="Send requests, so many at once, and record those: --load 1,4.")
    ] = None,
    prompt_tokens: Annotated[int | None, Option(metavar="N", help="Of each prompt of --load; by default 256.")] = None,
    reply_tokens: Annotated[int | None, Option(metavar="N", help="Of each reply to --load; by default 128.")] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the server running after the window, until Ctrl-C.")] = False,
    again: Annotated[
        Path | None, Option(metavar="NAME", help="Record another window of the server kept for this folder.")
    ] = None,
    experts: Annotated[bool, Option("--experts", help="Count the tokens routed to each expert of an MoE.")] = False,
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
    """Run vLLM under nsys, record a window of steps, and summarize."""
    from vprof.record.options import RecordOptions
    from vprof.record.script import write_script
    from vprof.record.terminal import say
    from vprof.record.window import Window

    window = Window(skip, steps, seconds, startup, load, prompt_tokens, reply_tokens)
    options = RecordOptions(command or [], window, output, nsys, keep, experts, again, dry_run)
    if script:
        print(write_script(script, options))
        say(f"Mount {script} into the container at /vprof, and there run: /vprof/record.sh -- vllm serve MODEL")
        return
    summarize = [sys.executable, str(Path(__file__).with_name("record_end.py")), *[f"--nsys={nsys}"] * bool(nsys)]
    outcome = options.carry_out("vprof record", summarize=summarize)
    failures = [outcome.failure]
    if files := outcome.unsummarized:
        from vprof.cli.record_end import finish

        try:
            finish(files.folder, files.host, nsys)
        except VprofError as error:
            failures.append(str(error))
    if outcome.crash_log:
        from vprof.cli.record_end import print_the_cause

        print_the_cause(outcome.crash_log)
    if any(failures):
        raise VprofError(" ".join(filter(None, failures)))
