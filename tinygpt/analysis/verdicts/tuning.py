"""What a search shows: its winner, how much the tuning score flattered it, and which settings mattered."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tinygpt.analysis.grouping.conditions import as_text
from tinygpt.analysis.grouping.groups import Group, Grouping
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.caveats import listed, names_in_sentences
from tinygpt.outcomes import STORED
from tinygpt.settings.resolve import field_of
from tinygpt.store.records import Range, Search, Trial
from tinygpt.system.errors import counted

_EDGE = 0.1
"""A value lies at the edge if it is within this share of the range, on the range's own scale, from one end."""
_FEWEST_TRIALS_FOR_IMPORTANCE = 6


@dataclass(frozen=True)
class Winner:
    """The winner of a finished search, and how it then did."""

    group: Group
    name: str
    """The group's label, with its corpus if there are several."""
    search: Search
    trial: Trial
    judged: float | None
    """The winner's mean on the sweep's own seeds, in the search's metric."""

    @property
    def score(self) -> float | None:
        return self.trial.attempts[-1].score

    @property
    def flattery(self) -> float | None:
        """How much better the winner looked in tuning than on fresh seeds. By chance it may be negative."""
        if self.judged is None or self.score is None:
            return None
        return self.score - self.judged if self.search.maximize else self.judged - self.score


class Importance(NamedTuple):
    key: str
    share: float
    """How much of the variance of the trials' ranks this setting alone explains, beyond what chance would."""
    is_clear: bool
    """Whether chance is unlikely to have given any of the settings so large a share."""


def winners(groups: Sequence[Group], *, is_rescored: bool) -> list[Winner]:
    """One for each tuned group. Scores on another text say nothing of the tuning score, so then `judged` is None."""
    found = []
    for group, name in names_in_sentences(groups).items():
        if (search := group.search) and search.chosen is not None and not group.superseded:
            values = {} if is_rescored else group.by_seed(search.metric)
            found.append(
                Winner(group, name, search, search.trials[search.chosen], fmean(values.values()) if values else None)
            )
    return found


def unsearched_rate(group: Group, groups: Sequence[Group]) -> str | None:
    """The key of a group's main rate, unless that was tuned or is an axis among the groups of its arm."""
    key, arm = group.newest.main_rate, group.newest.facts.get("arm")
    if group.search and key in group.search.space:
        return None
    tried = {it.newest.varied.get(key) for it in groups if it.newest.facts.get("arm") == arm}
    return None if len(tried - {None}) > 1 else key


def untuned(grouping: Grouping) -> Iterator[str]:
    """Where any group has had a search, name those whose main rate has had none."""
    if not any(group.search for group in grouping.groups):
        return
    found: dict[str, list[str]] = {}
    for group, name in names_in_sentences(grouping.groups).items():
        if not group.pools and not group.superseded and (key := unsearched_rate(group, grouping.groups)):
            found.setdefault(key, []).append(name)
    for key, names in found.items():
        yield f"Not tuned: {listed(names)}. The main rate, {key}, was not searched, and another may change the result."


def unfinished_searches(selection: Selection) -> Iterator[str]:
    """Say which groups have no winner, and so no row, in the newest sweep of each name."""
    newest = {plan.sweep: plan for plan in selection.plans}.values()
    searching = []
    for search in (it for plan in newest for it in plan.searches if it.chosen is None):
        last = [trial.attempts[-1] for trial in search.trials]
        if len(last) == search.budget and all(it.score is None and _is_over(it.config_id, it.scores) for it in last):
            yield f"Every trial of {search.group} diverged or could not be trained. Change its tune.space."
        else:
            searching.append(search)
    if searching:
        # A plan gets a round's scores only once the round has ended.
        ended = selection.members.group_by("config_id").agg(pl.col("status").is_in(STORED).all()).filter("status")
        stored, first = set(ended["config_id"]), [trial.attempts[0] for it in searching for trial in it.trials]
        done = sum(it.config_id in stored or _is_over(it.config_id, it.scores) for it in first)
        budget = sum(it.budget for it in searching)
        yield (
            f"Still tuning {counted(len(searching), 'group')}: {done:,} of {counted(budget, 'trial')} have a score. "
            "If the sweep has stopped, submit it again."
        )


def _is_over(config_id: str | None, scores: object) -> bool:
    return config_id is None or scores is not None


def scored_trials(search: Search) -> list[Trial]:
    """The trials whose first rung has ended. That is the only rung that they all have, so its scores compare them."""
    return [it for it in search.trials if _is_over(it.attempts[0].config_id, it.attempts[0].scores)]


def is_numeric(choices: Sequence[Any]) -> bool:
    return all(isinstance(it, int | float) and not isinstance(it, bool) for it in choices)


def _position(value: float, space: Range) -> float:
    """From 0 at the range's low end to 1 at its high end."""
    low, high, at = (math.log(it) if space.log else it for it in (space.low, space.high, value))
    return (at - low) / (high - low) if high > low else 0.5


def edge_warnings(found: Sequence[Winner]) -> Iterator[str]:
    for winner in found:
        for key, space in winner.search.space.items():
            value = winner.trial.values[key]
            if isinstance(space, Range):
                low, high, position = space.low, space.high, _position(value, space)
            elif is_numeric(space) and len(space) > 2:  # Of two choices, either is an end.
                low, high = min(space), max(space)
                position = {low: 0, high: 1}.get(value, 0.5)
            else:
                continue
            if not _EDGE < position < 1 - _EDGE:
                side, end = ("lower", low) if position < 0.5 else ("upper", high)
                fix = "widen the range" if isinstance(space, Range) else "add one to the choices"
                advice = (
                    "The setting goes no further" if end in _limits(key) else f"A better value may lie beyond: {fix}"
                )
                yield (
                    f"The winner of {winner.name} has {key} = {as_text(value)}, at the {side} edge of its range "
                    f"({low:g} to {high:g}). {advice}."
                )


def _limits(key: str) -> set[float | None]:
    """The least and the greatest value that a setting allows, where it has them."""
    rules = field.metadata if (field := field_of(key)) else ()
    return {getattr(rule, bound, None) for rule in rules for bound in ("ge", "le")}


def importances(search: Search) -> list[Importance]:
    """The settings, most important first. Empty with too few trials to say.

    Each is fitted alone to the ranks of the scores, in which a diverged trial is merely last: a range by a parabola,
    and choices by their means. The share is the fit's adjusted R², and is clear if an F test says so.
    """
    from scipy import stats  # Late, or it would delay a sweep's first run.

    trials = scored_trials(search)
    ranks = stats.rankdata([it.attempts[0].cost(search.maximize) for it in trials])
    if len(trials) < _FEWEST_TRIALS_FOR_IMPORTANCE or not ranks.var():
        return []
    found = []
    for key, space in search.space.items():
        values = [it.values[key] for it in trials]
        if isinstance(space, Range):
            terms = np.vander([_position(value, space) for value in values], 3)
        else:
            terms = np.array([[value == choice for choice in space] for value in values], float)
        weights, _, used, _ = np.linalg.lstsq(terms, ranks)
        left, spare = max(1e-12, float(np.mean((ranks - terms @ weights) ** 2) / ranks.var())), len(trials) - used
        if used < 2 or spare < 1:
            found.append(Importance(key, 0.0, is_clear=False))
            continue
        chance = stats.f.sf((1 - left) / (used - 1) / (left / spare), used - 1, spare)
        share = max(0.0, float(1 - left * (len(trials) - 1) / spare))
        found.append(Importance(key, share, is_clear=bool(chance < 0.05 / len(search.space))))
    return sorted(found, key=lambda it: -it.share)
