"""One result on stdout, in the form that was asked for."""

from collections.abc import Sequence

import pandas as pd

from vprof.analysis.findings.finding import Finding
from vprof.analysis.result import Result
from vprof.errors import VprofError
from vprof.render.blocks import Block, Text
from vprof.render.data import csv_text, json_text
from vprof.render.terminal import show
from vprof.render.views.results import view_of
from vprof.render.views.summary import SIMULATED, findings_blocks


def print_result(
    result: Result,
    as_json: bool,
    as_csv: bool = False,
    table: pd.DataFrame | None = None,
    findings: Sequence[Finding] | None = None,
    simulated: bool = False,
) -> None:
    if as_json and as_csv:
        raise VprofError("Choose --json or --csv, not both.")
    if as_json:
        more = {} if findings is None else {"simulated": simulated, "findings": findings}
        print(json_text(result.to_dict() | more))
    elif as_csv:
        print(csv_text(table), end="")
    else:
        warning: list[Block] = [Text(SIMULATED, "warning")] if simulated else []
        show([*warning, *view_of(result), *findings_blocks(list(findings or ()))])
