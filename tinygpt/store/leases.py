"""Sweeps and `prune` announce themselves in the store, so that neither pulls files from under the other."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tinygpt.store.store import Store
from tinygpt.system.errors import StoreError

FOLDER = "running"
PRUNING = "prune"

_log = logging.getLogger(__name__)
_RENEWAL = 30
_LIFETIME = 300
"""Seconds after which a notice that was not renewed counts as left by a process that died."""


@contextmanager
def lease(store: Store, name: str) -> Iterator[None]:
    key, done = f"{FOLDER}/{name}.{secrets.token_hex(8)}", threading.Event()

    def renew() -> None:
        files = Store(store.url).files  # With a patience of its own.
        while not done.wait(_RENEWAL):
            with suppress(StoreError):
                files.write(key, b"")

    store.files.write(key, b"")
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with suppress(StoreError):
            store.files.delete([key])


def running(store: Store) -> dict[str, str]:
    """The live notices: for each key, a sweep's id or `PRUNING`."""
    notices = store.list_own([FOLDER])
    live = (key for key, entry in notices.items() if time.time() - entry.modified < _LIFETIME)
    return {key: key.partition("/")[2].rpartition(".")[0] for key in live}


def wait_for_pruning(store: Store) -> None:
    if PRUNING in running(store).values():
        _log.warning("waiting for `tinygpt prune` to finish with this store")
        while PRUNING in running(store).values():
            time.sleep(1)
