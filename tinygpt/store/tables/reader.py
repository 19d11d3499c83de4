"""Reading sweeps' rows. A table that is missing, damaged or behind is made up for from the records, in memory."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property

import polars as pl

from tinygpt.outcomes import STORED, RunStatus
from tinygpt.store.leases import leases
from tinygpt.store.parquet import MOST_UNPACKED, read_packed
from tinygpt.store.records import Outcomes, Plan, RunEntry
from tinygpt.store.runs import StoredRun, read_runs
from tinygpt.store.store import Store
from tinygpt.store.tables.schemas import SCHEMAS, final_metrics, members_frame, read_table, run_frames
from tinygpt.store.tables.sweep_tables import SweepTables
from tinygpt.store.upgrade import rows_without_tokens
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import outcomes_key, slug_of, table_key

_log = logging.getLogger(__name__)


class SweepRows:
    """The rows of some sweeps. Nothing is written, apart from packs where the store is open for writing."""

    def __init__(self, store: Store, plans: Sequence[Plan]) -> None:
        self._store = store
        self._rebuilt: dict[str, SweepTables] = {}
        """By sweep id, the tables that had to be derived here."""
        files = _members_and_runs(store, plans)
        own = [self._own_frames(plan, files) for plan in plans]
        self.members = _concat("members", [frames["members"] for frames in own])
        runs = _concat("runs", [frames["runs"] for frames in own])
        self.runs = _concat("runs", [runs, *self._reused_runs(runs)]).unique("run_id", keep="last", maintain_order=True)
        self.runs = rows_without_tokens(self.runs)
        is_lost = pl.col("status").is_in(STORED) & ~pl.col("run_id").is_in(self.runs["run_id"].implode())
        self.members = self.members.with_columns(
            status=pl.when(is_lost).then(pl.lit(RunStatus.PENDING.value)).otherwise("status")
        )

    def _own_frames(self, plan: Plan, files: Mapping[str, bytes | None]) -> Mapping[str, pl.DataFrame]:
        frames = {}
        for table in ("members", "runs"):
            if (frame := self._intact(files, table_key(table, plan.sweep_id))) is not None:
                frames[table] = frame
        if len(frames) == 2 and self._is_current(frames["members"], plan):
            return frames
        tables = self._rebuilt[plan.sweep_id] = SweepTables(self._store, plan)
        tables.scan(tables.missing())
        return tables.frames()

    def _is_current(self, members: pl.DataFrame, plan: Plan) -> bool:
        """Whether the table lists just the plan's runs, under the plan's labels, and no more can have been stored."""
        planned = members_frame(plan, defaultdict(RunEntry))
        if not members.drop("status", "error").equals(planned.drop("status", "error")):
            return False
        unstored = set(members["status"]) - set(STORED)
        return not unstored or (RunStatus.PENDING not in unstored and not self._has_interrupted_work)

    @cached_property
    def _has_interrupted_work(self) -> bool:
        """A sweep that was killed may have stored a run that another had given up on, without telling that one."""
        return bool(leases(self._store)[1])

    def _intact(self, files: Mapping[str, bytes | None], key: str) -> pl.DataFrame | None:
        try:
            return read_table(files[key], key, self._store.url)
        except DamageError as damage:
            if files[key] is not None:  # A sweep that has only just begun has no tables, and nothing is wrong.
                _log.warning("%s Until then, the records are read in its place.", damage)
            return None

    def _reused_runs(self, own: pl.DataFrame) -> list[pl.DataFrame]:
        """The rows of the stored members that other sweeps trained."""
        reused = self.members.filter(pl.col("status").is_in(STORED)).join(own, on="run_id", how="anti")
        wanted, users = set(reused["run_id"]), set(reused["sweep_id"])
        entries = [self._rebuilt[name].entries for name in users & self._rebuilt.keys()]
        outcomes = self._store.read_intact(Outcomes, map(outcomes_key, sorted(users - self._rebuilt.keys())))
        entries += [each.runs for each in outcomes.values()]
        owners = {entry.owner for each in entries for name, entry in each.items() if name in wanted and entry.owner}
        return self._rows("runs", owners, wanted, wanted)

    def rows(self, table: str, run_ids: Collection[str]) -> pl.DataFrame:
        """These stored runs' rows of `losses`, `metrics` or `audits`."""
        runs = self.runs.filter(pl.col("run_id").is_in(list(run_ids)))
        if table == "metrics":  # The records of those that have none need not be searched for any.
            runs = runs.filter(pl.col("run_id").is_in([name for name, its in final_metrics(runs).items() if its]))
        completed = set(runs.filter(status=RunStatus.COMPLETED)["run_id"])  # A diverged run may have no rows.
        return _concat(table, self._rows(table, set(runs["sweep_id"]), set(runs["run_id"]), completed))

    def _rows(self, table: str, owners: Set[str], wanted: Set[str], expected: Set[str]) -> list[pl.DataFrame]:
        """The `wanted` runs' rows in their owners' files. If an `expected` run has none, the records are read."""
        keys = [table_key(table, name) for name in sorted(owners - self._rebuilt.keys())]
        files = dict(zip(keys, self._store.files.read_many(keys), strict=True))
        frames = [frame for key in keys if (frame := self._intact(files, key)) is not None]
        frames += [self._rebuilt[name].rows(table) for name in sorted(owners & self._rebuilt.keys())]
        found = _concat(table, frames).filter(pl.col("run_id").is_in(list(wanted)))
        present = set(found["run_id"].unique())
        if expected <= present and len(frames) == len(owners):
            return [found]
        runs = []
        for _, run in read_runs(self._store, sorted(wanted - present), is_trusted=lambda key, file: True):
            if isinstance(run, StoredRun):
                runs.append(run)
            else:
                _log.warning("a run is left out: %s", run)
        return [found, run_frames(runs, self._store.url)[table]]


def _members_and_runs(store: Store, plans: Sequence[Plan]) -> dict[str, bytes | None]:
    """These sweeps' files of the two tables, through one pack for each name."""
    by_slug: dict[str, list[str]] = defaultdict(list)
    for plan in plans:
        by_slug[slug_of(plan.sweep_id)] += [table_key(table, plan.sweep_id) for table in ("members", "runs")]
    is_few = all(len(keys) <= MOST_UNPACKED for keys in by_slug.values())
    listing = {} if is_few else store.list_own(["tables/members", "tables/runs"])
    files: dict[str, bytes | None] = {}
    for name, keys in by_slug.items():
        files |= read_packed(store, f"tables-{name}", listing, keys)
    return files


def _concat(table: str, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(schema=SCHEMAS[table]), *frames])
