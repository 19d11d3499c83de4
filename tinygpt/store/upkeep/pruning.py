"""Finding what a store can do without, and deleting it."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from tinygpt.store.backends.files import Entry, NoSpaceError
from tinygpt.store.backends.folder import FolderFiles
from tinygpt.store.inputs import INPUT_FOLDERS, inputs_of
from tinygpt.store.leases import FOLDER, LIFETIME_SECONDS, PRUNING, lease, live_holders
from tinygpt.store.plans import read_plans, write_plan
from tinygpt.store.records import Configuration, Plan, RunRecord
from tinygpt.store.store import Store
from tinygpt.store.studies import Study, delete_study, study_names
from tinygpt.store.tables.evaluations import drop_pruned_scores
from tinygpt.store.tables.refresh import finish_interrupted_work, refresh_tables
from tinygpt.store.tables.schemas import derived_keys
from tinygpt.system.errors import DamageError, InputError
from tinygpt.system.store_paths import (
    is_resume_state,
    plan_key,
    pooled_report_key,
    record_key,
    study_id_of,
    study_of,
    sweep_of,
)


@dataclass
class Pruning:
    sweeps: list[str] = field(default_factory=list)
    """The ids of the sweeps that go."""
    files: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By kind, each key that goes and its size."""
    remnants: list[Plan] = field(default_factory=list)
    """The cut-down plans of pruned sweeps whose runs others use. A run's rows stay with the sweep that trained it."""


def champions_sweeps(store: Store, but: Collection[str] = ()) -> dict[str, str]:
    """The sweeps in which ideas became champions, each with the name of the study that needs it."""
    studies = (Study(store, name) for name in study_names(store) if name not in but)
    return {idea.sweep_id: study.name for study in studies for idea in study.champions}


def preview(store: Store, sweep_ids: Collection[str], studies: Collection[str] = ()) -> Pruning:
    """What pruning these sweeps would delete: their files, the runs and corpora that no other needs, and leftovers.

    `studies` names those whose records go too.
    """
    for sweep_id, name in champions_sweeps(store, studies).items() if sweep_ids else ():
        if sweep_id in sweep_ids:
            raise InputError(f"sweep {sweep_id} has a champion of the study {name}. Prune the study by its name.")
    live = live_holders(store) - {PRUNING}
    if busy := sorted(live & set(sweep_ids)):
        raise InputError(f"sweep {busy[0]} is running, or was until minutes ago. Prune it once it has ended.")
    # Runs are listed before plans are read: a sweep writes its plan first, so every run seen here has one.
    listing = store.list_own(["runs", *INPUT_FOLDERS, "tables", "reports", "packs", "damaged", "studies", FOLDER])
    listing |= store.list_own(["sweeps"])
    plans = read_plans(store)
    named = {sweep_of(key) for key in listing} - {None}
    if lost := sorted(map(str, named - live - {plan.sweep_id for plan in plans})):
        raise DamageError(plan_key(lost[0]), "is missing or damaged, so what it needs is unknown")
    kept = [plan for plan in plans if not plan.pruned and plan.sweep_id not in sweep_ids]
    needed = {name for plan in kept for name in plan.run_ids()}
    in_use = {name for plan in kept if plan.sweep_id in live for name in plan.run_ids()}
    groups = [group for plan in kept for group in plan.configurations]
    planned = {name for plan in plans for name in plan.run_ids()}
    # A finished run that no plan knows has lost its sweep. It stays, and `verify --repair` gives it one.
    lost_runs = [key for key in listing if _is_record(key) and key.split("/")[1] not in planned]
    users: list[Configuration | RunRecord] = [*groups, *store.read_intact(RunRecord, lost_runs).values()]
    inputs = {key for user in users for key in inputs_of(user)}

    pruning = Pruning(sweeps=[plan.sweep_id for plan in plans if plan.sweep_id in sweep_ids])
    leaving = [plan for plan in plans if plan.pruned or plan.sweep_id in sweep_ids]
    pruning.remnants = [remnant for plan in leaving if (remnant := _remnant(store, plan, needed))]
    gone = {plan.sweep_id for plan in leaving} - {plan.sweep_id for plan in pruning.remnants}
    leaving_names = {
        name for plan in leaving if plan.sweep_id in {*gone, *sweep_ids} for name in (plan.sweep, plan.sweep_id)
    }
    pooled_reports = set(map(pooled_report_key, leaving_names))
    study_ids = set(map(study_id_of, studies))
    listed = _listed_files(store, listing, needed - in_use)

    for key, entry in listing.items():
        top, name, *_ = key.split("/")
        if top == "runs" and name not in needed:
            kind = None if name not in planned and record_key(name) in listing else "runs"
        elif name.startswith(".seen-"):  # A sweep probes the store before it takes its lease.
            kind = None if time.time() - entry.modified < LIFETIME_SECONDS else "leftovers"
        elif key.endswith(".partial"):
            kind = None if live else "leftovers"
        elif top == "runs":
            kind = "leftovers" if name in listed and key not in listed[name] else None
        elif top in INPUT_FOLDERS:
            kind = None if f"{top}/{name}" in inputs else "corpora"
        elif top == FOLDER:
            kind = None  # `finish_interrupted_work` releases dead leases.
        elif top == "packs":  # They hold copies of the sweeps that go.
            kind = "sweeps" if leaving_names else None
        elif top == "reports":
            kind = "sweeps" if key in pooled_reports else None
        elif study_id := study_of(key):
            kind = "studies" if study_id in study_ids else None
        elif top == "damaged":
            kind = "damaged"
        else:
            is_report = key.endswith("/report.html") and name in leaving_names
            kind = "sweeps" if is_report or sweep_of(key) in gone else None
        if kind:
            pruning.files[kind][key] = entry.size
    return pruning


