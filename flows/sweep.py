"""The main job: train the runs of a grid that the store lacks, gather the tables, and compare."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import tinygpt_flow
from tinygpt.sweeps.loop import Sweep
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.tasks.publishing import progress_artifact, publish
from tinygpt.tasks.showing import open_tasks, run_step


@tinygpt_flow
def sweep(
    sweep_file: form.SweepFiles = None,
    name: form.Name = None,
    recipe: form.Recipe = None,
    seeds: form.Seeds = None,
    corpora: form.Corpora = None,
    contexts: form.Contexts = None,
    steps: form.Steps = None,
    overrides: form.Overrides = None,
    store: form.StoreLocation = None,
    workers: form.Workers = None,
    dask: form.Dask = None,
    until_decided: form.UntilDecided = None,
    max_seeds: form.MaxSeeds = None,
    baseline: form.Baseline = None,
    metric: form.Metric = None,
    margin: form.Margin = None,
    validation: form.Validation = None,
    start_from: form.StartFrom = None,
    where: form.Where = None,
    trust_code: form.TrustCode = None,
    maximize: form.Maximize = None,
    slurm: form.Slurm = None,
) -> dict[str, Any]:
    """Train every seed on every corpus at every context, and compare. An empty field inherits from the file, then from
    the recipe. Runs that the store already has are reused."""
    files = sweep_file if isinstance(sweep_file, list | tuple) else [sweep_file] if sweep_file else []
    flags = {
        "name": name,
        "recipe": recipe,
        "seeds": seeds,
        "corpora": corpora,
        "contexts": contexts,
        "training.steps": steps,
        "until_decided": until_decided,
        "max_seeds": max_seeds,
        "baseline": baseline,
        "metric": metric,
        "margin": margin,
        "maximize": maximize,
        "validation": validation,
        "start_from": start_from,
        "where": where,
        "trust_code": trust_code or None,
    }
    return run_sweep(Sweep(SweepRequest(files, flags, overrides, store, workers, dask, slurm=slurm)))


def run_sweep(sweep: Sweep, on_results: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Returns the sweep's `outcome`."""
    with sweep:
        # Check everything, record the plan, and find out which runs the store lacks.
        run_step(sweep.planning)
        # Each round stages the corpora, trains those runs, gathers the tables and compares the groups.
        # Tuning and `until_decided` then add another, until they have their answer.
        with open_tasks() as tasks, progress_artifact(sweep.state), closing(sweep.queue):
            for event in sweep.rounds():
                tasks.show(event)
        on_results()
        # Write the report, and put the verdicts on the flow run's page.
        publish(sweep.selection, sweep.comparison, sweep.state.store, sweep.report_key)
    sweep.state.raise_if_runs_failed()
    return sweep.outcome()
