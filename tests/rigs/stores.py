"""Looking into a store as a user would, with plain Polars, filling one without Prefect, and damaging one."""

import json
import math
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import polars as pl

from tinygpt.execution.jobs import Job
from tinygpt.execution.run_queue import RunQueue
from tinygpt.store.plans import read_plan
from tinygpt.store.store import Store
from tinygpt.sweeps.loop import Sweep
from tinygpt.sweeps.preparing import prepare
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.studies.attempt import IdeaSweep, TryOptions

QUICK = {"training.steps": 20, "audit.windows": 8}
TINY = {"training.steps": 3, "training.batch_size": 8, "audit.windows": 2, "evaluation.windows": 8}
HARMS = ("truncate", "alter", "delete")


def table(store, name="runs"):
    return pl.scan_parquet(f"{store}/tables/{name}/*.parquet").collect()


def bits(store):
    """By run id: the weights' hash, the final losses and the curve. Fails if a run has two rows."""
    runs, losses = table(store), table(store, "losses")
    assert runs["run_id"].is_unique().all()
    assert losses.select("run_id", "step", "split").is_unique().all()
    curves = losses.sort("step", "split").partition_by("run_id", as_dict=True)
    return {
        row["run_id"]: (
            json.loads(row["extra"])["weights_sha256"],
            row["training_loss"],
            row["validation_loss"],
            curves[row["run_id"],].rows(),
        )
        for row in runs.iter_rows(named=True)
    }


def handle_request(request, scratch, on_event):
    """A trainer's work on one request, all in the calling thread."""
    upload = Job(request, scratch, on_event).train()
    return upload()


class _QueueHere(RunQueue):
    """Does a trainer's work in this process, one run for each event that is asked for."""

    def __init__(self, pool_spec, stop_after):
        super().__init__(pool_spec)
        self.left, self.runs = stop_after, []

    def _capacity(self):
        return 1

    def _submit(self, request):
        self.runs.append((request, future := Future()))
        return future

    def next_event(self):
        if self.runs and self._events.empty():
            if self.left == 0:
                raise KeyboardInterrupt
            self.left -= 1
            request, future = self.runs.pop(0)
            future.set_result(handle_request(request, Path(request.scratch), lambda event: None))
        return super().next_event()

    def close(self):
        pass


@contextmanager
def sweep_in_process(request, stop_after=None, kind=Sweep):
    """The real loop, with no trainer processes. A run then takes a fiftieth of a second."""
    queue = lambda _, pool_spec: nullcontext(_QueueHere(pool_spec, math.inf if stop_after is None else stop_after))  # noqa: E731
    with (
        mock.patch("tinygpt.execution.pool.Pool.warm_up"),
        mock.patch("tinygpt.sweeps.loop.open_queue", queue),
        kind(request) as sweep,
    ):
        yield sweep


def fill(store, seeds="0-1", name="sweep", *, stop_after=None, **settings):
    """A sweep with the settings of `QUICK`, whose runs may fail. `stop_after` leaves it as `kill -9` would."""
    request = SweepRequest([], {"name": name, "seeds": seeds, "corpora": "builtin:prose"}, QUICK | settings, store, 1)
    with sweep_in_process(request, stop_after) as sweep, suppress(KeyboardInterrupt):
        sweep.work()
    return sweep.state.summary()


def harm(store, part, how, skip=0):
    """Damage a file whose key has this part, and return the key."""
    files = Store(store).files
    key = sorted(key for key in files.list_under([""]) if part in key and not key.startswith("damaged"))[skip]
    [content] = files.read_many([key])
    middle = len(content) // 2
    if how == "delete":
        files.delete([key])
    elif how == "truncate":
        files.write(key, content[:middle])
    else:
        files.write(key, content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    return key


def sweep_here(store, seeds="0-1", name="sweep", *, files=(), night=None, stop_after=None, **settings):
    """A sweep of tiny runs. `stop_after` interrupts it, as Ctrl-C would, once it has trained that many."""
    flags = {"name": name, "seeds": seeds, "corpora": settings.pop("corpora", "builtin:prose")}
    with sweep_in_process(SweepRequest(files, flags, TINY | settings, store, 1, night=night), stop_after) as sweep:
        sweep.work()
    sweep.state.raise_if_runs_failed()
    return sweep.state.summary()


def attempt_in_process(file, store, settings=None, **options):
    request = SweepRequest([file], {}, settings, store, 1)
    return sweep_in_process(request, kind=lambda it: IdeaSweep(it, TryOptions(**options)))


def try_here(file, store, settings=None, **options):
    """What `tinygpt try --json` would print."""
    with attempt_in_process(file, store, settings, **options) as attempt:
        attempt.work()
    return attempt.outcome()


def plan_of(text, folder, store=None, night=None, **overrides):
    """The first round of the sweep file with this text."""
    (folder / "plan.toml").write_text(text)
    with prepare(SweepRequest([folder / "plan.toml"], {}, overrides, store or folder / "none", night=night)) as it:
        return it.plan


def stored_plan(store, summary):
    return read_plan(Store(store), summary.sweep_id)
