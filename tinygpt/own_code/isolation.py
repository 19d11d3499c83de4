"""Each use of a user's code gets a fresh process: a check, a run's training, or the scoring of a checkpoint.

Code may patch PyTorch, or keep state in its globals, and neither must reach another run. Importing PyTorch takes
seconds, so on Linux the process is forked from one that has imported it and has run nothing. Elsewhere forking is not
safe, and each process starts afresh.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tinygpt.own_code.inputs import watch_reads
from tinygpt.own_code.loading import allow, allowed_snapshot, explain, origin
from tinygpt.own_code.snapshots import Snapshot
from tinygpt.system.calls import CallProcess, ChildLost, Function, resolved
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import starting_folder

PATIENCE_SECONDS = 300
"""How long a check may take."""

Code = Mapping[str, str | None]
"""The hash of each snapshot that may run, by the `kind` that names it."""

_GRACE_SECONDS = 60
_IDLE_SECONDS = 20
_CAN_FORK = sys.platform == "linux"
_PRELOADED = ("tinygpt.engines.fused.tracing.building", "torch._dynamo", "tinygpt.training.isolated_run")

_idle: dict[object, CallProcess] = {}
_is_isolated = False


def isolated(code: Code, function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function in a fresh process, where this code may run. Without code, it is called here.

    Keyword arguments may be callbacks.
    """
    if not code or _is_isolated:
        return resolved(function)(*arguments, **keywords)
    return _call(code, None, function, arguments, **keywords)


def try_out(code: Code, function: Function, *arguments: Any) -> Any:
    """Like `isolated`, for a check before any work: it is silent, has a time limit, and fails with InputError."""
    if _is_isolated:
        return resolved(function)(*arguments)
    try:
        return _call(code, PATIENCE_SECONDS, function, arguments, patience=PATIENCE_SECONDS + _GRACE_SECONDS)
    except TinyGPTError as error:
        raise InputError(*getattr(error, "problems", [str(error)])) from None


def _call(code: Code, seconds: int | None, function: Function, arguments: Sequence[Any], /, **keywords: Any) -> Any:
    snapshots, subject = [allowed_snapshot(sha256) for sha256 in code.values()], " with ".join(code)
    enter = partial(_enter, subject, snapshots, os.fspath(starting_folder()), dict(os.environ), seconds, function)
    try:
        with _fresh_process() as child:
            return child.call(enter, *arguments, fork=_CAN_FORK, **keywords)
    except ChildLost as loss:
        advice = " If memory ran out, make the model smaller." if loss.status == -signal.SIGKILL else ""
        raise TinyGPTError(f"{subject} ended its process ({loss}).{advice}") from None


@contextmanager
def _fresh_process() -> Iterator[CallProcess]:
    """A process that has run no code of a user's. One that only forked is kept for a while, for the next call."""
    child = next(filter(None, (_idle.pop(key, None) for key in list(_idle))), None)
    if not child or child.process.poll() is not None:
        child = CallProcess({}, *_PRELOADED)
    try:
        yield child
    finally:
        _idle[key := object()] = child
        if _CAN_FORK:
            timer = threading.Timer(_IDLE_SECONDS, _end_if_idle, [key])
            timer.daemon = True
            timer.start()
        else:
            _end_if_idle(key)


def _end_if_idle(key: object) -> None:
    if child := _idle.pop(key, None):
        child.end()


# The rest runs in that process.


def _enter(
    subject: str,
    snapshots: Sequence[Snapshot],
    folder: str,
    environment: Mapping[str, str],
    seconds: int | None,
    function: Function,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Take the caller's folder and environment, and put any error of another's making into words.

    With `seconds` it is a check.
    """
    global _is_isolated
    _is_isolated = True
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for snapshot in snapshots:
        allow(snapshot)
    watch_reads()
    try:
        if seconds:
            _begin_check(seconds)
        return resolved(function)(*arguments, **keywords)
    except (Exception, SystemExit) as error:
        if type(error).__module__.startswith("tinygpt."):
            raise
        raise TinyGPTError(f"{origin(error) or subject}: {explain(error)}") from None


def _begin_check(seconds: int) -> None:
    import torch

    def give_up(*_: object) -> None:
        raise TimeoutError(f"it was still running after {seconds} s")

    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
