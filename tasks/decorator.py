"""The decorator of the tasks that run in the flow's own thread."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Failed

from tinygpt.system.errors import TinyGPTError

P = ParamSpec("P")
R = TypeVar("R")


def flow_task(run_name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a task that the UI shows as `run_name`. Nothing is cached, since the store already knows what is done.

    An expected error fails the task with its message and no traceback, and is then raised in the flow.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @task(task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False)
        @wraps(function)
        def explained(*args: P.args, **kwargs: P.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except TinyGPTError as error:
                return Failed(message=str(error), data=error)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return cast(R, cast(Any, explained)(*args, **kwargs, return_state=True).result())

        return call

    return decorate
