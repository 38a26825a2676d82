"""The inputs of a run other than traces, and the flat tables in which an export carries them."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from vprof.tables.bench import LINK_SIZES, Bench, LinkTest
from vprof.tables.experts import EXPERT_COUNTS, ExpertCounts
from vprof.tables.kernel_table import KERNEL_SUMS, KernelTable
from vprof.tables.log import Log
from vprof.tables.model import Model

DOCUMENT_TABLES = (
    "log_lines",
    "log_stats",
    "model",
    "model_tensors",
    "expert_counts",
    "kernel_tables",
    "link_tests",
    "benchmarks",
)


@dataclass
class Documents:
    logs: list[Log] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    expert_counts: list[ExpertCounts] = field(default_factory=list)
    kernel_tables: list[KernelTable] = field(default_factory=list)
    links: list[LinkTest] = field(default_factory=list)
    benches: list[Bench] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """`input` numbers the files of each kind, as two may have one name."""
        logs = [log.to_frames() for log in self.logs]
        parts = {
            **{name: [frames[name] for frames in logs] for name in ("log_lines", "log_stats")},
            **{name: [frame] for model in self.models[:1] for name, frame in model.to_frames().items()},
            "expert_counts": [
                item.counts.assign(file=item.label, top_k=item.top_k or 0) for item in self.expert_counts
            ],
            "kernel_tables": [
                item.kernels.assign(
                    file=item.label, rank=-1 if item.rank is None else item.rank, unlisted_ns=item.unlisted_ns
                )
                for item in self.kernel_tables
            ],
            "link_tests": [item.sizes.assign(file=item.label) for item in self.links],
            "benchmarks": [pd.DataFrame([dataclasses.asdict(item)]) for item in self.benches],
        }
        return {
            name: pd.concat([frame.assign(input=number) for number, frame in enumerate(frames)], ignore_index=True)
            for name, frames in parts.items()
            if frames
        }

    @classmethod
    def from_frames(cls, frames: Mapping[str, pd.DataFrame]) -> "Documents":
        def each(name: str) -> Iterator[tuple[pd.DataFrame, Any]]:
            for _, rows in frames[name].groupby("input") if name in frames else ():
                yield rows.reset_index(drop=True), rows.iloc[0]

        def typed(rows: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
            return rows[list(columns)].astype(columns)

        stats = frames.get("log_stats")
        models = {name: frames[name].drop(columns="input") for name in ("model", "model_tensors") if name in frames}
        return cls(
            [
                Log.from_frames({"log_lines": rows, "log_stats": stats[stats["input"] == first["input"]]})
                for rows, first in each("log_lines")
                if stats is not None
            ],
            [Model.from_frames(models)] if models else [],
            [
                ExpertCounts(first["file"], typed(rows, EXPERT_COUNTS), int(first["top_k"]) or None)
                for rows, first in each("expert_counts")
            ],
            [
                KernelTable(
                    first["file"],
                    typed(rows, KERNEL_SUMS),
                    None if first["rank"] < 0 else int(first["rank"]),
                    int(first["unlisted_ns"]),
                )
                for rows, first in each("kernel_tables")
            ],
            [LinkTest(first["file"], typed(rows, LINK_SIZES)) for rows, first in each("link_tests")],
            [
                Bench(**rows.drop(columns="input").dropna(axis=1).to_dict("records")[0])
                for rows, _ in each("benchmarks")
            ],
        )
