"""One sweep's tables, derived from its plan and from the records of its runs.

Every write derives them whole and replaces the files that differ. The files last written serve only as a cache of rows:
a run whose files have the same names, sizes and times as then is not read again.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import polars as pl

from tinygpt.outcomes import RunStatus
from tinygpt.store.backends.files import Entry
from tinygpt.store.records import Outcomes, Plan, RunEntry, StoredFile, sha256
from tinygpt.store.runs import StoredRun, fingerprints, list_runs, read_runs, set_aside
from tinygpt.store.store import CHECKED_ON_SUBMISSION, Store
from tinygpt.store.tables.schemas import (
    RUN_TABLES,
    SCHEMAS,
    derived_files,
    derived_keys,
    read_table,
    run_frames,
    sweep_frames,
    tables_of,
)
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import is_resume_state, outcomes_key, record_key, table_key

_log = logging.getLogger(__name__)
_READ_AT_ONCE = 250
MOST_REWRITES = 5
"""Two writers that disagree, as two versions of Polars do about the bytes, must not take turns for ever."""


class SweepTables:
    def __init__(self, store: Store, plan: Plan, *, sets_aside: bool = False) -> None:
        """A damaged run counts as not stored. With `sets_aside` it is also moved away, so that it is trained again."""
        self.store, self.plan, self._sets_aside = store, plan, sets_aside
        self.entries: dict[str, RunEntry] = {}
        self.just_written: dict[str, bytes] = {}
        """Files that this sweep's trainers have stored, by key. The next scan of their run need not fetch them."""
        self._rows = {table: [pl.DataFrame(schema=SCHEMAS[table])] for table in RUN_TABLES}
        self._stored_hashes: dict[str, str | None] = {}
        self._load_cache(self._read_files())
        self.replan(plan)

    def _read_files(self) -> dict[str, bytes | None]:
        keys = derived_keys(self.plan.sweep_id, tables_of(self.plan))
        files = dict(zip(keys, self.store.files.read_many(keys), strict=True))
        self._stored_hashes = {key: _hash(content) for key, content in files.items()}
        return files

    def _load_cache(self, files: Mapping[str, bytes | None]) -> None:
        sweep_id = self.plan.sweep_id
        keys = {table: table_key(table, sweep_id) for table in tables_of(self.plan)}
        with suppress(DamageError):
            outcomes = Outcomes.from_bytes(files[outcomes_key(sweep_id)], outcomes_key(sweep_id))
            # No record says why a run failed, so that much is kept even where the tables cannot be used.
            self.entries = {name: entry for name, entry in outcomes.runs.items() if not entry.fingerprint}
            if outcomes.tables == {table: found for table, key in keys.items() if (found := self._stored_hashes[key])}:
                rows = run_frames([], self.store.url)
                for table in rows.keys() & outcomes.tables.keys():
                    rows[table] = read_table(files[keys[table]], keys[table], self.store.url)
                if set(rows["runs"]["run_id"]) == {name for name, it in outcomes.runs.items() if it.owner == sweep_id}:
                    self.entries, self._rows = dict(outcomes.runs), {table: [rows[table]] for table in RUN_TABLES}

    def replan(self, plan: Plan) -> None:
        entries = {name: self.entries.get(name, RunEntry()) for name in plan.run_ids()}
        self._drop_rows(self.entries.keys() - entries.keys())
        self.plan, self.entries = plan, entries

    def missing(self) -> list[str]:
        """The planned runs that were not stored when they were last scanned."""
        return [name for name, entry in self.entries.items() if not entry.fingerprint]

    def mark(self, run_ids: Iterable[str], status: RunStatus, error: str | None = None) -> None:
        """Say why runs are not stored. A stored run stays as it is."""
        for name in run_ids:
            if not self.entries[name].fingerprint:
                self.entries[name] = RunEntry(status=status, error=error)

    def cancel_pending(self) -> None:
        self.mark([name for name, it in self.entries.items() if it.status == RunStatus.PENDING], RunStatus.CANCELLED)

    def _drop_rows(self, run_ids: Collection[str]) -> None:
        if run_ids:
            kept = ~pl.col("run_id").is_in(list(run_ids))
            self._rows = {table: [pl.concat(parts).filter(kept)] for table, parts in self._rows.items()}

    def scan(self, run_ids: Collection[str] | None = None) -> None:
        """List these runs, or all, in the store, and read those that are new or have changed."""
        run_ids = list(self.entries if run_ids is None else run_ids)
        listing = list_runs(self.store, run_ids)
        found = fingerprints(listing)
        changed = [name for name in run_ids if found.get(name) != self.entries[name].fingerprint]

        outdated = [name for name in changed if self.entries[name].fingerprint]
        self.entries |= dict.fromkeys(outdated, RunEntry())
        self._drop_rows(outdated)
        unread = [name for name in changed if name in found]
        for start in range(0, len(unread), _READ_AT_ONCE):
            self._read(unread[start : start + _READ_AT_ONCE], listing, found)
        if self._sets_aside:  # A trainer that was killed just after its commit leaves its saved states.
            stored = {name for name in unread if self.entries[name].fingerprint}
            self.store.files.delete([key for key in listing if is_resume_state(key) and key.split("/")[1] in stored])

    def _read(self, run_ids: list[str], listing: Mapping[str, Entry], found: Mapping[str, str]) -> None:
        wanted = set(run_ids)
        handed_over = [key for key in self.just_written if key.split("/")[1] in wanted]
        known = {key: self.just_written.pop(key) for key in handed_over}
        known = {key: content for key, content in known.items() if key in listing and listing[key].size == len(content)}

        def is_trusted(key: str, file: StoredFile) -> bool:
            is_exempt = file.size > CHECKED_ON_SUBMISSION or record_key(key.split("/")[1]) in known
            return is_exempt and key in listing and listing[key].size == file.size

        intact = {}
        for name, run in read_runs(self.store, run_ids, is_trusted, known):
            if isinstance(run, StoredRun):
                intact[name] = run
                continue
            _log.warning("%s in the store %s, so that run needs training again", run.key, run.fault)
            if self._sets_aside:
                set_aside(self.store, name)
        frames = run_frames([it for it in intact.values() if it.record.sweep_id == self.plan.sweep_id], self.store.url)
        # Rows go in before entries, replacing any from a scan that Ctrl-C cut short between the two.
        self._drop_rows(set(intact) & set(pl.concat(self._rows["runs"])["run_id"]))
        self._rows = {table: [*self._rows[table], frames[table]] for table in RUN_TABLES}
        for name, run in intact.items():
            self.entries[name] = RunEntry(status=run.record.status, owner=run.record.sweep_id, fingerprint=found[name])

    def rows(self, table: str) -> pl.DataFrame:
        """Of one of the `RUN_TABLES`."""
        return self.frames().get(table, pl.DataFrame(schema=SCHEMAS[table]))

    def frames(self) -> dict[str, pl.DataFrame]:
        return sweep_frames(self.plan, self.entries, {table: pl.concat(parts) for table, parts in self._rows.items()})

    def write(self) -> bool:
        """Replace the files that differ from what they should hold, and say whether any did."""
        files = derived_files(self.plan, self.entries, self.frames())
        changed = {key: content for key, content in files.items() if _hash(content) != self._stored_hashes.get(key)}
        write_derived(self.store, changed)
        self._stored_hashes |= {key: _hash(content) for key, content in changed.items()}
        return bool(changed)

    def write_and_confirm(self) -> None:
        """Write, and then look again until the files are right.

        Another sweep may write the same files. Whoever writes last also looks last, so no older view is left standing.
        """
        self.write()
        for _ in range(MOST_REWRITES):
            self._read_files()
            self.scan(self.missing())
            if not self.write():
                return


def write_derived(store: Store, files: Mapping[str, bytes | None]) -> None:
    """Write these files in order, and delete those that have no content."""
    for key, content in files.items():
        if content is None:
            store.files.delete([key])
        else:
            store.files.write(key, content)


def _hash(content: bytes | None) -> str | None:
    return None if content is None else sha256(content)
