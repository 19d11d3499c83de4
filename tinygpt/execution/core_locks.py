"""Lock files through which the sweeps on one machine take turns on its cores."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tinygpt.system.limits import allowed_cores, usable_cores
from tinygpt.system.paths import private_folder, try_lock


@contextmanager
def hold_core(at_least: int, stopped: threading.Event) -> Iterator[None]:
    """Wait until one of the machine's cores is free of other runs, or until `stopped`, and hold it.

    There is a lock file for each core, and more if a sweep asks for `at_least` more workers than that. Whoever waits
    holds the gate, so a sweep that has just freed a core cannot take it straight back.
    """
    names = [str(core) for core in allowed_cores()[: usable_cores()]]
    names += [f"extra-{index}" for index in range(at_least - len(names))]
    gate = _first_free([f"gate-{names[0]}-{len(names)}"], stopped)
    try:
        core = _first_free(names, stopped)
    finally:
        if gate is not None:
            os.close(gate)
    try:
        yield
    finally:
        if core is not None:
            os.close(core)


def _first_free(names: list[str], stopped: threading.Event) -> int | None:
    while not stopped.is_set():
        for name in names:
            path = private_folder() / f"core-{name}"
            path.touch()
            if (lock := try_lock(path)) is not None:
                return lock
        stopped.wait(0.02)
    return None


def free_cores() -> int:
    """How many of the machine's cores no run holds just now."""
    free = 0
    for core in allowed_cores()[: usable_cores()]:
        (path := private_folder() / f"core-{core}").touch()
        if (lock := try_lock(path)) is not None:
            os.close(lock)
            free += 1
    return free
