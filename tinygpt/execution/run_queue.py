"""The runs that wait for a trainer or have one, on this machine, on a Dask cluster or in Slurm's jobs."""

import math
import queue
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tinygpt.execution.cluster import Machines, connect
from tinygpt.execution.messages import (
    ClusterNews,
    RunAdvanced,
    RunFinished,
    RunRequest,
    RunResult,
    RunsSubmitted,
    RunWarned,
    SweepEvent,
    Waiting,
)
from tinygpt.execution.pool import PoolSpec, pool_for, stop_pool
from tinygpt.execution.slurm.jobs import SlurmJobs
from tinygpt.execution.slurm.nodes import SlurmNodes
from tinygpt.outcomes import RunStatus
from tinygpt.system.errors import TinyGPTError
from tinygpt.system.limits import usable_cores

_SECONDS_AHEAD = 4
"""Each trainer has this much work submitted, so that it stays busy while the sweep imports Prefect or writes tables."""
_MOST_AHEAD = 64
_NO_WORKERS_SECONDS = 300
_DASK_TOPIC = "tinygpt"
_DASK_PROGRESS_SECONDS = 1


def longest_estimate(requests: Sequence[RunRequest]) -> float:
    """A guess at the seconds that the longest of these runs takes."""
    return max(it.estimated_seconds() for it in {it.config_id: it for it in requests}.values())


class RunQueue(ABC):
    """Submits its runs in order, a few ahead of the trainers. It is true until each has had its `RunFinished`."""

    def __init__(self, pool_spec: PoolSpec) -> None:
        self._pool_spec, self._runs_per_trainer = pool_spec, 0
        self._waiting = deque[RunRequest]()
        self._submitted: dict[str, RunRequest] = {}
        self._events = queue.SimpleQueue[SweepEvent]()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._submitted)

    def add(self, requests: Sequence[RunRequest], pool_spec: PoolSpec) -> None:
        if pool_spec != self._pool_spec:  # A strategy has added more demanding runs.
            self.close()
            self._pool_spec = pool_spec
        self._waiting += requests
        # Even of long runs a trainer has two, so that it can begin one while the other uploads.
        self._runs_per_trainer = 2 + min(_MOST_AHEAD, int(_SECONDS_AHEAD / longest_estimate(requests)))

    def next_event(self) -> SweepEvent:
        """Submit more runs if there is room, or else wait up to a quarter of a second for news."""
        room = self._runs_per_trainer * max(1, self._capacity()) - len(self._submitted)
        if requests := [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]:
            for request in requests:
                self._submitted[request.run_id] = request
                self._submit(request).add_done_callback(partial(self._on_done, request))
            return RunsSubmitted(requests)
        try:
            event = self._events.get(timeout=0.25)
        except queue.Empty:
            return Waiting()
        if isinstance(event, RunFinished):
            del self._submitted[event.request.run_id]
        is_late = isinstance(event, RunAdvanced | RunWarned) and event.request.run_id not in self._submitted
        return Waiting() if is_late else event

    def _on_done(self, request: RunRequest, future: Future[RunResult]) -> None:
        if error := future.exception():  # As when its task killed every Dask worker that it met.
            result = RunResult(request.run_id, RunStatus.FAILED, f"its task was lost: {error!r}")
        else:
            result = future.result()
        self._events.put(RunFinished(request, result))

    @abstractmethod
    def _capacity(self) -> int:
        """How many runs can train at once."""

    @abstractmethod
    def _submit(self, request: RunRequest) -> Future[RunResult]: ...

    @abstractmethod
    def close(self) -> None:
        """End the trainers."""


@contextmanager
def open_queue(machines: Machines, pool_spec: PoolSpec) -> Iterator[RunQueue]:
    """Its trainers end with the block."""
    if isinstance(machines, SlurmNodes):
        with SlurmJobs(machines, pool_spec) as jobs, closing(_SlurmQueue(pool_spec, jobs)) as in_jobs:
            yield in_jobs
    elif machines.address:
        with closing(connect(machines.address)) as client, closing(_DaskQueue(pool_spec, client)) as runs:
            yield runs
    else:
        with closing(_LocalQueue(pool_spec)) as local_runs:
            yield local_runs


class _LocalQueue(RunQueue):
    _threads: ThreadPoolExecutor | None = None

    def _capacity(self) -> int:
        return pool_for(self._pool_spec).size

    def next_event(self) -> SweepEvent:
        event = super().next_event()
        pool_for(self._pool_spec).has_waiting_runs = len(self._waiting) + len(self._submitted) > self._capacity()
        return event

    def _submit(self, request: RunRequest) -> Future[RunResult]:
        # For each trainer, one thread waits for its turn, one for the training and one for the upload.
        self._threads = self._threads or ThreadPoolExecutor(3 * self._capacity())
        return self._threads.submit(pool_for(self._pool_spec).train, request, self._events.put)

    def close(self) -> None:
        stop_pool(self._pool_spec)
        if self._threads:
            self._threads.shutdown()
        self._threads = None


