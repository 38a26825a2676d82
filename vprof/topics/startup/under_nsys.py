"""What goes wrong because nsys is attached, and what nsys says went wrong."""

import shlex
from collections.abc import Iterator

from vprof.catalog.failures import known_failure
from vprof.finding import Finding
from vprof.log.quote import Quote
from vprof.log.starts import StartLog
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import logged_starts

_SPAWN = "VLLM_WORKER_MULTIPROC_METHOD=spawn"
_NSYS_FLAGS = ("--trace-fork-before-exec=true", "--cuda-graph-trace=node", "--force-overwrite=true")


def is_under_nsys(start_log: StartLog) -> bool:
    return bool(
        start_log.lines_of(LineKind.NSYS_COMMAND, LineKind.NSYS_OUTPUT, LineKind.NSYS_EXISTS, LineKind.IN_REPORT)
    )


def forked_workers(run: LoadedRun) -> Iterator[Finding]:
    if not run.log.starts:
        return
    start, start_log, _ = logged_starts(run)[-1]
    if (
        start.outcome != "failed"
        or start.stopped_in not in ("launch", "distributed", None)
        or not is_under_nsys(start_log)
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
            evidence={"start": start.number, "stopped_in": start.stopped_in, "line": start.failure_line},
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
            evidence={"stale_report": exists.values["path"], "line": Quote.of(exists)},
        )
    if failed := lines.get(LineKind.NSYS_NO_IMPORTER) or lines.get(LineKind.NSYS_EVENT_ORDER):
        why = "its importer is not installed" if LineKind.NSYS_NO_IMPORTER in lines else "it found events out of order"
        yield Finding(
            "nsys-import-failed",
            "capture",
            f"nsys could not turn its .qdstrm stream into a report, because {why}.",
            "Install a current, full Nsight Systems from https://developer.nvidia.com/nsight-systems and record again.",
            evidence={"line": Quote.of(failed)},
        )
    if old := lines.get(LineKind.NSYS_TOO_OLD):
        needed, installed = old.values["needed"], old.values["installed"]
        yield Finding(
            "nsys-too-old",
            "capture",
            f"The report was made by Nsight Systems {needed}, and {installed} cannot read it.",
            f"Install {needed} or later, or export it where it was recorded:\n"
            "  nsys export --type sqlite REPORT.nsys-rep",
            evidence={"needed_version": needed, "installed_version": installed},
        )
