"""`scaling` and `diff`."""

from typing import Annotated

from typer import Argument, Exit, Option

from vprof.cli.report import Html, write_page
from vprof.cli.shared import Json, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.progress import warn

GATE_FAILED = 1
_A_RUN = "A file or a folder."


@with_shared_options
def scaling(
    shared: Shared,
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="A file or a folder for each TP size.")],
    tp_sizes: Annotated[str | None, Option(metavar="1,2,4", help="Each run's TP size, in their order.")] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Why more GPUs are not that much faster: speed-up, and the shortfall by budget row."""
    from vprof.cli.printing import print_result
    from vprof.topics.scaling.analysis import analyse_scaling
    from vprof.topics.scaling.view import scaling_section, scaling_view

    try:
        sizes = None if tp_sizes is None else [int(size) for size in tp_sizes.split(",")]
    except ValueError:
        raise VprofError(f"--tp-sizes takes whole numbers, as in 1,2,4, not {tp_sizes}.") from None
    loaded = [shared.load(run) for run in runs]
    result = analyse_scaling(loaded, sizes)
    if html:
        write_page(html, "scaling", loaded, lambda: [scaling_section(result)])
    print_result(result, scaling_view, json)


@with_shared_options
def diff(
    shared: Shared,
    before: Annotated[str, Argument(metavar="BEFORE", help=_A_RUN)],
    after: Annotated[str, Argument(metavar="AFTER", help=_A_RUN)],
    fail_above: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit 1 if a phase got slower by more than this.")
    ] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """What changed between two runs, or two starts."""
    from vprof.cli.printing import print_result
    from vprof.topics.diff.analysis import analyse_diff
    from vprof.topics.diff.view import diff_section, diff_view

    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise VprofError(f"--fail-above takes a percentage of 0 or more, not {fail_above}.")
    loaded = [shared.load(before), shared.load(after)]
    result = analyse_diff(*loaded)
    if html:
        write_page(html, "diff", loaded, lambda: [diff_section(result)])
    print_result(result, diff_view, json)
    if fail_above is None:
        return
    if not result.slower_percent:
        raise VprofError("--fail-above has nothing to judge: the runs share no timed phase.")
    if failed := {name: percent for name, percent in result.slower_percent.items() if percent > fail_above}:
        warn(
            "; ".join(f"{name} is {percent:.1f}% slower" for name, percent in failed.items())
            + f": over --fail-above {fail_above:g}."
        )
        raise Exit(GATE_FAILED)
