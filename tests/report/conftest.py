import pytest

import vprof
from tests.conftest import skip_unless_ci
from tests.report.browser import find_chromium, open_tab


@pytest.fixture(scope="session")
def two_sparks(samples):
    return [samples / "simulated-two-sparks", samples / "simulated-moe"]


@pytest.fixture(scope="session")
def run(two_sparks):
    return vprof.load(*two_sparks)


# For one module at a time, as Playwright keeps an event loop running that a notebook's kernel cannot share.
@pytest.fixture(scope="module")
def _tab():
    if not find_chromium():
        skip_unless_ci("chromium is not on PATH")
    with open_tab() as tab:
        yield tab


@pytest.fixture
def tab(_tab):
    """A page that asks for anything, or writes to the console, fails its test."""
    _tab.faults.clear()
    yield _tab
    assert _tab.faults == []
