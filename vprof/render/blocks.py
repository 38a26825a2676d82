"""The parts that an answer is made of. Their strings are plain text: each renderer escapes them itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from vprof.catalog.roles import ROW_LABELS
from vprof.finding import Finding, gain_words, is_command
from vprof.phrases import milliseconds

UNKNOWN = "-"
SIMULATED = "Simulated data: it shows how vprof works, not how any hardware does."
_TOO_SMALL = 0.0005  # of the total, for a bar


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    tone: Literal["plain", "strong", "muted", "warning"] = "plain"


@dataclass(frozen=True)
class Code:
    """Quoted lines of a log, shown as they are."""

    text: str


@dataclass(frozen=True)
class Command:
    """Something to type."""

    text: str


@dataclass(frozen=True)
class Facts:
    by_label: Mapping[str, str]


@dataclass(frozen=True)
class Bar:
    key: str  # a budget row or a startup phase, which settles the colour
    label: str
    value: str
    share: float  # from 0 to 1
    note: str = ""


@dataclass(frozen=True)
class Bars:
    bars: Sequence[Bar]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    format: str | Callable[[Any], str] | None = None  # a number's format, such as ",.1f"; None for text
    minor: bool = False  # a phone shows it only when asked

    def cell(self, value: Any) -> str:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return UNKNOWN
        if self.format is None:
            return str(value)
        return self.format(value) if callable(self.format) else format(value, self.format)


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    columns: Sequence[Column]
    limit: int = 25  # rows shown in a terminal, which then says how many it left out


@dataclass(frozen=True)
class Action:
    """What is so, what changing it gives, and how: one finding, or a change that is none."""

    text: str
    gain: str
    fix: str  # as a finding's
    id: str | None = None

    @classmethod
    def of(cls, finding: Finding) -> "Action":
        return cls(finding.text, gain_words(finding), finding.fix, finding.id)


@dataclass(frozen=True)
class Advice:
    """A numbered list."""

    findings: Sequence[Finding]

    @property
    def actions(self) -> list[Action]:
        return [Action.of(finding) for finding in self.findings]


Block = Heading | Text | Code | Command | Facts | Bars | Table | Action | Advice


def fix_blocks(fix: str) -> list[Block]:
    return [Command(line.strip()) if is_command(line) else Text(line) for line in fix.splitlines()]


def row_bars(ms_by_row: Mapping[str, float]) -> Bars:
    total = sum(ms_by_row.values())
    rows = sorted(ms_by_row.items(), key=lambda item: -item[1])
    return Bars(
        [Bar(row, ROW_LABELS[row], milliseconds(ms), ms / total) for row, ms in rows if ms > _TOO_SMALL * total]
    )


def findings_blocks(findings: Sequence[Finding]) -> list[Block]:
    return [Heading("Findings"), Advice(findings)] if findings else []
