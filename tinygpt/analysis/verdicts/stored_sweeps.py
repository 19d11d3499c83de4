"""Comparing the sweeps in a store, each by the rule that it was submitted with."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tinygpt.analysis.grouping.frame import run_frame
from tinygpt.analysis.grouping.metrics import METRICS, metric_name
from tinygpt.analysis.grouping.selection import Scores, Selection, select, select_plans
from tinygpt.analysis.verdicts.byte_pairs import with_byte_pairs
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.analysis.verdicts.comparison import Comparison, DecisionRule, compare
from tinygpt.analysis.verdicts.costs import LENGTH_KEYS, is_uneven
from tinygpt.analysis.verdicts.old_runs import with_comparable_bits
from tinygpt.analysis.verdicts.overlap import overlap_notes
from tinygpt.outcomes import ACCURACIES
from tinygpt.store.plans import versions
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.store.upgrade import is_unchecked
from tinygpt.system.errors import InputError


def select_and_compare(
    store: Store,
    sweeps: str | Sequence[str] | None,
    by: str | Sequence[str] | None = None,
    where: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: str | Sequence[str] | None = None,
    margin: float | None = None,
    maximize: bool | None = None,
    *,
    scores: Scores | None = None,
) -> tuple[Selection, Comparison]:
    """Compare the sweeps with these names or ids, by their own results or by `scores` on another text.

    An option that is left out comes from the newest sweep of each name, if those agree on it.
    """
    selection = select(store, sweeps)
    selection = replace(selection, scores=scores) if scores else with_comparable_bits(store, selection)
    newest = {plan.sweep: DecisionRule.of(plan.rule) for plan in selection.plans}
    rules = [DecisionRule.of(it.recorded()) for it in newest.values()]  # So a default margin equals one that is given.
    scored = ("validation_loss", "bits_per_byte", *(ACCURACIES if scores and scores.text.kind != "text" else ()))
    rule, notes = dict[str, Any](), []
    for key, given in {"baseline": baseline or None, "metric": metric, "margin": margin, "maximize": maximize}.items():
        bearing = [each for each in rules if _bears_on(each, key, rule.get("metric"))] or [DecisionRule()]
        first, *others = (getattr(each, key) for each in bearing)
        if given is not None:
            rule[key] = given
        elif any(other != first for other in others):
            notes.append(f"These sweeps do not agree on their {key}, so the default is used. Choose with --{key}.")
        elif key != "metric" or not scores or first in scored:
            rule[key] = first
    for study in selection.studies:
        notes.append("The verdicts pool all seeds and allow for no other idea. `tinygpt ideas` has the decisions.")
        if selection.plans[1:] and study.champions and not rule.get("baseline"):
            rule["baseline"] = [f"arm=idea {study.champions[-1].number}"]
    found = _by_rule(selection, DecisionRule(**rule), by or (), where or (), needs_baseline=bool(baseline))
    if any(is_unchecked(each) for group in found.groups for each in group.configurations):
        notes.append("Release 0.2.0 trained these runs of your own code, which may be wrong. Submit the sweep again.")
    found = replace(found, notes=(*(() if scores else overlap_notes(store, found.groups)), *found.notes, *notes))
    return selection, with_byte_pairs(store, found, scores)


def judged_together(store: Store, plan: Plan) -> list[str]:
    """A night is judged with the other nights of its name, and a user's lone model with its other versions.

    Under a budget of FLOPs, those include the versions that spent as much, however their length was given.
    """
    if plan.night:
        return [plan.sweep]
    found, budget = versions(store, plan), plan.configurations[0].values.get("training.flops")
    for other in set(versions(store, plan, LENGTH_KEYS)).difference(found) if budget else ():
        if any(not is_uneven(flops / budget) for flops in run_frame(select(store, other))["flops"].drop_nulls()):
            found.append(other)
    return found


def _bears_on(rule: DecisionRule, key: str, metric: str | None) -> bool:
    """A rule's direction holds only for its own metric. So does its margin, if either metric is a logged one."""
    names = {metric_name(rule.metric), metric_name(metric)}
    return len(names) == 1 or key in ("baseline", "metric") or (key == "margin" and names <= {None, *METRICS})


def compare_plans(store: Store, plans: Sequence[Plan], rule: Mapping[str, Any] | None) -> tuple[Selection, Comparison]:
    """The verdicts that these sweeps get by another's rule."""
    plans = [plan.model_copy(update={"rule": rule}) for plan in plans]
    selection = with_comparable_bits(store, select_plans(store, plans))
    return selection, _by_rule(selection, DecisionRule.of(rule), (), (), needs_baseline=False)


def _by_rule(
    selection: Selection, rule: DecisionRule, by: Sequence[str], where: Sequence[str], *, needs_baseline: bool
) -> Comparison:
    against = partial(
        compare, selection, by=by, where=where, metric=rule.metric, margin=rule.margin, maximize=rule.maximize
    )
    if rule.baseline and not needs_baseline:
        with suppress(InputError):  # `where` or `by` may have left no such group.
            return against(baseline=rule.baseline)
    return against(baseline=rule.baseline if needs_baseline else ())


def best_run_id(store: Store, sweep: str) -> str:
    """The run that `SWEEP:best` stands for: the leading group's best, by the sweep's own metric."""
    _, found = select_and_compare(store, sweep)
    rows = zip(found.groups, found.table.select("rank", "best_run_id").rows(), strict=True)
    leaders = {group.scored_on: str(run_id) for group, (rank, run_id) in rows if rank == 1}
    if not leaders and any(group.completed for group in found.groups):
        raise InputError(f"no run of {sweep} has a {found.metric}, so none is the best. Name a run by its id.")
    if not leaders:
        raise InputError(f"{sweep} has no completed run to call the best. `tinygpt runs {sweep}` shows their status.")
    if len(leaders) > 1:
        choices = listed(f"{run_id} on {text}" for text, run_id in leaders.items())
        raise InputError(f"{sweep} was scored on several texts, and each has its best run. Name one: {choices}.")
    return leaders.popitem()[1]
