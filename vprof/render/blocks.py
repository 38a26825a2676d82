"""The parts that an answer is made of. Their strings are plain text: each renderer escapes them itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from vprof.catalog.roles import ROW_LABELS
from vprof.finding import Finding
from vprof.phrases import listed, milliseconds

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
    """A command or a quoted log line, shown as it is."""

    text: str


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
class Advice:
    findings: Sequence[Finding]


def gain_words(finding: Finding) -> str:
    unit = "tokens/s in all" if finding.gains_in_all else "tokens/s"
    if finding.expected_gain_percent is not None:
        bound = "" if finding.gain_percent is None else f", and at most +{finding.gain_percent:.0f}%"
        return f"Expect about +{finding.expected_gain_percent:.0f}% {unit}{bound}."
    if finding.gain_percent is not None:
        return f"Up to +{finding.gain_percent:.0f}% {unit}."
    if finding.saves_s is not None:
        return f"Saves up to {finding.saves_s:,.0f} s."
    return ""


Block = Heading | Text | Code | Bars | Table | Advice


def row_bars(ms_by_row: Mapping[str, float]) -> Bars:
    total = sum(ms_by_row.values())
    rows = sorted(ms_by_row.items(), key=lambda item: -item[1])
    return Bars(
        [Bar(row, ROW_LABELS[row], milliseconds(ms), ms / total) for row, ms in rows if ms > _TOO_SMALL * total]
    )


def findings_blocks(findings: list[Finding], most: int | None = None) -> list[Block]:
    if not findings:
        return []
    blocks: list[Block] = [Heading("Findings"), Advice(findings[:most])]
    if most and (rest := findings[most:]):
        blocks.append(
            Text(f"Also {listed(dict.fromkeys(finding.id for finding in rest))}: see vprof report, or --json.", "muted")
        )
    return blocks
