"""What one input says of the run, in the terms in which inputs are compared."""

from dataclasses import dataclass, field
from typing import Literal

from vprof.deployment import Deployment
from vprof.phrases import capitalised
from vprof.tables.expert_counts import ExpertCounts
from vprof.tables.model import Model
from vprof.trace.shown import Depth

InputKind = Literal[
    "trace", "kernel table", "description", "log", "config", "benchmark", "metrics page", "routes", "flag"
]


@dataclass(frozen=True)
class WeightTypes:
    words: str  # "NVFP4", "not quantised"
    bits: frozenset[int]  # of each quantised type, without its scales; 16 alone where nothing is quantised


@dataclass(frozen=True, eq=False)
class Account:
    """It holds only what the input is sure of. The rest is None or empty, and contradicts nothing."""

    kind: InputKind
    label: str  # the file, or the flag with its value
    exact: Deployment = field(default_factory=Deployment)
    at_least: Deployment = field(default_factory=Deployment)  # sizes of which the input may show only a part
    fewest_ranks: int | None = None
    most_ranks: int | None = None
    batches: tuple[int, int] | None = None  # the fewest and most requests in a decode step, where they are counted
    capability: str | None = None
    served: bool | None = None  # False for a start that died before it could

    names: tuple[str, ...] = ()  # of the model, as the server was given them
    alias: str | None = None  # a name for it that a client used, and that need not be any of those
    architectures: tuple[str, ...] = ()
    weights: WeightTypes | None = None
    dtype: str | None = None  # "bf16" or "fp16": what the model computes in
    depth: Depth | None = None
    is_recurrent: bool | None = None  # some layers have linear attention or Mamba
    weights_inputs: tuple[int, ...] = ()  # the widths that matrix kernels took in, where shapes were recorded
    routes: ExpertCounts | None = None
    model: Model | None = None
    # The types in which that model's weights may have been loaded, as values of --weights. None is the config's own.
    loaded_as: tuple[str | None, ...] = (None,)

    @property
    def name(self) -> str:
        return self.label if self.kind == "flag" else f"the {self.kind} {self.label}"

    @property
    def says(self) -> str:
        """To follow a value."""
        return f"by {self.label.split()[0]}" if self.kind == "flag" else f"in the {self.kind}"


@dataclass(frozen=True)
class Difference:
    subject: str  # with its verb: "the TP size is"
    one: str
    other: str


@dataclass(frozen=True, eq=False)
class Disagreement:
    left_out: Account
    kept: Account
    differences: tuple[Difference, ...]  # in each, `one` is the value of the input that is left out

    def involves(self, *kinds: InputKind) -> bool:
        return self.left_out.kind in kinds or self.kept.kind in kinds

    @property
    def reasons(self) -> str:
        return "; ".join(
            f"{item.subject} {item.one} {self.left_out.says} and {item.other} {self.kept.says}"
            for item in self.differences
        )

    @property
    def sentence(self) -> str:
        verb = {"flag": "contradicts", "routes": "do not belong with"}.get(self.left_out.kind, "does not belong with")
        name = self.left_out.name
        return f"{capitalised(name)} {verb} {self.kept.name}: {self.reasons}."

    @property
    def remedy(self) -> str:
        kind, kept = self.left_out.kind, self.kept.kind
        if kind == "flag":
            flag = self.left_out.label.split()[0]
            if kept == "flag":
                return f"Correct {flag} or {self.kept.label.split()[0]}."
            return f"Drop {flag}, or correct it: it describes the run that was measured, not one to try."
        if kind == "config":
            return f"Give the config of the checkpoint that was served. If this is it, leave out the {kept}."
        return f"Give the {kind} of the same run, or leave {'them' if kind == 'routes' else 'it'} out."
