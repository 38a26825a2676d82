"""What all the topics give together: a run's findings, its report's sections, and the tables that they add."""

from collections.abc import Callable, Iterator

import pandas as pd

from vprof.finding import Finding, ranked
from vprof.render.section import Section
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.tables.export_format import Piece
from vprof.topics import TOPICS, inputs, startup
from vprof.topics.ceiling.analysis import known_ceiling
from vprof.topics.plan.gains import with_predictions
from vprof.topics.topic import FindingRule, Topic


def _topics() -> list[Topic]:
    return [listed.topic for listed in TOPICS]


@once_per_run
def _findings_by_rule(run: LoadedRun) -> dict[FindingRule, list[Finding]]:
    def findings(rule: FindingRule) -> list[Finding]:
        given = rule(run)
        return [with_predictions(run, finding) for finding in ([given] if isinstance(given, Finding) else given or ())]

    return {rule: findings(rule) for topic in _topics() for rule in topic.rules}


def findings_of(run: LoadedRun, topic: Topic | None = None) -> list[Finding]:
    """In the order to act on them. With a topic, only those that bear on it."""
    chosen = [
        finding
        for rule, findings in _findings_by_rule(run).items()
        if _bears_on(run, rule, topic)
        for finding in findings
    ]
    return ranked(chosen, about_the_rate=_is_about_the_rate(run))


def _bears_on(run: LoadedRun, rule: FindingRule, topic: Topic | None) -> bool:
    if topic is None:
        # Another run's log still tells of its own start, but only to someone who asks about that.
        return not (run.sifted.log_is_foreign and rule in startup.TOPIC.rules)
    return rule in (*topic.rules, *topic.related_rules, *inputs.TOPIC.rules)


def _is_about_the_rate(run: LoadedRun) -> bool:
    ceiling = known_ceiling(run)
    gave_a_model = bool(run.given.models)
    measured = bool(ceiling and ceiling.measured_tokens_per_s_per_request)
    return run.trace.main_phase is not None or (gave_a_model and measured)


def topic_sections(run: LoadedRun) -> list[Section]:
    in_order = sorted(_topics(), key=lambda topic: topic.report_order)
    return [section for topic in in_order for section in topic.sections(run)]


def topic_tables() -> dict[str, Callable[[LoadedRun], pd.DataFrame]]:
    return {name: make for topic in _topics() for name, make in topic.tables.items()}


def exported_tables(run: LoadedRun) -> Iterator[Piece]:
    for topic in _topics():
        if topic.tables and not topic.lacks(run):
            yield from ((name, make(run)) for name, make in topic.tables.items())
