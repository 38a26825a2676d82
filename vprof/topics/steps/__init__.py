"""How many tokens/s, and where does a step's time go?"""

from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.capture.findings import GPU_WORK_RULES
from vprof.topics.capture.profiler import profiler_overhead
from vprof.topics.serving.findings import jit_stall
from vprof.topics.steps.analysis import budgets_of, steps_of
from vprof.topics.steps.charts import budget_chart
from vprof.topics.steps.findings import RULES
from vprof.topics.steps.view import phase_in_full, steps_view
from vprof.topics.topic import Answer, Topic, needs_a_trace
from vprof.trace.step_tables import budget_frame


def _sections(run: LoadedRun) -> list[Section]:
    from vprof.topics.steps.explorer import steps_timeline  # only here, as it names the model's operations

    steps, main = steps_of(run), run.trace.main_phase
    phases = phase_in_full(main, in_the_overview=True) if main else []
    for phase in steps.phases.values():
        if phase and phase is not main:
            phases += phase_in_full(phase)
    return [
        Section("Budget", [budget_chart(budgets_of(run)), *phases]),
        Section("Timeline", steps_timeline(run)),
    ]


TOPIC = Topic(
    answer=Answer(steps_of, steps_view, csv=lambda run: steps_of(run).steps),
    lacks=needs_a_trace("steps"),
    rules=RULES,
    related_rules=(*GPU_WORK_RULES, profiler_overhead, jit_stall),
    sections=_sections,
    report_order=10,
    tables={"steps": lambda run: steps_of(run).steps, "budget": lambda run: budget_frame(run.trace.phases)},
)
