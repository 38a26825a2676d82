"""Starts that failed or never finished, servers that crashed, and what nsys says went wrong."""

import shlex
from collections.abc import Iterator

from vprof.catalog.failures import SIDE_EFFECTS, known_failure
from vprof.catalog.startup_phases import PHASE_WORDS
from vprof.finding import Finding
from vprof.log.quote import place
from vprof.log.starts import StartLog
from vprof.phrases import counted, duration, listed, shortened
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import startup_of
from vprof.topics.startup.figures import same_error
from vprof.topics.startup.result import Start
from vprof.topics.startup.words import during

MOST_FAILURES = 5  # different ones; the latest are told
MOST_COMMANDS = 4

_SPAWN = "VLLM_WORKER_MULTIPROC_METHOD=spawn"
_NSYS_FLAGS = ("--trace-fork-before-exec=true", "--cuda-graph-trace=node", "--force-overwrite=true")

Logged = tuple[Start, StartLog]


def logged_starts(run: LoadedRun) -> list[Logged]:
    """Each start that the log shows, with its lines."""
    return list(zip(startup_of(run).starts, (start_log for start_log, _ in run.log.starts), strict=False))


def failures(run: LoadedRun) -> Iterator[Finding]:
    """One finding for each different failure, however often the server was restarted."""
    starts = logged_starts(run)
    groups: list[list[Logged]] = []
    for start, start_log in reversed(starts):
        if start.outcome in ("failed", "crashed"):
            alike = (g for g in groups if g[0][0].outcome == start.outcome and same_error(g[0][0].cause, start.cause))
            if group := next(alike, None):
                group.append((start, start_log))
            elif len(groups) < MOST_FAILURES:
                groups.append([(start, start_log)])
    for group in groups:
        start, start_log = group[-1]
        subject = "The start" if len(starts) == 1 else f"Start {start.number}"
        if start.outcome == "crashed":
            subject = "The server" if len(starts) == 1 else f"The server of start {start.number}"
            when = f"{duration(start.served_s)} after it was ready" if start.served_s else "while serving"
            text = f"{subject} crashed {when}."
        else:
            text = f"{subject} failed{during(start.stopped_in)}."
        if len(group) > 1:
            text += f" {counted(len(group) - 1, 'later one')} ended in the same way."
        cause, fix = _cause(start, start_log) if start.cause else _no_cause(start, start_log)
        mended = start.outcome == "failed" and any(
            other.outcome == "ready" for other, _ in starts[group[0][0].number :]
        )
        yield Finding(
            "start-failed" if start.outcome == "failed" else "server-crashed",
            "note" if mended else "failure",
            f"{text} {'A later start got ready. ' * mended}{cause}",
            fix,
        )


def _cause(start: Start, start_log: StartLog) -> tuple[str, str]:
    assert start.cause and start.cause_line
    where = f", in {listed(start.cause_in)}" if 0 < len(start.cause_in) <= MOST_COMMANDS else ""
    text = f"The cause is at {place(start.cause_line)}{where}: {shortened(start.cause, 300)}"
    text += "" if text.endswith((".", "!", "?")) else "."
    failure = known_failure(start.cause)
    if failure is None:
        return text, "vprof knows no remedy for this error. Read the traceback there, and search vLLM's issues for it."
    if failure.id == "rpc-timeout":
        return f"{text} {_compile_at_timeout(start, start_log)}".rstrip(), failure.remedy
    if failure.id == "segfault" and (frames := start_log.lines_of(LineKind.IN_GRAPH_LAUNCH)):
        text += f" The crash is inside {frames[0].text}, in the replay of a CUDA graph."
        if _under_nsys(start_log):
            return f"{text} nsys was attached, which is known to cause this.", (
                "Run only one nsys, not one around Ray's driver and another in its workers, and trace in software:\n"
                "  nsys profile -t cuda-sw,nvtx ..."
            )
        return text, "To see whether the graphs are at fault, run without them:\n  --enforce-eager"
    return text, failure.remedy


def _compile_at_timeout(start: Start, start_log: StartLog) -> str:
    errors = [
        line for line in start_log.lines_of(LineKind.ERROR) if start.cause_line and line.number == start.cause_line.line
    ]
    then_s = errors[0].time_s if errors else None
    if then_s is None:
        return ""
    compiles = [
        line for line in start_log.lines_of(LineKind.JIT_BEGINS, LineKind.JIT_ENDS) if (line.time_s or 0) <= then_s
    ]
    latest = {(line.log, line.node, line.pid): line for line in compiles}
    if running := next((line for line in latest.values() if line.kind == LineKind.JIT_BEGINS), None):
        return f"The kernel {running.values['kernel']} was still compiling then, which is the likely reason."
    if compiles:
        ago = duration(then_s - (compiles[-1].time_s or then_s))
        return (
            f"The last logged compile had ended {ago} earlier, so it is not the reason; the log does not show what is."
        )
    return ""


def _no_cause(start: Start, start_log: StartLog) -> tuple[str, str]:
    errors = start_log.lines_of(LineKind.ERROR)
    text = "The cause is not in this log"
    if errors:
        shown = next((line for line in errors if not SIDE_EFFECTS.search(line.text)), errors[0])
        text += f': "{shortened(shown.text, 70)}" only follows from another error'
    return f"{text}.", (
        "If the log is cut, give all of it, stdout and stderr, from every node. If it is whole, a process died without "
        "a word, as when the host runs out of memory or native code crashes. Check with:\n"
        "  sudo dmesg -T | grep -iE 'killed process|segfault|xid'"
    )


