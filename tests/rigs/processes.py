"""Starting the installed command, and watching the processes that it makes."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil

BIN = Path(sys.executable).parent
COMMAND = str(BIN / "tinygpt")


def go_offline(home):
    """Forget the user's AWS and Prefect set-up, and switch off every connection that is made by default."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "DASK_"))]:
        del os.environ[name]
    os.environ.pop("TINYGPT_STORE", None)
    os.environ.update(
        PREFECT_HOME=str(home / "prefect"),
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_768), 1000))
"""Linux hands out only higher ones by itself, so no other program takes one of these before its server has started."""


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def wait_for(condition, seconds=180, pause=0.1):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _written(file):
    """What the file holds so far. This leaves alone the position, which the writer shares."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode()


class Background(subprocess.Popen):
    """A command whose output can be read while it runs."""

    def __init__(self, command, folder, env, terminal):
        self._out, self._err = (TemporaryFile() for _ in range(2))  # noqa: SIM115
        for file in (self._out, self._err):
            weakref.finalize(self, file.close)  # not at the command's end, since tests read its output after that
        super().__init__(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=terminal or self._err,
            process_group=0,
        )

    @property
    def out(self):
        return _written(self._out)

    @property
    def err(self):
        return _written(self._err)

    def descendants(self, word=""):
        """Those with this word in their command line."""
        found = []
        with suppress(psutil.Error):
            for child in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if is_alive(child) and word in " ".join(child.cmdline()):
                        found.append(child)
        return found

    def trainers(self):
        return self.descendants("tinygpt.execution.trainer")

    def kill_all(self):
        """Kill it and its descendants."""
        descendants = self.descendants()
        self.kill()
        signal_all(descendants, signal.SIGKILL)
        self.wait()

    def until(self, condition):
        """Like `wait_for`, but fails at once if the command ends first."""

        def holds():
            ended = self.poll() is not None
            value = condition()
            assert value or not ended, self.out + self.err
            return value

        return wait_for(holds)


@contextmanager
def background(*command, folder=None, env=None, terminal=None):
    """With the descriptor of a `terminal`, its errors and progress go there."""
    process = Background(command, folder, env, terminal)
    try:
        yield process
    finally:
        process.kill_all()


def signal_all(processes, number):
    """Some may have ended, as a trainer does with its flow or after an idle minute."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def frozen(processes):
    signal_all(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(processes, signal.SIGCONT)
