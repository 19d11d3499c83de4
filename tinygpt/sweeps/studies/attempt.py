"""One `tinygpt try`: a sweep of the idea and the champion, which ends by adding its decision to the study's record.

The record is written twice at most: when the idea earns a test, and when it is decided. An idea gets its number only
then, so one that is refused or interrupted leaves no gap, and its runs wait in the store for the next try.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from statistics import fmean
from typing import Any

from tinygpt.analysis.grouping.metrics import is_accuracy, metric_name
from tinygpt.analysis.grouping.texts import default_metric
from tinygpt.analysis.verdicts.comparison import DecisionRule
from tinygpt.analysis.verdicts.series import (
    DEFAULT_MAX_SEEDS,
    FIRST_TEST_ROUND,
    MOST_SEEDS,
    difference_of,
    level_of,
    means_of,
)
from tinygpt.analysis.verdicts.standings import interval_columns
from tinygpt.reports.text.ideas import decision_passage
from tinygpt.settings.identity import digest
from tinygpt.settings.run import Settings
from tinygpt.store.records import Configuration
from tinygpt.store.studies import Entrant, Idea, Study, Test
from tinygpt.store.tables.ideas import idea_json, write_ideas
from tinygpt.store.tables.schemas import run_size
from tinygpt.sweeps.loop import Event, Step, Sweep
from tinygpt.sweeps.planning.points import Point, group_of
from tinygpt.sweeps.preparing import Draft, submission_of
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.strategies.ideas import Challenge, Side, paired, scores
from tinygpt.sweeps.strategies.interface import RoundResults
from tinygpt.sweeps.studies import sides
from tinygpt.sweeps.studies.versions import diff_of, version_of
from tinygpt.sweeps.submission import Submission
from tinygpt.system.errors import InputError, RunsFailed, is_rejection
from tinygpt.system.urls import without_secrets

_log = logging.getLogger(__name__)
_LONGEST_NOTE = 2000


@dataclass(frozen=True)
class TryOptions:
    note: str | None = None
    max_seeds: int | None = None
    own_length: bool | None = None
    trust_code: bool | None = None


class IdeaSweep(Sweep):
    compares_each_round = False
    own_rule_keys = ("until_decided", "max_seeds", "baseline")
    study: Study
    champion: Idea | None
    """As it was when this try began."""
    idea: Idea | None = None
    """What the record has of this idea, once it is decided."""

    def __init__(self, request: SweepRequest, options: TryOptions, progress: Progress | None = None) -> None:
        if len(str(options.note)) > _LONGEST_NOTE:
            raise InputError(f"--note has over {_LONGEST_NOTE:,} characters. Shorten it.")
        if len(request.files) != 1 or not str(request.files[0] or "").strip():
            raise InputError("an idea is judged from one sweep file. Name it, or write one with `tinygpt new`.")
        if (path := request.paths()[0]).is_dir():
            request = replace(request, files=[path / "sweep.toml"])
        super().__init__(request, progress)
        self.options = options

    def _submission(self, draft: Draft) -> Submission:
        _check_is_one_idea(draft.points)
        max_seeds, rule = _max_seeds(self.options, draft), draft.rule or DecisionRule()
        self.study, self._version = Study(draft.store, draft.spec.name), version_of(draft.layers)
        self.champion = self.study.champion
        self._asked_metric = metric_name(rule.metric)
        maximize = is_accuracy(rule.metric) if rule.maximize is None else rule.maximize
        self._ideas, rivals, untuned, metric = self._sides(draft, maximize)
        example = partial(sides.example, draft.configurer)

        def side(points: Sequence[Point]) -> Side:
            return Side(list(map(group_of, points)), [example(it).config_id for it in points])

        spaces = [{key: repr(entry) for key, entry in it.space.items()} for it in self._ideas]
        tune = draft.spec.tune.model_dump(mode="json") if draft.spec.tune else None
        self._key = digest([[example(it).group_id for it in self._ideas], spaces, tune])
        self._challenge = Challenge(
            idea=side(self._ideas),
            champion=side(rivals),
            untuned=list(map(example, untuned)),
            champions=len(self.study.champions),
            metric=metric,
            maximize=maximize,
            margin=rule.margin,
            max_seeds=max_seeds,
            claim=self._claim,
        )

        points, memory = dict[str, Point](), draft.memory
        for point in (*rivals, *self._ideas):  # Where the two sides are the same, the champion stands for both.
            key = group_of(point) if point.space else example(point).config_id
            points.setdefault(key, replace(point, seeds=self._challenge.first_seeds))
        for point in (*rivals, *self._ideas, *untuned):
            for settings in point.examples or [point.settings]:
                memory = memory.covering(draft.configurer.check(point, settings))
        draft = replace(draft, points=list(points.values()), memory=memory, rule=replace(rule, metric=metric))
        submission = submission_of(draft, self._challenge)
        command = self.request.try_command(self.study.name, self.options.own_length)
        submission.plan = submission.plan.model_copy(update={"command": command, "study": True})
        return submission

    def _sides(self, draft: Draft, maximize: bool) -> tuple[list[Point], list[Point], list[Point], str]:
        """The idea, the champion and, if that is tuned, the champion as it stands; and the metric that is fair to all.

        Each has a point for every corpus.
        """
        configurer, champion = draft.configurer, self.champion
        example = partial(sides.example, configurer)
        ideas = sorted(draft.points, key=lambda it: (sides.scored_text(example(it)), it.corpus))
        rivals, untuned, unlike = list[Point](), list[Point](), set[str]()
        if champion:
            tuned = {key for it in ideas for key in it.space}
            tuned |= {key for it in champion.entrants for key in it.space if tuned}
            unlike = sides.check_fair(list(map(example, ideas)), tuned, champion, self._asked_metric, maximize)
            sides.check_trusted(champion, bool(self.options.trust_code))
            for place, (entrant, idea) in enumerate(zip(champion.entrants, ideas, strict=True)):
                rival = sides.champion_point(entrant, idea, configurer, draft.store)
                sides.check_unseen(idea, rival, configurer)
                rivals.append(sides.with_flops(entrant.budget, rival, configurer))
                if tuned:
                    plain = sides.champion_point(entrant, replace(idea, space={}), configurer, draft.store)
                    untuned.append(sides.with_flops(entrant.budget, plain, configurer))
                if not self.options.own_length:
                    sides.check_work_is_counted(idea, rival, configurer)
                    ideas[place] = sides.with_flops(entrant.budget, idea, configurer)
                    _say_if_length_changed(idea, ideas[place])
        both = [*ideas, *rivals]
        metric = self._asked_metric or default_metric(unlike.union(*(it.space for it in both)))
        has_bits = (configurer.checked_dataset(it, it.settings).stretch_tokens for it in both)
        if metric == "bits_per_byte" and not all(has_bits):
            raise InputError("this idea has to be judged by bits_per_byte, which its tokenizer cannot give.")

        def labelled(points: Sequence[Point], arm: str) -> list[Point]:
            several = len({it.corpus for it in both}) > 1
            return [replace(it, varied=({"corpus": it.corpus} if several else {}) | {"arm": arm}) for it in points]

        return labelled(ideas, "idea"), labelled(rivals, "champion"), labelled(untuned, "untuned champion"), metric

    def _claim(self, key: str) -> Test:
        def test() -> Test | None:
            if key in (it.key for it in self.study.tests):
                return None
            number = max((it.number + 1 for it in self.study.tests), default=0)
            return Test(number=number, key=key, level=level_of(number, max(0, len(self.study.champions) - 1)))

        if test():
            self.study.append(test)
        return next(it for it in self.study.tests if it.key == key)

    def _ending(self) -> Iterator[Event]:
        yield Step("record the decision", self._record)
        yield Step("compare", self._compare)

    def _record(self) -> Iterator[str]:
        try:
            self.state.raise_if_runs_failed()
        except RunsFailed as failure:
            if rejected := [it.error for it in self.state.tables.entries.values() if is_rejection(it.error)]:
                raise InputError(f"the idea is refused, and the record is unchanged: it was {rejected[0]}") from None
            raise RunsFailed(f"nothing was decided, since {failure}") from None
        found = self._judged()
        sides.remember_as_tried(found)

        def entry() -> Idea | None:
            self.idea = _merged_with_record(self.study, found)
            return None if self.idea in self.study.ideas else self.idea

        self.study.append(entry)
        write_ideas(self.study)
        assert self.idea
        yield from decision_passage(self.study, self.idea).sentences

    def _judged(self) -> Idea:
        """The idea as this try found it, before it has a number."""
        challenge, plan, champion = self._challenge, self.state.plan, self.champion
        assert challenge.ended
        finding, results = challenge.ended
        idea, rivals = challenge.idea.configurations(plan), challenge.champion.configurations(plan)
        means, fresh, figures = {}, {}, dict[str, Any]()
        for metric in {challenge.metric} | (set() if self._asked_metric else {"validation_loss", "bits_per_byte"}):
            if rivals and (both := means_of(paired(idea, rivals, results, metric, finding.seeds))):
                means[metric] = both
            its = scores(idea, results, metric, challenge.fresh_seeds) if finding.decision in ("first", "kept") else []
            if known := [it for it in its if it is not None]:
                fresh[metric] = fmean(known)
        if not champion and challenge.metric not in fresh:
            raise InputError(f"no run has a {challenge.metric}, so there is no champion yet. Did they all diverge?")
        if finding.decision == "identical":
            figures = dict.fromkeys(["difference", "difference_low", "difference_high"], 0.0)
        elif both := means.get(challenge.metric):
            pairs = paired(idea, rivals, results, challenge.metric, finding.seeds)
            difference = difference_of(pairs, may_jump=challenge.may_jump(idea, pairs))
            figures = {"difference": both[0] - both[1]}
            figures |= interval_columns("difference", *difference.interval) if difference else {}
        if (
            (mine := _flops_and_parameters(idea, results))
            and (theirs := _flops_and_parameters(rivals, results))
            and all(theirs)
        ):
            figures |= {"flops_ratio": mine[0] / theirs[0], "parameters_ratio": mine[1] / theirs[1]}
        own = results.runs.filter(sweep_id=plan.sweep_id)
        return Idea(
            # Edits that change nothing are told apart by their files.
            key=digest(self._version.model_dump(exclude={"folder"})) if finding.decision == "identical" else self._key,
            champion=champion.number if champion else None,
            note=without_secrets(str(self.options.note or "").strip().encode(errors="replace").decode()),
            decision=finding.decision,
            reason=finding.reason,
            decided_at=datetime.now(UTC),
            sweep_id=plan.sweep_id,
            metric=challenge.metric,
            asked_metric=self._asked_metric,
            maximize=challenge.maximize,
            seeds=list(finding.seeds) if champion else challenge.fresh_seeds,
            screened=finding.screened,
            level=finding.level,
            means=means,
            fresh_means=fresh,
            trained=own.height,
            seconds=float(own["seconds"].sum()),
            entrants=[self._entrant(place, each) for place, each in enumerate(idea)],
            rivals=[each.config_id for each in rivals],
            version=self._version,
            diff=diff_of(champion.version if champion else None, self._version),
            **figures,
        )

    def _entrant(self, place: int, configuration: Configuration) -> Entrant:
        """The budget is handed on as it is, so that rounding to whole updates does not wear it down."""
        point = self._ideas[place]
        if self.champion and not self.options.own_length:
            budget = self.champion.entrants[place].budget
        else:
            settings = Settings.model_validate(configuration.settings)
            length, flops = sides.flops_of(point, settings, self.submission.configurer)
            budget = flops(length.steps)
        return Entrant(configuration=configuration.model_copy(update={"seeds": []}), space=point.space, budget=budget)

    def outcome(self) -> dict[str, Any]:
        """The idea's row as JSON values, in which `trained` counts only what this try trained."""
        assert self.idea
        own = {"trained": self.state.summary().trained, "best": self.study.champions[-1].number}
        return idea_json(self.study, self.idea) | own

    def flow_parameters(self) -> dict[str, Any]:
        return self.request.flow_parameters() | vars(self.options)


