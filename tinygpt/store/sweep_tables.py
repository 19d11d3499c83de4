"""Keeping a sweep's outcomes and tables true to the runs in the store."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

import polars as pl

from tinygpt.outcomes import RunStatus
from tinygpt.settings.identity import digest
from tinygpt.store.files import Entry
from tinygpt.store.records import Outcomes, Plan, RunEntry, sha256
from tinygpt.store.runs import read_runs, set_aside
from tinygpt.store.store import CHECKED_ON_SUBMISSION, Store
from tinygpt.store.tables import RUN_TABLES, SCHEMAS, members_frame, run_frames, to_parquet
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import is_resume_state, outcomes_key, plan_key, record_key, table_key

_log = logging.getLogger(__name__)
_LISTED_ONE_BY_ONE = 1500
"""Beyond this many runs, one listing of the whole store is quicker."""
_READ_AT_ONCE = 250


class SweepTables:
    """One sweep's entries and table rows.

    The outcomes and tables last written serve as a cache: a run whose files have the same names, sizes and times as
    then is not read again. So submitting a finished sweep costs little more than a listing.
    """

    def __init__(self, store: Store, plan: Plan, *, read_only: bool = False, from_records: bool = False) -> None:
        """`read_only` leaves damaged runs in place, and `from_records` does without the cache."""
        self.store, self.plan, self._read_only = store, plan, read_only
        self.entries: dict[str, RunEntry] = {}
        self._rows = {table: [pl.DataFrame(schema=SCHEMAS[table])] for table in RUN_TABLES}
        self._unwritten = True
        self._load(from_records)
        self.replan(plan)

    def _load(self, from_records: bool) -> None:
        keys = [outcomes_key(self.plan.sweep_id), *(table_key(table, self.plan.sweep_id) for table in SCHEMAS)]
        content, *contents = self.store.files.read_many(keys)
        tables = {table: content or b"" for table, content in zip(SCHEMAS, contents, strict=True)}
        with suppress(DamageError):
            outcomes = Outcomes.from_bytes(content, keys[0])
            if not from_records and outcomes.tables == {table: sha256(content) for table, content in tables.items()}:
                self.entries, self._unwritten = dict(outcomes.runs), False
                self._rows = {table: [pl.read_parquet(tables[table])] for table in RUN_TABLES}
            else:
                self.entries = {name: run for name, run in outcomes.runs.items() if not run.fingerprint}

    def replan(self, plan: Plan) -> None:
        entries = {name: self.entries.get(name, RunEntry()) for name in plan.run_ids()}
        self._drop_rows(self.entries.keys() - entries.keys())
        self._unwritten |= entries.keys() != self.entries.keys() or plan.pruned
        self.plan, self.entries = plan, entries

    def missing(self) -> list[str]:
        return [name for name, run in self.entries.items() if not run.fingerprint]

    def mark(self, run_ids: Iterable[str], status: RunStatus, error: str | None = None) -> None:
        """Say why runs are not stored. A stored run stays as it is."""
        for name in run_ids:
            if not self.entries[name].fingerprint:
                self._set(name, RunEntry(status=status, error=error))

    def _set(self, run_id: str, standing: RunEntry) -> None:
        self._unwritten |= self.entries[run_id] != standing
        self.entries[run_id] = standing

    def _drop_rows(self, run_ids: Collection[str]) -> None:
        if run_ids:
            kept = ~pl.col("run_id").is_in(list(run_ids))
            self._rows = {table: [pl.concat(parts).filter(kept)] for table, parts in self._rows.items()}

    def scan(self, run_ids: Collection[str] | None = None) -> None:
        """Look at these runs, or all, in the store. A damaged one is set aside."""
        run_ids = list(self.entries if run_ids is None else run_ids)
        whole = len(run_ids) > _LISTED_ONE_BY_ONE
        listing = self.store.files.list_under(["runs"] if whole else [f"runs/{name}" for name in run_ids])
        folders: dict[str, dict[str, Entry]] = defaultdict(dict)
        for key, entry in listing.items():
            folders[key.split("/")[1]][key] = entry
        prints = {name: _fingerprint(folders[name]) if record_key(name) in listing else None for name in run_ids}
        changed = [name for name in run_ids if prints[name] != self.entries[name].fingerprint]

        forgotten = [name for name in changed if self.entries[name].fingerprint]
        self._drop_rows(forgotten)
        for name in forgotten:
            self._set(name, RunEntry())
        unread = [name for name in changed if prints[name]]
        for start in range(0, len(unread), _READ_AT_ONCE):
            self._read(unread[start : start + _READ_AT_ONCE], listing, prints)
        if not self._read_only:
            stored = (key for name in unread if self.entries[name].fingerprint for key in folders[name])
            self.store.files.delete([key for key in stored if is_resume_state(key)])

    def _read(self, run_ids: list[str], listing: dict[str, Entry], prints: dict[str, str | None]) -> None:
        intact = {}
        for name, run in read_runs(self.store, run_ids, listing, CHECKED_ON_SUBMISSION):
            if not isinstance(run, DamageError):
                intact[name] = run
                continue
            _log.warning("%s in the store %s, so that run needs training again", run.key, run.fault)
            if not self._read_only:
                set_aside(self.store, name)
        own = [run for run in intact.values() if run.record.sweep_id == self.plan.sweep_id]
        frames = run_frames(own, self.store.url)
        # Rows go in before entries, replacing any from a scan that Ctrl-C cut short between the two.
        self._drop_rows(set(intact) & set(pl.concat(self._rows["runs"])["run_id"]))
        self._rows = {table: [*self._rows[table], frames[table]] for table in RUN_TABLES}
        for name, run in intact.items():
            self._set(name, RunEntry(status=run.record.status, owner=run.record.sweep_id, fingerprint=prints[name]))

    def frames(self) -> dict[str, pl.DataFrame]:
        """This sweep's file of each table."""
        frames = {table: pl.concat(parts).sort("run_id", maintain_order=True) for table, parts in self._rows.items()}
        frames["runs"] = frames["runs"].sort("corpus", "context", "config_id", "seed")
        return frames | {"members": members_frame(self.plan, self.entries)}

    def write(self) -> bool:
        """Write the tables and outcomes if anything has changed, and say whether it had."""
        if not self._unwritten:
            return False
        hashes = {}
        for table, frame in self.frames().items():
            content = to_parquet(frame)
            self.store.files.write(table_key(table, self.plan.sweep_id), content)
            hashes[table] = sha256(content)
        outcomes = Outcomes(runs=self.entries, tables=hashes)
        self.store.files.write(outcomes_key(self.plan.sweep_id), outcomes.to_bytes())
        self._unwritten = False
        return True

    def sync(self) -> None:
        """Write, and look again at what is missing until that shows nothing new.

        Another sweep may write the same files. Whoever writes last also looks last, so no older view is left standing.
        """
        while self.write():
            self.scan(self.missing())

    def sync_related(self) -> None:
        """Complete the files of other sweeps that trained or planned these runs, and were interrupted or are behind."""
        keys = [key for key in self.store.files.list_under(["sweeps"]) if key.endswith("/outcomes.json")]
        others = self.store.read_intact(Outcomes, set(keys) - {outcomes_key(self.plan.sweep_id)})
        owners = {run.owner for run in self.entries.values() if run.owner} - {self.plan.sweep_id}
        behind = {key.split("/")[1] for key, outcomes in others.items() if self._disagrees_with(outcomes)}
        for plan in self.store.read_intact(Plan, map(plan_key, sorted(owners | behind))).values():
            other = SweepTables(self.store, plan)
            other.scan(None if plan.sweep_id in behind else other.missing())
            other.sync()

    def _disagrees_with(self, outcomes: Outcomes) -> bool:
        shared = outcomes.runs.keys() & self.entries.keys()
        return any(outcomes.runs[name].fingerprint != self.entries[name].fingerprint for name in shared)


def _fingerprint(files: dict[str, Entry]) -> str:
    lasting = {key: entry for key, entry in files.items() if not (is_resume_state(key) or key.endswith(".partial"))}
    return digest(lasting)
