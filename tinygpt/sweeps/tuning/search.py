"""The course of one search: rounds of trials at the first rung, the better ones at each further rung, and a winner."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygpt.settings.identity import run_id
from tinygpt.store.records import Attempt, Search, Trial
from tinygpt.sweeps.tuning.rungs import trials_per_rung
from tinygpt.sweeps.tuning.samplers import next_trials

Configure = Callable[[Mapping[str, Any], float], str | None]
"""Gives the config_id of a trial's values at a share of the run's length, or None if they do not go together."""


def advance(search: Search, configure: Configure, seed: int = 0) -> Search:
    """The search with its next round, or with its winner. All that it has tried so far must have been scored."""
    trials = list(search.trials)
    if len(trials) < search.budget:
        return with_trials(search, next_trials(search.space, search.sampler, trials, search.budget, seed), configure)
    reached = max(len(trial.attempts) for trial in trials)
    ranked = sorted(
        (number for number, it in enumerate(trials) if len(it.attempts) == reached and it.attempts[-1].config_id),
        key=lambda number: trials[number].attempts[-1].score,
    )
    if reached == len(search.rungs):
        return search.model_copy(update={"chosen": ranked[0]})
    promoted = ranked[: trials_per_rung(search.budget, search.rungs)[reached]]
    # A trial that diverged goes on only if all did. Its group's runs then show that.
    for number in [it for it in promoted if math.isfinite(trials[it].attempts[-1].score)] or promoted[:1]:
        trial = trials[number]
        attempt = _attempt(configure(trial.values, search.rungs[reached]))
        trials[number] = Trial(values=trial.values, attempts=[*trial.attempts, attempt])
    return search.model_copy(update={"trials": trials})


def with_trials(search: Search, proposals: Sequence[Mapping[str, Any]], configure: Configure) -> Search:
    new = [Trial(values=dict(it), attempts=[_attempt(configure(it, search.rungs[0]))]) for it in proposals]
    return search.model_copy(update={"trials": [*search.trials, *new]})


def _attempt(config_id: str | None) -> Attempt:
    return Attempt(config_id=config_id, scores=None if config_id else [])


def with_scores(search: Search, by_run: Mapping[str, float | None]) -> Search:
    """Fill in the scores that are lacking. `by_run` has them by run id."""

    def scored(attempt: Attempt) -> Attempt:
        if attempt.scores is not None or attempt.config_id is None:
            return attempt
        scores = [by_run[run_id(attempt.config_id, seed)] for seed in search.seeds]
        return Attempt(config_id=attempt.config_id, scores=scores)

    trials = [Trial(values=it.values, attempts=list(map(scored, it.attempts))) for it in search.trials]
    return search.model_copy(update={"trials": trials})
