"""Requests that fail, by the server's log, a benchmark or /metrics."""

from dataclasses import replace

from vprof import thresholds
from vprof.finding import Finding
from vprof.phrases import capitalised, counted
from vprof.run.loaded import LoadedRun
from vprof.tables.load import Load
from vprof.topics.requests.failures_in_the_log import failing_in_the_log
from vprof.topics.requests.words import place_words

_ADD_THE_LOG = "The server's log has the reason: give it to vprof too."
_USUAL_CAUSES = (
    "The usual ones are a prompt and answer longer than --max-model-len, a model's name that the server does not "
    "have, and a server that died."
)


def requests_failing(run: LoadedRun) -> Finding | None:
    """The log knows the cause, and a client or /metrics the count."""
    logged = None if run.sifted.log_is_foreign else failing_in_the_log(run)
    load = max((load for load in run.measured if load.failed), key=lambda load: load.failed_share or 0, default=None)
    if load is None:
        return logged
    text, evidence = _count_words(run, load), {"failed": load.failed, "sent": load.sent, "error": load.error}
    matters = (load.failed_share or 0) >= thresholds.FAILING_SHARE
    if logged:
        kind = "failure" if matters else logged.kind
        return replace(logged, kind=kind, text=f"{logged.text} {text}", evidence={**logged.evidence, **evidence})
    fix = (
        f"{_USUAL_CAUSES} The log that was given shows no failed request."
        if run.log.serving
        else f"{_ADD_THE_LOG} {_USUAL_CAUSES}"
    )
    return Finding("requests-failing", "failure" if matters else "note", text, fix, evidence=evidence)


def _count_words(run: LoadedRun, load: Load) -> str:
    text = f"{capitalised(place_words(load, run.measured))}, {load.failed:,} of {counted(load.sent, 'request')} failed"
    if load.error:
        text += f', most with "{load.error}"' if load.is_a_benchmark else f": {load.error}"
    others = sum(bool(other.failed) for other in run.measured) - 1
    text += f". So did some in {counted(others, 'other load')}." if others else "."
    return text + " The rates and times are of the rest alone." * bool(load.requests and load.is_a_benchmark)
