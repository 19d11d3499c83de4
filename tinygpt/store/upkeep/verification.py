"""Checking every file of a store against its hash, and mending what can be mended.

The runs' records are read first, since all else can be checked against them: the inputs that they name, each plan,
which must list the runs that its sweep trained, and the tables, which are derived again and compared. A plan of which
both copies are lost is made anew from its runs.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import polars as pl

from tinygpt.settings.identity import is_identifying
from tinygpt.settings.layers import flatten
from tinygpt.store.backends.files import Entry
from tinygpt.store.backends.folder import FolderFiles
from tinygpt.store.inputs import INPUT_FOLDERS, inputs_of
from tinygpt.store.leases import live_holders
from tinygpt.store.parquet import checked_parquet
from tinygpt.store.plans import read_plans, write_plan
from tinygpt.store.records import Configuration, Outcomes, Plan, RunEntry, RunRecord
from tinygpt.store.runs import StoredRun, fingerprints, read_runs, set_aside, state_is_intact
from tinygpt.store.store import MARKER, Store
from tinygpt.store.studies import log_lengths
from tinygpt.store.tables.evaluations import verify_scores
from tinygpt.store.tables.refresh import finish_interrupted_work, refresh_tables
from tinygpt.store.tables.schemas import (
    RUN_TABLES,
    derived_files,
    derived_keys,
    read_table,
    run_frames,
    sweep_frames,
    tables_of,
)
from tinygpt.store.tables.sweep_tables import write_derived
from tinygpt.store.upkeep.study_checks import verify_studies
from tinygpt.system.errors import DamageError
from tinygpt.system.paths import file_sha256, scratch_folder
from tinygpt.system.store_paths import (
    is_own,
    is_resume_state,
    outcomes_key,
    plan_copy_key,
    plan_key,
    report_key,
    sweep_of,
    table_key,
)

_READ_AT_ONCE = 250


@dataclass(frozen=True)
class Fault:
    file: str
    problem: str
    remedy: str
    """What `--repair` does about it, or what the user must."""


@dataclass
class Verification:
    runs: int = 0
    """Those that are intact."""
    sweeps: int = 0
    faults: list[Fault] = field(default_factory=list)


def verify(store: Store, *, repair: bool) -> Verification:
    return _Verifier(store, repair).verify()


class _Verifier:
    def __init__(self, store: Store, repair: bool) -> None:
        self.store, self.repair, self.found = store, repair, Verification()
        self.listing: Mapping[str, Entry] = {}
        self.damaged_runs: set[str] = set()
        self.records: list[RunRecord] = []
        """Of the intact runs. Each is read once, and its entry and rows are kept for all the sweeps that use it."""
        self.entries: dict[str, RunEntry] = {}
        self.rows: dict[str, list[dict[str, pl.DataFrame]]] = defaultdict(list)
        """By the id of the sweep that trained them."""

    def verify(self) -> Verification:
        live = live_holders(self.store)
        folders = [*INPUT_FOLDERS, "runs", "sweeps", "tables", "packs"]
        listing = self.store.files.list_under(folders)
        self.listing = {key: entry for key, entry in listing.items() if is_own(key) and not key.endswith(".partial")}
        if not self.store.marker_intact():
            self._note(DamageError(MARKER, "is missing or altered"), "written again")
        if self.repair:
            self.store.open_for_writing()
        self._runs()
        self._resume_states()
        self._inputs(self.records)
        self._packs()
        for damage, remedy in verify_scores(self.store, self.records, repair=self.repair):
            self._note(damage, remedy)
        sweep_ids = {name for key in self.listing if (name := sweep_of(key))}
        self._copied_tables(
            [key for key in listing if key.startswith("tables/")], {*sweep_ids, *log_lengths(self.store)}
        )
        plans = self._plans(sweep_ids)
        live |= live_holders(self.store)
        # The tables of a running sweep lag behind its records, and so do those of the sweeps that share its runs.
        changing = self.damaged_runs.union(*(plan.run_ids() for plan in plans if plan.sweep_id in live))
        for plan in plans:
            self._tables(plan, may_lag=not changing.isdisjoint(plan.run_ids()))
        busy = {plan.sweep for plan in plans if plan.sweep_id in live}
        for damage, remedy in verify_studies(self.store, busy, repair=self.repair):
            self._note(damage, remedy)
        if self.repair:
            finish_interrupted_work(self.store)
        self.found.runs, self.found.sweeps = len(self.records), sum(not plan.pruned for plan in plans)
        return self.found

    def _note(self, damage: DamageError, remedy: str) -> None:
        self.found.faults.append(Fault(damage.key, damage.fault, remedy))

    def _discard(self, damage: DamageError, remedy: str) -> None:
        self._note(damage, remedy)
        self._set_aside(damage.key)

    def _set_aside(self, key: str) -> None:
        if self.repair:
            self.store.files.move(key, f"damaged/{key.replace('/', '-')}")

    def _runs(self) -> None:
        """A run also counts as damaged if a sweep saw it stored and its record is gone."""
        # The runs of a pruned sweep are meant to be gone.
        pruned = {outcomes_key(plan.sweep_id) for plan in read_plans(self.store) if plan.pruned}
        keys = [key for key in self.listing if key.endswith("/outcomes.json") and key not in pruned]
        outcomes = self.store.read_intact(Outcomes, keys)
        seen = {name for each in outcomes.values() for name, run in each.runs.items() if run.fingerprint}
        listed = fingerprints(self.listing)
        run_ids = sorted(seen | listed.keys())
        for start in range(0, len(run_ids), _READ_AT_ONCE):
            runs: list[StoredRun] = []
            for name, run in read_runs(self.store, run_ids[start : start + _READ_AT_ONCE], lambda key, file: False):
                if isinstance(run, DamageError):
                    self._note(run, "the run is set aside; submit its sweep again to train it")
                    self.damaged_runs.add(name)
                    if self.repair:
                        set_aside(self.store, name)
                elif name in listed:  # Otherwise it was stored after the listing was made.
                    record = run.record
                    self.entries[name] = RunEntry(status=record.status, owner=record.sweep_id, fingerprint=listed[name])
                    self.records.append(record)
                    runs.append(run)
            # Rows take far less memory than the curves that they are made from.
            for owner, its in groupby(sorted(runs, key=lambda it: it.record.sweep_id), lambda it: it.record.sweep_id):
                self.rows[owner].append(run_frames(list(its), self.store.url))

    def _resume_states(self) -> None:
        for key in filter(is_resume_state, self.listing):
            if (content := self.store.read(key)) is not None and not state_is_intact(key, content):
                self._discard(DamageError(key, "does not match its hash"), "set aside; an earlier state is used")

    def _inputs(self, records: Sequence[RunRecord]) -> None:
        remedy = "submit a sweep that uses it again to restore it"
        for key in (key for key in self.listing if key.partition("/")[0] in INPUT_FOLDERS):
            if self._sha256(key) not in (None, key.rpartition("/")[2]):
                self._discard(DamageError(key, "does not match its hash"), f"set aside; {remedy}")
        present = {"/".join(key.split("/")[:2]) for key in self.listing}
        needed = {key for record in records for key in inputs_of(record)}
        for key in sorted(needed - present):
            self._note(DamageError(key, "is missing"), remedy)

    def _sha256(self, key: str) -> str | None:
        """None if the file is gone. One in a folder is read where it lies, since the disk may be full."""
        if isinstance(self.store.files, FolderFiles):
            return self.store.files.sha256(key)
        with scratch_folder() as scratch:
            return file_sha256(scratch / "copy") if self.store.files.download(key, scratch / "copy") else None

    def _packs(self) -> None:
        for key in (key for key in self.listing if key.startswith("packs/")):
            try:
                checked_parquet(self.store.read(key), key)
            except DamageError as damage:
                self._note(damage, "deleted; the next sweep makes it again")
                if self.repair:
                    self.store.files.delete([key])

    def _copied_tables(self, keys: Sequence[str], sweep_ids: set[str]) -> None:
        """File managers and sync tools leave copies such as `ID (copy).parquet`, which a glob would read too."""
        for key in keys:
            if key.endswith(".parquet") and not is_own(key) and any(name in key for name in sweep_ids):
                self._discard(
                    DamageError(key, "is a copy of a table, so a query would count its rows twice"), "set aside"
                )

    def _plans(self, sweep_ids: set[str]) -> list[Plan]:
        owned = defaultdict(list)
        for record in self.records:
            owned[record.sweep_id].append(record)
        return [plan for name in sorted(sweep_ids | owned.keys()) if (plan := self._plan(name, owned[name]))]

    def _plan(self, sweep_id: str, own: Sequence[RunRecord]) -> Plan | None:
        """Check that a sweep's plan is intact, and lists every run that the sweep trained."""
        key, faults = plan_key(sweep_id), len(self.found.faults)
        copies, damages = [], []
        for each in (key, *{plan_copy_key(sweep_id)} & self.listing.keys()):  # 0.1.0 wrote no copy.
            try:
                copies.append(Plan.from_bytes(self.store.read(each), each))
            except DamageError as damage:
                damages.append(damage)
        if copies:
            remedy, plan = "restored from the other copy", _with_runs(copies[0], own)
            if plan is not copies[0]:
                self._note(DamageError(key, "lacks runs that its sweep trained"), "they are added to it")
        elif own:
            remedy = "rebuilt from the sweep's runs; submit the sweep again to restore its baseline and the rest"
            plan = _rebuilt_plan(own, self._intact_members(sweep_id), {it.config_id: it for it in self.records})
            self._set_aside(table_key("trials", sweep_id))  # Only the plan had the searches that it is derived from.
        else:
            for fault in damages:
                self._note(fault, "the sweep trained no run itself, and is set aside; submit it again")
            for each in [*derived_keys(sweep_id), report_key(sweep_id), plan_copy_key(sweep_id), key]:
                self._set_aside(each)
            return None
        for fault in damages:
            self._note(fault, remedy)
        if self.repair and len(self.found.faults) > faults:
            write_plan(self.store, plan)
        return plan if copies or self.repair else None

    def _intact_members(self, sweep_id: str) -> pl.DataFrame | None:
        key = table_key("members", sweep_id)
        with suppress(DamageError):
            return read_table(self.store.read(key), key, self.store.url)
        return None

    def _tables(self, plan: Plan, *, may_lag: bool) -> None:
        """Compare each of a sweep's files with what its plan and the records give."""
        keys, unstored = derived_keys(plan.sweep_id, tables_of(plan)), {}
        stored = dict(zip(keys, self.store.files.read_many(keys), strict=True))
        parts = [run_frames([], self.store.url), *self.rows[plan.sweep_id]]
        rows = {table: pl.concat([part[table] for part in parts]) for table in RUN_TABLES}
        try:
            outcomes = Outcomes.from_bytes(stored[keys[-1]], keys[-1])
            unstored = {name: entry for name, entry in outcomes.runs.items() if not entry.fingerprint}
        except DamageError as damage:
            if not plan.pruned or rows["runs"].height:
                self._note(damage, "rebuilt")
        entries = {name: self.entries.get(name) or unstored.get(name, RunEntry()) for name in plan.run_ids()}
        frames = sweep_frames(plan, entries, rows)
        for table, key in zip(tables_of(plan), keys, strict=False):
            try:
                if not frames and stored[key] is not None:
                    raise DamageError(key, "belongs to a sweep that was pruned")
                if stored[key] is None and (table not in frames or (table == "metrics" and may_lag)):
                    continue  # That file first appears with its rows.
                found = read_table(stored[key], key, self.store.url)
                if not may_lag and (table not in frames or not found.equals(frames[table])):
                    raise DamageError(key, "does not match the runs in the store")
            except DamageError as damage:
                self._note(damage, "rebuilt" if table in frames else "deleted")
        if self.repair:
            files = derived_files(plan, entries, frames)
            if changed := {key: content for key, content in files.items() if content != stored[key]}:
                write_derived(self.store, changed)
                refresh_tables(self.store, plan.sweep_id)  # A sweep or a pruning may have been at work meanwhile.


