"""A query over a run's frames and its topics' tables."""

import itertools
import re
from collections.abc import Iterable

import pandas as pd

from vprof.render.exports import tables
from vprof.run import frames
from vprof.run.loaded import LoadedRun
from vprof.topics.together import topic_tables


def query_run(run: LoadedRun, query: str, parameters: Iterable[object] = (), dtype: type | None = None) -> pd.DataFrame:
    """Only the tables that the query names are filled."""
    of_topics = topic_tables()
    names = [*frames.FRAMES, *of_topics]
    named = [name for name in names if re.search(rf"\b({name}|sqlite_\w+)\b", query, re.IGNORECASE)]
    pieces = itertools.chain(
        ((name, frame.drop(columns="process", errors="ignore")) for name, frame in frames.pieces(run, named)),
        ((name, make(run)) for name, make in of_topics.items() if name in named),
    )
    columns, rows = tables.query(pieces, query, parameters, names)
    return pd.DataFrame(rows, columns=columns, dtype=dtype)
