"""Finding a Prefect server, or starting one."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import httpx
from filelock import FileLock
from prefect import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import scratch_folder
from tinygpt.system.urls import redacted

FOR_CHILDREN = {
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
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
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


def address_file() -> Path:
    """Where `tinygpt serve` leaves its API's URL, for the other commands to find."""
    return prefect_home() / "tinygpt-server"


def answers(api_url: str) -> bool:
    """For a server on this machine."""
    try:
        return httpx.get(f"{api_url}/health", timeout=2, trust_env=False).status_code == httpx.codes.OK
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def launch(host: str, port: int, api_url: str, environment: Mapping[str, str], log: IO[bytes]) -> ChildProcess:
    """Start a server on this user's Prefect database, and wait until it answers."""
    command = ["uvicorn", "--factory", "prefect.server.api.server:create_app", "--host", host, "--port", str(port)]
    command += ["--log-level", "warning", "--lifespan", "on", "--timeout-graceful-shutdown", "2"]
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    with FileLock(prefect_home() / "tinygpt-server.lock"):  # Two servers must not migrate one database at once.
        server = ChildProcess(command, {**_TUNING, **settings, **FOR_CHILDREN, **environment}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (_listens(host, port) and answers(api_url)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise TinyGPTError(f"the Prefect server did not start: {last_complaint(log)}")
                time.sleep(0.1)
        except BaseException:
            server.end()
            raise
    return server


def _listens(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def last_complaint(log: IO[bytes]) -> str:
    lines = Path(log.name).read_text(errors="replace").strip().splitlines()[-50:] or ["it said nothing"]
    return next((line for line in reversed(lines) if "Error:" in line), lines[-1])[:300]


@contextmanager
def _temporary_server(*, keep_history: bool) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    api_url = f"http://127.0.0.1:{port}/api"
    with scratch_folder() as scratch, (scratch / "server.log").open("wb") as log:
        try:
            server = launch("127.0.0.1", port, api_url, _TEMPORARY, log)
        except TinyGPTError as error:
            if keep_history:
                raise
            _log.warning("%s. Going on with an empty Prefect database; no result depends on it.", error)
            database = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{scratch}/prefect.db"}
            server = launch("127.0.0.1", port, api_url, _TEMPORARY | database, log)
        try:
            yield api_url
        finally:
            server.end()  # SQLite has committed what was recorded, and a graceful exit takes seconds.


def served_url() -> str | None:
    with suppress(OSError):
        if answers(url := address_file().read_text().strip()):
            return url
    return None


def check_server() -> None:
    """Refuse a configured server that does not answer."""
    if url := get_current_settings().api.url:
        with get_client(sync_client=True) as client:
            try:
                client.request("POST", "/flows/count", json={}, timeout=10)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403)
                cause = "refuses the credentials. Set PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
                cause = cause if refused else "does not answer. Start it"
                raise InputError(f"the Prefect server at {redacted(url)} {cause}, or unset PREFECT_API_URL.") from None


@contextmanager
def some_server(*, keep_history: bool = False) -> Iterator[bool]:
    """The configured server; else the one of `tinygpt serve`; else one for the duration, which yields True.

    With `keep_history`, what the block tells the server must land in this user's Prefect database.
    """
    settings = get_current_settings()
    if settings.api.url:
        yield False
        return
    password = settings.api.auth_string or settings.server.api.auth_string
    served = served_url()
    with (
        nullcontext(served) if served else _temporary_server(keep_history=keep_history) as url,
        temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}),
    ):
        yield not served
