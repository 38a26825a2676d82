"""Did the GPUs run at their usual clock? Only a capture of `vprof record` shows it."""

from vprof.topics.clocks.findings import low_clock
from vprof.topics.clocks.view import clock_sections
from vprof.topics.topic import Topic

TOPIC = Topic(rules=(low_clock,), sections=clock_sections, report_order=45)
