"""`vprof report`, and the pages of `scaling` and `diff`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vprof.cli.shared import Inputs, Shared, with_shared_options
from vprof.progress import working

if TYPE_CHECKING:
    from vprof.render.section import Section
    from vprof.run.loaded import LoadedRun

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
    from vprof.topics.summary.report import report_sections

    run = shared.load(*inputs)
    write_page(output, "report", [run], lambda: report_sections(run), run.inputs.labels)
    print(output)


def write_page(
    output: Path,
    kind: str,
    runs: Sequence["LoadedRun"],
    sections: Callable[[], Sequence["Section"]],
    subtitle: Sequence[str] = (),
) -> None:
    from vprof.render.html.page import page
    from vprof.render.output import whole_output

    with (
        whole_output(output, [file for run in runs for file in run.inputs.files]) as draft,
        working(f"Writing {output}"),
    ):
        simulated = any(run.trace.simulated for run in runs)
        draft.write_text(page(kind, subtitle, sections(), simulated), encoding="utf-8")
