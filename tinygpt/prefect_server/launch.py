"""Starting a Prefect server on this machine, as a child process."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx
from filelock import FileLock
from prefect.settings import get_current_settings

from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import TinyGPTError
from tinygpt.system.paths import scratch_folder

CHILD_ENVIRONMENT = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",  # Their console is a log file.
}
_log = logging.getLogger(__name__)
_START_SECONDS = 180
# Recording tasks and events in batches cuts the server's cost per task to a quarter.
_TUNING = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "300",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "300",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # It is rounded down, and 0 spins.
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "300",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_API_KEEPALIVE_TIMEOUT": "60",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "30",
    "PREFECT__SERVER_FINAL": "1",
}
_TEMPORARY = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}


def prefect_home() -> Path:
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    return home


def is_healthy(api_url: str) -> bool:
    """Whether a server on this machine answers. No proxy is used."""
    try:
        return httpx.get(f"{api_url}/health", timeout=2, trust_env=False).status_code == httpx.codes.OK
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def launch(host: str, port: int, api_url: str, environment: Mapping[str, str], log: IO[bytes]) -> ChildProcess:
    """Start a server on this user's Prefect database, and wait until it answers."""
    command = ["uvicorn", "--factory", "tinygpt.prefect_server.app:create_app", "--host", host, "--port", str(port)]
    command += ["--log-level", "warning", "--lifespan", "on", "--timeout-graceful-shutdown", "2"]
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    with FileLock(prefect_home() / "tinygpt-server.lock"):  # Two servers must not migrate one database at once.
        server = ChildProcess(
            command, {**_TUNING, **settings, **CHILD_ENVIRONMENT, **environment}, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (_listens(host, port) and is_healthy(api_url)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise TinyGPTError(f"the Prefect server did not start: {last_error(log)}")
                time.sleep(0.1)
        except BaseException:
            server.end()
            raise
    return server


def _listens(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def last_error(log: IO[bytes]) -> str:
    lines = Path(log.name).read_text(errors="replace").strip().splitlines()[-50:] or ["it said nothing"]
    return next((line for line in reversed(lines) if "Error:" in line), lines[-1])[:300]


@contextmanager
def temporary_server(password: str, *, keep_history: bool) -> Iterator[str]:
    """A server for the duration of the block, which is given its API's URL.

    It uses this user's Prefect database. If that does not work it takes an empty one, unless `keep_history` is set.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    api_url = f"http://127.0.0.1:{port}/api"
    settings = _TEMPORARY | {"PREFECT_SERVER_API_AUTH_STRING": password}
    with scratch_folder() as scratch, (scratch / "server.log").open("wb") as log:
        try:
            server = launch("127.0.0.1", port, api_url, settings, log)
        except TinyGPTError as error:
            if keep_history:
                raise
            _log.warning("%s. Going on with an empty Prefect database; no result depends on it.", error)
            database = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{scratch}/prefect.db"}
            server = launch("127.0.0.1", port, api_url, settings | database, log)
        try:
            yield api_url
        finally:
            server.end()  # SQLite has committed what was recorded, and a graceful exit takes seconds.
