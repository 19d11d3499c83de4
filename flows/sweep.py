"""The main job: train what the store lacks of a grid of runs, gather the tables, and compare."""

from dataclasses import asdict
from typing import Any

from tinygpt.analysis.comparison import select_and_compare
from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import served_flow
from tinygpt.sweeps.planning import prepare
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.request import Request
from tinygpt.sweeps.state import SweepState, open_tally
from tinygpt.sweeps.until_decided import next_round
from tinygpt.tasks.dispatch import Dispatcher, open_dispatcher, train_missing
from tinygpt.tasks.gathering import Findings, gather_tables, write_report
from tinygpt.tasks.publishing import progress_artifact, publish_results
from tinygpt.tasks.staging import stage_corpora


@served_flow
def sweep(
    sweep_file: form.SweepFile = None,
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
) -> dict[str, Any]:
    """Train every seed on every corpus at every context, and compare. An empty field inherits from the file, then from
    the recipe. Runs that the store already has are reused."""
    flags = {"name": name, "recipe": recipe, "seeds": seeds, "corpora": corpora, "contexts": contexts}
    files = [sweep_file] if sweep_file else []
    return carry_out(Request(files, flags | {"training.steps": steps}, overrides, store, workers, dask))


def carry_out(request: Request) -> dict[str, Any]:
    with prepare(request) as submission, open_tally(submission) as tally:
        with open_dispatcher(tally) as crew:
            findings = train_and_compare(tally, crew, Progress())
        publish(tally, findings)
    tally.refuse_failures()
    return asdict(tally.summary())


def train_and_compare(tally: SweepState, crew: Dispatcher, progress: Progress) -> Findings:
    """One round, or under a rule as many as it takes."""
    submission, rule = tally.submission, tally.submission.request.rule
    stage_corpora(submission)
    with progress_artifact(progress):
        while True:
            train_missing(tally, crew, progress)
            gather_tables(tally)
            selection, comparison = select_and_compare(tally.store, tally.plan.sweep_id)
            plan = rule and next_round(tally.plan, rule, comparison.undecided, submission.excluded_seeds)
            if not plan or tally.summary().failed:
                return Findings(selection, comparison)
            tally.extend(plan)


def publish(tally: SweepState, findings: Findings, remarks: list[str] | None = None) -> None:
    report = write_report(findings, tally.store, tally.plan.sweep_id)
    publish_results(findings, tally.store.url, report, remarks)
