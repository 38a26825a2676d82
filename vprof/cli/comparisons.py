"""`scaling` and `diff`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from vprof.cli.report import Html, write_page
from vprof.cli.shared import BAD_INPUT, Json, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.phrases import listed
from vprof.progress import warn

if TYPE_CHECKING:
    from vprof.topics.diff.gate import Gate

GATE_FAILED = 1
_A_RUN = "A file or a folder."
_WHAT_TO_JUDGE = (
    "What --fail-above must judge, with commas between: decode, prefill, mixed, unknown, benchmark, ttft, tpot, itl, "
    "failures, serving, startup."
)


@with_shared_options
def scaling(
    shared: Shared,
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="A file or a folder for each TP size.")],
    tp_sizes: Annotated[str | None, Option(metavar="1,2,4", help="Each run's TP size, in their order.")] = None,
    model: Annotated[
        str | None, Option(metavar="PATH", help="The model's folder or config.json, as an input of every run.")
    ] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Why more GPUs are not that much faster: speed-up, and the shortfall by budget row."""
    from vprof.cli.printing import print_result
    from vprof.topics.scaling.analysis import analyse_scaling
    from vprof.topics.scaling.view import scaling_view

    try:
        sizes = None if tp_sizes is None else [int(size) for size in tp_sizes.split(",")]
    except ValueError:
        raise VprofError(f"--tp-sizes takes whole numbers, as in 1,2,4, not {tp_sizes}.") from None
    loaded = [shared.load(run, *([model] if model else [])) for run in runs]
    result = analyse_scaling(loaded, sizes)
    if html:
        from vprof.topics.summary.report import scaling_page

        write_page(html, loaded, lambda: scaling_page(result, loaded))
    print_result(result, scaling_view, json)


@with_shared_options
def diff(
    shared: Shared,
    before: Annotated[str, Argument(metavar="BEFORE", help=_A_RUN)],
    after: Annotated[str, Argument(metavar="AFTER", help=_A_RUN)],
    fail_above: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit 1 if like work got slower by more than this and the noise.")
    ] = None,
    judge: Annotated[list[str] | None, Option(metavar="WHAT", help=_WHAT_TO_JUDGE)] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """What changed between two runs, or two starts."""
    from vprof.cli.printing import print_result
    from vprof.topics.diff.analysis import analyse_diff
    from vprof.topics.diff.gate import limit_from
    from vprof.topics.diff.view import diff_view

    limit = limit_from(fail_above, judge)
    loaded = [shared.load(before), shared.load(after)]
    result = analyse_diff(loaded[0], loaded[1], limit)
    if html:
        from vprof.topics.summary.report import diff_page

        write_page(html, loaded, lambda: diff_page(result, *loaded))
    print_result(result, diff_view, json)
    if result.gate:
        _exit_by(result.gate)


def _exit_by(gate: "Gate") -> None:
    """All but a plain pass goes to stderr too, where it is seen beside --json and in a CI job's log."""
    for verdict in gate.verdicts:
        if not verdict.is_plain:
            warn(verdict.reason)
    if gate.outcome == "failed":
        raise Exit(GATE_FAILED)
    if gate.outcome == "undecided":
        # No error is raised, as the result is on stdout already and --json must print one object.
        if open_ones := listed(verdict.subject for verdict in gate.verdicts if verdict.outcome == "undecided"):
            warn(f"--fail-above neither passes nor fails, as it cannot judge {open_ones}.")
        else:
            warn("--fail-above has nothing to judge: the runs share no timed phase.")
        raise Exit(BAD_INPUT)
