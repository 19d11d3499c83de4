"""Handing runs to tasks, on this machine's trainers or on a Dask cluster, and collecting what comes back."""

import math
import queue
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tinygpt.execution.cluster import CONNECT_SECONDS
from tinygpt.execution.messages import RunRequest, RunResult, effort
from tinygpt.execution.pool import PoolSpec, pool_for, stop_pool
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.state import SweepState
from tinygpt.system.errors import TinyGPTError
from tinygpt.tasks.events import run_failed
from tinygpt.tasks.training import train_runs, watching

MOST_TASKS = 1000
"""Beyond this many, a task trains several runs: a SQLite server drops events under many more."""

_DASK_TASK_SECONDS = 4
"""A task on Dask costs a quarter of a second, so runs much shorter than this share one."""
_DESERTED_SECONDS = 300


class Dispatcher:
    """The trainers on this machine, fed by one thread each."""

    def __init__(self, runner: TaskRunner[Any], needs: PoolSpec) -> None:
        self.runner, self.needs = runner, needs

    def size(self) -> int:
        return len(pool_for(self.needs).seats)

    def batch_size(self, orders: Sequence[RunRequest]) -> int:
        return math.ceil(len(orders) / MOST_TASKS)

    def stop(self) -> None:
        stop_pool(self.needs)

    def work(self, orders: Sequence[RunRequest]) -> Iterator[tuple[RunRequest, RunResult] | list[RunRequest]]:
        """Yields each batch as it is sent, each order with its receipt, and an empty batch a few times a second."""
        step = max(1, self.batch_size(orders))
        waiting = deque(list(orders[start : start + step]) for start in range(0, len(orders), step))
        finished = queue.SimpleQueue[tuple[list[RunRequest], PrefectFuture[Any]]]()
        out: dict[str, PrefectFuture[Any]] = {}  # Dask drops a task whose future is not held.
        while waiting or out:
            # One more task waits behind each trainer, but the last ones go to whichever is free first.
            while waiting and len(out) < (size := max(1, self.size())) * (2 if len(waiting) > size else 1):
                yield (batch := waiting.popleft())
                future = out[batch[0].run_id] = self.runner.submit(train_runs, {"orders": batch, "needs": self.needs})
                future.wrapped_future.add_done_callback(lambda _, done=(batch, future): finished.put(done))
            try:
                batch, future = finished.get(timeout=0.25)
            except queue.Empty:
                self.size()
                yield []
                continue
            del out[batch[0].run_id]
            receipts = _receipts(batch, future)
            yield from zip(batch, receipts, strict=False)
            if unreached := batch[len(receipts) :]:
                waiting.appendleft(unreached)


class _Cluster(Dispatcher):
    """Each Dask worker runs the task, and keeps trainers of its own."""

    runner: Any

    def __init__(self, runner: Any, needs: PoolSpec) -> None:
        super().__init__(runner, needs)
        self._threads, self._counted, self._manned = 0, -math.inf, time.monotonic()

    def size(self) -> int:
        if time.monotonic() - self._counted > 5:
            self._counted = time.monotonic()
            try:
                self._threads = sum(self.runner.client.nthreads().values())
            except Exception as error:  # Dask raises whatever its connection did.
                raise TinyGPTError("the Dask scheduler is gone. Start it and submit again.") from error
            self._manned = self._counted if self._threads else self._manned
            if self._counted - self._manned > _DESERTED_SECONDS:
                raise TinyGPTError(f"the Dask cluster had no workers for {_DESERTED_SECONDS} s. Start some.")
        return self._threads

    def batch_size(self, orders: Sequence[RunRequest]) -> int:
        longest = max(map(effort, {order.config_id: order for order in orders}.values()))
        shared = min(int(_DASK_TASK_SECONDS / longest), len(orders) // (8 * max(1, self.size())))
        return max(super().batch_size(orders), shared)

    def stop(self) -> None:
        with suppress(Exception):  # Trainers that cannot be reached leave by themselves once idle.
            self.runner.client.run(stop_pool, self.needs, on_error="ignore", callback_timeout=5)


def _receipts(batch: list[RunRequest], future: PrefectFuture[Any]) -> list[RunResult]:
    try:
        result = future.result(raise_on_failure=False)
    except Exception as error:  # The task itself was lost, as when it killed every Dask worker that it met.
        result = error
    if isinstance(result, list):
        return result
    return [RunResult(order.run_id, "failed", f"its task was lost: {result!r}") for order in batch]


@contextmanager
def open_dispatcher(tally: SweepState) -> Iterator[Dispatcher]:
    """When the block ends, by cancellation too, the trainers are stopped before their tasks are waited for."""
    runner: TaskRunner[Any]
    if address := tally.submission.request.dask:
        from prefect_dask.task_runners import DaskTaskRunner

        runner = DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS})
    else:
        runner = ThreadPoolTaskRunner(max_workers=len(pool_for(tally.needs).seats))
    with runner:
        crew = (_Cluster if address else Dispatcher)(runner, tally.needs)
        try:
            yield crew
        finally:
            crew.stop()


def train_missing(tally: SweepState, crew: Dispatcher, progress: Progress) -> None:
    """Train every planned run that the store lacks."""
    if not (orders := tally.orders()):
        return
    progress.expect(orders, stored=len(tally.ledger.entries) - len(tally.ledger.missing()))
    watching[crew.needs.token] = progress
    try:
        for news in crew.work(orders):
            if isinstance(news, list):
                tally.sent(news)
            else:
                progress.finish(*news)
                if news[1].status == "failed":
                    run_failed(*news)
                tally.receive(*news)
            tally.keep_current()
            progress.show()
    finally:
        del watching[crew.needs.token]
        progress.close()
