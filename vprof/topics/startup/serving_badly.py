"""A server that got ready and has not crashed, but fails its requests, makes no more tokens, or ran out of time."""

from collections.abc import Iterator

from vprof import thresholds
from vprof.catalog.failures.requests import BY_STATUS
from vprof.finding import Finding
from vprof.log.quote import Quote, place
from vprof.log.remedy import remedy_for
from vprof.log.requests import FailedAlike, FailedRequests
from vprof.phrases import counted, listed
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import logged_starts
from vprof.topics.startup.failures import cause_words, situation_in
from vprof.topics.startup.words import failed_requests_words

_MOST_KINDS = 4
_MOST_EXPLAINED = 2


def failing_in_the_log(run: LoadedRun) -> Finding | None:
    """Of the last start that had failed requests. The rule, which sees benchmarks too, is in `topics/requests`."""
    starts = logged_starts(run)
    logged = next((logged for logged in reversed(starts) if logged.start.failed_requests), None)
    if logged is None or not (failed := run.log.failed_requests[logged.lines]):
        return None
    subject = "The server" if len(starts) == 1 else f"The server of start {logged.start.number}"
    text = f"{subject} was up, but {failed_requests_words(logged.start)}"
    if any(kind.route or kind.in_streams for kind in failed.kinds):
        text += f": {listed(_kind_words(kind, failed) for kind in failed.kinds[:_MOST_KINDS])}"
    text += "."
    situation, fixes = situation_in(run, logged), []
    for kind in failed.kinds[:_MOST_EXPLAINED]:
        which = (
            "" if len(failed.kinds) == 1 else f" for status {kind.status}" if kind.status else " for the broken replies"
        )
        if kind.cause:
            fix, reason = (
                remedy_for(kind.cause, situation, "serving"),
                f" The cause{which} is {cause_words(kind.cause)}",
            )
        else:
            fix = situation.advise(BY_STATUS.get(kind.status or "", BY_STATUS[""]))
            reason = f" The log does not give the reason{which}."
        if fix not in fixes:
            text += reason
            fixes.append(fix)
    later = any(other.start.outcome == "ready" for other in starts[logged.start.number :])
    matters = not later and any(_matters(kind, failed) for kind in failed.kinds)
    return Finding("requests-failing", "failure" if matters else "note", text, "\n".join(fixes))


def _kind_words(kind: FailedAlike, failed: FailedRequests) -> str:
    if kind.route is None:
        return f"{kind.failed:,} {'in the middle of a streamed reply' if kind.in_streams else 'with no status logged'}"
    if kind.failed == failed.failed and kind.requests == failed.requests:
        return f"{kind.route}, with status {kind.status}"
    return f"{kind.failed:,} of {kind.requests:,} on {kind.route} (status {kind.status})"


def _matters(kind: FailedAlike, failed: FailedRequests) -> bool:
    """A few bad requests, or a monitor with no key, do not outrank what slows every other request."""
    if kind.route and not kind.route.startswith("POST") and failed.served:
        return False
    errs_every_time = kind.failed == kind.requests and (kind.cause is not None or (kind.status or "") >= "500")
    return errs_every_time or kind.failed >= thresholds.FAILING_SHARE * (failed.requests or 0)


def server_stalled(run: LoadedRun) -> Iterator[Finding]:
    """The log ends with requests running and no tokens, for longer than a prompt takes."""
    start_log, serving = run.log.main, run.log.serving
    ending = next((ending for lines, ending in run.log.starts if lines is start_log), None)
    if not serving or serving.windows.empty or serving.engines > 1 or (ending and ending.outcome != "ready"):
        return
    windows = serving.windows
    stuck = (windows["requests"] > 0) & (windows["tokens_per_s"] == 0) & (windows["prompt_tokens_per_s"] == 0)
    stuck_at_the_end = int(stuck[::-1].cummin().sum())
    # A current vLLM logs one window with no tokens and falls silent, but its engine says each minute that it waits.
    last_window_s = start_log.stats()["time_s"].max()
    waits = [line for line in start_log.lines_of(LineKind.SHM_WAIT) if (line.time_s or 0) > last_window_s]
    if stuck_at_the_end >= thresholds.STALLED_WINDOWS:
        sign = f"for its last {stuck_at_the_end:,} windows"
    elif stuck_at_the_end and waits:
        sign = f"and from {place(Quote.of(waits[0]))} the engine waits for its workers"
    else:
        return
    running = counted(windows["requests"].iloc[-1], "request")
    yield Finding(
        "server-stalled",
        "failure",
        f"The log ends with {running} running and no token made, {sign}. The server is stuck, unless it is compiling a "
        "kernel or reading a very long prompt. The log does not show where.",
        "While it lasts, see where each worker stands, on every node:\n"
        "  pgrep -if vllm | xargs -n 1 py-spy dump --native --pid\n"
        "If they wait in a CUDA graph or a collective, try --enforce-eager, and then without any speculation.",
    )


def time_limit(run: LoadedRun) -> Iterator[Finding]:
    for start, start_log, _ in logged_starts(run)[-1:]:
        ends = [line for line in start_log.lines_of(LineKind.ERROR) if "DUE TO TIME LIMIT" in line.text]
        if start.outcome == "ready" and ends:
            text = f"Slurm stopped the server at the job's time limit, at {place(Quote.of(ends[0]))}."
            yield Finding("time-limit", "note", text, "To keep it running for longer, give the job more with --time.")
