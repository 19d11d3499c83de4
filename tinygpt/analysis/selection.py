"""The rows that belong to some sweeps: what every analysis starts from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from tinygpt.outcomes import STORED
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.store.tables import SCHEMAS, checked_parquet, checkpoint_below
from tinygpt.system.errors import DamageError, InputError, did_you_mean
from tinygpt.system.store_paths import table_key


@dataclass(frozen=True)
class Selection:
    title: str
    """The sweeps' names or ids, as asked for."""
    members: pl.DataFrame
    """Their rows of `members`, oldest sweep first and in planned order. Overlapping sweeps repeat a run_id."""
    runs: pl.DataFrame
    """The stored runs among them, each once, whichever sweep trained it."""
    losses: pl.LazyFrame
    audits: pl.LazyFrame
    commands: Sequence[str] = ()
    """Shell commands that reproduce them."""


def find_plans(store: Store, sweeps: Sequence[str]) -> list[Plan]:
    """The plans with these names or ids, oldest first. With none given, the newest sweep (and its earlier nights)."""
    plans = [plan for plan in store.plans() if not plan.pruned]
    if not plans:
        raise InputError(f"there is no sweep in {store.url}. Run `tinygpt sweep`, or name another store with --store.")
    if not sweeps:
        return find_plans(store, [plans[-1].sweep]) if plans[-1].night else plans[-1:]
    names = list(dict.fromkeys(plan.sweep for plan in reversed(plans)))
    known = [*names, *(plan.sweep_id for plan in plans)]
    hint = f" The newest are: {', '.join(names[:5])}."
    if unknown := [sweep for sweep in sweeps if sweep not in known]:
        raise InputError(
            *(f"there is no sweep {it!r} in {store.url}.{did_you_mean(it, known) or hint}" for it in unknown)
        )
    return [plan for plan in plans if plan.sweep in sweeps or plan.sweep_id in sweeps]


def select(store: Store, sweeps: Sequence[str]) -> Selection:
    return select_plans(store, find_plans(store, sweeps))


def select_plans(store: Store, plans: Sequence[Plan]) -> Selection:
    members = scan_table(store, "members", [table_key("members", plan.sweep_id) for plan in plans]).collect()
    wanted = pl.col("run_id").is_in(members["run_id"].unique().to_list())
    stored = set(members.filter(pl.col("status").is_in(STORED))["run_id"])
    runs = _runs(store, [table_key("runs", plan.sweep_id) for plan in plans], wanted, stored)
    owners = sorted(set(runs["sweep_id"]))
    losses, audits = (
        scan_table(store, table, [table_key(table, owner) for owner in owners]).filter(wanted)
        for table in ("losses", "audits")
    )
    title = ", ".join(dict.fromkeys(plan.sweep for plan in plans))
    return Selection(title, members, runs, losses, audits, list(dict.fromkeys(plan.command for plan in plans)))


def table_files(store: Store, table: str) -> list[str]:
    return sorted(key for key in store.list_own([f"tables/{table}"]) if key.endswith(".parquet"))


def scan_table(store: Store, table: str, keys: Sequence[str]) -> pl.LazyFrame:
    """Files are fetched and checked here, since Polars would neither notice damage nor give up on a silent server."""
    contents = [checked_parquet(content, key) for key, content in zip(keys, store.files.read_many(keys), strict=True)]
    frame = pl.scan_parquet(contents) if contents else pl.LazyFrame(schema=SCHEMAS[table])
    return frame.with_columns(checkpoint_below(store.url)) if table == "runs" else frame


def _runs(store: Store, own: list[str], wanted: pl.Expr, stored: Collection[str]) -> pl.DataFrame:
    """The wanted rows of the sweeps' own files and, if some stored run is not among them, of the others."""
    runs = scan_table(store, "runs", own).filter(wanted).collect()
    if lacking := set(stored) - set(runs["run_id"]):
        others = [key for key in table_files(store, "runs") if key not in own]
        runs = pl.concat([runs, scan_table(store, "runs", others).filter(wanted).collect()])
        if lacking := lacking - set(runs["run_id"]):
            raise DamageError("tables/runs", f"lacks the rows of {len(lacking)} stored runs")
    return runs.unique("run_id", keep="last", maintain_order=True)
