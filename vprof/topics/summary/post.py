"""The answer as a post for a forum or an issue."""

from collections.abc import Iterator, Sequence
from functools import cache

from vprof import __version__
from vprof.anonymous import Anonymiser
from vprof.log.writers import NCCL_LINES, nccl_host
from vprof.render.blocks import Block, Heading, Text
from vprof.render.fitting import Need, fitted, part
from vprof.render.markdown import as_markdown
from vprof.run.loaded import LoadedRun
from vprof.topics.summary.analysis import summary_of
from vprof.topics.summary.view import summary_parts
from vprof.topics.summary.what_ran import run_title

MOST_LINES = 99
# A container or pod is often named after what it runs, which must stay readable.
_NO_NAMES = {"vllm", "sglang", "server", "worker", "head", "node", "model", "api", "ray"}


def post_of(run: LoadedRun) -> str:
    clean = cache(Anonymiser(host for host in _hosts(run) if host.lower() not in _NO_NAMES))
    made_by = f"Made by vprof {__version__}, without addresses or home folders. INPUT... stands for the run's files."
    parts = [part(Need.ALWAYS, Heading(run_title(run))), *summary_parts(summary_of(run))]

    def height(blocks: Sequence[Block]) -> int:
        return as_markdown([*blocks, Text(made_by)], clean).count("\n")

    return as_markdown([*fitted(parts, MOST_LINES, height, Text("Lesser details are left out.")), Text(made_by)], clean)


def _hosts(run: LoadedRun) -> Iterator[str]:
    yield from (capture.host for capture in run.trace.captures)
    yield from (description.contents.host for description in run.given.descriptions)
    for line in (line for log in run.given.logs for line in log.lines):
        yield from (line.node, line.service)
        if line.kind in NCCL_LINES:
            yield nccl_host(line)
