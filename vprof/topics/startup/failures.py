"""Starts that failed, and servers that crashed: the cause, and what to do."""

from collections.abc import Iterator

from vprof.catalog.error_lines import LAST_WORDS, SIDE_EFFECTS
from vprof.catalog.failures import ONLY_OF_A_START, advice, exact_failure
from vprof.catalog.failures.entry import Remedy
from vprof.finding import Finding
from vprof.log.cause import Cause, raised_in
from vprof.log.quote import Quote, place
from vprof.log.remedy import Situation, remedy_for, situation_of
from vprof.log.starts import StartLog
from vprof.log.stories import error_shape
from vprof.phrases import counted, duration, listed, shortened
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import Logged, deployment_of, logged_starts
from vprof.topics.startup.under_nsys import is_under_nsys
from vprof.topics.startup.words import during

MOST_FAILURES = 5  # different ones; the latest are told
_MOST_REPORTERS = 4
_EVIDENCE = ("stopped_in", "total_s", "served_s", "cause", "cause_line", "cause_in", "failure_line")

_SILENT_DEATH: Remedy = (
    "If the log is cut, give all of it, stdout and stderr, from every node. If it is whole, a process died without a "
    "word, as when the host runs out of memory or native code crashes. Check with:",
    *advice.WHAT_WAS_KILLED,
)


def situation_in(run: LoadedRun, logged: Logged) -> Situation:
    phase = "serving" if logged.start.outcome == "ready" else logged.start.stopped_in
    return situation_of(logged.lines, deployment_of(run, logged.lines), phase)


def failures(run: LoadedRun) -> Iterator[Finding]:
    """One finding for each different failure, however often the server was restarted. The latest comes first."""
    starts = logged_starts(run)
    groups: dict[tuple[str, str], list[Logged]] = {}
    for logged in reversed(starts):
        if logged.start.outcome in ("failed", "crashed"):
            groups.setdefault((logged.start.outcome, error_shape(logged.start.cause or "")), []).append(logged)
    for group in list(groups.values())[:MOST_FAILURES]:
        logged, start = group[-1], group[-1].start
        subject = "The start" if len(starts) == 1 else f"Start {start.number}"
        if start.outcome == "crashed":
            subject = "The server" if len(starts) == 1 else f"The server of start {start.number}"
            moment = f"{duration(start.served_s)} after it was ready" if start.served_s else "while serving"
            text = f"{subject} crashed {moment}."
        elif start.stopped_in is None and len(starts) == 1 and not _shows_a_start(logged.lines):
            text = "vLLM failed, at its start or while serving."
        else:
            text = f"{subject} failed{during(start.stopped_in)}."
        if len(group) > 1:
            text += f" {counted(len(group) - 1, 'later one')} ended in the same way."
        situation = situation_in(run, logged)
        if cause := logged.ending.cause:
            told, fix = _cause(logged, cause, situation)
        else:
            told, fix = _no_cause(logged.lines), situation.advise(_SILENT_DEATH)
        later = [other.start.outcome for other in starts[group[0].start.number :]]
        mended = start.outcome == "failed" and "ready" in later
        yield Finding(
            "start-failed" if start.outcome == "failed" else "server-crashed",
            "note" if mended else "failure",
            f"{text} {'A later start got ready. ' * mended}{told}",
            fix,
            evidence={
                "start": start.number,
                "starts_alike": len(group),
                **{name: getattr(start, name) for name in _EVIDENCE},
            },
        )


def _shows_a_start(start_log: StartLog) -> bool:
    errors = [line.text for line in start_log.lines_of(LineKind.ERROR)]
    of_a_start = any(failure.id in ONLY_OF_A_START for failure in map(exact_failure, errors) if failure)
    return of_a_start or any(map(LAST_WORDS.search, errors)) or bool(start_log.lines_of(LineKind.FAILED_TO_START))


def cause_words(cause: Cause, reporters: tuple[str, ...] = ()) -> str:
    where = f", in {listed(reporters)}" if 0 < len(reporters) <= _MOST_REPORTERS else ""
    text = f"at {place(Quote.of(cause.line))}{where}: {_sentence(cause.text, 300)}"
    if cause.outer:
        text += f" It led to {_sentence(cause.outer[-1].text, 160)}"
    if kernel := cause.value("kernel"):
        text += f" The traceback ends in the kernel {kernel}."
    elif cause.failure is None and "file" in cause.line.values and cause.text == cause.line.text:
        text += f" It comes from the code {raised_in(cause.line)}."
    return text


def _sentence(text: str, length: int) -> str:
    text = shortened(text, length)
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _cause(logged: Logged, cause: Cause, situation: Situation) -> tuple[str, str]:
    start, start_log, _ = logged
    text = f"The cause is {cause_words(cause, start.cause_in)}"
    kind = cause.failure.id if cause.failure else None
    in_graph = start_log.lines_of(LineKind.IN_GRAPH_LAUNCH)
    if kind in ("rpc-timeout", "ray-timeout"):
        text = f"{text} {_compile_at_timeout(cause, start_log)}".rstrip()
    elif kind == "segfault" and in_graph:
        text += f" The crash is inside {in_graph[0].text}, in the replay of a CUDA graph."
        if is_under_nsys(start_log):
            return f"{text} nsys was attached, which is known to cause this.", (
                "Run only one nsys, not one around Ray's driver and another in its workers, and trace in software:\n"
                "  nsys profile -t cuda-sw,nvtx ..."
            )
        return text, "To see whether the graphs are at fault, run without them:\n  --enforce-eager"
    return text, remedy_for(cause, situation, start.stopped_in)


def _compile_at_timeout(cause: Cause, start_log: StartLog) -> str:
    then_s = cause.line.time_s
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


def _no_cause(start_log: StartLog) -> str:
    errors = start_log.lines_of(LineKind.ERROR)
    text = "The cause is not in this log"
    if errors:
        shown = next((line for line in errors if not SIDE_EFFECTS.search(line.text)), errors[0])
        text += f': "{shortened(shown.text, 70)}" only follows from another error'
    return f"{text}."
