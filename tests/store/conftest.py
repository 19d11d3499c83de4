"""The store's suite runs on a folder, on MinIO and, among the slow tests, on SeaweedFS."""

import secrets

import pytest
import s3fs

from tests.conftest import need
from tests.rigs import servers


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    need(servers.find_program("weed"), servers.NO_SEAWEEDFS)
    with servers.seaweedfs_server(tmp_path_factory.mktemp("seaweedfs")) as variables:
        yield variables


@pytest.fixture
def aws(monkeypatch):
    """Set AWS variables for this test. s3fs keeps its clients, and each reads the variables only once."""

    def use(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    yield use
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(params=["folder", "s3", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "seaweedfs":
        request.getfixturevalue("aws")(**request.getfixturevalue("seaweedfs"))
        return f"s3://{servers.SEAWEEDFS_BUCKET}/{secrets.token_hex(4)}"
    return request.getfixturevalue("s3_store") if request.param == "s3" else str(tmp_path / "store")