def _merged_with_record(study: Study, found: Idea) -> Idea:
    """What the record should have of an idea, given what other tries have added to it meanwhile."""

    def recorded(idea: Idea) -> Idea | None:
        return next((it for it in study.ideas if (it.key, it.champion) == (idea.key, idea.champion)), None)

    if (same := recorded(found)) and same.won:
        return same
    best = study.champion
    if best and _is_repeat(found, best):
        return best
    if found.won and best and best.number != found.champion:
        reason = f"idea {best.number} became champion meanwhile, so it has to be tried against that"
        changes: dict[str, Any] = {"decision": "unsure", "reason": reason, "fresh_means": {}}
        if found.champion is None:
            changes |= {"champion": best.number, "seeds": [], "diff": diff_of(best.version, found.version)}
        found = found.model_copy(update=changes)
    if (same := recorded(found)) is None:
        return found.model_copy(update={"number": max((it.number + 1 for it in study.ideas), default=0)})
    is_settled = found.won or (same.decision, found.decision) == ("unsure", "discarded")
    is_further = is_settled or found.screened + len(found.seeds) > same.screened + len(same.seeds)
    note = same.note or found.note
    return (found if is_further else same).model_copy(update={"number": same.number, "note": note})


def _is_repeat(found: Idea, champion: Idea) -> bool:
    """Whether this is the command that made the champion, given again, as after a kill that hid its answer."""
    is_same = (found.note, found.version) == (champion.note, champion.version)
    return is_same and found.decision == "identical" and found.champion == champion.number


