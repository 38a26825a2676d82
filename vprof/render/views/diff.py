"""What changed between two runs."""

import pandas as pd

from vprof.analysis.diff import Diff
from vprof.catalog.roles import ROW_LABELS
from vprof.phrases import figure, milliseconds, step_noun
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.views.serving import serving_diff_view
from vprof.render.views.startup import startup_diff_view
from vprof.render.views.summary import SIMULATED

_SMALLEST_MS = 0.0005
_CHANGE = (
    Column("before_ms", "before ms", figure),
    Column("after_ms", "after ms", figure),
    Column("change_ms", "change ms", "+,.3f"),
)
_KERNELS = (Column("name", "kernel"), Column("role", "role"), *_CHANGE)


def diff_view(diff: Diff) -> list[Block]:
    blocks: list[Block] = [Text(f"{diff.before}, then {diff.after}", "muted")]
    blocks += [Text(warning, "warning") for warning in [SIMULATED] * diff.simulated + diff.warnings]
    for _, phase in diff.phases.iterrows():
        blocks.append(Text(_change_words(phase), "strong"))
        rows = diff.budget[diff.budget["phase"] == phase["phase"]].sort_values("change_ms", key=abs, ascending=False)
        blocks += _changes(rows.assign(row=rows["row"].map(ROW_LABELS)), (Column("row", "budget row"), *_CHANGE), 13)
        blocks += _changes(_labelled(diff.kernels[diff.kernels["phase"] == phase["phase"]]), _KERNELS, 6)
    if len(whole := diff.kernels[diff.kernels["phase"].isna()]):
        totals = (
            f"GPU time on the mean rank went from {milliseconds(whole['before_ms'].sum())} to"
            f" {milliseconds(whole['after_ms'].sum())}."
        )
        blocks += [Text(totals, "strong"), *_changes(_labelled(whole), _KERNELS, 12)]
    if diff.startup and (len(diff.startup.phases) or not diff.slower_percent):
        blocks += (
            [Heading("Startup"), *startup_diff_view(diff.startup)]
            if len(diff.phases)
            else startup_diff_view(diff.startup)
        )
    return blocks + (serving_diff_view(diff.serving) if diff.serving else [])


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
