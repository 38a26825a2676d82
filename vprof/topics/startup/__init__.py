"""Where did a start's time go, and why did it fail?"""

from vprof.finding import Finding
from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.startup.analysis import holds_a_start, startup_of
from vprof.topics.startup.explorer import start_timeline
from vprof.topics.startup.failures import failures
from vprof.topics.startup.findings import slow_phases
from vprof.topics.startup.serving_badly import server_stalled, time_limit
from vprof.topics.startup.under_nsys import forked_workers, nsys_troubles
from vprof.topics.startup.unfinished import unfinished
from vprof.topics.startup.view import start_details, start_opening, startup_view
from vprof.topics.topic import Answer, Topic


def _lacks(run: LoadedRun) -> str | None:
    if holds_a_start(run):
        return None
    return "holds no start of vLLM. Give the server's log, or record one: vprof record --startup -- vllm serve MODEL"


def _failing_requests(run: LoadedRun) -> Finding | None:
    from vprof.topics.requests.failures_in_the_log import failing_in_the_log  # only here, as that imports this topic

    return failing_in_the_log(run)


def _sections(run: LoadedRun) -> list[Section]:
    startup = startup_of(run)
    if len(startup.starts) == 1:
        (start,) = startup.starts
        return [Section("Startup", [*start_opening(start), start_timeline(run), *start_details(startup, start)])]
    return [Section("Startup", [start_timeline(run), *startup_view(startup)])] if startup.starts else []


TOPIC = Topic(
    answer=Answer(startup_of, startup_view, csv=lambda run: startup_of(run).timeline),
    lacks=_lacks,
    rules=(
        nsys_troubles,
        forked_workers,
        failures,
        unfinished,
        server_stalled,
        time_limit,
        slow_phases,
    ),
    related_rules=(_failing_requests,),
    sections=_sections,
    report_order=60,
)
