"""Decisions as tables of named rules. The rules are tried in order, and the first that applies decides."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

Case = TypeVar("Case")
Record = TypeVar("Record", bound=NamedTuple)
Verdict = TypeVar("Verdict")


@dataclass(frozen=True)
class Rule(Generic[Case, Verdict]):
    name: str
    when: Callable[[Case], object]
    then: Callable[[Case], Verdict]


def always(_: object) -> bool:
    """The condition of a table's last rule."""
    return True


def first_rule(rules: Sequence[Rule[Case, Verdict]], case: Case) -> Rule[Case, Verdict]:
    return next(rule for rule in rules if rule.when(case))


def decide(rules: Sequence[Rule[Case, Verdict]], case: Case) -> Verdict:
    return first_rule(rules, case).then(case)


def for_each(judge: Callable[[Case], Verdict], cases: Iterable[Case]) -> list[Verdict]:
    """A run has many steps but few that differ, so each distinct case is judged once."""
    return list(map(functools.cache(judge), cases))


def for_each_row(
    judge: Callable[[Record], Verdict], kind: type[Record], **columns: pd.Series | Sequence[object]
) -> list[Verdict]:
    """The same for cases that stand in columns, named as their fields are. What is unknown becomes None."""
    values = {
        name: column.to_numpy(object, na_value=None).tolist() if isinstance(column, pd.Series) else column
        for name, column in columns.items()
    }
    rows = zip(*(values[name] for name in kind._fields), strict=True)
    return for_each(lambda row: judge(kind._make(row)), rows)


def as_columns(verdicts: Sequence[object], **dtypes: type) -> dict[str, pd.Series]:
    """The named attributes of the verdicts. In a column of floats, None becomes NaN."""
    return {
        name: pd.Series(np.array(list(map(attrgetter(name), verdicts)), dtype), dtype=dtype)
        for name, dtype in dtypes.items()
    }
