"""Starting a Prefect server on this machine, as a child process."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx
from filelock import FileLock
from prefect.settings import get_current_settings

from tinygpt.prefect_server.database import has_database_here, is_shared, protect, url_of, users_database
from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import TinyGPTError
from tinygpt.system.paths import private_folder, scratch_folder

CHILD_ENVIRONMENT = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",  # Their console is a log file.
}
_log = logging.getLogger(__name__)
_START_SECONDS = 180
_DATABASE = "PREFECT_SERVER_DATABASE_CONNECTION_URL"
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
    home.mkdir(0o700, parents=True, exist_ok=True)
    return home


def api_url(listener: socket.socket) -> str:
    """By number, since a name such as localhost has other addresses too, where anyone may listen."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/api"


def launch(listener: socket.socket, environment: Mapping[str, str], log: IO[bytes]) -> ChildProcess:
    """Start a server on this user's Prefect database, and wait until it answers.

    It takes over a socket that already listens, so that nobody else can take the port and be sent the password.
    """
    command = ["uvicorn", "--factory", "tinygpt.prefect_server.app:create_app", "--fd", "0"]
    command += ["--log-level", "warning", "--lifespan", "on", "--timeout-graceful-shutdown", "2"]
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn does this only for its own sockets.
    settings = get_current_settings()
    variables = {**_TUNING, **settings.to_environment_variables(exclude_unset=True), **CHILD_ENVIRONMENT, **environment}
    folder = private_folder() if is_shared(prefect_home()) else prefect_home()
    with FileLock(folder / "tinygpt-server.lock"):  # Two servers must not migrate one database at once.
        variables[_DATABASE] = environment.get(_DATABASE) or users_database()
        protect(variables[_DATABASE])
        server = ChildProcess(command, variables, stdin=listener.fileno(), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(api_url(listener)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise TinyGPTError(f"the Prefect server did not start: {last_error(log)}")
                time.sleep(0.1)
        except BaseException:
            server.end()
            raise
    return server


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=2, trust_env=False).status_code == httpx.codes.OK
    except httpx.HTTPError:
        return False


def last_error(log: IO[bytes]) -> str:
    lines = Path(log.name).read_text(errors="replace").strip().splitlines()[-50:] or ["it said nothing"]
    return next((line for line in reversed(lines) if "Error:" in line), lines[-1])[:300]


@contextmanager
def temporary_server(password: str, *, keep_history: bool) -> Iterator[str]:
    """A server for the duration of the block, which is given its API's URL.

    It uses this user's Prefect database. If that is not here or does not work, it takes an empty one, unless
    `keep_history` is set.
    """
    settings = _TEMPORARY | {"PREFECT_SERVER_API_AUTH_STRING": password}
    with scratch_folder() as scratch, (scratch / "server.log").open("wb") as log:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, empty = api_url(listener), settings | {_DATABASE: url_of(scratch / "prefect.db")}
            try:
                server = launch(listener, settings if keep_history or has_database_here() else empty, log)
            except TinyGPTError as error:
                if keep_history:
                    raise
                _log.warning("%s. Going on with an empty Prefect database; no result depends on it.", error)
                server = launch(listener, empty, log)
        try:
            yield url
        finally:
            server.end()  # SQLite has committed what was recorded, and a graceful exit takes seconds.
