import pytest

from tests.report.browser import MOST_BYTES, NARROW, PHONE, bottom_of_the_answer
from tests.support.cli import vprof

FOLDERS = ["bench", "kernel-names", "logs", "models", "moe", "nsys", "requests", "tables", "torch"]


def inputs_in(corpus, folder):
    """A folder of traces is one run, whose ranks are not also taken one by one."""
    entries = sorted((corpus / folder).iterdir())
    if folder in ("logs", "tables", "bench"):
        entries += sorted((corpus / folder).glob("*/*"))
    return [entry.relative_to(corpus) for entry in entries]


@pytest.mark.parametrize("folder", FOLDERS)
def test_whatever_summarize_accepts_gives_a_small_page_with_the_answer_first(
    corpus, folder, tab, tmp_path, request, monkeypatch
):
    monkeypatch.chdir(corpus)  # so that the paths in an answer are as long wherever the files lie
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
        page.set_viewport_size(dict(zip(("width", "height"), PHONE, strict=True)))
        assert bottom_of_the_answer(page) < PHONE[1], given
        assert tab.faults == [], given
    assert made or folder == "kernel-names"
