"""Preloaded into the Dask worker of a Slurm job, so that the job saves its runs however it ends."""

import os
import signal
from typing import Any

from tinygpt.execution.pool import stop_all_pools


def dask_setup(worker: Any) -> None:
    worker.http_server.stop()  # Its pages would ask for no key.
    signal.signal(signal.SIGTERM, _leave)


def dask_teardown(_worker: Any = None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It would cut the saving short.
    stop_all_pools()


def _leave(*_: object) -> None:
    """This blocks the worker's event loop. So the scheduler gives the runs to another job only once they are saved."""
    dask_teardown()
    os._exit(0)
