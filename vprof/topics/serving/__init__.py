"""How fast does the log say that the server ran? `log/serving.py` has the analysis, as the deployment needs it too."""

from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.serving.charts import serving_chart
from vprof.topics.serving.findings import RULES
from vprof.topics.serving.view import serving_details
from vprof.topics.topic import Topic


def _sections(run: LoadedRun) -> list[Section]:
    serving = run.log.serving
    return [Section("Serving", [serving_chart(serving), *serving_details(serving)])] if serving else []


TOPIC = Topic(rules=RULES, sections=_sections, report_order=50)
