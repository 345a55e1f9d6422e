import pytest

from tests.compatibility.release import TODAY, unpack


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder that holds the released commit."""
    return unpack(TODAY, tmp_path_factory.mktemp("release"))
