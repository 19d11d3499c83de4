"""`tinygpt.results`: a store's tables as Polars frames."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import polars as pl

from tinygpt.analysis.grouping.frame import run_frame
from tinygpt.analysis.grouping.selection import select, select_plans
from tinygpt.analysis.scaling.from_sweeps import study_sweeps
from tinygpt.analysis.scaling.study import Questions, as_json
from tinygpt.analysis.verdicts.old_runs import with_comparable_bits
from tinygpt.analysis.verdicts.stored_sweeps import select_and_compare
from tinygpt.reports.text.formatting import visible
from tinygpt.store.plans import find_plans, read_plans
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.store.studies import Study, find_study, study_names
from tinygpt.store.tables.evaluations import read_evaluations
from tinygpt.store.tables.ideas import ideas_frame
from tinygpt.store.tables.schemas import SCHEMAS, trials_frame

_log = logging.getLogger(__name__)


class Results:
    """A `sweep` is a name or an id, or a list of them. A name stands for all its sweeps and nights."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def runs(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per stored run: of the whole store, or of a sweep, reused runs included."""
        return self._table("runs", sweep)

    def losses(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per run, step and split."""
        return self._table("losses", sweep)

    def metrics(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per run, step, split and name: `gradient_norm`, and the metrics that a model returns."""
        return self._table("metrics", sweep)

    def audits(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per run and activation."""
        return self._table("audits", sweep)

    def members(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per planned run of a sweep, stored or not."""
        return self._table("members", sweep)

    def frame(self, sweep: str | Sequence[str] | None = None) -> pl.DataFrame:
        """One row per planned run, with its metrics and a typed column for each setting that was varied or tuned.

        The default sweep is the newest. The column `tuning` marks the runs that count toward no verdict.
        """
        return run_frame(with_comparable_bits(self._store, select(self._store, sweep or None)))

    def trials(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per trial of a tuned sweep, rung and tuning seed."""
        return pl.concat([pl.DataFrame(schema=SCHEMAS["trials"]), *map(trials_frame, self._plans(sweep))]).lazy()

    def evaluations(self, sweep: str | Sequence[str] | None = None) -> pl.LazyFrame:
        """One row per run and text that `tinygpt evaluate` has scored."""
        return read_evaluations(self._store, select_plans(self._store, self._plans(sweep)).runs).lazy()

    def ideas(self, study: str | None = None) -> pl.LazyFrame:
        """One row per idea that `tinygpt try` has judged: of the study with this name, or of all."""
        names = study_names(self._store) if study is None else [find_study(self._store, study).name]
        return ideas_frame(*(Study(self._store, it) for it in names)).lazy()

    def compare(
        self,
        sweep: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] = (),
        where: str | Sequence[str] = (),
        metric: str | None = None,
        baseline: str | Sequence[str] = (),
        margin: float | None = None,
        maximize: bool | None = None,
    ) -> pl.DataFrame:
        """One row per group, with the options of `tinygpt compare`. The default sweep is the newest.

        The notes that the command prints are logged as warnings.
        """
        _, comparison = select_and_compare(self._store, sweep, by, where, metric, baseline, margin, maximize)
        for note in (*comparison.headlines, *comparison.notes):
            _log.warning("%s", visible(note))
        return comparison.table

    def scaling(
        self,
        sweep: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] = (),
        where: str | Sequence[str] = (),
        metric: str | None = None,
        count: str = "all",
        budget: float | Sequence[float] = (),
        parameters: float | Sequence[float] = (),
        tokens: float | Sequence[float] = (),
    ) -> dict[str, Any]:
        """Scaling laws, their checks and predictions, as `tinygpt scaling --json` gives them."""
        questions = Questions.checked(budget, parameters, tokens)
        return as_json(study_sweeps(self._store, sweep, by, where, metric, count), questions)

    def _plans(self, sweep: str | Sequence[str] | None) -> list[Plan]:
        if sweep is None:
            return [it for it in read_plans(self._store, warn=True) if not it.pruned]
        return find_plans(self._store, sweep)

    def _table(self, table: str, sweep: str | Sequence[str] | None) -> pl.LazyFrame:
        selection = select_plans(self._store, self._plans(sweep))
        frame: pl.DataFrame | pl.LazyFrame = getattr(selection, table)
        if table == "runs" and not with_comparable_bits(self._store, selection).runs.equals(selection.runs):
            _log.warning(
                "some runs counted bits_per_byte over other text than the rest. This table "
                "has the stored values; frame() and compare() rescale them or leave them out."
            )
        if table == "runs" and sweep is not None:  # A reused run takes this sweep's name for its corpus.
            names = selection.members.select("run_id", "corpus").unique("run_id", keep="last")
            frame = selection.runs.update(names, on="run_id")
        return frame.lazy()


def results(store: str | os.PathLike[str] | None = None) -> Results:
    """The results in a store: a folder or an s3:// URL, by default $TINYGPT_STORE or ./tinygpt-store."""
    return Results(Store.existing(store))
