"""Writing, reading and finding sweeps' plans.

Nothing else records a sweep's baseline or the order of its groups, so each plan is stored twice.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from tinygpt.settings.identity import digest, is_identifying
from tinygpt.settings.own_code import CODE_KEYS, TABLES
from tinygpt.store.parquet import read_packed
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.store import Store
from tinygpt.system.errors import DamageError, InputError, did_you_mean
from tinygpt.system.store_paths import plan_copy_key, plan_key, slug, slug_of, sweep_of

_log = logging.getLogger(__name__)
_MAY_DIFFER = (*(f"{table}." for table in TABLES), "training.loss", "seed", "engine")
"""How the keys begin in which versions of a sweep may differ."""


def write_plan(store: Store, plan: Plan) -> None:
    content = plan.to_bytes()
    store.files.write(plan_key(plan.sweep_id), content)
    store.files.write(plan_copy_key(plan.sweep_id), content)


def read_plan(store: Store, sweep_id: str) -> Plan | None:
    """None if neither the plan nor its copy is intact."""
    for key in (plan_key(sweep_id), plan_copy_key(sweep_id)):
        with suppress(DamageError):
            return Plan.from_bytes(store.read(key), key)
    return None


def read_plans(store: Store, slugs: Collection[str] | None = None, *, warn: bool = False) -> list[Plan]:
    """The intact plans, pruned ones included, oldest first. With `slugs`, only those whose ids start with one."""
    listing = store.list_own(["sweeps"])
    sweep_ids = sorted(
        {name for key in listing if (name := sweep_of(key)) and (slugs is None or slug_of(name) in slugs)}
    )
    contents = read_packed(store, "plans", listing, list(map(plan_key, sweep_ids)))
    plans = []
    for sweep_id, (key, content) in zip(sweep_ids, contents.items(), strict=True):
        try:
            plans.append(Plan.from_bytes(content, key))
        except DamageError as damage:
            if plan := read_plan(store, sweep_id):
                plans.append(plan)
            elif warn:
                _log.warning("sweep %s is left out: %s", sweep_id, damage)
    return sorted(plans, key=lambda plan: plan.submitted_at)


def find_plans(store: Store, sweeps: str | Sequence[str] | None) -> list[Plan]:
    """The plans with these names or ids, oldest first. With none given, the newest sweep (and its earlier nights)."""
    sweeps = [sweeps] if isinstance(sweeps, str) else list(sweeps or ())
    slugs = {*map(slug, sweeps), *map(slug_of, sweeps)} if sweeps else None
    plans = [plan for plan in read_plans(store, slugs, warn=True) if not plan.pruned]
    if plans and not sweeps:
        return [plan for plan in plans if plan.sweep == plans[-1].sweep] if plans[-1].night else plans[-1:]
    unknown = [it for it in sweeps if not any(it in (plan.sweep, plan.sweep_id) for plan in plans)]
    if plans and not unknown:
        return [plan for plan in plans if plan.sweep in sweeps or plan.sweep_id in sweeps]

    plans = [plan for plan in read_plans(store) if not plan.pruned]
    if not plans:
        raise InputError(f"there is no sweep in {store.url}. Run `tinygpt sweep`, or name another store with --store.")
    names = list(dict.fromkeys(plan.sweep for plan in reversed(plans)))
    known = [*names, *(plan.sweep_id for plan in plans)]
    hint = f" The newest are: {', '.join(names[:5])}."
    raise InputError(*(f"there is no sweep {it!r} in {store.url}.{did_you_mean(it, known) or hint}" for it in unknown))


def versions(store: Store, plan: Plan, ignored: Collection[str] = ()) -> list[str]:
    """The ids of a sweep and of its other versions, which differ from it only in the model, optimizer or loss.

    Only a sweep of a user's own code that varies nothing has versions, since it has no baseline within itself. They
    may also differ in the `ignored` keys.
    """
    if (shared := _shared_by_versions(plan, ignored)) is None:
        return [plan.sweep_id]
    return [it.sweep_id for it in find_plans(store, plan.sweep) if _shared_by_versions(it, ignored) == shared]


def _shared_by_versions(plan: Plan, ignored: Collection[str]) -> set[str] | None:
    every = plan.configurations
    has_code = any(each.values.get(key) for each in every for key in CODE_KEYS)
    if not has_code or plan.night or plan.searches or any(each.varied.keys() - {"corpus"} for each in every):
        return None
    keys = [key for key in every[0].values if is_identifying(key) and not key.startswith((*_MAY_DIFFER, *ignored))]
    return {repr([each.corpus_sha256, *(each.values.get(key) for key in sorted(keys))]) for each in every}


def sweep_id_of(
    name: str, night: date | None, rule: Mapping[str, Any] | None, configurations: Sequence[Configuration]
) -> str:
    """The same submission always gets the same id."""
    runs = [[it.config_id, it.corpus, it.varied, it.seeds] for it in configurations]
    return f"{slug(name)}-{digest([name, str(night), rule, runs], 12)}"
