"""Flows that bring their own server when none is configured, and that fail with a message instead of a traceback."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Failed

from tinygpt.prefect_server.connection import some_server
from tinygpt.system.errors import TinyGPTError

P = ParamSpec("P")
R = TypeVar("R")

_FLUSH_SECONDS = 4


@contextmanager
def server_for_flows() -> Iterator[None]:
    """A temporary server is kept until it has recorded the block's tasks and logs."""
    with some_server() as temporary:
        try:
            yield
        finally:
            if flush() and temporary:
                _await_records()


def flush() -> bool:
    """Send the events and logs that are queued; False if the server does not take them in time."""

    def drain() -> None:
        EventsWorker.drain_all(at_exit=False)
        APILogWorker.drain_all(at_exit=False)

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    thread.join(_FLUSH_SECONDS)
    return not thread.is_alive()


def _await_records() -> None:
    """The server records tasks in batches, once a second."""
    time.sleep(1.2)


class _ServedFlow(Flow[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with server_for_flows():
            return super().__call__(*args, **kwargs)


def served_flow(function: Callable[P, R]) -> Flow[P, R]:
    """Parameters are not coerced by Prefect: the sweep checks them itself, with the command's own messages."""

    @wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except TinyGPTError as error:
            return Failed(message=str(error), data=error)

    return _ServedFlow(explained, name=function.__name__, validate_parameters=False, persist_result=False)