class _DaskQueue(RunQueue):
    """Each run is a Dask task, and each Dask worker keeps trainers of its own."""

    def __init__(self, pool_spec: PoolSpec, client: Any) -> None:
        super().__init__(pool_spec)
        self._client, self._executor = client, client.get_executor(pure=False)
        self._threads, self._counted_at, self._had_workers_at = 0, -math.inf, time.monotonic()
        self._has_lost_scheduler = False
        client.subscribe_topic(_DASK_TOPIC, self._on_news)

    def _on_news(self, news: tuple[float, Any]) -> None:
        pool_id, run_id, facts = news[1]
        if pool_id == self._pool_spec.pool_id and (request := self._submitted.get(run_id)):
            self._events.put(RunWarned(request, facts) if isinstance(facts, str) else RunAdvanced(request, *facts))

    def _on_done(self, request: RunRequest, future: Future[RunResult]) -> None:
        if future.cancelled():
            self._has_lost_scheduler = True
        else:
            super()._on_done(request, future)

    @contextmanager
    def _needing_scheduler(self) -> Iterator[None]:
        try:
            if self._has_lost_scheduler:
                raise ConnectionError
            yield
        except Exception as error:  # Dask raises whatever its connection did.
            raise TinyGPTError("the Dask scheduler is gone, or has restarted. Submit again.") from error

    def _capacity(self) -> int:
        now = time.monotonic()
        with self._needing_scheduler():
            if now - self._counted_at > 5:
                self._threads, self._counted_at = sum(self._client.nthreads().values()), now
        if self._threads:
            self._had_workers_at = now
        elif now - self._had_workers_at > _NO_WORKERS_SECONDS:
            raise TinyGPTError(f"the Dask cluster had no workers for {_NO_WORKERS_SECONDS} s. Start some.")
        return self._threads

    def _submit(self, request: RunRequest) -> Future[RunResult]:
        with self._needing_scheduler():
            future: Future[RunResult] = self._executor.submit(_train_on_worker, request, self._pool_spec)
        return future

    def close(self) -> None:
        with suppress(Exception):  # Trainers that cannot be reached exit by themselves once idle.
            self._client.run(stop_pool, self._pool_spec, on_error="ignore", callback_timeout=8)


class _SlurmQueue(_DaskQueue):
    """A Dask cluster whose workers come and go. It may have none for any length of time."""

    def __init__(self, pool_spec: PoolSpec, jobs: SlurmJobs) -> None:
        super().__init__(pool_spec, jobs.client)
        self._jobs, self._furthest = jobs, Counter[str]()

    def _capacity(self) -> int:
        with self._needing_scheduler():
            return self._jobs.working * self._jobs.runs_per_job

    def next_event(self) -> SweepEvent:
        for line in self._jobs.keep(math.ceil((len(self._waiting) + len(self._submitted)) / self._jobs.runs_per_job)):
            self._events.put(ClusterNews(line))
        match event := super().next_event():
            case RunFinished():
                self._jobs.note_finished_run()
            case RunAdvanced(request, step) if step > self._furthest[request.run_id]:
                self._furthest[request.run_id] = step
                self._jobs.note_progress()
        return event

    def close(self) -> None:
        super().close()
        self._jobs.give_back()


def _train_on_worker(request: RunRequest, pool_spec: PoolSpec) -> RunResult:
    """It is safe to repeat, because a run that is already in the store is not trained again."""
    from distributed import get_worker, secede

    worker, reported_at = get_worker(), -math.inf
    task = worker.state.tasks[worker.get_current_task()]

    def report(event: SweepEvent) -> None:
        nonlocal reported_at
        if task.state == "cancelled":  # Its sweep was killed, or has lost the scheduler.
            stop_pool(pool_spec)
        match event:
            case RunWarned(_, text):
                worker.log_event(_DASK_TOPIC, (pool_spec.pool_id, request.run_id, text))
            case RunAdvanced(_, step, steps) if time.monotonic() - reported_at > _DASK_PROGRESS_SECONDS:
                reported_at = time.monotonic()
                worker.log_event(_DASK_TOPIC, (pool_spec.pool_id, request.run_id, (step, steps)))

    workers = min(pool_spec.workers or usable_cores(), worker.state.nthreads)
    # By seceding, a task that only waits for its upload gives the worker's thread to the next.
    return pool_for(replace(pool_spec, workers=workers)).train(request, report, on_free=secede)
