import pytest

from tests.exports.inputs import write_inputs


@pytest.fixture(params=["sqlite", "parquet"])
def form(request):
    return request.param


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """A folder of simulated inputs of every kind."""
    folder = tmp_path_factory.mktemp("everything")
    write_inputs(folder)
    return folder
