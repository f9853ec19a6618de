import pytest

from support.pacs import start_orthanc


@pytest.fixture(scope="session")
def orthanc(tmp_path_factory):
    with start_orthanc(tmp_path_factory.mktemp("orthanc")) as server:
        yield server
