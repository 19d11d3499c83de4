"""The task that trains a run, or several short ones. It only waits: a trainer process does the work."""

import time

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed

from tinygpt.execution.messages import Listener, RunAdvanced, RunRequest, RunResult, RunWarned, SweepEvent
from tinygpt.execution.pool import PoolSpec, pool_for
from tinygpt.outcomes import RunStatus

_LOG_SECONDS = 15


def _name() -> str:
    first, *rest = task_run.parameters["requests"]
    return f"{'replay ' if first.replay else ''}{first.label}" + (f" and {len(rest)} more" if rest else "")


@task(name="train", task_run_name=_name, cache_policy=NO_CACHE, persist_result=False)
def train_runs(requests: list[RunRequest], pool_spec: PoolSpec, listener: Listener | None) -> State[list[RunResult]]:
    """Train each run, and return a state that holds the results. `listener` is told of their progress.

    It is safe to repeat, because a run that is already in the store is not trained again.
    """
    logger, pool, results = get_run_logger(), pool_for(pool_spec), []
    for request in requests:
        result = pool.train(request, _with_logging(listener))
        log = logger.error if result.status in (RunStatus.FAILED, RunStatus.DRIFTED) else logger.info
        log("%s (run %s) %s: %s", request.label, request.run_id, result.status, result.detail)
        results.append(result)
        if result.store_failed:  # The sweep decides whether the rest are worth trying.
            break
    by_status = {result.status: result for result in results}
    if bad := by_status.get(RunStatus.FAILED) or by_status.get(RunStatus.DRIFTED):
        return Failed(message=bad.detail, data=results)
    if RunStatus.CANCELLED in by_status:
        return Cancelled(data=results)
    return Completed(name="Diverged" if RunStatus.DIVERGED in by_status else "Completed", data=results)


def _with_logging(listener: Listener | None) -> Listener:
    logged_at = time.monotonic()

    def listen(event: SweepEvent) -> None:
        nonlocal logged_at
        match event:
            case RunWarned(request, text):
                get_run_logger().warning("%s: %s", request.label, text)
            case RunAdvanced(request, step, steps) if time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                get_run_logger().info("%s: step %d of %d", request.label, step, steps)
        if listener:
            listener(event)

    return listen
