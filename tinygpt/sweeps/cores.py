"""How many cores this process may use, and how sweeps on one machine take turns on them."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tinygpt.locations import private_folder, try_lock


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cgroup_cores(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU quota on this process's control group or any above it, in either version of cgroups."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for ancestor in (Path(group), *Path(group).parents):
            folder = root / controllers / str(ancestor).lstrip("/")
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def usable_cores() -> int:
    return max(1, round(min(len(_allowed()), cgroup_cores())))


@contextmanager
def a_core(at_least: int, stopped: threading.Event) -> Iterator[None]:
    """Wait until one of the machine's cores is free of other runs, or until `stopped`, and hold it.

    There is a lock file for each core, and more if a sweep asks for `at_least` more workers than that. Whoever waits
    holds the gate, so a sweep that has just freed a core cannot take it straight back.
    """
    names = [str(core) for core in _allowed()[: usable_cores()]]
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
