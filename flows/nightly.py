"""Each night: fresh seeds, a check that an old run's bits still come out, and the verdicts of all nights so far."""

from dataclasses import asdict
from importlib.resources import files
from typing import Any

from prefect import State
from prefect.states import Completed

from tinygpt.analysis.comparison import select_and_compare
from tinygpt.flows.sweep import publish, train_and_compare
from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import served_flow
from tinygpt.sweeps.nights import parse_night
from tinygpt.sweeps.planning import prepare
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.request import Request
from tinygpt.sweeps.state import open_tally
from tinygpt.tasks.calendar import is_superseded, scheduled_night
from tinygpt.tasks.dispatch import open_dispatcher
from tinygpt.tasks.gathering import Findings
from tinygpt.tasks.watching import announce_changes, describe_replay, refuse_drift, replay_one


@served_flow
def nightly(
    sweep_file: form.SweepFile = None,
    night: form.Night = None,
    store: form.StoreLocation = None,
    workers: form.Workers = None,
    dask: form.Dask = None,
) -> dict[str, Any] | State[None]:
    """Train a sweep file's runs with this night's seeds, and pool them with the earlier nights. With no file, a small
    sweep of the built-in corpora."""
    if not night and is_superseded():
        return Completed(name="Skipped", message="A later night is already due, and only that one catches up.")
    path = sweep_file or str(files("tinygpt.deployments") / "sweeps" / "nightly.toml")
    request = Request([path], {}, None, store, workers, dask, parse_night(night) if night else scheduled_night())

    with prepare(request) as submission, open_tally(submission) as tally:
        with open_dispatcher(tally) as crew:
            train_and_compare(tally, crew, Progress())
            replay = replay_one(tally, crew)
        pooled = Findings(*select_and_compare(tally.store, tally.plan.sweep))
        announce_changes(tally, pooled)
        publish(tally, pooled, [describe_replay(replay)])
    refuse_drift(replay)
    tally.refuse_failures()
    return asdict(tally.summary())
