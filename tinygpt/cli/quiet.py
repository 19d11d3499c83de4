"""Keeping Prefect's logs and warnings out of a command's output."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_prefect() -> Iterator[None]:
    """Silence Prefect and Dask on the console.

    Enter it before Prefect is imported. Logs still reach the server, and so the UI.
    """
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    logging.getLogger("distributed.client").addFilter(lambda _: False)  # Dask gives this one a level of its own.
    logging.raiseExceptions = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(prefect|distributed)\b")
        yield
