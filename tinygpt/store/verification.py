"""Checking every file of a store against its hash, and mending what can be mended."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import inf

import polars as pl

from tinygpt.store.files import Entry
from tinygpt.store.leases import running
from tinygpt.store.records import Configuration, Outcomes, Plan, RunRecord
from tinygpt.store.runs import read_runs, set_aside, state_is_intact
from tinygpt.store.store import MARKER, Store, file_sha256
from tinygpt.store.sweep_tables import SweepTables
from tinygpt.store.tables import SCHEMAS, checked_parquet, checkpoint_below
from tinygpt.system.errors import DamageError
from tinygpt.system.paths import scratch_folder
from tinygpt.system.store_paths import is_resume_state, outcomes_key, plan_key, table_key

_READ_AT_ONCE = 250


@dataclass(frozen=True)
class Fault:
    file: str
    problem: str
    remedy: str
    """What `--repair` does about it."""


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

    def verify(self) -> Verification:
        folders = ["corpora", "tokens", "runs", "sweeps", "tables"]
        self.listing = {k: v for k, v in self.store.list_own(folders).items() if not k.endswith(".partial")}
        if not self.store.marker_intact():
            self._note(DamageError(MARKER, "is missing or altered"), "written again")
            if self.repair:
                self.store.check_writable()
        records = list(self._runs())
        self._resume_states()
        self._texts(records)
        live = set(running(self.store).values())
        plans = self._plans(records)
        for plan in plans:
            self._tables(plan, is_running=plan.sweep_id in live)
        self.found.runs, self.found.sweeps = len(records), sum(not plan.pruned for plan in plans)
        return self.found

    def _note(self, damage: DamageError, remedy: str) -> None:
        self.found.faults.append(Fault(damage.key, damage.fault, remedy))

    def _discard(self, damage: DamageError, remedy: str) -> None:
        self._note(damage, remedy)
        self._set_aside(damage.key)

    def _set_aside(self, key: str) -> None:
        if self.repair:
            self.store.files.move(key, f"damaged/{key.replace('/', '-')}")

    def _runs(self) -> Iterator[RunRecord]:
        """The intact ones. A run counts as lost if a sweep saw it stored and its record is gone."""
        outcomes = self.store.read_intact(Outcomes, [key for key in self.listing if key.endswith("/outcomes.json")])
        seen = {name for each in outcomes.values() for name, run in each.runs.items() if run.fingerprint}
        run_ids = sorted(seen | {key.split("/")[1] for key in self.listing if key.endswith("/run.json")})
        for start in range(0, len(run_ids), _READ_AT_ONCE):
            for name, run in read_runs(self.store, run_ids[start : start + _READ_AT_ONCE], self.listing, inf):
                if not isinstance(run, DamageError):
                    yield run.record
                    continue
                self._note(run, "the run is set aside; submit its sweep again to train it")
                self.damaged_runs.add(name)
                if self.repair:
                    set_aside(self.store, name)

    def _resume_states(self) -> None:
        for key in filter(is_resume_state, self.listing):
            if (content := self.store.read(key)) is not None and not state_is_intact(key, content):
                self._discard(DamageError(key, "does not match its hash"), "set aside; an earlier state is used")

    def _texts(self, records: Sequence[RunRecord]) -> None:
        remedy = "submit a sweep of this corpus again to restore it"
        with scratch_folder() as scratch:
            for key in (key for key in self.listing if key.startswith(("corpora/", "tokens/"))):
                copy = scratch / "copy"
                if self.store.files.download(key, copy) and file_sha256(copy) != key.rpartition("/")[2]:
                    self._discard(DamageError(key, "does not match its hash"), f"set aside; {remedy}")
        present = {"/".join(key.split("/")[:2]) for key in self.listing}
        needed = {f"corpora/{record.corpus_sha256}" for record in records}
        needed |= {f"tokens/{record.tokens}" for record in records if record.tokens}
        for key in sorted(needed - present):
            self._note(DamageError(key, f"is missing ({remedy})"), "--repair cannot")

    def _plans(self, records: Sequence[RunRecord]) -> list[Plan]:
        owned = defaultdict(list)
        for record in records:
            owned[record.sweep_id].append(record)
        named = {key.split("/")[1] for key in self.listing if key.endswith(("/plan.json", "/outcomes.json"))}
        named |= {key.rpartition("/")[2].removesuffix(".parquet") for key in self.listing if key.endswith(".parquet")}
        plans = []
        for sweep_id in sorted(named | owned.keys()):
            try:
                plans.append(Plan.from_bytes(self.store.read(plan_key(sweep_id)), plan_key(sweep_id)))
            except DamageError as damage:
                if not owned[sweep_id]:
                    self._discard(damage, "the sweep trained no run itself, and is set aside; submit it again")
                    for key in [outcomes_key(sweep_id), *(table_key(table, sweep_id) for table in SCHEMAS)]:
                        self._set_aside(key)
                    continue
                self._note(damage, "rebuilt from the runs that it trained; submit the sweep again for the rest")
                if self.repair:
                    plans.append(_plan_of(owned[sweep_id]))
                    self.store.write_plan(plans[-1])
        return plans

    def _tables(self, plan: Plan, *, is_running: bool) -> None:
        """Compare each file with the rows that the records give. A running sweep's may be behind, but not damaged."""
        ledger = SweepTables(self.store, plan, from_records=True, read_only=True)
        ledger.scan([name for name in plan.run_ids() if name not in self.damaged_runs])
        explained = is_running or not self.damaged_runs.isdisjoint(ledger.entries)
        try:
            Outcomes.from_bytes(self.store.read(outcomes_key(plan.sweep_id)), outcomes_key(plan.sweep_id))
        except DamageError as damage:
            self._note(damage, "rebuilt")
        for table, expected in ledger.frames().items():
            key = table_key(table, plan.sweep_id)
            try:
                actual = pl.read_parquet(checked_parquet(self.store.read(key), key))
                if table == "runs":
                    actual = actual.with_columns(checkpoint_below(self.store.url))
                if not explained and not actual.equals(expected):
                    raise DamageError(key, "is behind the runs in the store")
            except DamageError as damage:
                self._note(damage, "rebuilt")
        if self.repair:
            ledger.sync()


def _plan_of(records: Sequence[RunRecord]) -> Plan:
    """The least plan that accounts for these runs of one sweep."""
    groups = []
    for _, group in groupby(sorted(records, key=lambda it: it.config_id), lambda it: it.config_id):
        first, *rest = group
        groups.append(
            Configuration(
                **first.model_dump(include={"config_id", "corpus", "corpus_sha256", "tokens", "numerics_version"}),
                settings={key: value for key, value in first.settings.items() if key != "seed"},
                varied={},
                seeds=sorted(record.settings["seed"] for record in (first, *rest)),
            )
        )
    started = min(record.finished_at for record in records)
    name, sweep_id = records[0].sweep, records[0].sweep_id
    return Plan(sweep=name, sweep_id=sweep_id, night=None, submitted_at=started, command="", configurations=groups)
