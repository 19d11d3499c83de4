"""The strategy that tunes every group side by side, and then gives each winner the sweep's seeds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tinygpt.analysis.grouping.metrics import is_maximized, metric_name
from tinygpt.analysis.grouping.texts import default_metric
from tinygpt.analysis.verdicts.comparison import DecisionRule
from tinygpt.settings.identity import TUNING_SEEDS, digest, experiment_id, run_id
from tinygpt.settings.run import Settings
from tinygpt.store.plans import read_plans, sweep_id_of
from tinygpt.store.records import Attempt, Configuration, Plan, Search, Trial
from tinygpt.store.store import Store
from tinygpt.sweeps.planning.configurations import Configurer
from tinygpt.sweeps.planning.points import Point, group_of, label_of
from tinygpt.sweeps.planning.rungs import shortened, trials_per_rung
from tinygpt.sweeps.spec.tune_table import MOST_TRIALS, TuneOptions
from tinygpt.sweeps.strategies.interface import RoundResults, Strategy
from tinygpt.sweeps.strategies.samplers import grid_of, next_trials, size_of, smallest_grid
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.store_paths import slug_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TunedGroup:
    point: Point
    search: Search
    """With no trial yet."""


def tuned_group(point: Point, options: TuneOptions, rule: DecisionRule, configurer: Configurer) -> TunedGroup:
    filled = options.for_space(size_of(point.space))
    space, sampler, budget = point.space, options.sampler, filled.trials or 0
    if sampler == "grid" and budget < (least := smallest_grid(space)):
        if options.trials or least > MOST_TRIALS:
            raise InputError(
                f"the grid to tune has {least:,} points, and tune.trials is {budget}. Use another sampler, or raise it."
            )
        budget = least
    if sampler == "grid" or size_of(space) <= budget:  # In a small space, every trial is made once.
        sampler, budget = "grid", len(grid_of(space, budget))
    search = Search(
        search_id="",
        group=label_of(point.corpus, point.varied),
        corpus=point.corpus,
        varied=point.varied,
        space=space,
        sampler=sampler,
        metric=metric_name(rule.metric) or default_metric(space),
        maximize=is_maximized(rule.metric, rule.maximize),
        rungs=list(filled.rungs),
        seeds=list(TUNING_SEEDS[: options.seeds_per_trial]),
        budget=budget,
    )
    is_scorable = (configurer.checked_dataset(point, it).stretch_tokens for it in point.examples)
    if search.metric == "bits_per_byte" and not all(is_scorable):
        raise InputError(
            f"the trials of {search.group} would be scored by bits_per_byte, which their tokenizer cannot give. "
            'Choose another tokenizer, or set metric = "validation_loss".'
        )
    [example] = configurer.configurations(point, point.settings, search.seeds[:1])
    experiment = experiment_id(configurer.identified(point, point.settings), example.corpus_sha256)
    searched = [experiment, example.parent and example.parent.fingerprint]
    method = search.model_dump(mode="json", include={"space", "metric", "rungs", "seeds"})
    method |= {"maximize": True} if search.maximize else {}
    search_id = digest([searched, method, sampler, budget if sampler == "grid" else None])
    return TunedGroup(point, search.model_copy(update={"search_id": search_id}))


@dataclass(frozen=True)
class Tuning:
    groups: Sequence[TunedGroup]
    """In the order of a plan's `searches`."""
    configurer: Configurer
    then: Strategy | None
    """What goes on once the winners have trained."""

    def begin(self, plan: Plan, earlier: Sequence[Plan]) -> Plan:
        """The plan with each search's first round.

        Trials that `earlier` plans have made are taken from there, since another version of Optuna may propose
        others. A night takes a finished search whole, and plans only its winner.
        """
        searches, added, problems = [], list[Configuration](), Problems()
        for group in self.groups:
            search, configure = group.search, partial(self._trial, group, added)
            same = [it for other in earlier for it in other.searches if it.search_id == search.search_id]
            finished = [it for it in same if it.chosen is not None and it.budget == search.budget]
            if plan.night and finished:
                search = search.model_copy(update={"trials": finished[0].trials, "chosen": finished[0].chosen})
            elif made := max((it.trials for it in same), key=len, default=[]):
                search = with_trials(search, [trial.values for trial in made[: search.budget]], configure)
            else:
                search = advance(search, configure)
            if not any(trial.attempts[0].config_id for trial in search.trials):
                with problems.gather(f"no first trial of {search.group} is valid: "):
                    self._settings(group, search.trials[0].values, 1)
            searches.append(search)
        problems.check()
        return self._with_winners(plan.including(added).model_copy(update={"searches": searches}))

    def next_round(self, plan: Plan, results: RoundResults) -> Plan | None:
        if all(search.chosen is not None for search in plan.searches):
            return self.then.next_round(plan, results) if self.then else None
        searches, added = [], list[Configuration]()
        for group, search in zip(self.groups, plan.searches, strict=True):
            if search.chosen is None:
                search = with_scores(search, results.metric_by_run(search.metric, _runs_of(search)))
                search = advance(search, partial(self._trial, group, added))
            searches.append(search)
        return self._with_winners(plan.including(added).model_copy(update={"searches": searches}))

    def _settings(self, group: TunedGroup, values: Mapping[str, Any], share: float) -> Settings:
        settings = group.point.settings_with(values)
        dataset = self.configurer.checked_dataset(group.point, settings)
        return shortened(settings, share, dataset.training_tokens, dataset.tokenizer.vocabulary)

    def _trial(
        self, group: TunedGroup, added: list[Configuration], values: Mapping[str, Any], share: float
    ) -> str | None:
        """Add a trial's configuration to `added`, and return its id."""
        try:
            settings = self._settings(group, values, share)
        except InputError as error:
            _log.warning("a trial of %s counts as bad without being trained: %s", group.search.group, error)
            return None
        added += self.configurer.configurations(group.point, settings, group.search.seeds)
        return added[-1].config_id

    def _with_winners(self, plan: Plan) -> Plan:
        """Once every search has ended, add the runs that judge."""
        if any(search.chosen is None for search in plan.searches):
            return plan
        for group, search in zip(self.groups, plan.searches, strict=True):
            settings = self._settings(group, search.trials[search.chosen or 0].values, 1)
            winners = self.configurer.configurations(group.point, settings, group.point.seeds)
            judged = {it.config_id: it for it in plan.configurations if not it.only_tunes}
            if (same := judged.get(winners[0].config_id)) and same.varied != winners[0].varied:
                other = label_of(same.corpus, same.varied)
                _log.warning(
                    "once tuned, %s has the same settings as %s, so the two are one group", search.group, other
                )
            plan = plan.including(winners)
        return plan


