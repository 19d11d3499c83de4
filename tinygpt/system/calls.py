"""Calling functions in a child process, so that a crash or a hang there becomes an error here.

The two sides exchange pickles over private sockets, called lines. Each line carries one call at a time, and has a
thread of its own in the child; line 0 has the main thread. Exceptions and log records come back as they were, and the
child's standard output goes to its standard error.

A call's keyword arguments may be callbacks: the child calls a stand-in, which waits while the parent runs the real one.
Only for the callback named `notify` does it not wait.

A call may ask for a fork of the child, which ends with the call. So nothing that it does can change a later one.
"""

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from tinygpt.system.child_process import ChildProcess, is_slurm_job

Function = Callable[..., Any] | str
"""Given as `module:function`, it is imported by the child alone."""

ONE_THREAD = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")},
    "TOKENIZERS_PARALLELISM": "false",
}
"""The environment that gives each library one thread, so that a `torch` run's bits do not depend on the cores."""


class ChildLost(Exception):
    """The child ended during a call with this `status`, or hung if that is None. A quiet one leaves its `last_line`."""

    def __init__(self, status: int | None, last_line: str = "") -> None:
        super().__init__(status, last_line)
        self.status, self.last_line = status, last_line

    def __str__(self) -> str:
        if self.status is None:
            return "it hung"
        return signal.Signals(-self.status).name if self.status < 0 else f"status {self.status}"


class _Call(NamedTuple):
    function: Function
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    callbacks: Sequence[str] = ()
    is_forked: bool = False
    is_answered: bool = True


class CallProcess:
    """A child that begins by importing the modules `preloaded`. What a `quiet` one prints is not shown."""

    def __init__(
        self, environment: Mapping[str, str | None], *preloaded: str, lines: int = 1, quiet: bool = False
    ) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(lines)), strict=True)
        self._lines, self._has_ended = [Connection(it.detach()) for it in ours], False
        self._printed = tempfile.TemporaryFile() if quiet else None  # noqa: SIM115
        if self._printed:  # Like the lines it outlasts `end`, since other threads may still be in their calls.
            weakref.finalize(self, self._printed.close)
        passed = [it.fileno() for it in theirs]
        try:
            command = [__name__, ",".join(map(str, passed)), *preloaded]
            self.process = ChildProcess(command, environment, stderr=self._printed, pass_fds=passed)
        finally:
            for end in theirs:
                end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def call(
        self,
        function: Function,
        /,
        *arguments: Any,
        patience: float | None = None,
        fork: bool = False,
        line: int = 0,
        **keywords: Any,
    ) -> Any:
        """Raises ChildLost if the child dies, or says nothing on this line for `patience` seconds.

        That ends the child, and so does an error in a callback.
        """
        callbacks = {name: keywords.pop(name) for name, value in list(keywords.items()) if callable(value)}
        try:
            self._send(line, _Call(function, arguments, keywords, list(callbacks), fork))
            while True:
                match self._receive(line, patience):
                    case "callback", ("notify", given):
                        callbacks["notify"](*given)
                    case "callback", (name, given):
                        self._send(line, callbacks[name](*given))
                    case "log", record:
                        logging.getLogger(record.name).handle(record)
                    case kind, value:
                        break
        except BaseException:
            self.end()
            raise
        if kind == "error":
            raise value
        return value

    def tell(self, function: Function, /, *arguments: Any, line: int = 0) -> None:
        """Have the child call a function, and wait for nothing. Its value or its error is dropped."""
        self._send(line, _Call(function, arguments, {}, is_answered=False))

    def _send(self, line: int, message: object) -> None:
        with suppress(OSError):  # A dead child is noticed by the end of its answers.
            self._lines[line].send(message)

    def _receive(self, line: int, patience: float | None) -> Any:
        try:
            if not self._lines[line].poll(patience and min(patience, 10**6)):
                raise ChildLost(None)
            return self._lines[line].recv()
        except (EOFError, OSError):
            raise ChildLost(self.process.wait(), self._last_line()) from None

    def _last_line(self) -> str:
        if not self._printed:
            return ""
        tail = os.pread(file := self._printed.fileno(), 500, max(0, os.fstat(file).st_size - 500))
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    def end(self) -> None:
        """End the child, and whatever it has started."""
        if not self._has_ended:
            self._has_ended = True
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.end()


def resolved(function: Function) -> Callable[..., Any]:
    return resolve_name(function) if isinstance(function, str) else function


class _Line:
    """The child's end of a line."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._channel, self._speaking = Connection(descriptor), threading.RLock()

    def put_nowait(self, record: logging.LogRecord) -> None:
        self._say("log", record)

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                call: _Call = self._channel.recv()
                self._fork(call) if call.is_forked else self._answer(call)
        os._exit(0)  # Unloading PyTorch or LLVM takes longer than a short run.

    def _say(self, kind: str, value: object) -> None:
        with self._speaking:
            self._channel.send((kind, value))

    def _call_back(self, name: str, *arguments: Any) -> Any:
        with self._speaking:
            self._say("callback", (name, arguments))
            return None if name == "notify" else self._channel.recv()

    def _answer(self, call: _Call) -> None:
        callbacks = {name: partial(self._call_back, name) for name in call.callbacks}
        try:
            answer = "value", resolved(call.function)(*call.arguments, **call.keywords, **callbacks)
        except Exception as error:
            answer = "error", error
        sys.stdout.flush()
        if call.is_answered:
            self._say(*answer)

    def _fork(self, call: _Call) -> None:
        """The fork uses the socket while this process only waits."""
        answered, say_answered = os.pipe()
        if not (child := os.fork()):
            try:
                _outlast_slurms_warning()
                self._answer(call)
                os.write(say_answered, b".")
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)  # Whatever the fork left running.
        signal.signal(signal.SIGTERM, handler)
        os.write(say_answered, b"?")
        if os.read(answered, 1) != b".":
            self._say("error", ChildLost(status))
        os.close(answered)
        os.close(say_answered)


def _outlast_slurms_warning() -> None:
    """Slurm sends SIGTERM to every process of a job at once. This one waits for its parent to have it save its run."""
    if is_slurm_job():
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))


def main() -> None:
    _outlast_slurms_warning()
    first, *others = (_Line(int(descriptor)) for descriptor in sys.argv[1].split(","))
    os.dup2(2, 1)
    log = logging.getLogger("tinygpt")
    log.addHandler(QueueHandler(first))  # type: ignore[arg-type]
    log.propagate = False
    gc.disable()  # Collecting during these imports would free next to nothing, and takes a sixth of PyTorch's.
    for module in sys.argv[2:]:
        import_module(module)
    gc.freeze()
    gc.enable()
    for line in others:
        threading.Thread(target=line.serve, daemon=True).start()
    first.serve()


if __name__ == "__main__":
    import_module("tinygpt.system.calls").main()  # Under its real name, by which pickles refer to its classes.
