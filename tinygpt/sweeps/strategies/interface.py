"""Strategies: what a sweep adds to its plan after each round of training."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import polars as pl

from tinygpt.analysis.grouping.groups import BLOWN_UP
from tinygpt.analysis.grouping.metrics import METRICS, last_values, loss_growth
from tinygpt.store.records import Plan
from tinygpt.store.tables.schemas import final_metrics
from tinygpt.system.errors import InputError


@dataclass(frozen=True)
class RoundResults:
    """What a strategy goes by. Every run of the plan is stored."""

    undecided: Set[str]
    """The config_ids that more seeds would help."""
    read_runs: Callable[[], pl.DataFrame]
    """Fetches the plan's rows of the `runs` table."""

    @cached_property
    def runs(self) -> pl.DataFrame:
        return self.read_runs()

    def sound_values(self, metric: str) -> dict[str, float | None]:
        """By run id, for the runs that neither diverged nor blew up."""
        runs = self.runs.filter(loss_growth(metric).fill_null(1) <= BLOWN_UP, status="completed")
        return (
            dict(runs.select("run_id", metric).rows())
            if metric in METRICS
            else last_values(final_metrics(runs), metric)
        )

    def metric_by_run(self, metric: str, run_ids: Sequence[str]) -> dict[str, float | None]:
        """By run id. A run that diverged has None. Raises where ranking these runs by the metric would mislead."""
        runs = self.runs.filter(pl.col("run_id").is_in(run_ids))
        if metric in METRICS:
            return dict(runs.select("run_id", pl.when(status="completed").then(metric)).iter_rows())
        finals, completed = final_metrics(runs), runs.filter(status="completed")
        if old := [sweep for name, sweep in completed.select("run_id", "sweep_id").rows() if name not in finals]:
            raise InputError(
                f"trials that {old[0]} trained are from before metrics were stored, so they have no {metric}. "
                "Use another --store, or prune the sweeps that have them."
            )
        if completed.height and not any(metric in its for its in finals.values()):
            raise InputError(f"no trial has a finite {metric}, so there is nothing to tune by. Choose another metric.")
        return dict.fromkeys(runs["run_id"]) | last_values(finals, metric)


class Strategy(Protocol):
    def next_round(self, plan: Plan, results: RoundResults) -> Plan | None:
        """The plan with what to train next. None ends the sweep.

        The answer must depend on nothing but the arguments, so that a sweep that is submitted again goes on as before.
        """
