"""Leases: the files by which sweeps and `prune` show that they are at work in a store.

They keep `prune` from deleting what a sweep needs. A lease whose holder has died marks tables that may be behind.
"""

import fcntl
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tinygpt.store.backends.files import Entry
from tinygpt.store.store import Store
from tinygpt.system.errors import StoreError
from tinygpt.system.paths import private_folder, try_lock

FOLDER = "running"
PRUNING = "prune"
LIFETIME_SECONDS = 300
"""A lease that has not been renewed for this long was left by a process that died."""

_log = logging.getLogger(__name__)
_RENEWAL_SECONDS = 10
_LOCK_FILE_SECONDS = 7 * 24 * 3600


@dataclass
class Lease:
    key: str
    left_behind: bool = False
    """Set this to keep the file after the block, so that the next sweep finishes the holder's tables."""
    note: Callable[[], bytes] = lambda: b'{"version": 1}'
    """Gives what is written into the file at each renewal."""

    @property
    def holder(self) -> str:
        """A sweep's id, or `PRUNING`."""
        return self.key.partition("/")[2].rpartition(".")[0]

    @property
    def lock_file(self) -> Path:
        """The holder keeps this locked. So on its own machine its end is known at once.

        The file outlasts the lease, which comes back if a server carries out a write that it had left unanswered.
        """
        return private_folder() / f"lease-{self.key.rpartition('.')[2]}"


@contextmanager
def lease(store: Store, holder: str) -> Iterator[Lease]:
    held, done = Lease(f"{FOLDER}/{holder}.{secrets.token_hex(8)}"), threading.Event()
    if holder == PRUNING:
        held.note = bytes  # A full disk still has room for an empty file.

    def renew() -> None:
        files = Store(store.url).files
        files.patience = 0  # The next renewal is the next attempt.
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(StoreError):
                files.write(held.key, held.note())

    with ExitStack() as stack:
        with suppress(OSError):  # The temporary folder is full. The lease then counts as another machine's does.
            fcntl.flock(stack.enter_context(held.lock_file.open("wb")), fcntl.LOCK_EX)
            _delete_old_lock_files()
        store.files.write(held.key, held.note())
        (renewals := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield held
        finally:
            done.set()
            if not held.left_behind:
                renewals.join()  # One that is under way would write the file again.
                with suppress(StoreError):
                    store.files.delete([held.key])


def _delete_old_lock_files() -> None:
    for path in private_folder().glob("lease-*"):
        if time.time() - path.stat().st_mtime > _LOCK_FILE_SECONDS and not _is_locked(path):
            path.unlink()


def leases(store: Store) -> tuple[list[Lease], list[Lease]]:
    """The live leases, and those whose holders have died."""
    live, dead = list[Lease](), list[Lease]()
    for key, entry in store.list_own([FOLDER]).items():
        if not key.endswith(".partial"):
            (live if _is_held(Lease(key), entry) else dead).append(Lease(key))
    return live, dead


def _is_held(found: Lease, entry: Entry) -> bool:
    try:
        return _is_locked(found.lock_file)
    except OSError:  # It was taken on another machine, or by another user.
        return time.time() - entry.modified < LIFETIME_SECONDS


def _is_locked(path: Path) -> bool:
    if (lock := try_lock(path)) is not None:
        os.close(lock)
    return lock is None


def live_holders(store: Store) -> set[str]:
    return {it.holder for it in leases(store)[0]}


def wait_for_pruning(store: Store) -> bool:
    """Returns whether there was a pruning to wait for."""
    if PRUNING not in live_holders(store):
        return False
    _log.warning("waiting for `tinygpt prune` to finish with this store")
    while PRUNING in live_holders(store):
        time.sleep(1)
    return True
