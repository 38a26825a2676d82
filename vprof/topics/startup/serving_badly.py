"""A server that got ready and has not crashed, but makes no more tokens, or ran out of time."""

from collections.abc import Iterator

from vprof import thresholds
from vprof.finding import Finding
from vprof.log.quote import Quote, place
from vprof.phrases import counted
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import logged_starts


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
        evidence={"running": int(windows["requests"].iloc[-1]), "windows_without_tokens": stuck_at_the_end},
    )


def time_limit(run: LoadedRun) -> Iterator[Finding]:
    for start, start_log, _ in logged_starts(run)[-1:]:
        ends = [line for line in start_log.lines_of(LineKind.ERROR) if "DUE TO TIME LIMIT" in line.text]
        if start.outcome == "ready" and ends:
            text = f"Slurm stopped the server at the job's time limit, at {place(Quote.of(ends[0]))}."
            fix = "To keep it running for longer, give the job more with --time."
            yield Finding("time-limit", "note", text, fix, evidence={"line": Quote.of(ends[0])})
