"""The task that trains a run, or several short ones. It only waits: a trainer process does the work."""

import time
from collections.abc import Callable
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed

from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.execution.pool import PoolSpec, pool_for
from tinygpt.sweeps.progress import Progress

watching: dict[str, Progress] = {}
"""By pool: the progress to tell, where the task runs in the sweep's own process."""

_LOG_SECONDS = 15


def _name() -> str:
    first, *rest = task_run.parameters["orders"]
    return f"{'replay ' if first.replay else ''}{first.label}" + (f" and {len(rest)} more" if rest else "")


@task(name="train", task_run_name=_name, cache_policy=NO_CACHE, persist_result=False)
def train_runs(orders: list[RunRequest], needs: PoolSpec) -> State[list[RunResult]]:
    """Safe to repeat: a run that is already in the store is not trained again. The state holds the receipts."""
    logger, pool, receipts = get_run_logger(), pool_for(needs), []
    for order in orders:
        receipt = pool.train(order, _listener(order, watching.get(needs.token)))
        log = logger.error if receipt.status in ("failed", "drifted") else logger.info
        log("%s (run %s) %s: %s", order.label, order.run_id, receipt.status, receipt.detail)
        receipts.append(receipt)
        if receipt.store_failed:
            break
    by_status = {receipt.status: receipt for receipt in receipts}
    if bad := by_status.get("failed") or by_status.get("drifted"):
        return Failed(message=bad.detail, data=receipts)
    if "cancelled" in by_status:
        return Cancelled(data=receipts)
    return Completed(name="Diverged" if "diverged" in by_status else "Completed", data=receipts)


def _listener(order: RunRequest, progress: Progress | None) -> Callable[[dict[str, Any]], None]:
    logged = time.monotonic()

    def listen(event: dict[str, Any]) -> None:
        nonlocal logged
        if event.get("event") == "note":
            get_run_logger().warning("%s: %s", order.label, event["text"])
            if progress and "\n" not in event["text"]:
                progress.note(order, event["text"])
        elif event.get("event") == "progress":
            if progress:
                progress.advance(order, event["step"] / event["steps"])
            if time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                get_run_logger().info("%s: step %d of %d", order.label, event["step"], event["steps"])

    return listen
