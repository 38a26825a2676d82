"""The questions that vprof answers, one folder each.

A topic of one run is a folder whose `__init__.py` defines `TOPIC`, and one line of `TOPICS`. Its command with `--json`
and `--csv`, its method on `Run`, its findings, its sections of the report and its tables in an export follow from that.

`summary` and `doctor` draw on all the topics, and `scaling` and `diff` take several runs, so those are not listed.
"""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vprof.topics.topic import Topic


class OwnOption(NamedTuple):
    """One that only this topic's command takes."""

    name: str
    help: str
    metavar: str | None = None  # None for a flag; else it takes a value, and can be repeated


class Listed(NamedTuple):
    """All that `vprof --help` needs, so that it can answer without loading any analysis."""

    name: str  # of its folder, its command and its method
    help: str | None = None  # None if it has no command or method, and speaks only through findings and the report
    option: OwnOption | None = None

    @property
    def topic(self) -> "Topic":
        return importlib.import_module(f"{__name__}.{self.name}").TOPIC


# Of two findings that rank alike, that of the earlier topic is told first.
TOPICS = (
    Listed("inputs"),
    Listed("capture"),
    Listed("steps", "Each phase's rate and budget, and every step."),
    Listed("startup", "Where a start's time went, or why it failed."),
    Listed("comm", "All-reduce and other collectives: transfer or waiting, and who is late."),
    Listed("kernels", "Time by role and by kernel."),
    Listed(
        "ops",
        "Time, bytes and FLOPs of each operation of the model, against what the GPU can do.",
        OwnOption("--by-layer", "Show each layer's time, and which layers stand out."),
    ),
    Listed("clocks"),
    Listed("serving"),
    Listed("requests", "First tokens, gaps between tokens, queues, failures and speculation, for each load."),
    Listed("moe", "MoE time by layer and rank, and load by expert."),
    Listed("ceiling", "The most tokens/s that memory bandwidth allows, and the steps down from it."),
    Listed(
        "plan",
        "Whether the rate is normal, and what each change would give.",
        OwnOption(
            "--try", "A change to predict, such as tp=2,nodes=2 or batch=8. Repeat it for several.", "KEY=VALUE,..."
        ),
    ),
)
