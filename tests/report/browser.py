"""Headless Chromium. `python -m tests.report.browser` remakes docs/report.png."""

import io
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.support.cli import vprof

MOST_BYTES = 3_000_000
WIDE, NARROW = 900, 360
LAPTOP, PHONE = (1366, 650), (390, 664)  # what a browser leaves of their screens
TIMELINES_ARE_DRAWN = """[...document.querySelectorAll(".explorer")].every(box => box.ariaBusy === "false")"""
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


class Tab:
    def __init__(self, page):
        self.page, self.faults = page, []
        page.on("console", lambda message: self.faults.append(message.text))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("request", self._note_request)

    def _note_request(self, request):
        if not request.url.startswith("data:") and request.url != self.url:
            self.faults.append(f"asked for {request.url}")

    def open(self, path, width=WIDE, scheme="light", height=800):
        self.url = path.resolve().as_uri()
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.emulate_media(color_scheme=scheme)
        self.page.goto(self.url)
        self.page.wait_for_selector("body:not(:has(.explorer:not([aria-busy=false])))")
        return self.page


@contextmanager
def open_tab():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE) as browser,
    ):
        yield Tab(browser.new_page(offline=True))


def bottom_of_the_answer(page):
    """In pixels from the top of the page: the end of its first command, or else of what it says to do first."""
    return page.evaluate("""() => {
        const [command, first, last] = [".action .command", ".action > :nth-child(2)", ".action > :last-child"]
            .map(part => document.querySelector(`#answer > ${part}`));
        return (command ?? first ?? last ?? document.querySelector("#answer p")).getBoundingClientRect().bottom;
    }""")


def take_screenshot(output):
    """The answer, and a close-up of a typical step."""
    left_out = """#answer ~ :not(#timeline), #timeline > h2, .live > :not(.scene), footer,
        .scene .muted:not(.detail *)"""
    with tempfile.TemporaryDirectory() as folder, open_tab() as tab:
        path = Path(folder, "report.html")
        assert (
            vprof("report", "sample_traces/simulated-two-sparks", "sample_traces/simulated-moe", "-o", path).status == 0
        )
        page = tab.open(path)
        page.locator("#timeline .longest tr", has_text="AllReduce").first.click()
        for _ in range(2):
            page.get_by_role("button", name="Zoom out").first.click()
        page.evaluate("scrollTo(0, 0)")
        page.add_style_tag(content=f"{left_out} {{ display: none }}")
        Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB").quantize(255).save(output, optimize=True)


if __name__ == "__main__":
    take_screenshot("docs/report.png")
