import pytest

from vprof.readers.source import Source


@pytest.fixture
def saved(tmp_path):
    """Write text or bytes to a file, and give its source."""

    def save(content, name="input"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Source(path, name)

    return save
