"""Finding what a store can do without, and deleting it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tinygpt.store.files import Entry
from tinygpt.store.folder import FolderFiles
from tinygpt.store.leases import FOLDER, PRUNING, lease, running
from tinygpt.store.records import Plan, RunRecord
from tinygpt.store.store import Store
from tinygpt.store.sweep_tables import SweepTables
from tinygpt.system.errors import DamageError, InputError
from tinygpt.system.store_paths import is_resume_state, plan_key, record_key


@dataclass
class Pruning:
    sweeps: list[str] = field(default_factory=list)
    """The ids of the sweeps that go."""
    files: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By kind, each key that goes and its size."""
    remnants: list[Plan] = field(default_factory=list)
    """What is left of pruned sweeps whose runs others use: the tables of a run's own sweep go on holding it."""


def preview(store: Store, sweep_ids: Collection[str]) -> Pruning:
    """These sweeps go, with the runs and corpora that no other needs. So do leftovers of interrupted work."""
    notices = running(store)
    live = set(notices.values()) - {PRUNING}
    if busy := sorted(live & set(sweep_ids)):
        raise InputError(f"sweep {busy[0]} is running, or was until minutes ago. Prune it once it has ended.")
    # Runs are listed before plans are read: a sweep writes its plan first, so every run seen here has one.
    listing = store.list_own(["runs", "corpora", "tokens", "tables", "damaged", FOLDER])
    listing |= store.list_own(["sweeps"])
    plans = store.plans()
    named = {_sweep_of(key) for key in listing} - {None}
    if lost := sorted(map(str, named - live - {plan.sweep_id for plan in plans})):
        raise DamageError(plan_key(lost[0]), "is missing or damaged, so what it needs is unknown")
    kept = [plan for plan in plans if not plan.pruned and plan.sweep_id not in sweep_ids]
    needed = {name for plan in kept for name in plan.run_ids()}
    in_use = {name for plan in kept if plan.sweep_id in live for name in plan.run_ids()}
    groups = [group for plan in kept for group in plan.configurations]
    texts = {f"corpora/{group.corpus_sha256}" for group in groups} | {f"tokens/{group.tokens}" for group in groups}

    pruning = Pruning(sweeps=[plan.sweep_id for plan in plans if plan.sweep_id in sweep_ids])
    leaving = [plan for plan in plans if plan.pruned or plan.sweep_id in sweep_ids]
    pruning.remnants = [remnant for plan in leaving if (remnant := _remnant(store, plan, needed))]
    gone = {plan.sweep_id for plan in leaving} - {plan.sweep_id for plan in pruning.remnants}
    planned = {name for plan in plans for name in plan.run_ids()}
    listed = _listed_files(store, listing, needed - in_use)

    for key, entry in listing.items():
        top, name, *_ = key.split("/")
        if top == "runs" and name not in needed:
            # A finished run that no plan knows has lost its sweep, and `verify --repair` gives it one.
            kind = None if name not in planned and record_key(name) in listing else "runs"
        elif key.endswith(".partial") or name.startswith(".seen-"):
            kind = None if live else "leftovers"
        elif top == "runs":
            kind = "leftovers" if name in listed and key not in listed[name] else None
        elif top in ("corpora", "tokens"):
            kind = None if f"{top}/{name}" in texts else "corpora"
        elif top == FOLDER:
            kind = None if key in notices else "leftovers"
        elif top == "damaged":
            kind = "damaged"
        else:
            is_report = key.endswith("/report.html") and name in sweep_ids
            kind = "sweeps" if is_report or _sweep_of(key) in gone else None
        if kind:
            pruning.files[kind][key] = entry.size
    return pruning


def _sweep_of(key: str) -> str | None:
    top, *rest = key.split("/")
    if top == "tables" and key.endswith(".parquet"):
        return rest[-1].removesuffix(".parquet")
    return rest[0] if top == "sweeps" and len(rest) == 2 and not key.endswith(".partial") else None


def _remnant(store: Store, plan: Plan, needed: Collection[str]) -> Plan | None:
    records = store.read_intact(RunRecord, [record_key(name) for name in plan.run_ids() if name in needed])
    own = {record.run_id for record in records.values() if record.sweep_id == plan.sweep_id}
    seeds = {
        group.config_id: [seed for seed, name in zip(group.seeds, group.run_ids(), strict=True) if name in own]
        for group in plan.configurations
    }
    return plan.with_seeds(seeds).model_copy(update={"pruned": True}) if own else None


def _listed_files(store: Store, listing: Mapping[str, Entry], run_ids: Collection[str]) -> dict[str, set[str]]:
    """The keys that belong to each finished run among those that may have more: a state, or a lost race's uploads."""
    roles: dict[str, list[str]] = defaultdict(list)
    for key in listing:
        if key.startswith("runs/") and (name := key.split("/")[1]) in run_ids:
            roles[name].append("resume" if is_resume_state(key) else key.rpartition("/")[2].rpartition("-")[0])
    doubtful = [name for name, found in roles.items() if "resume" in found or len(set(found)) < len(found)]
    return {
        record.run_id: {key, *(f"runs/{record.run_id}/{file.name}" for file in record.files.values())}
        for key, record in store.read_intact(RunRecord, map(record_key, doubtful)).items()
    }


def prune(store: Store, sweep_ids: Collection[str]) -> Pruning:
    """Sweeps that start meanwhile wait. The order leaves a store that `prune` can finish if this is cut short."""
    with lease(store, PRUNING):
        pruning = preview(store, sweep_ids)
        keys = [key for files in pruning.files.values() for key in files]
        for plan in store.plans():
            if plan.sweep_id in sweep_ids:
                store.write_plan(plan.model_copy(update={"pruned": True}))
        store.files.delete([key for key in keys if key.endswith((".parquet", "/run.json"))])
        for plan in pruning.remnants:
            ledger = SweepTables(store, plan)
            ledger.scan()
            ledger.write()
            store.write_plan(plan)
        store.files.delete([key for key in keys if not key.endswith((".parquet", "/run.json", "/plan.json"))])
        store.files.delete([key for key in keys if key.endswith("/plan.json")])
        if isinstance(store.files, FolderFiles) and set(running(store).values()) <= {PRUNING}:
            store.files.drop_empty_folders()
    return pruning
