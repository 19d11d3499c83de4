"""The cores and memory that this process may use, within its CPU affinity, its control groups and its Slurm job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 2**20


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return max(1, round(min(len(allowed_cores()), cgroup_cores(), _slurm("CPUS_ON_NODE"))))


def allowed_threads() -> int:
    """For one run that has the machine to itself: a thread for each core, or fewer if OMP_NUM_THREADS says so."""
    limit = os.environ.get("OMP_NUM_THREADS", "").strip()
    return max(1, min(usable_cores(), int(limit))) if limit.isdecimal() else usable_cores()


def available_memory() -> int:
    """The bytes that the system has free, or fewer if a control group or a Slurm job allows fewer."""
    given = MIB * min(_slurm("MEM_PER_NODE"), _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"))
    left = max(0, given - psutil.Process().memory_info().rss)
    return int(min([psutil.virtual_memory().available, left, *cgroup_headroom()]))


def _slurm(name: str) -> float:
    """One of a job's limits. Not every cluster enforces them, and some only by killing a job that passes them."""
    text = os.environ.get(f"SLURM_{name}", "")
    return (text.isdecimal() and int(text)) or math.inf


def cgroup_cores(root: Path = Path("/")) -> float:
    """The tightest CPU quota of the enclosing control groups, in cores."""
    quotas = [math.inf]
    for folder, version in _cgroups("cpu", root):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # No such group here, or its quota is "max".
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas)


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """For each enclosing control group with a memory limit: that limit, less the memory that cannot be reclaimed."""
    for folder, version in _cgroups("memory", root):
        limit_file = "memory.max" if version == 2 else "memory.limit_in_bytes"
        used_keys = ("anon", "shmem") if version == 2 else ("total_rss", "total_shmem")
        with suppress(OSError, ValueError):  # No such group here, or its limit is "max".
            limit = int((folder / limit_file).read_text())
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, limit - sum(int(usage.get(key, 0)) for key in used_keys))


def _cgroups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folders of this process's control group and of those above it, each with its version of cgroups."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        # Version 2 has one tree, whose line names no controller. Version 1 mounts a tree for each set of controllers.
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / level, 1 if controllers else 2


def readable_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / MIB:,.0f} MiB"
