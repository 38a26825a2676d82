import pytest

from tests.report.browser import MOST_BYTES, NARROW
from tests.support.cli import vprof


def inputs_in(corpus, folder):
    """A folder of traces is one run, whose ranks are not also taken one by one."""
    entries = sorted((corpus / folder).iterdir())
    if folder in ("logs", "tables", "bench"):
        entries += sorted((corpus / folder).glob("*/*"))
    return entries


@pytest.mark.parametrize("folder", ["bench", "kernel-names", "logs", "models", "moe", "nsys", "tables", "torch"])
def test_whatever_summarize_accepts_gives_a_small_page_that_opens_cleanly(corpus, folder, tab, tmp_path, request):
    if folder == "nsys":
        request.getfixturevalue("nsys")
    path, made = tmp_path / "report.html", 0
    for given in inputs_in(corpus, folder):
        outcome = vprof("report", given, "-o", path)
        if outcome.status:
            assert vprof("summarize", given).status == outcome.status, f"{given}: {outcome.err}"
            continue
        made += 1
        assert path.stat().st_size < MOST_BYTES, given
        page = tab.open(path, NARROW)
        assert page.inner_text("main").strip(), given
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), given
        assert tab.faults == [], given
    assert made or folder == "kernel-names"
