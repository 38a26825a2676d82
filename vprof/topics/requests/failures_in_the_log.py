"""The requests that a server's log shows to have failed, and why."""

from vprof import thresholds
from vprof.catalog.failures.requests import BY_STATUS
from vprof.finding import Finding
from vprof.log.remedy import remedy_for
from vprof.log.requests import FailedAlike, FailedRequests
from vprof.phrases import listed
from vprof.run.loaded import LoadedRun
from vprof.topics.startup.analysis import logged_starts
from vprof.topics.startup.failures import cause_words, situation_in
from vprof.topics.startup.words import failed_requests_words

_MOST_KINDS = 4
_MOST_EXPLAINED = 2


def failing_in_the_log(run: LoadedRun) -> Finding | None:
    """Of the last start that had failed requests."""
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
    error = next((kind.cause.text for kind in failed.kinds if kind.cause), None)
    evidence = {"failed": failed.failed, "sent": failed.requests, "error": error}
    return Finding("requests-failing", "failure" if matters else "note", text, "\n".join(fixes), evidence=evidence)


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
