"""`vprof report`, and the pages of `scaling` and `diff`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vprof.cli.shared import Inputs, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.progress import working

if TYPE_CHECKING:
    from vprof.render.section import Page
    from vprof.run.loaded import LoadedRun

Html = Annotated[Path | None, Option(metavar="FILE", help="Also write a page with figures.")]
_Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write; NAME.md for a post.")]
_MARKDOWN = (".md", ".markdown")


@with_shared_options
def report(shared: Shared, inputs: Inputs, output: _Output = Path("vprof-report.html")) -> None:
    """One HTML page with every finding and a timeline, which opens offline; or Markdown to paste in a forum."""
    run = shared.load(*inputs)
    if output.suffix.lower() in _MARKDOWN:
        from vprof.topics.summary.post import post_of

        _write(output, [run], lambda: post_of(run))
    else:
        from vprof.topics.summary.report import report_page

        write_page(output, [run], lambda: report_page(run))
    print(output)


def write_page(output: Path, runs: Sequence["LoadedRun"], page: Callable[[], "Page"]) -> None:
    from vprof.render.html.page import page_html

    if output.suffix.lower() in _MARKDOWN:
        raise VprofError(f"{output}: --html writes HTML. For Markdown, use vprof report INPUT... -o {output}")
    _write(output, runs, lambda: page_html(page()))


def _write(output: Path, runs: Sequence["LoadedRun"], text: Callable[[], str]) -> None:
    from vprof.render.output import whole_output

    with (
        whole_output(output, [file for run in runs for file in run.inputs.files]) as draft,
        working(f"Writing {output}"),
    ):
        draft.write_text(text(), encoding="utf-8")
