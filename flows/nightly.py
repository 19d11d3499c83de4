"""Each night: train fresh seeds, check that a stored run can be reproduced, and compare all nights so far."""

from contextlib import closing
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from prefect import State
from prefect.states import Completed

from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import tinygpt_flow
from tinygpt.sweeps.loop import Step, Sweep
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.spec.seeds import parse_night
from tinygpt.tasks.night_checks import (
    announce_changes,
    describe_night,
    describe_replay,
    raise_if_drifted,
    replay_stored_run,
)
from tinygpt.tasks.night_schedule import is_superseded, scheduled_night
from tinygpt.tasks.publishing import progress_artifact, publish
from tinygpt.tasks.showing import open_tasks, run_step


@tinygpt_flow
def nightly(
    sweep_file: form.SweepFile = None,
    night: form.Night = None,
    store: form.StoreLocation = None,
    workers: form.Workers = None,
    dask: form.Dask = None,
    slurm: form.Slurm = None,
) -> dict[str, Any] | State[None]:
    """Train a sweep file's runs with this night's seeds, and pool them with the earlier nights. With no file, a small
    sweep of the built-in corpora."""
    if not night and is_superseded():
        return Completed(name="Skipped", message="A later night is already due, and only that one catches up.")
    path = sweep_file or str(files("tinygpt.deployments") / "sweeps" / "nightly.toml")
    date = parse_night(night) if night else scheduled_night()
    request = SweepRequest([path], {}, None, store, workers, dask, date, slurm)

    with Sweep(request) as sweep:
        run_step(sweep.planning)
        with open_tasks() as tasks, progress_artifact(sweep.state), closing(sweep.queue):
            for event in sweep.rounds():
                tasks.show(event)
            replay = replay_stored_run(sweep, tasks)
        run_step(Step("announce changes", lambda: announce_changes(sweep.state, sweep.comparison)))
        remarks = [describe_night(sweep), describe_replay(replay)]
        publish(sweep.selection, sweep.comparison, sweep.state.store, sweep.report_key, remarks)
    raise_if_drifted(replay)
    sweep.state.raise_if_runs_failed()
    return asdict(sweep.state.summary())