def begin_tuning(
    plan: Plan,
    points: Sequence[Point],
    options: TuneOptions,
    configurer: Configurer,
    store: Store,
    then: Strategy | None,
) -> tuple[Tuning, Plan]:
    """The strategy, and a plan in which the tuned points have their first trials in place of their own runs."""
    problems, groups, rule = Problems(), [], DecisionRule.of(plan.rule)
    for point in (point for point in points if point.space):
        with problems.gather():
            groups.append(tuned_group(point, options, rule, configurer))
    problems.check()
    rates = {group_of(it): it.main_rate for it in plan.configurations}
    with_a_rate = [it for it in points if any(key.endswith("learning_rate") for key in it.space)]
    for point in with_a_rate:
        if (rate := rates[group_of(point)]) not in (*point.space, *point.varied):
            name = label_of(point.corpus, point.varied)
            _log.warning("most weights of %s train at %s, which is not searched. Add it to tune.space.", name, rate)
            break
    searches = [[group.search.search_id, group.search.budget] for group in groups]
    sweep_id = sweep_id_of(plan.sweep, plan.night, {"rule": plan.rule, "searches": searches}, plan.configurations)
    tuned = {group_of(group.point) for group in groups}
    untuned = [it for it in plan.configurations if group_of(it) not in tuned]
    tuning = Tuning(groups, configurer, then)
    earlier = read_plans(store, [slug_of(sweep_id)]) if store.check() else []
    return tuning, tuning.begin(plan.model_copy(update={"sweep_id": sweep_id, "configurations": untuned}), earlier)


Configure = Callable[[Mapping[str, Any], float], str | None]
"""Gives the config_id of a trial's values at a share of the run's length, or None if they do not go together."""


def advance(search: Search, configure: Configure, seed: int = 0) -> Search:
    """The search with its next round, or with its winner. All that it has tried so far must have been scored."""
    trials = list(search.trials)
    if len(trials) < search.budget:
        proposals = next_trials(search.space, search.sampler, trials, search.budget, seed, maximize=search.maximize)
        return with_trials(search, proposals, configure)
    reached = max(len(trial.attempts) for trial in trials)
    ranked = sorted(
        (number for number, it in enumerate(trials) if len(it.attempts) == reached and it.attempts[-1].config_id),
        key=lambda number: trials[number].attempts[-1].cost(search.maximize),
    )
    if reached == len(search.rungs):
        return search.model_copy(update={"chosen": ranked[0]})
    promoted = ranked[: trials_per_rung(search.budget, search.rungs)[reached]]
    # A trial that diverged goes on only if all did. Its group's runs then show that.
    for number in [it for it in promoted if trials[it].attempts[-1].score is not None] or promoted[:1]:
        trial = trials[number]
        attempt = _attempt(configure(trial.values, search.rungs[reached]))
        trials[number] = Trial(values=trial.values, attempts=[*trial.attempts, attempt])
    return search.model_copy(update={"trials": trials})


def with_trials(search: Search, proposals: Sequence[Mapping[str, Any]], configure: Configure) -> Search:
    new = [Trial(values=dict(it), attempts=[_attempt(configure(it, search.rungs[0]))]) for it in proposals]
    return search.model_copy(update={"trials": [*search.trials, *new]})


def _runs_of(search: Search) -> list[str]:
    configs = [it.config_id for trial in search.trials for it in trial.attempts if it.config_id]
    return [run_id(name, seed) for name in configs for seed in search.seeds]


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