def _remnant(store: Store, plan: Plan, needed: Collection[str]) -> Plan | None:
    """The plan with only those of its own runs that other sweeps need; None if there are none."""
    records = store.read_intact(RunRecord, [record_key(name) for name in plan.run_ids() if name in needed])
    own = {record.run_id for record in records.values() if record.sweep_id == plan.sweep_id}
    seeds = {
        group.config_id: [seed for seed, name in zip(group.seeds, group.run_ids(), strict=True) if name in own]
        for group in plan.configurations
    }
    return plan.with_seeds(seeds).model_copy(update={"pruned": True}) if own else None


def _listed_files(store: Store, listing: Mapping[str, Entry], run_ids: Collection[str]) -> dict[str, set[str]]:
    """For each finished run that may have stray files (a saved state, or a lost race's uploads): its rightful keys."""
    roles: dict[str, list[str]] = defaultdict(list)
    for key in listing:
        if key.startswith("runs/") and (name := key.split("/")[1]) in run_ids:
            roles[name].append("resume" if is_resume_state(key) else key.rpartition("/")[2].rpartition("-")[0])
    doubtful = [name for name, found in roles.items() if "resume" in found or len(set(found)) < len(found)]
    return {
        record.run_id: {key, *(f"runs/{record.run_id}/{file.name}" for file in record.files.values())}
        for key, record in store.read_intact(RunRecord, map(record_key, doubtful)).items()
    }


def prune(store: Store, sweep_ids: Collection[str], studies: Collection[str] = ()) -> Pruning:
    """Delete what `preview` lists. Sweeps that start meanwhile wait.

    Pruning begins with some writes. Where there is no room for those, the files go first and the writes follow.
    """
    with suppress(NoSpaceError):
        return _mark_and_delete(store, sweep_ids, studies)
    with ExitStack() as stack:
        with suppress(NoSpaceError):  # A store with no room for a lease has none for a sweep.
            stack.enter_context(lease(store, PRUNING))
        pruning = preview(store, sweep_ids, studies)
        _delete_studies(store, studies)
        keys = [key for files in pruning.files.values() for key in files]
        _delete_in_order(store, keys)
    try:
        _mark_and_delete(store, sweep_ids, studies)
    except NoSpaceError:
        if pruning.remnants:
            raise NoSpaceError(
                f"{len(keys)} files were deleted, but {store.url} still has no room to record that other sweeps keep "
                f"runs of {pruning.remnants[0].sweep_id}. Delete something else on that disk, and repeat this command."
            ) from None
    return pruning


def _delete_studies(store: Store, studies: Collection[str]) -> None:
    """Their records go before any other file, so that no record names a champion whose runs are gone."""
    for name in studies:
        delete_study(store, study_id_of(name))


def _is_record(key: str) -> bool:
    return key.endswith("/run.json")


def _delete_in_order(store: Store, keys: Collection[str]) -> None:
    """Records go first and plans last, so that the same command can finish this if it is cut short."""
    store.files.delete(filter(_is_record, keys))
    store.files.delete(key for key in keys if not key.endswith(("/run.json", "/plan.json")))
    store.files.delete(key for key in keys if key.endswith("/plan.json"))


def _mark_and_delete(store: Store, sweep_ids: Collection[str], studies: Collection[str]) -> Pruning:
    """If this is cut short, the sweeps are already marked as pruned, and the next `prune` deletes the rest."""
    with suppress(NoSpaceError):  # Their leases stay, so the next sweep does it.
        finish_interrupted_work(store)
    with lease(store, PRUNING) as held:
        pruning = preview(store, sweep_ids, studies)
        _delete_studies(store, studies)
        keys = [key for files in pruning.files.values() for key in files]
        held.left_behind = True
        plans = [plan for plan in read_plans(store) if plan.pruned or plan.sweep_id in sweep_ids]
        for plan in plans:
            if not plan.pruned:
                write_plan(store, plan.model_copy(update={"pruned": True}))
        # Records go before tables. A sweep that refreshes one of these tables meanwhile then ends by deleting it.
        store.files.delete(filter(_is_record, keys))
        for plan in pruning.remnants:
            write_plan(store, plan)
            refresh_tables(store, plan.sweep_id)
        gone = {plan.sweep_id for plan in plans if plan_key(plan.sweep_id) in keys}
        _delete_in_order(store, sorted({key for key in keys if not _is_record(key)}.union(*map(derived_keys, gone))))
        drop_pruned_scores(store, {plan.sweep_id for plan in plans})
        held.left_behind = False
        if isinstance(store.files, FolderFiles) and live_holders(store) <= {PRUNING}:
            store.files.drop_empty_folders()
    return pruning
