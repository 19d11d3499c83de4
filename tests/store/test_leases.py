import errno
import os
import threading
import time
from unittest import mock

from tinygpt.store.leases import PRUNING, lease, leases, live_holders
from tinygpt.store.store import Store
from tinygpt.store.tables.refresh import finish_interrupted_work


def test_a_write_that_the_server_carries_out_late_does_not_revive_a_lease(store):
    with lease(opened := Store(store), PRUNING) as held:
        assert live_holders(opened) == {PRUNING}
    opened.files.write(held.key, held.note())

    assert not live_holders(opened)
    finish_interrupted_work(opened)
    assert leases(opened) == ([], [])


def test_a_renewal_that_is_under_way_ends_before_the_lease_is_deleted(tmp_path):
    renewers, is_renewing = [], threading.Event()

    def slow_note():
        renewers.append(threading.current_thread())
        is_renewing.set()
        time.sleep(0.2)
        return b""

    with mock.patch("tinygpt.store.leases._RENEWAL_SECONDS", 0.01), lease(store := Store(tmp_path), PRUNING) as held:
        held.note = slow_note
        assert is_renewing.wait(60)
    renewers[0].join(60)
    assert leases(store) == ([], [])


def test_only_lock_files_that_are_old_and_no_longer_held_are_deleted(tmp_path):
    with lease(store := Store(tmp_path), "old") as old, lease(store, "recent") as recent:
        for path in (old.lock_file, tmp_path / old.key):  # As after a long suspension.
            os.utime(path, (0, 0))
        with lease(store, PRUNING):
            assert live_holders(store) == {"old", "recent", PRUNING}
    with lease(store, PRUNING):
        assert recent.lock_file.exists() and not old.lock_file.exists()


def test_a_full_temporary_folder_does_not_cost_the_lease(tmp_path):
    with mock.patch("tinygpt.store.leases.private_folder", side_effect=OSError(errno.ENOSPC, "full")):
        with lease(store := Store(tmp_path), PRUNING):
            assert live_holders(store) == {PRUNING}
        assert not live_holders(store)