def _under_nsys(start_log: StartLog) -> bool:
    return bool(
        start_log.lines_of(LineKind.NSYS_COMMAND, LineKind.NSYS_OUTPUT, LineKind.NSYS_EXISTS, LineKind.IN_REPORT)
    )


def forked_workers(run: LoadedRun) -> Iterator[Finding]:
    if not run.log.starts:
        return
    start, start_log = logged_starts(run)[-1]
    if (
        start.outcome != "failed"
        or start.stopped_in not in ("launch", "distributed", None)
        or not _under_nsys(start_log)
    ):
        return
    failure = known_failure(start.cause) if start.cause else None
    lost = any(line.values.get("code") == "-11" for line in start_log.lines_of(LineKind.DIED)) or any(
        "WorkerProc initialization failed" in line.text for line in start_log.lines_of(LineKind.ERROR)
    )
    command = start_log.value(LineKind.NSYS_COMMAND, "command") or "nsys profile -o vllm python YOUR_SCRIPT.py"
    # `vllm serve` spawns its workers already.
    spawns = _SPAWN in command or any("'model_tag'" in line.text for line in start_log.lines_of(LineKind.ARGS))
    if lost and not spawns and (start.cause is None or (failure and failure.id == "segfault")):
        yield Finding(
            "forked-workers",
            "failure",
            "The workers died with no traceback while nsys was attached. The likely cause, though the log cannot prove "
            "it, is that vLLM forked them under the profiler.",
            f'Put the script\'s work under `if __name__ == "__main__":`, and run:\n  {_corrected(command)}',
        )


def _corrected(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    at = next((index + 1 for index, word in enumerate(words) if word in ("profile", "launch")), len(words))
    given = {"--force-overwrite" if word == "-f" else word.partition("=")[0] for word in words}
    added = [flag for flag in _NSYS_FLAGS if flag.partition("=")[0] not in given]
    return shlex.join([_SPAWN, *words[:at], *added, *words[at:]])


def unfinished(run: LoadedRun) -> Iterator[Finding]:
    if not run.log.starts:
        return
    start, start_log = logged_starts(run)[-1]
    if start.outcome != "unfinished" or start.stopped_in is None:
        return
    text = "The log ends" if start.number == 1 else f"The log ends in start {start.number},"
    text += f" with no error before the server is ready. It gets as far as {PHASE_WORDS[start.stopped_in]}"
    text += f"; {PHASE_WORDS[start.next_phase]} should come next." if start.next_phase else "."
    text += " That does not show a hang: the start may still be going, or the log may be cut."
    if start_log.lines_of(LineKind.HEADLESS) and not start_log.lines_of(LineKind.READY, LineKind.ENGINE):
        text += " This is a worker node's log, which never says that the server is ready: add the head node's."
    if start_log.lines_of(LineKind.SHM_WAIT):
        text += " Its notices about shared memory are normal during a long compile."
    workers = [process for process in start.processes if process.rank is not None and process.pid]
    workers = workers or [p for p in start.processes if p.pid and not p.name.lower().startswith("apiserver")]
    workers.sort(key=lambda process: process.last_line_s or 0)
    commands = [f"  py-spy dump --pid {process.pid}  # {process.name}" for process in workers[:MOST_COMMANDS]]
    fix = [
        "If it is still running, see what each worker is doing, on its own node and inside its container:",
        *(commands or ["  pgrep -if vllm | xargs -n 1 py-spy dump --pid"]),
    ]
    if start.stopped_in == "distributed" and start_log.milestones[-1].kind == LineKind.NCCL:
        fix.append("If they stay inside NCCL, peer-to-peer may be broken. NCCL_P2P_DISABLE=1 tests that.")
    elif start.stopped_in == "distributed" and start_log.milestones[-1].kind == LineKind.JOINING:
        fix.append("If they wait in init_process_group, check that every node has been started and can reach the head.")
    elif start_log.lines_of(LineKind.SHM_WAIT):
        fix.append("If they stay in an all-reduce, try --disable-custom-all-reduce.")
    yield Finding("start-unfinished", "failure", text, "\n".join(fix))


def nsys_troubles(run: LoadedRun) -> Iterator[Finding]:
    lines = {line.kind: line for log in run.log.files for line in log.lines}
    if exists := lines.get(LineKind.NSYS_EXISTS):
        wrote = lines[LineKind.NSYS_WROTE].values["path"] if LineKind.NSYS_WROTE in lines else "a temporary folder"
        yield Finding(
            "stale-report",
            "capture",
            f"{exists.values['path']} is stale: it is from an earlier run. nsys would not overwrite it, and wrote this "
            f"run's report to {wrote}.",
            "Use that report, and give nsys this next time:\n  --force-overwrite=true",
        )
    if lines.keys() & {LineKind.NSYS_NO_IMPORTER, LineKind.NSYS_EVENT_ORDER}:
        why = "its importer is not installed" if LineKind.NSYS_NO_IMPORTER in lines else "it found events out of order"
        yield Finding(
            "nsys-import-failed",
            "capture",
            f"nsys could not turn its .qdstrm stream into a report, because {why}.",
            "Install a current, full Nsight Systems from https://developer.nvidia.com/nsight-systems and record again.",
        )
    if old := lines.get(LineKind.NSYS_TOO_OLD):
        needed, installed = old.values["needed"], old.values["installed"]
        yield Finding(
            "nsys-too-old",
            "capture",
            f"The report was made by Nsight Systems {needed}, and {installed} cannot read it.",
            f"Install {needed} or later, or export it where it was recorded:\n"
            "  nsys export --type sqlite REPORT.nsys-rep",
        )
