"""Bringing other sweeps' tables up to date: those that share runs with this one, and those whose process died."""

from collections.abc import Sequence
from contextlib import suppress

from tinygpt.store.leases import PRUNING, leases
from tinygpt.store.plans import read_plan, read_plans
from tinygpt.store.records import Outcomes, Plan
from tinygpt.store.store import Store
from tinygpt.store.studies import Study
from tinygpt.store.tables.ideas import write_ideas
from tinygpt.store.tables.schemas import derived_keys
from tinygpt.store.tables.sweep_tables import MOST_REWRITES, SweepTables
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import outcomes_key


def refresh_tables(store: Store, sweep_id: str, *, has_ended: bool = False) -> SweepTables | None:
    """Derive a sweep's tables afresh, and return them. With `has_ended`, its pending runs become cancelled.

    After each write the plan and the runs are looked at again, since `prune` may have deleted them meanwhile.
    """
    tables = None
    for _ in range(MOST_REWRITES):
        if (plan := read_plan(store, sweep_id)) is None:
            if tables:
                store.files.delete(derived_keys(sweep_id))
            return None
        tables = SweepTables(store, plan)
        tables.scan()
        if has_ended:
            tables.cancel_pending()
        if not tables.write():
            break
    return tables


def related_plans(store: Store, plan: Plan) -> list[Plan]:
    """The other sweeps that plan any of the same runs."""
    return [it for it in read_plans(store) if it.sweep_id != plan.sweep_id and plan.shares_runs_with(it)]


def refresh_related(tables: SweepTables, related: Sequence[Plan] | None = None) -> None:
    """Refresh each sweep that knows otherwise than `tables` about a run that they share."""
    store = tables.store
    related = related_plans(store, tables.plan) if related is None else related
    stored = store.read_intact(Outcomes, [outcomes_key(plan.sweep_id) for plan in related])
    for plan in related:
        outcomes = stored.get(outcomes_key(plan.sweep_id))
        shared = tables.entries.keys() & set(plan.run_ids())
        if outcomes is None or any(
            name not in outcomes.runs or outcomes.runs[name].fingerprint != tables.entries[name].fingerprint
            for name in shared
        ):
            refresh_tables(store, plan.sweep_id)


def finish_interrupted_work(store: Store) -> None:
    """Write the tables that killed sweeps and prunings left behind the records, and delete their leases."""
    live, dead = leases(store)
    for left in dead:
        if left.holder == PRUNING:
            for plan in read_plans(store):
                if plan.pruned:
                    refresh_tables(store, plan.sweep_id)
        elif tables := refresh_tables(store, left.holder, has_ended=all(it.holder != left.holder for it in live)):
            refresh_related(tables)
            if tables.plan.study:
                with suppress(DamageError):
                    write_ideas(Study(store, tables.plan.sweep))
        store.files.delete([left.key])
