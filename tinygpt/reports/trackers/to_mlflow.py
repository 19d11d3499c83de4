"""Sending runs to an MLflow tracking server: an experiment for each sweep, with a run for each of tinygpt's."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tinygpt.outcomes import RunStatus
from tinygpt.reports.trackers.tracked_runs import TrackedRun
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.urls import redacted

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_RUN_ID = "tinygpt.run_id"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # MLflow would wait minutes for a server that is not there.
}


def add_runs(sweep: str, runs: Sequence[TrackedRun], output: str) -> int:
    if not re.match(r"\w+(\+\w+)?://|databricks$", output):
        raise InputError("for MLflow, --output is a tracking URI, such as http://127.0.0.1:5000.")
    os.environ.update(_DEFAULTS | os.environ)
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        client = MlflowClient(output)
        found = client.get_experiment_by_name(sweep)
        experiment = found.experiment_id if found else client.create_experiment(sweep)
        present = set()
        for theirs in [it for it in _runs_of(client, experiment) if _RUN_ID in it.data.tags]:
            if theirs.info.end_time:
                present.add(theirs.data.tags[_RUN_ID])
            else:  # An earlier attempt was cut short in the middle of it.
                client.delete_run(theirs.info.run_id)
        missing = [run for run in runs if run.run_id not in present]
        for run in missing:
            _add(client, experiment, run)
    except MlflowException as error:
        reason = "it does not answer" if "Max retries exceeded" in str(error) else str(error).strip()[:300]
        raise TinyGPTError(f"cannot send runs to {redacted(output)}: {reason}. Repeating this is safe.") from None
    return len(missing)


def _runs_of(client: "MlflowClient", experiment: str) -> Iterator["Run"]:
    yield from (page := client.search_runs([experiment]))
    while page.token:
        yield from (page := client.search_runs([experiment], page_token=page.token))


def _add(client: "MlflowClient", experiment: str, run: TrackedRun) -> None:
    from mlflow.entities import Metric, Param

    start, end = (int(1000 * moment.timestamp()) for moment in (run.started_at, run.finished_at))
    theirs = client.create_run(experiment, start, {_RUN_ID: run.run_id, "tinygpt.status": run.status}, run.label[:250])
    metrics = [Metric(name, value, end, step) for name, step, value in run.scalars]
    settings = [Param(re.sub(r"[^\w.\- ]", "_", key), str(value)) for key, value in run.settings.items()]
    client.log_batch(theirs.info.run_id, metrics, settings)
    client.set_terminated(theirs.info.run_id, "FINISHED" if run.status == RunStatus.COMPLETED else "FAILED", end)
