"""The strategy that sets an idea against the champion: one run, a screening, a test, and a winner's fresh seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

from tinygpt.analysis.grouping.metrics import may_jump
from tinygpt.analysis.verdicts.comparison import default_margin
from tinygpt.analysis.verdicts.intervals import FEWEST_SEEDS
from tinygpt.analysis.verdicts.series import Pair, confirm, screen, screening_seeds, seeds_of_test
from tinygpt.settings.identity import digest, run_id
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.studies import Decision, Test
from tinygpt.sweeps.planning.points import group_of
from tinygpt.sweeps.strategies.interface import RoundResults


@dataclass(frozen=True)
class Side:
    """The idea or the champion. Each list has an item for each corpus."""

    groups: Sequence[str] = ()
    config_ids: Sequence[str] = ()
    """Those of a tuned group are only an example's."""

    def configurations(self, plan: Plan) -> list[Configuration]:
        winners = {group_of(it): it.trials[it.chosen or 0].attempts[-1].config_id for it in plan.searches}
        by_id = {each.config_id: each for each in plan.configurations}
        return [by_id[winners.get(group) or name] for group, name in zip(self.groups, self.config_ids, strict=True)]


@dataclass(frozen=True)
class Finding:
    decision: Decision
    reason: str = ""
    seeds: Sequence[int] = ()
    """Those that the decision rests on."""
    screened: int = 0
    level: float | None = None


@dataclass
class Challenge:
    idea: Side
    champion: Side
    """Empty for a study's first idea."""
    untuned: Sequence[Configuration]
    """If the champion is tuned, the champion at its own settings. An unlucky search must not make it easier to beat."""
    champions: int
    """How many the study has had."""
    metric: str
    maximize: bool
    margin: float | None
    max_seeds: int
    claim: Callable[[str], Test]
    """Gives the test with this key, which is the same whenever it is asked for."""
    ended: tuple[Finding, RoundResults] | None = field(default=None, init=False)

    @property
    def fresh_seeds(self) -> list[int]:
        """Those that the idea trains on if it wins. They score it without its luck, and screen the next idea."""
        return list(screening_seeds(self.champions)[:FEWEST_SEEDS])

    @property
    def first_seeds(self) -> list[int]:
        """One run shows whether an edit changes anything."""
        return [screening_seeds(self.champions - 1)[0]] if self.champions else self.fresh_seeds

    def next_round(self, plan: Plan, results: RoundResults) -> Plan | None:
        idea, champion = self.idea.configurations(plan), self.champion.configurations(plan)

        def with_seeds(configurations: Sequence[Configuration], seeds: Sequence[int]) -> Plan:
            return plan.including(each.model_copy(update={"seeds": list(seeds)}) for each in configurations)

        planned = {each.config_id: each for each in plan.configurations if not each.only_tunes}
        untuned = [planned.get(each.config_id, each.model_copy(update={"seeds": []})) for each in self.untuned]
        finding = self._judge(idea, champion, untuned, results) if champion else Finding("first")
        if not isinstance(finding, Finding):
            return with_seeds(*finding)
        if finding.decision == "kept" and (grown := with_seeds(idea, self.fresh_seeds)) != plan:
            return grown
        self.ended = finding, results
        return None

    def may_jump(self, idea: Sequence[Configuration], pairs: Sequence[Pair]) -> bool:
        return any(may_jump(self.metric, it.values.get("data.kind"), chain(*pairs)) for it in idea)

    def _judge(
        self,
        idea: Sequence[Configuration],
        champion: Sequence[Configuration],
        untuned: Sequence[Configuration],
        results: RoundResults,
    ) -> Finding | tuple[Sequence[Configuration], Sequence[int]]:
        """The finding, or the sides and the seeds that the next look needs."""
        if [it.config_id for it in idea] == [it.config_id for it in champion]:
            return Finding("identical", "it has the champion's settings and code", self.first_seeds)
        if _end_alike(idea, champion, results, self.metric, self.first_seeds):
            return Finding("identical", "its run ended exactly as the champion's did", self.first_seeds)

        def pairs(seeds: range, rival: Sequence[Configuration] = champion) -> list[Pair]:
            return paired(idea, rival, results, self.metric, seeds, negated=self.maximize)

        screened = pairs(shared := screening_seeds(self.champions - 1))
        usual = [it for _, it in screened[:1] if it is not None]
        margin = default_margin(self.metric, usual) if self.margin is None else self.margin
        outcome, count, reason = screen(screened, margin, self.max_seeds)
        if outcome == "open":
            return [*champion, *idea], shared[:count]
        if outcome != "passed":
            return Finding(outcome, reason, shared[:count], count)

        # Keyed by the scores, so that an idea that was only reworded gets the same test.
        early = shared[:FEWEST_SEEDS]
        first_scores = [paired(idea, champion, results, metric, early) for metric in ("validation_loss", self.metric)]
        test = self.claim(digest([early[0], first_scores]))
        own, used, jumps = seeds_of_test(test.number), 0, self.may_jump(idea, screened[:count])
        for rival, which in ((champion, ""), (untuned or champion, " against the champion at its own settings")):
            outcome, seeds, reason = confirm(pairs(own, rival), test.level, margin, self.max_seeds, may_jump=jumps)
            used = max(used, seeds)
            if outcome == "open":
                return [*champion, *idea, *rival], own[:seeds]
            if outcome != "passed":
                return Finding(outcome, reason + which, own[:used], count, test.level)
        return Finding("kept", "", own[:used], count, test.level)


def scores(
    side: Sequence[Configuration], results: RoundResults, metric: str, seeds: Sequence[int]
) -> list[float | None]:
    """For each of these seeds until the first that the plan lacks, the mean over the corpora. None if one diverged."""
    values, planned, found = results.sound_values(metric), [set(each.seeds) for each in side], list[float | None]()
    for seed in seeds:
        if not all(seed in its for its in planned):
            break
        known = [value for each in side if (value := values.get(run_id(each.config_id, seed))) is not None]
        found.append(fmean(known) if len(known) == len(side) else None)
    return found


def paired(
    idea: Sequence[Configuration],
    champion: Sequence[Configuration],
    results: RoundResults,
    metric: str,
    seeds: Sequence[int],
    *,
    negated: bool = False,
) -> list[Pair]:
    sides = (scores(side, results, metric, seeds) for side in (idea, champion))
    mine, theirs = ([-it if negated and it is not None else it for it in side] for side in sides)
    return list(zip(mine, theirs, strict=False))


def _end_alike(
    idea: Sequence[Configuration],
    champion: Sequence[Configuration],
    results: RoundResults,
    metric: str,
    seeds: Sequence[int],
) -> bool:
    """Whether both sides scored the same, in loss too, since accuracies may tie. Diverged runs do not count."""
    pairs = [it for name in {metric, "validation_loss"} for it in paired(idea, champion, results, name, seeds)]
    return all(mine == theirs and mine is not None for mine, theirs in pairs)
