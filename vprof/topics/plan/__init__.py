"""Is this rate normal, and what would each change give?"""

import json
from collections.abc import Sequence

import pandas as pd

from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.plan.analysis import plan_for, plan_of
from vprof.topics.plan.changes import parse_change
from vprof.topics.plan.charts import plan_chart
from vprof.topics.plan.expected import expected_of
from vprof.topics.plan.findings import below_expected
from vprof.topics.plan.result import Plan
from vprof.topics.plan.view import plan_details, plan_opening, plan_view
from vprof.topics.topic import Answer, Topic


def _sections(run: LoadedRun) -> list[Section]:
    if expected_of(run) is None:
        return []
    plan = plan_of(run)
    return [Section("Plan", [*plan_opening(plan), plan_chart(plan), *plan_details(plan)])]


def _flat(plan: Plan) -> pd.DataFrame:
    options = plan.options
    budget = pd.DataFrame(list(options["budget_ms"])).add_suffix("_ms")
    text = {"change": options["change"].map(json.dumps), "assumptions": options["assumptions"].map(" ".join)}
    return options.assign(**text).drop(columns="budget_ms").join(budget)


def _answer(tries: Sequence[str]) -> Answer[Plan]:
    changes = [parse_change(text) for text in tries]
    return Answer(lambda run: plan_for(run, changes), plan_view, csv=lambda run: _flat(plan_for(run, changes)))


TOPIC = Topic(answer=_answer(()), other_answer=_answer, rules=(below_expected,), sections=_sections, report_order=45)
