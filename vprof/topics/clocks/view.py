"""The GPUs' clocks, for the summary and the report."""

from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd

from vprof.render.blocks import Block, Column, Table, Text
from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.clocks.analysis import GpuClock, clocks_of

_COLUMNS = (
    Column("host", "host"),
    Column("index", "GPU", "d"),
    Column("mhz", "MHz under load", ",.0f"),
    Column("max_mhz", "rated", ",.0f"),
    Column("watts", "W", ",.0f"),
    Column("celsius", "degrees C", ".0f"),
    Column("throttled_by", "held down by"),
    Column("samples", "samples", "d"),
)


def clocks_brief(clocks: Sequence[GpuClock]) -> list[Block]:
    speeds = sorted(clock.mhz for clock in clocks if clock.mhz)
    if not speeds:
        return []
    span = " to ".join(dict.fromkeys(f"{mhz:,.0f}" for mhz in (speeds[0], speeds[-1])))
    return [Text(f"Under load the GPU{'s' * (len(speeds) > 1)} ran at {span} MHz.", "muted")]


def clock_sections(run: LoadedRun) -> list[Section]:
    rows = [asdict(clock) | {"throttled_by": ", ".join(clock.throttled_by)} for clock in clocks_of(run)]
    return [Section("GPU clocks", [Table(pd.DataFrame(rows), _COLUMNS)])] if rows else []
