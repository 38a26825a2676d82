"""What changed between two runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from vprof.catalog.roles import ROW_LABELS
from vprof.catalog.startup_phases import PHASE_WORDS
from vprof.phrases import duration, figure, milliseconds, step_noun
from vprof.render.blocks import SIMULATED, Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.render.section import Section, SectionPart
from vprof.topics.diff.analysis import Diff
from vprof.topics.diff.charts import START, WHOLE_CAPTURE, change_charts
from vprof.topics.diff.serving import ServingDiff
from vprof.topics.diff.starts import StartupDiff

_SMALLEST_MS = 0.0005
_CHANGE = (
    Column("before_ms", "before ms", figure),
    Column("after_ms", "after ms", figure),
    Column("change_ms", "change ms", "+,.3f"),
)
_KERNELS = (Column("name", "kernel"), Column("role", "role"), *_CHANGE)


@shows(Diff)
def diff_view(diff: Diff) -> list[Block]:
    return [block for change in _changes_told(diff) for block in (*change.opening, *change.tables)]


def diff_section(diff: Diff) -> Section:
    charts, parts = change_charts(diff), list[SectionPart]()
    for change in _changes_told(diff):
        chart = [charts[change.subject]] if change.subject in charts else []
        parts += [*change.opening, *chart, *change.tables]
    return Section("Diff", parts)


class _Change(NamedTuple):
    subject: str | None  # as `change_charts` names it
    opening: Sequence[Block]
    tables: Sequence[Block] = ()


def _changes_told(diff: Diff) -> Iterator[_Change]:
    warnings = [Text(warning, "warning") for warning in [SIMULATED] * diff.simulated + diff.warnings]
    yield _Change(None, [Text(f"{diff.before}, then {diff.after}", "muted"), *warnings])
    for _, phase in diff.phases.iterrows():
        rows = diff.budget[diff.budget["phase"] == phase["phase"]].sort_values("change_ms", key=abs, ascending=False)
        tables = _changes(rows.assign(row=rows["row"].map(ROW_LABELS)), (Column("row", "budget row"), *_CHANGE), 13)
        tables += _changes(_labelled(diff.kernels[diff.kernels["phase"] == phase["phase"]]), _KERNELS, 6)
        yield _Change(phase["phase"], [Text(_change_words(phase), "strong")], tables)
    if len(whole := diff.kernels[diff.kernels["phase"].isna()]):
        totals = (
            f"GPU time on the mean rank went from {milliseconds(whole['before_ms'].sum())} to"
            f" {milliseconds(whole['after_ms'].sum())}."
        )
        yield _Change(WHOLE_CAPTURE, [Text(totals, "strong")], _changes(_labelled(whole), _KERNELS, 12))
    if diff.startup and (len(diff.startup.phases) or not diff.slower_percent):
        heading = [Heading("Startup")] if len(diff.phases) else []
        yield _Change(START, [*heading, _startup_opening(diff.startup)], _startup_table(diff.startup))
    if diff.serving:
        yield _Change(None, serving_diff_view(diff.serving))


def _labelled(kernels: pd.DataFrame) -> pd.DataFrame:
    return kernels.assign(role=kernels["role"].map(ROW_LABELS))


def _changes(frame: pd.DataFrame, columns: tuple[Column, ...], limit: int) -> list[Block]:
    changed = frame[frame["change_ms"].abs() > _SMALLEST_MS]
    return [Table(changed, columns, limit)] if len(changed) else []


def _change_words(phase: pd.Series) -> str:
    change, noise = phase["change_percent"], phase["noise_percent"]
    direction = (
        "as long as before" if abs(change) < 0.05 else f"{abs(change):.1f}% {'longer' if change > 0 else 'less time'}"
    )
    rates = phase[["before_tokens_per_s", "after_tokens_per_s"]]
    tokens = f" Tokens/s: {figure(rates.iloc[0])} to {figure(rates.iloc[1])}." if rates.notna().all() else ""
    if phase["phase"] == "benchmark":
        return f"In the benchmark the same work takes {direction}.{tokens}"
    step = f"A {step_noun(phase['phase'])}"
    within = "within" if abs(change) <= noise else "beyond"
    sure = "With one step, the noise is unknown." if pd.isna(noise) else f"That is {within} the noise of {noise:.1f}%."
    return (
        f"{step} takes {direction}: {milliseconds(phase['before_ms'])} to {milliseconds(phase['after_ms'])}."
        f" {sure}{tokens}"
    )


@shows(StartupDiff)
def startup_diff_view(diff: StartupDiff) -> list[Block]:
    return [_startup_opening(diff), *_startup_table(diff)]


def _startup_opening(diff: StartupDiff) -> Block:
    if diff.before_s is None or diff.after_s is None:
        return Text("The starts cannot be compared: one run holds no timed start.", "muted")
    text = f"Startup: {duration(diff.before_s)} before, {duration(diff.after_s)} after"
    if diff.change_percent is None:
        text += f". The outcomes are {diff.before_outcome} and {diff.after_outcome}; only whole, ready starts compare."
    else:
        text += f" ({diff.change_percent:+.0f}%)."
    return Text(text, "strong")


def _startup_table(diff: StartupDiff) -> list[Block]:
    if diff.before_s is None or diff.after_s is None:
        return []
    columns = [
        Column("phase", "phase"),
        Column("before_s", "before s", ",.1f"),
        Column("after_s", "after s", ",.1f"),
        Column("change_s", "change s", "+,.1f"),
    ]
    return [Table(diff.phases.assign(phase=diff.phases["phase"].map(PHASE_WORDS)), columns)]


@shows(ServingDiff)
def serving_diff_view(diff: ServingDiff) -> list[Block]:
    if diff.change_percent is None:
        return [Text("Serving cannot be compared: the logs share no batch size with steady decoding.", "muted")]
    columns = [
        Column("requests", "requests", ",.0f"),
        Column("before_tokens_per_s", "before tokens/s", ",.1f"),
        Column("after_tokens_per_s", "after tokens/s", ",.1f"),
        Column("change_percent", "change %", "+.1f"),
    ]
    text = f"Serving, from the logs: {diff.change_percent:+.1f}% tokens/s at the commonest batch size."
    return [Text(text, "strong"), Table(diff.by_batch, columns)]
