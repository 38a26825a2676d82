"""A line of a log, as an answer quotes it."""

from dataclasses import dataclass

from vprof.tables.log import Line


@dataclass(frozen=True)
class Quote:
    file: str
    line: int
    text: str

    @classmethod
    def of(cls, line: Line) -> "Quote":
        return cls(line.log, line.number, line.text[:400])


def place(quote: Quote) -> str:
    return f"line {quote.line:,} of {quote.file}"
