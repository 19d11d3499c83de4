"""The pool of trainer processes that one sweep has on one machine."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tinygpt.execution.messages import Listener, RunRequest, RunResult, RunWarned
from tinygpt.execution.placement import MemoryNeed, place, visible_gpus
from tinygpt.execution.trainer import Trainer, TrainerLost, WarmUp
from tinygpt.outcomes import RunStatus
from tinygpt.system.child_process import is_slurm_job
from tinygpt.system.errors import is_rejection
from tinygpt.system.limits import allowed_cores, available_memory, usable_cores
from tinygpt.system.paths import private_folder, try_lock

ATTEMPTS = 3


@dataclass(frozen=True)
class PoolSpec:
    """What a machine must know to start a sweep's trainers."""

    pool_id: str
    workers: int | None
    """None for one per usable core."""
    memory: MemoryNeed
    """What the most demanding run needs."""
    cuda: bool
    stall_seconds: float
    kept_bytes: int = 0
    """Of the free memory, for processes that have yet to start."""


class Pool:
    """Each slot holds one trainer, which is started when it is first needed and again after it dies."""

    def __init__(self, spec: PoolSpec) -> None:
        self.spec = spec
        gpus = visible_gpus() if spec.cuda else None
        self._gpus = place(spec.workers or usable_cores(), spec.memory, available_memory() - spec.kept_bytes, gpus)
        self.size = len(self._gpus)
        self._trainers: dict[int, Trainer] = {}
        self._free = queue.LifoQueue[int]()  # Last in, first out: a trainer that has just worked is warm.
        for slot in reversed(range(self.size)):
            self._free.put(slot)
        self.has_waiting_runs = True
        """The queue of runs clears this once every run has a trainer."""
        self._stopped, self._changing = threading.Event(), threading.RLock()

    def warm_up(self, count: int, what: WarmUp) -> None:
        """Start up to `count` trainers ahead of their requests."""
        for slot in range(min(count, self.size)):
            self._trainer(slot, what)

    def _trainer(self, slot: int, warm_up: WarmUp | None = None) -> Trainer:
        with self._changing:
            if self._stopped.is_set():
                raise TrainerLost("stopped")
            if slot in self._trainers and self._trainers[slot].process.poll() is not None:
                self._trainers.pop(slot).close()
            if slot not in self._trainers:
                self._trainers[slot] = Trainer(self._gpus[slot], warm_up)
            return self._trainers[slot]

    def train(self, request: RunRequest, listener: Listener, on_free: Callable[[], None] = lambda: None) -> RunResult:
        """Wait for a free trainer and a free core, and train the run. A run that fails is tried again.

        The trainer is free for another run while this one uploads, and `on_free` is called then. A run that is tried
        again keeps its trainer to the end, so that a run that kills trainers cannot use up the attempts of another.
        """
        result = self._attempt(request, listener, on_free)
        for _ in range(ATTEMPTS - 1):
            if result.status == RunStatus.FAILED and not result.store_failed and not is_rejection(result.detail):
                listener(RunWarned(request, f"trying again: {result.detail}"))
                result = self._attempt(request, listener, None)
        return result

    def _attempt(self, request: RunRequest, listener: Listener, on_free: Callable[[], None] | None) -> RunResult:
        def on_trained() -> None:
            if on_free:
                held.close()
                on_free()

        with ExitStack() as held:
            held.callback(self._free.put, slot := self._free.get())
            held.enter_context(hold_core(self.size, self._stopped))
            try:
                trainer = self._trainer(slot)
                return trainer.train(request, listener, self.spec.stall_seconds, self._threads_per_run, on_trained)
            except TrainerLost as loss:
                if self._stopped.is_set():
                    return RunResult(request.run_id, RunStatus.CANCELLED)
                return RunResult(request.run_id, RunStatus.FAILED, str(loss))

    def _threads_per_run(self) -> int:
        """One while runs are waiting. The last runs share the cores that are idle, up to the number of workers."""
        if self.has_waiting_runs:
            return 1
        busy = max(1, self.size - self._free.qsize())
        return max(1, min(busy + free_cores(), self.spec.workers or usable_cores()) // busy)

    def stop(self) -> None:
        """End every trainer. Runs in progress save their states. They and any later ones come back as cancelled."""
        with self._changing:  # A second caller waits too, since its process may end next.
            self._stopped.set()
            with ThreadPoolExecutor(self.size) as together:  # Each may take a moment.
                list(together.map(Trainer.close, self._trainers.values()))
            self._trainers = {}


# A Dask task carries only a PoolSpec, so that it can be sent to another machine. There it finds its pool by id.
_pools: dict[str, Pool] = {}
_ended: set[str] = set()
_registering = threading.Lock()


def pool_for(spec: PoolSpec) -> Pool:
    """This process's pool with that id, which is made on first use."""
    with _registering:
        pool = _pools.get(spec.pool_id) or Pool(spec)
        if spec.pool_id not in _ended:
            return _pools.setdefault(spec.pool_id, pool)
    pool.stop()  # A task that starts late must not bring a stopped sweep's trainers back.
    return pool


def stop_pool(spec: PoolSpec) -> None:
    with _registering:
        _ended.add(spec.pool_id)
        pool = _pools.get(spec.pool_id)
    if pool:
        pool.stop()
        _pools.pop(spec.pool_id, None)


def stop_all_pools() -> None:
    for pool in list(_pools.values()):
        pool.stop()


@contextmanager
def hold_core(at_least: int, stopped: threading.Event) -> Iterator[None]:
    """Wait until one of the machine's cores is free of other runs, or until `stopped`, and hold it.

    There is a lock file for each core, and more if a sweep asks for `at_least` more workers than that. Whoever waits
    holds the gate, so a sweep that has just freed a core cannot take it straight back.
    """
    names = _core_names()
    names += [f"extra-{index}" for index in range(at_least - len(names))]
    with ExitStack() as held:
        with _first_free([f"gate-{names[0]}-{len(names)}"], stopped):
            held.enter_context(_first_free(names, stopped))
        yield


@contextmanager
def _first_free(names: list[str], stopped: threading.Event) -> Iterator[None]:
    lock = None
    while not stopped.is_set() and (lock := next((it for it in map(_lock, names) if it is not None), None)) is None:
        stopped.wait(0.02)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)


def free_cores() -> int:
    """How many of the machine's cores no run holds just now."""
    free = 0
    for lock in map(_lock, _core_names()):
        if lock is not None:
            os.close(lock)
            free += 1
    return free


def _core_names() -> list[str]:
    """Slurm jobs that share a node may not be bound to cores, and must not all wait for the same few."""
    return [str(core) for core in allowed_cores()[: None if is_slurm_job() else usable_cores()]]


def _lock(name: str) -> int | None:
    (path := private_folder() / f"core-{name}").touch()
    return try_lock(path)