def _with_runs(plan: Plan, records: Iterable[RunRecord]) -> Plan:
    """The plan, with any of these runs that it lacks."""
    planned = set(plan.run_ids())
    lacking = [_configuration(it, [it.settings["seed"]], {}) for it in records if it.run_id not in planned]
    return plan.including(lacking) if lacking else plan


def _rebuilt_plan(own: Sequence[RunRecord], members: pl.DataFrame | None, examples: Mapping[str, RunRecord]) -> Plan:
    """A plan for a sweep that trained the runs `own`. `examples` has a record for each config_id in the store.

    An intact `members` table gives the groups' labels and order. Without it they are worked out from the settings.
    """
    configurations, night = [], None
    if members is not None and members.height:
        night = members["night"][0]
        for (name,), rows in members.group_by("config_id", maintain_order=True):
            if record := examples.get(name):
                each = _configuration(record, rows["seed"].to_list(), json.loads(rows["varied"][0]))
                configurations.append(each.model_copy(update={"corpus": rows["corpus"][0]}))
    plan = Plan(
        sweep=own[0].sweep,
        sweep_id=own[0].sweep_id,
        night=night,
        submitted_at=min(record.finished_at for record in own),
        command="",
        pruned=members is not None and members.is_empty(),
        configurations=configurations or _labelled(own),
    )
    return _with_runs(plan, own)


def _labelled(records: Sequence[RunRecord]) -> list[Configuration]:
    """In the order in which they were first trained, each labelled by the settings in which they differ."""
    first: dict[str, RunRecord] = {}
    for record in sorted(records, key=lambda it: it.finished_at):
        first.setdefault(record.config_id, record)
    values = {name: {"corpus": it.corpus} | flatten(it.settings) for name, it in first.items()}
    keys = [key for key in next(iter(values.values())) if key != "seed" and is_identifying(key)]
    keys = [key for key in keys if len({repr(row.get(key)) for row in values.values()}) > 1]
    seeds = {name: sorted(it.settings["seed"] for it in records if it.config_id == name) for name in first}
    return [_configuration(it, seeds[name], {key: values[name].get(key) for key in keys}) for name, it in first.items()]


def _configuration(record: RunRecord, seeds: list[int], varied: dict[str, Any]) -> Configuration:
    return Configuration(
        **record.model_dump(include={"config_id", "corpus", "corpus_sha256", "tokens", "numerics_version", "parent"}),
        settings={key: value for key, value in record.settings.items() if key != "seed"},
        varied=varied,
        seeds=seeds,
    )
