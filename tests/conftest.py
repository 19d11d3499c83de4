"""What every test shares: no outside connections, the reference data, the servers, and the installed command."""

import io
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests.rigs import servers
from tests.rigs.processes import COMMAND, go_offline

ROOT = Path(__file__).parent.parent

# Before Prefect is imported. A temporary folder of its own keeps each test process off the others' core locks.
_HOME = Path(tempfile.mkdtemp(prefix="tests-"))
go_offline(_HOME)
servers.prefect_home(_HOME / "prefect")
os.environ.update(TMPDIR=str(_HOME), OMP_NUM_THREADS="1")
tempfile.tempdir = None
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of commands would compile the source again.
# A shell makes its background jobs ignore Ctrl-C, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("untimed", deadline=None, derandomize=True, database=None)
settings.load_profile("untimed")


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


def need(found, reason):
    """Skip a test whose prerequisite is absent; in CI, fail it."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and golden checkpoints."""
    folder = Path(os.environ.get("TINYGPT_SHARED", ROOT.parent / "shared")).resolve()
    need((folder / "golden").is_dir(), f"no reference data in {folder}; set TINYGPT_SHARED to its folder")
    return folder


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A MinIO server, which this process and its children then use. Gives the AWS variables."""
    need(servers.find_minio(), servers.NO_MINIO)
    with servers.minio_server(tmp_path_factory.mktemp("minio")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture
def s3_store(minio):
    return f"s3://{servers.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    """The location of an empty store, on each medium in turn."""
    return request.getfixturevalue("s3_store") if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    with servers.prefect_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url


@pytest.fixture
def api(prefect_url, monkeypatch):
    """A Prefect server, configured for this process and its children."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    with temporary_settings({PREFECT_API_URL: prefect_url}):
        yield servers.Api(prefect_url)


@pytest.fixture
def tinygpt(tmp_path, request):
    """Run the installed command in the test's folder, and check its exit status.

    A sweep uses the tests' Prefect server, unless `env` sets PREFECT_API_URL to "".
    """

    def run(*arguments, status=0, env=None, input=None):
        variables = os.environ | (env or {})
        if arguments[:1] in (("sweep",), ("try",)) and "PREFECT_API_URL" not in variables:
            variables["PREFECT_API_URL"] = request.getfixturevalue("prefect_url")
        command = [COMMAND, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, input=input, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def tinygpt_here(tmp_path, monkeypatch, capsys):
    """Like `tinygpt`, but in this process, which saves its start. Warnings go to `caplog`."""
    from tinygpt.cli.main import _run

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, input=""):
        capsys.readouterr()
        with mock.patch.multiple(sys, argv=["tinygpt", *map(str, arguments)], stdin=io.StringIO(input)):
            done = subprocess.CompletedProcess(arguments, _run(), *capsys.readouterr())
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
