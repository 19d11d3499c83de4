"""Comparing the sweeps in a store, each by the rule that it was submitted with."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tinygpt.analysis.byte_counts import with_comparable_bits
from tinygpt.analysis.comparison import DEFAULT_MARGIN, Comparison, compare
from tinygpt.analysis.selection import Selection, select_plans
from tinygpt.store.plans import find_plans
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError

_DEFAULT_RULE: dict[str, Any] = {"baseline": [], "metric": None, "margin": DEFAULT_MARGIN}


def select_and_compare(
    store: Store,
    sweeps: str | Sequence[str] | None,
    by: str | Sequence[str] | None = None,
    where: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: str | Sequence[str] | None = None,
    margin: float | None = None,
) -> tuple[Selection, Comparison]:
    """Compare the sweeps with these names or ids.

    An option that is left out comes from the newest sweep of each name, if those agree on it.
    """
    plans = find_plans(store, [sweeps] if isinstance(sweeps, str) else list(sweeps or ()))
    rules = list({plan.sweep: plan.rule or {} for plan in plans}.values())
    rule, notes = {}, []
    for key, given in {"baseline": baseline or None, "metric": metric, "margin": margin}.items():
        first, *others = ((_DEFAULT_RULE | each)[key] for each in rules)
        if all(other == first for other in others):
            rule[key] = first
        elif given is None:
            notes.append(f"These sweeps do not agree on their {key}, so the default is used. Choose with --{key}.")
    return compare_plans(store, plans, rule, by, where, metric, baseline, margin, notes)


def compare_plans(
    store: Store,
    plans: Sequence[Plan],
    rule: Mapping[str, Any] | None,
    by: str | Sequence[str] | None = None,
    where: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: str | Sequence[str] | None = None,
    margin: float | None = None,
    notes: Sequence[str] = (),
) -> tuple[Selection, Comparison]:
    selection, rule = with_comparable_bits(store, select_plans(store, plans)), rule or {}
    selection = replace(selection, notes=[*selection.notes, *notes])
    against = partial(
        compare,
        selection,
        by=by or (),
        where=where or (),
        metric=metric or rule.get("metric"),
        margin=rule.get("margin", DEFAULT_MARGIN) if margin is None else margin,
    )
    if not baseline and rule.get("baseline"):
        with suppress(InputError):  # `where` or `by` may have left no such group.
            return selection, against(baseline=rule["baseline"])
    return selection, against(baseline=baseline or ())
