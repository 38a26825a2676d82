"""A finding, and the order in which findings are told."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from vprof.result import NOT_IN_JSON

# failure: the program died. capture: the evidence is faulty. slow: serving. startup: the start. note: no fault.
Kind = Literal["failure", "capture", "slow", "startup", "note"]
_ORDER: tuple[Kind, ...] = ("failure", "capture", "slow", "startup", "note")
_ORDER_FOR_THE_RATE: tuple[Kind, ...] = ("failure", "capture", "slow", "note", "startup")


@dataclass(frozen=True)
class Finding:
    id: str
    kind: Kind
    text: str  # what is so, with the figures that show it
    fix: str  # what to do, or to collect next. An indented line is something to type
    gain_percent: float | None = None  # the most that tokens/s could rise
    saves_s: float | None = None  # the most that the start could shorten
    expected_gain_percent: float | None = None  # what the remedy is predicted to give
    evidence: Mapping[str, object] = field(default_factory=dict, hash=False)  # the figures of its text, as data
    commands: list[str] = field(init=False, hash=False)  # those of its fix
    # Whether the gains are of all requests together, while each one's rate may fall.
    gains_in_all: bool = field(default=False, repr=False, metadata=NOT_IN_JSON)
    # Whether it slows some requests, but not the steady rate.
    passing: bool = field(default=False, repr=False, metadata=NOT_IN_JSON)

    def __post_init__(self) -> None:
        object.__setattr__(self, "commands", commands_in(self.fix))


def gain_words(finding: Finding) -> str:
    unit = "tokens/s in all" if finding.gains_in_all else "tokens/s"
    most, expected = (
        None if percent is None else f"+{percent:,.0f}%"
        for percent in (finding.gain_percent, finding.expected_gain_percent)
    )
    if expected:
        return f"Expect about {expected} {unit}" + (f", and at most {most}." if most not in (None, expected) else ".")
    if most:
        return f"Up to {most} {unit}."
    return "" if finding.saves_s is None else f"Saves up to {finding.saves_s:,.0f} s."


def is_command(line: str) -> bool:
    """Of a line of a fix."""
    return line.startswith(" ")


def commands_in(fix: str) -> list[str]:
    return list(dict.fromkeys(line.strip() for line in fix.splitlines() if is_command(line)))


def gain_percent(time: float, saved: float) -> float | None:
    """How much a rate rises when `saved` comes off `time`. None if nothing would be left."""
    return 100 * max(saved, 0) / (time - saved) if time > saved else None


def ranked(findings: Iterable[Finding], about_the_rate: bool = False) -> list[Finding]:
    """Someone who captured steps, or gave a model to set a rate against, is not asking about the start.

    Findings that rank alike keep the order in which they were given.
    """
    order = _ORDER_FOR_THE_RATE if about_the_rate else _ORDER

    def place(finding: Finding) -> tuple[int, float, bool]:
        aside = about_the_rate and finding.passing
        size = finding.gain_percent or finding.expected_gain_percent or finding.saves_s or 0
        return order.index("note" if aside else finding.kind), -size, aside

    return sorted(findings, key=place)
