"""`tinygpt serve`: a Prefect server and a worker on this machine, kept running until told to stop."""

import itertools
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from tinygpt.deployments.registration import DEFAULT_POOL
from tinygpt.prefect_server.access import HOST_VARIABLE, new_password, private_file
from tinygpt.prefect_server.connection import Service, announced, running_service, talking_to
from tinygpt.prefect_server.launch import CHILD_ENVIRONMENT, api_url, last_error, launch, prefect_home
from tinygpt.prefect_server.pauses import release_abandoned_runs, resume_due_runs
from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import InputError, TinyGPTError

_log = logging.getLogger(__name__)
_FLOW_GRACE = 6
_RESUME_SECONDS = 5
_STEADY_SECONDS = 30
_MOST_QUICK_DEATHS = 3


def listen(host: str, port: int) -> socket.socket:
    """Raises InputError if the address is unusable, or tinygpt already serves."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has both.
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not an address of this machine. Leave --host out to use 127.0.0.1.") from None
    if service := running_service():
        url = service.url.removesuffix("/api")
        raise InputError(f"tinygpt is already serving at {url}. Use that one, or stop it first.")
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(f"cannot listen on {host}:{port}: {reason}. Choose another --port.") from None


def _password() -> tuple[str, Path | str]:
    """The service's password and where it is kept. Unless one is configured, it is made at the first start."""
    if configured := get_current_settings().server.api.auth_string:
        return configured.get_secret_value(), "PREFECT_SERVER_API_AUTH_STRING"
    path = private_file(prefect_home() / "tinygpt-password")
    if not (password := path.read_text(errors="replace").strip()):
        path.write_text(f"{(password := new_password())}\n")
    if not password.isascii() or not password.isprintable():
        raise InputError(f"{path} must hold one line of ASCII. Delete it to get a new password.")
    return password, path


class Supervisor:
    """Starts a Prefect server and a worker as child processes, restarts them if they die, and stops them."""

    def __init__(self, host: str, listener: socket.socket, log: IO[bytes]) -> None:
        self._host, self._listener, self._log = host, listener, log
        self._worker_name = socket.gethostname()
        password, self.password_place = _password()
        self.service = Service(api_url(listener), password)
        self.url = self.service.url.removesuffix("/api")
        self._server: ChildProcess | None = None
        self._worker: ChildProcess | None = None
        self._flows: set[psutil.Process] = set()

    def start_server(self) -> None:
        ui = {"PREFECT_SERVER_UI_ENABLED": "true", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect_home() / "ui")}
        ui |= {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"}
        if "api_url" not in get_current_settings().server.ui.model_fields_set:
            ui["PREFECT_SERVER_UI_API_URL"] = "/api"  # Right under any name that the browser has for this machine.
        access = {"PREFECT_SERVER_API_AUTH_STRING": self.service.password, HOST_VARIABLE: self._host}
        self._server = launch(self._listener, ui | access, self._log)

    def start_worker(self) -> None:
        self._release_runs()  # The last one may have been killed together with the service.
        settings = get_current_settings().to_environment_variables(exclude_unset=True)
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0", **settings}
        command = ["prefect", "worker", "start", "--pool", DEFAULT_POOL, "--type", "process"]
        command += ["--name", self._worker_name, "--install-policy", "never"]
        self._worker = ChildProcess(command, environment | CHILD_ENVIRONMENT, stdout=self._log, stderr=self._log)

    def keep_running(self) -> None:
        """Restart the server or the worker whenever it dies, and free flow runs that are stuck or paused too long.

        Never returns, but raises if they keep dying quickly.
        """
        deaths: list[float] = []
        for tick in itertools.count():
            assert self._server and self._worker
            if self._server.poll() is None and self._worker.poll() is None:
                self._note_flows()
                if tick % _RESUME_SECONDS == 0:
                    with _impatient():
                        resume_due_runs()
                        release_abandoned_runs(DEFAULT_POOL)
                time.sleep(1)
                continue
            name = "worker" if self._server.poll() is None else "server"
            deaths = [*(then for then in deaths if time.monotonic() - then < _STEADY_SECONDS), time.monotonic()]
            if len(deaths) >= _MOST_QUICK_DEATHS:
                raise TinyGPTError(f"the Prefect {name} keeps ending: {last_error(self._log)}")
            _log.warning("the Prefect %s ended; starting it again", name)
            if name == "server":
                self._server.end()
                self.start_server()
            else:
                self._stop_worker()
                self.start_worker()

    def _note_flows(self) -> None:
        """Remember the worker's child processes, which could not be found through it once it is dead."""
        assert self._worker
        with suppress(psutil.Error):
            living = {process for process in self._flows if process.is_running()}
            self._flows = living | set(psutil.Process(self._worker.pid).children(recursive=True))

    def _stop_worker(self) -> None:
        """Stop the worker and its flow runs.

        The flow runs get SIGTERM first, so that they stop their trainers, write their tables and report their state.
        """
        if not self._worker:
            return
        if self._worker.poll() is None:
            self._worker.send_signal(signal.SIGSTOP)  # It must start no run once its flows have been noted.
            self._note_flows()
        for process in self._flows:
            with suppress(psutil.Error):
                # Trainers are left for their flow run to stop.
                if "tinygpt.system.child_process" not in process.cmdline():
                    process.terminate()
        deadline = time.monotonic() + _FLOW_GRACE
        while any(map(_is_alive, self._flows)) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in self._flows:
            with suppress(psutil.Error):
                process.kill()
        self._worker.end()

    def _release_runs(self) -> None:
        if self._server and self._server.poll() is None:
            with _impatient():
                release_abandoned_runs(DEFAULT_POOL, self._worker_name)

    def stop(self) -> None:
        self._stop_worker()
        self._release_runs()
        if self._server:
            self._server.end(grace=2)


def _impatient() -> AbstractContextManager[object]:
    """If the server has died, a request waits at its port for the next one, which only the caller can start."""
    return temporary_settings({PREFECT_API_REQUEST_TIMEOUT: 15, PREFECT_CLIENT_MAX_RETRIES: 0})


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@contextmanager
def running_server(host: str, listener: socket.socket) -> Iterator[Supervisor]:
    """Run a Prefect server for the duration of the block, and point Prefect's clients at it."""
    with private_file(prefect_home() / "tinygpt-serve.log").open("ab") as log:
        supervisor = Supervisor(host, listener, log)
        with talking_to(*supervisor.service):
            try:
                supervisor.start_server()
                with announced(supervisor.service):
                    yield supervisor
            finally:
                supervisor.stop()
