"""`vprof sql`."""

from typing import Annotated

from typer import Argument

from vprof.cli.shared import Csv, Inputs, Json, Shared, one_format, with_shared_options
from vprof.errors import VprofError

_MOST_ROWS = 200  # in a terminal


@with_shared_options
def sql(
    shared: Shared,
    query: Annotated[str, Argument(metavar="QUERY", help="Such as 'SELECT step, duration_ms FROM steps'.")],
    inputs: Inputs,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """A SQLite query over the run's kernels, steps, collectives and other tables."""
    from vprof.render.blocks import Column, Table, Text
    from vprof.render.data import csv_text, json_text
    from vprof.render.terminal import show
    from vprof.topics.sql import query_run

    one_format(json, csv)
    run = shared.load(*inputs)
    # As SQLite gave them, so that a column of whole numbers with a NULL among them stays whole.
    rows = query_run(run, query, dtype=object)
    if rows.columns.has_duplicates:
        twice = rows.columns[rows.columns.duplicated()][0]
        raise VprofError(f"the query gives two columns named {twice}. Name one of them with AS.")
    for name in rows:
        rows.loc[:, name] = [cell.hex() if isinstance(cell, bytes) else cell for cell in rows[name]]
    if json:
        print(json_text({"simulated": run.simulated, "columns": list(rows), "rows": rows}))
    elif csv:
        print(csv_text(rows), end="")
    else:
        is_text = {name: any(isinstance(cell, str) for cell in rows[name].head(_MOST_ROWS)) for name in rows}
        columns = [Column(name, name, None if is_text[name] else _number) for name in rows]
        show([Table(rows, columns, _MOST_ROWS) if len(rows) else Text("The query gives no rows.")])


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"
