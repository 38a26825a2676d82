"""`vprof report`, and the pages of `scaling` and `diff`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vprof.cli.shared import Inputs, Shared, with_shared_options
from vprof.progress import working

if TYPE_CHECKING:
    from vprof.pipeline.answers import Answers

Html = Annotated[Path | None, Option(metavar="FILE", help="Also write a page with figures.")]


@with_shared_options
def report(
    shared: Shared,
    inputs: Inputs,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "vprof-report.html"
    ),
) -> None:
    """One HTML page to share, with every finding and figure. It opens offline."""
    from vprof.render.html.report import run_page

    run = shared.load(*inputs)
    write_page(output, [run], lambda: run_page(run))
    print(output)


def write_page(output: Path, runs: Iterable["Answers"], page: Callable[[], str]) -> None:
    from vprof.render.output import whole_output

    with (
        whole_output(output, [file for run in runs for file in run.inputs.files]) as draft,
        working(f"Writing {output}"),
    ):
        draft.write_text(page(), encoding="utf-8")
