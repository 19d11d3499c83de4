"""Submitting runs as tasks, to this machine's trainers or to a Dask cluster, and reporting what happens to them."""

import math
import queue
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tinygpt.execution.cluster import CONNECT_SECONDS
from tinygpt.execution.messages import RunFinished, RunRequest, RunResult, RunsSubmitted, SweepEvent, Waiting
from tinygpt.execution.pool import PoolSpec, pool_for, stop_pool
from tinygpt.outcomes import RunStatus
from tinygpt.sweeps.state import SweepState
from tinygpt.sweeps.submission import Submission
from tinygpt.system.errors import TinyGPTError
from tinygpt.tasks.events import run_failed
from tinygpt.tasks.training import train_runs

MOST_TASKS = 1000
"""Beyond this many runs, a task trains several: a SQLite server drops events under many more tasks."""

_DASK_TASK_SECONDS = 4
"""A task on Dask costs a quarter of a second, so runs much shorter than this share one."""
_NO_WORKERS_SECONDS = 300


@dataclass(frozen=True)
class _TaskEnded:
    requests: list[RunRequest]
    future: PrefectFuture[Any]


class Dispatcher:
    """Runs each task in a thread of this process, where it feeds one trainer."""

    is_local = True

    def __init__(self, runner: TaskRunner[Any], pool_spec: PoolSpec) -> None:
        self.runner, self.pool_spec = runner, pool_spec

    def capacity(self) -> int:
        """How many runs can train at once."""
        return pool_for(self.pool_spec).size

    def runs_per_task(self, requests: Sequence[RunRequest]) -> int:
        return math.ceil(len(requests) / MOST_TASKS)

    def stop(self) -> None:
        stop_pool(self.pool_spec)

    def train(self, requests: Sequence[RunRequest]) -> Iterator[SweepEvent]:
        """Train these runs. An event comes at least four times a second, until each has had its `RunFinished`."""
        size = max(1, self.runs_per_task(requests))
        waiting = deque(list(requests[start : start + size]) for start in range(0, len(requests), size))
        inbox = queue.SimpleQueue[SweepEvent | _TaskEnded]()
        running: dict[str, PrefectFuture[Any]] = {}  # Dask drops a task whose future is not held.
        while waiting or running:
            # One more task queues behind each trainer, but the last ones go to whichever is free first.
            while waiting and len(running) < (slots := max(1, self.capacity())) * (2 if len(waiting) > slots else 1):
                yield RunsSubmitted(batch := waiting.popleft())
                listener = inbox.put if self.is_local else None
                parameters = {"requests": batch, "pool_spec": self.pool_spec, "listener": listener}
                future = running[batch[0].run_id] = self.runner.submit(train_runs, parameters)
                ended = _TaskEnded(batch, future)
                future.wrapped_future.add_done_callback(lambda _, ended=ended: inbox.put(ended))
            if self.is_local:
                pool_for(self.pool_spec).has_waiting_runs = bool(waiting) or len(running) > self.capacity()
            try:
                message = inbox.get(timeout=0.25)
            except queue.Empty:
                self.capacity()  # Raises if a cluster has gone.
                message = Waiting()
            if not isinstance(message, _TaskEnded):
                yield message
                continue
            del running[message.requests[0].run_id]
            results = _results(message)
            yield from map(RunFinished, message.requests, results)
            if untried := message.requests[len(results) :]:
                waiting.appendleft(untried)


class DaskDispatcher(Dispatcher):
    """Runs each task on a Dask worker, which keeps trainers of its own."""

    is_local = False
    runner: Any

    def __init__(self, runner: Any, pool_spec: PoolSpec) -> None:
        super().__init__(runner, pool_spec)
        self._threads, self._counted_at, self._had_workers_at = 0, -math.inf, time.monotonic()

    def capacity(self) -> int:
        if time.monotonic() - self._counted_at > 5:
            self._counted_at = time.monotonic()
            try:
                self._threads = sum(self.runner.client.nthreads().values())
            except Exception as error:  # Dask raises whatever its connection did.
                raise TinyGPTError("the Dask scheduler is gone. Start it and submit again.") from error
            if self._threads:
                self._had_workers_at = self._counted_at
            elif self._counted_at - self._had_workers_at > _NO_WORKERS_SECONDS:
                raise TinyGPTError(f"the Dask cluster had no workers for {_NO_WORKERS_SECONDS} s. Start some.")
        return self._threads

    def runs_per_task(self, requests: Sequence[RunRequest]) -> int:
        longest = max(it.estimated_seconds() for it in {it.config_id: it for it in requests}.values())
        # Each worker still gets eight tasks or more, so that they all finish at about the same time.
        shared = min(int(_DASK_TASK_SECONDS / longest), len(requests) // (8 * max(1, self.capacity())))
        return max(super().runs_per_task(requests), shared)

    def stop(self) -> None:
        with suppress(Exception):  # Trainers that cannot be reached exit by themselves once idle.
            self.runner.client.run(stop_pool, self.pool_spec, on_error="ignore", callback_timeout=5)


def _results(ended: _TaskEnded) -> list[RunResult]:
    try:
        results = ended.future.result(raise_on_failure=False)
    except Exception as error:  # The task itself was lost, as when it killed every Dask worker that it met.
        results = error
    if isinstance(results, list):
        return results
    return [RunResult(it.run_id, RunStatus.FAILED, f"its task was lost: {results!r}") for it in ended.requests]


@contextmanager
def open_dispatcher(submission: Submission) -> Iterator[Dispatcher]:
    """When the block ends, by cancellation too, the trainers are stopped before their tasks are waited for."""
    runner: TaskRunner[Any]
    if address := submission.request.dask:
        from prefect_dask.task_runners import DaskTaskRunner

        runner = DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS})
    else:
        runner = ThreadPoolTaskRunner(max_workers=pool_for(submission.pool_spec).size)
    with runner:
        dispatcher = (DaskDispatcher if address else Dispatcher)(runner, submission.pool_spec)
        try:
            yield dispatcher
        finally:
            dispatcher.stop()


def train_missing(state: SweepState, dispatcher: Dispatcher) -> None:
    """Train every planned run that the store lacks."""
    if not (requests := state.missing_runs()):
        return
    if dispatcher.pool_spec != state.submission.pool_spec:  # A strategy has added more demanding runs.
        dispatcher.stop()
        dispatcher.pool_spec = state.submission.pool_spec
    state.progress.start_round(requests, stored=len(state.tables.entries) - len(state.tables.missing()))
    try:
        for event in dispatcher.train(requests):
            if isinstance(event, RunFinished) and event.result.status == RunStatus.FAILED:
                run_failed(event.request, event.result)
            state.handle(event)
    finally:
        state.progress.end_round()
