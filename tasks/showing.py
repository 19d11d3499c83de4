"""The tasks that show a sweep's events in the UI. Nothing is cached, since the store knows what is done.

A step's task does the step, unless the command has already. A run's task only follows it: trainers do the work, here or
on Dask workers.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tinygpt.execution.messages import (
    ClusterNews,
    RunAdvanced,
    RunFinished,
    RunRequest,
    RunResult,
    RunWarned,
    SweepEvent,
)
from tinygpt.execution.run_queue import longest_estimate
from tinygpt.outcomes import RunStatus
from tinygpt.prefect_server.page_log import in_form_words
from tinygpt.prefect_server.pauses import raise_if_paused
from tinygpt.sweeps.loop import Event, RunsQueued, Step
from tinygpt.system.errors import TinyGPTError
from tinygpt.tasks.events import run_failed

MOST_TASKS = 1000
"""Beyond this many runs, a task shows several: a SQLite server drops events under many more tasks."""
_FEW_RUNS = 100
_TASK_SECONDS = 8
"""Beyond `_FEW_RUNS`, runs much shorter than this share a task, since a task costs a noticeable part of one."""
_LOG_SECONDS = 15
_FAILURES = (RunStatus.FAILED, RunStatus.DRIFTED)


def run_step(step: Step) -> None:
    """An expected error fails the task with its message and no traceback, and is then raised in the flow."""
    _step(step, return_state=True).result()


@task(name="step", task_run_name="{step.name}", cache_policy=NO_CACHE, persist_result=False)
def _step(step: Step) -> State[Any]:
    try:
        for line in step.run():
            get_run_logger().info("%s", line)
    except TinyGPTError as error:
        return Failed(message=in_form_words(str(error)), data=error)
    return Completed()


class _Shown:
    """The runs of one task, and their events. None in place of an event says that the sweep has stopped."""

    def __init__(self, requests: Sequence[RunRequest]) -> None:
        first, *rest = requests
        self.name = f"{'replay ' if first.replay else ''}{first.label}" + (f" and {len(rest)} more" if rest else "")
        self.count, self.has_task = len(requests), False
        self.events = SimpleQueue[SweepEvent | None]()


@task(name="train", task_run_name="{runs.name}", cache_policy=NO_CACHE, persist_result=False)
def follow(runs: _Shown) -> State[None]:
    """Log what happens to the runs, and end in the state that they come to."""
    logger, logged_at = get_run_logger(), time.monotonic()
    results: list[RunResult] = []
    while len(results) < runs.count:
        match runs.events.get():
            case None:
                logger.info("%s: cancelled", runs.name)
                return Cancelled(message="The sweep was stopped.")
            case RunWarned(request, text):
                logger.warning("%s: %s", request.label, text)
            case RunAdvanced(request, step, steps) if time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                logger.info("%s: step %d of %d", request.label, step, steps)
            case RunFinished(request, result):
                log = logger.error if result.status in _FAILURES else logger.info
                log("%s (run %s) %s: %s", request.label, request.run_id, result.status, result.detail)
                results.append(result)
    if failures := [it for it in results if it.status in _FAILURES]:
        return Failed(message=failures[0].detail)
    statuses = {it.status for it in results}
    if RunStatus.CANCELLED in statuses:
        return Cancelled()
    return Completed(name="Diverged" if RunStatus.DIVERGED in statuses else "Completed")


def runs_per_task(requests: Sequence[RunRequest]) -> int:
    if len(requests) <= _FEW_RUNS:
        return 1
    shared = min(int(_TASK_SECONDS / longest_estimate(requests)), math.ceil(2 * len(requests) / _FEW_RUNS))
    return max(shared, math.ceil(len(requests) / MOST_TASKS))


class Tasks:
    def __init__(self, runner: ThreadPoolTaskRunner[Any]) -> None:
        self._runner, self._futures = runner, list[Future[Any]]()
        self._unfinished: dict[str, _Shown] = {}
        """By run id."""

    def show(self, event: Event) -> None:
        raise_if_paused()
        match event:
            case Step():
                run_step(event)
            case RunsQueued(requests):
                self._expect(requests)
            case RunAdvanced() | RunWarned() | RunFinished():
                self._pass_on(event)
            case ClusterNews(text):
                get_run_logger().info("%s", text)

    def _expect(self, requests: Sequence[RunRequest]) -> None:
        """Divide these runs among tasks. Each task starts with the first news of one of its runs."""
        size = runs_per_task(requests)
        for start in range(0, len(requests), size):
            shared = requests[start : start + size]
            self._unfinished |= dict.fromkeys((it.run_id for it in shared), _Shown(shared))

    def _pass_on(self, event: RunAdvanced | RunWarned | RunFinished) -> None:
        runs = self._unfinished[event.request.run_id]
        if not runs.has_task:
            runs.has_task = True
            self._futures.append(self._runner.submit(follow, {"runs": runs}).wrapped_future)
        runs.events.put(event)
        if isinstance(event, RunFinished):
            del self._unfinished[event.request.run_id]
            if event.result.status == RunStatus.FAILED and not event.request.replay:
                run_failed(event.request, event.result)

    def close(self) -> None:
        """Cancel the tasks of unfinished runs, and wait for all."""
        for runs in set(self._unfinished.values()):
            runs.events.put(None)
        wait(self._futures)


@contextmanager
def open_tasks() -> Iterator[Tasks]:
    runner = ThreadPoolTaskRunner[Any]()
    with runner, closing(Tasks(runner)) as tasks:
        yield tasks
