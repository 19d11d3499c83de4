"""Turning a plan's runs into requests for trainers, and starting the trainers ahead of them."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from tinygpt.execution.messages import RunRequest
from tinygpt.execution.pool import pool_for, stop_pool
from tinygpt.execution.trainer import WarmUp
from tinygpt.settings.identity import is_tuning_seed, run_id
from tinygpt.store.records import Configuration, Plan, Search
from tinygpt.sweeps.planning.points import label_of
from tinygpt.sweeps.submission import Submission
from tinygpt.system.store_paths import plan_key
from tinygpt.system.urls import redacted_values


def label(configuration: Configuration, seed: int | None = None, searches: Sequence[Search] = ()) -> str:
    """Such as `prose context=4 learning_rate=0.003 seed=7`. A tuning run has its trial in place of a seed."""
    is_named = configuration.varied.get("arm") and "context" not in configuration.varied
    values = {"context": None if is_named else configuration.settings["context"], **configuration.varied, "seed": seed}
    if seed is not None and is_tuning_seed(seed):
        trials = (
            {"trial": number, "rung": rung if len(search.rungs) > 1 else None, **redacted_values(trial.values)}
            for search in searches
            for number, trial in enumerate(search.trials)
            for rung, attempt in enumerate(trial.attempts)
            if attempt.config_id == configuration.config_id
        )
        values |= {"seed": None, **next(trials, {"trial": "of an earlier search"})}
    return label_of(configuration.corpus, values)


def run_request(
    submission: Submission, configuration: Configuration, seed: int, searches: Sequence[Search] = ()
) -> RunRequest:
    return RunRequest(
        run_id=run_id(configuration.config_id, seed),
        config_id=configuration.config_id,
        label=label(configuration, seed, searches),
        settings=json.dumps(configuration.settings | {"seed": seed}),
        numerics_version=configuration.numerics_version,
        corpus=configuration.corpus,
        corpus_sha256=configuration.corpus_sha256,
        tokens=configuration.tokens,
        sweep=submission.plan.sweep,
        sweep_id=submission.plan.sweep_id,
        store=submission.store.url,
        scratch=None if submission.machines.is_remote else str(submission.corpora.scratch),
        parent=configuration.parent.model_dump() if configuration.parent else None,
    )


def run_requests(submission: Submission, plan: Plan, wanted: Collection[str]) -> list[RunRequest]:
    """Requests for these run ids. Each configuration gets a seed before any gets its next, so early results compare."""
    columns = [
        [
            run_request(submission, each, seed, plan.searches)
            for seed in each.seeds
            if run_id(each.config_id, seed) in wanted
        ]
        for each in plan.configurations
    ]
    return [request for row in zip_longest(*columns) for request in row if request]


def warm_up_trainers(submission: Submission, runs: int) -> None:
    """Start this machine's trainers, so that they import and compile while the sweep does other work."""
    if not submission.machines.is_remote:
        kinds = {
            (it.settings["engine"], it.settings["precision"]): it.settings for it in submission.plan.configurations
        }
        what = WarmUp(submission.store.url, [json.dumps(settings) for settings in kinds.values()])
        pool_for(submission.pool_spec).warm_up(runs, what)


@contextmanager
def early_trainers(submission: Submission) -> Iterator[None]:
    """For a sweep that the store has not seen, start the trainers before anything is written."""
    try:
        if submission.store.read(plan_key(submission.plan.sweep_id)) is None:
            warm_up_trainers(submission, len(submission.plan.run_ids()))
        yield
    finally:
        stop_pool(submission.pool_spec)