def _max_seeds(options: TryOptions, draft: Draft) -> int:
    in_file = draft.spec.rule["max_seeds"].value if "max_seeds" in draft.spec.rule else None
    seeds = next(it for it in (options.max_seeds, in_file, DEFAULT_MAX_SEEDS) if it is not None)
    if type(seeds) is not int or not FIRST_TEST_ROUND <= seeds <= MOST_SEEDS:
        raise InputError(f"--max-seeds is {seeds!r}, but should be {FIRST_TEST_ROUND} to {MOST_SEEDS}.")
    return seeds


def _check_is_one_idea(points: Sequence[Point]) -> None:
    if len({it.corpus for it in points}) < len(points):
        varied = [key for key in points[0].varied if key != "corpus"]
        raise InputError(
            f"the sweep file varies {', '.join(varied) or 'its start'}, but an idea is one version. Keep one value, "
            "or search the values under [tune]. `tinygpt sweep` compares several."
        )
    if any(it.start and it.start.by_seed for it in points):
        raise InputError("an idea needs new seeds, but a sweep that is continued has only its own. Start from one run.")


def _say_if_length_changed(asked: Point, given: Point) -> None:
    if asked.settings.training != given.settings.training and not asked.space:
        steps = given.settings.training.max_steps or given.settings.training.steps
        _log.warning("the idea trains for %s steps, which take the champion's FLOPs", f"{steps:,}")


def _flops_and_parameters(side: Sequence[Configuration], results: RoundResults) -> tuple[float, float] | None:
    """The FLOPs and the parameters of a run, summed over the corpora. None unless each has a completed run."""
    rows = {row["config_id"]: row for row in results.runs.filter(status="completed").iter_rows(named=True)}
    if not side or any(each.config_id not in rows for each in side):
        return None
    its = [rows[each.config_id] for each in side]
    return sum(run_size(row).flops for row in its), sum(row["parameters"] or 0 for row in its)
