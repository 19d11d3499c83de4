"""When resume states are saved, on a simulated clock, and that a large one is saved while training goes on."""

import threading
from types import SimpleNamespace

import pytest

from tinygpt.system.errors import StoreError
from tinygpt.training import saving
from tinygpt.training.loop import Stopped, run
from tinygpt.training.saving import StateSaver


def saves(monkeypatch, *, cost, size, interval=30.0, length=10_000):
    """The times at which saves that take `cost` seconds each came to an end."""
    now, ended = [0.0], []
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def write(_):
        now[0] += cost
        ended.append(now[0])

    saver = StateSaver(write, interval, size)
    while now[0] < length:
        now[0] += 1
        if saver.is_due():
            saver.save(lambda: bytes)
            saver.wait()
    saver.close()
    return ended


@pytest.mark.parametrize(("cost", "size"), [(0.01, 10**5), (0.5, 5 * 10**7), (3, 3 * 10**8), (20, 2 * 10**9)])
def test_saving_stays_under_two_percent_whenever_the_run_ends(monkeypatch, cost, size):
    ended = saves(monkeypatch, cost=cost, size=size)
    assert len(ended) >= 8
    assert max(count * cost / time for count, time in enumerate(ended, 1)) < 0.02


def test_a_slow_store_stretches_the_interval_and_a_quick_one_keeps_it(monkeypatch):
    assert saves(monkeypatch, cost=10, size=1, length=1300) == [40, 650, 1260]
    assert saves(monkeypatch, cost=0.25, size=3 * 10**8, interval=2, length=5) == [2.25, 4.5]


@pytest.fixture
def large(job, monkeypatch):
    monkeypatch.setattr(saving, "LARGE_BYTES", 0)
    return job("speedrun", "checkpoint.save_seconds=1e-9")


def test_training_goes_on_while_a_large_state_is_written(large):
    trained, states = threading.Event(), []

    def write(state):
        assert trained.wait(60)
        states.append(state)

    whole = run(*large, save_state=write, on_event=lambda event: event["step"] == 12 and trained.set())
    resumed = run(*large, resume=states[0])
    assert (resumed.extra["weights_sha256"], resumed.curve) == (whole.extra["weights_sha256"], whole.curve)


def test_a_run_stops_only_once_its_state_is_written_and_reports_a_failed_write(large):
    states = []
    with pytest.raises(Stopped):
        run(*large, save_state=states.append, should_stop=lambda: True)
    assert len(states) == 1

    def fail(_):
        raise StoreError("the disk is full")

    with pytest.raises(StoreError, match="the disk is full"):
        run(*large, save_state=fail, should_stop=lambda: True)
