"""`tinygpt serve`: a Prefect server and a worker on this machine, kept running until told to stop."""

import ipaddress
import itertools
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from tinygpt.deployments.registration import DEFAULT_POOL
from tinygpt.prefect_server.connection import address_file, served_url
from tinygpt.prefect_server.launch import CHILD_ENVIRONMENT, last_error, launch, prefect_home
from tinygpt.prefect_server.pauses import resume_due_runs
from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import InputError, TinyGPTError

_log = logging.getLogger(__name__)
_FLOW_GRACE = 6
_RESUME_SECONDS = 5
_STEADY_SECONDS = 30
_MOST_QUICK_DEATHS = 3


def check_address(host: str, port: int) -> None:
    """Raise InputError if the address is unusable or open to others without a password, or tinygpt already serves."""
    try:
        address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not an address of this machine. Leave --host out to use 127.0.0.1.") from None
    if not ipaddress.ip_address(address[4][0]).is_loopback and not get_current_settings().server.api.auth_string:
        raise InputError(
            f"anyone who reaches {host} could run code on this machine. "
            "Set PREFECT_SERVER_API_AUTH_STRING=user:password, or leave --host out."
        )
    if url := served_url():
        raise InputError(f"tinygpt is already serving at {url.removesuffix('/api')}. Use that one, or stop it first.")
    try:
        socket.create_server(address[4], family=address[0]).close()
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(f"cannot listen on {host}:{port}: {reason}. Choose another --port.") from None


class Supervisor:
    """Starts a Prefect server and a worker as child processes, restarts them if they die, and stops them."""

    def __init__(self, host: str, port: int, log: IO[bytes]) -> None:
        self._host, self._port, self._log = host, port, log
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}"
        self._server: ChildProcess | None = None
        self._worker: ChildProcess | None = None
        self._flows: set[psutil.Process] = set()

    def start_server(self) -> None:
        ui = {"PREFECT_SERVER_UI_ENABLED": "true", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect_home() / "ui")}
        ui |= {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"}
        if "api_url" not in get_current_settings().server.ui.model_fields_set:
            ui["PREFECT_SERVER_UI_API_URL"] = "/api"  # Right under any name that the browser has for this machine.
        self._server = launch(self._host, self._port, f"{self.url}/api", ui, self._log)

    def start_worker(self) -> None:
        settings = get_current_settings().to_environment_variables(exclude_unset=True)
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0", **settings}
        command = ["prefect", "worker", "start", "--pool", DEFAULT_POOL, "--type", "process"]
        command += ["--name", socket.gethostname(), "--install-policy", "never"]
        self._worker = ChildProcess(command, environment | CHILD_ENVIRONMENT, stdout=self._log, stderr=self._log)

    def keep_running(self) -> None:
        """Restart the server or the worker whenever it dies, and end the pauses that have timed out.

        Never returns, but raises if they keep dying quickly.
        """
        deaths: list[float] = []
        for tick in itertools.count():
            assert self._server and self._worker
            if self._server.poll() is None and self._worker.poll() is None:
                self._note_flows()
                if tick % _RESUME_SECONDS == 0:
                    resume_due_runs()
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
            self._note_flows()
            self._worker.send_signal(signal.SIGSTOP)  # It must take no new run meanwhile.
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

    def stop(self) -> None:
        self._stop_worker()
        if self._server:
            self._server.end(grace=2)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@contextmanager
def running_server(host: str, port: int) -> Iterator[Supervisor]:
    """Run a Prefect server for the duration of the block, and point Prefect's clients at it."""
    password = get_current_settings().server.api.auth_string
    with (prefect_home() / "tinygpt-serve.log").open("ab") as log:
        supervisor = Supervisor(host, port, log)
        try:
            with temporary_settings({PREFECT_API_URL: f"{supervisor.url}/api", PREFECT_API_AUTH_STRING: password}):
                supervisor.start_server()
                address_file().write_text(f"{supervisor.url}/api\n")
                yield supervisor
        finally:
            address_file().unlink(missing_ok=True)
            supervisor.stop()
