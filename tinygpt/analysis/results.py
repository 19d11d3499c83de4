"""`tinygpt.results`: a store's tables as Polars frames."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

import polars as pl

from tinygpt.analysis.comparison import DEFAULT_MARGIN, Comparison, compare
from tinygpt.analysis.selection import Selection
from tinygpt.errors import DamageError, InputError, did_you_mean
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.store.tables import SCHEMAS, checked_parquet, checkpoint_below, table_key


class Results:
    """A `sweep` is a name or an id. A name stands for every sweep of that name, such as all nights of a schedule."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def runs(self, sweep: str | None = None) -> pl.LazyFrame:
        """One row per stored run: of the whole store, or of a sweep, reused runs included."""
        return self._table("runs", sweep)

    def losses(self, sweep: str | None = None) -> pl.LazyFrame:
        """One row per run, step and split."""
        return self._table("losses", sweep)

    def audits(self, sweep: str | None = None) -> pl.LazyFrame:
        """One row per run and activation."""
        return self._table("audits", sweep)

    def members(self, sweep: str | None = None) -> pl.LazyFrame:
        """One row per planned run of a sweep, stored or not."""
        return self._table("members", sweep)

    def compare(
        self,
        sweep: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] = (),
        where: str | Sequence[str] = (),
        metric: str | None = None,
        baseline: str | Sequence[str] = (),
        margin: float | None = None,
    ) -> pl.DataFrame:
        """One row per group, with the options of `tinygpt compare`. The default sweep is the newest."""
        return select_and_compare(self._store, sweep, by, where, metric, baseline, margin)[1].table

    def _table(self, table: str, sweep: str | None) -> pl.LazyFrame:
        if sweep is None:
            return _scan(self._store, table, _files_of(self._store, table))
        selection = select(self._store, [sweep])
        frame: pl.DataFrame | pl.LazyFrame = getattr(selection, table)
        if table == "runs":  # A reused run takes this sweep's name for its corpus.
            names = selection.members.select("run_id", "corpus").unique("run_id", keep="last")
            frame = selection.runs.update(names, on="run_id")
        return frame.lazy()


def results(store: str | os.PathLike[str] | None = None) -> Results:
    """The results in a store: a folder or an s3:// URL, by default $TINYGPT_STORE or ./tinygpt-store."""
    return Results(Store.existing(store))


def _listed(value: str | Sequence[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _files_of(store: Store, table: str) -> list[str]:
    return sorted(key for key in store.list_own([f"tables/{table}"]) if key.endswith(".parquet"))


def _scan(store: Store, table: str, keys: Sequence[str]) -> pl.LazyFrame:
    """Files are fetched and checked here, since Polars would neither notice damage nor give up on a silent server."""
    contents = [checked_parquet(content, key) for key, content in zip(keys, store.files.read_many(keys), strict=True)]
    frame = pl.scan_parquet(contents) if contents else pl.LazyFrame(schema=SCHEMAS[table])
    return frame.with_columns(checkpoint_below(store.url)) if table == "runs" else frame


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


def select_and_compare(
    store: Store,
    sweeps: str | Sequence[str] | None,
    by: str | Sequence[str] | None = None,
    where: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: str | Sequence[str] | None = None,
    margin: float | None = None,
) -> tuple[Selection, Comparison]:
    """A sweep that trained until decided is judged as it was then, unless the options say otherwise."""
    plans = find_plans(store, _listed(sweeps))
    selection = select_plans(store, plans)
    rule = (len({plan.sweep for plan in plans}) == 1 and plans[-1].rule) or {}
    against = partial(
        compare,
        selection,
        by=by or (),
        where=where or (),
        metric=metric or rule.get("metric"),
        margin=rule.get("margin", DEFAULT_MARGIN) if margin is None else margin,
    )
    if not baseline and rule.get("baseline"):
        with suppress(InputError):  # `where` or `by` may have left no such group.
            return selection, against(baseline=rule["baseline"])
    return selection, against(baseline=baseline or ())


def select_plans(store: Store, plans: Sequence[Plan]) -> Selection:
    members = _scan(store, "members", [table_key("members", plan.sweep_id) for plan in plans]).collect()
    wanted = pl.col("run_id").is_in(members["run_id"].unique().to_list())
    stored = set(members.filter(pl.col("status").is_in(["completed", "diverged"]))["run_id"])
    runs = _runs(store, [table_key("runs", plan.sweep_id) for plan in plans], wanted, stored)
    owners = sorted(set(runs["sweep_id"]))
    losses, audits = (
        _scan(store, table, [table_key(table, owner) for owner in owners]).filter(wanted)
        for table in ("losses", "audits")
    )
    title = ", ".join(dict.fromkeys(plan.sweep for plan in plans))
    return Selection(title, members, runs, losses, audits, list(dict.fromkeys(plan.command for plan in plans)))


def _runs(store: Store, own: list[str], wanted: pl.Expr, stored: Collection[str]) -> pl.DataFrame:
    """The wanted rows of the sweeps' own files and, if some stored run is not among them, of the others."""
    runs = _scan(store, "runs", own).filter(wanted).collect()
    if lacking := set(stored) - set(runs["run_id"]):
        others = [key for key in _files_of(store, "runs") if key not in own]
        runs = pl.concat([runs, _scan(store, "runs", others).filter(wanted).collect()])
        if lacking := lacking - set(runs["run_id"]):
            raise DamageError("tables/runs", f"lacks the rows of {len(lacking)} stored runs")
    return runs.unique("run_id", keep="last", maintain_order=True)
