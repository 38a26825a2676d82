"""Is this all that the memory's bandwidth allows?"""

from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.ceiling.analysis import ceiling_of, known_ceiling
from vprof.topics.ceiling.charts import ceiling_chart
from vprof.topics.ceiling.findings import against_the_ceiling
from vprof.topics.ceiling.view import ceiling_details, ceiling_opening, ceiling_view
from vprof.topics.topic import Answer, Topic


def _sections(run: LoadedRun) -> list[Section]:
    if (ceiling := known_ceiling(run)) is None:
        return []
    return [Section("Ceiling", [*ceiling_opening(ceiling), ceiling_chart(ceiling), *ceiling_details(ceiling)])]


TOPIC = Topic(
    answer=Answer(ceiling_of, ceiling_view, csv=lambda run: ceiling_of(run).parts),
    rules=(against_the_ceiling,),
    sections=_sections,
    report_order=40,
)
