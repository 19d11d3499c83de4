"""One wide table of a selection's runs, with a typed column for each setting that differs between them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from tinygpt.analysis.grouping.conditions import as_text
from tinygpt.analysis.grouping.edits import edited_keys
from tinygpt.analysis.grouping.metrics import METRICS
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.settings.identity import is_tuning_seed
from tinygpt.store.tables.schemas import run_size

_FIGURES = (*METRICS, "validation_loss_before", "training_loss_before", "steps", "parameters", "tokens_seen")


def flops_per_token(runs: pl.DataFrame) -> dict[str, float]:
    """By config_id, for these rows of the table `runs`. It lacks those whose FLOPs are unknown."""
    examples = (
        runs.filter(pl.col("tokens_seen") > 0, pl.col("parameters") > 0).unique("config_id").iter_rows(named=True)
    )
    return {row["config_id"]: flops / row["tokens_seen"] for row in examples if (flops := run_size(row).flops)}


def run_frame(selection: Selection) -> pl.DataFrame:
    """A row for each planned run. A run that several of the sweeps planned has the newest one's names."""
    members = selection.members.unique("run_id", keep="last", maintain_order=True)
    rates = pl.col("config_id").replace_strict(flops_per_token(selection.runs), default=None, return_dtype=pl.Float64)
    stored = selection.runs.select("run_id", *_FIGURES, flops=rates * pl.col("tokens_seen"), stored="status")
    frame = members.join(stored, on="run_id", how="left", maintain_order="left").select(
        *("run_id", "seed", "corpus", pl.coalesce("stored", "status").alias("status"), *_FIGURES, "flops"),
        *("sweep_id", "night", "context", pl.Series("tuning", map(is_tuning_seed, members["seed"]), pl.Boolean)),
    )

    known = selection.configurations
    keys = [key for each in known.values() for key in each.varied]
    keys += [key for plan in selection.plans for search in plan.searches for key in search.space]
    keys += edited_keys(selection)
    rows = [known[name].facts for name in members.select("sweep_id", "config_id").rows()]
    wanted = [key for key in dict.fromkeys(keys) if key not in frame.columns]
    return frame.with_columns(_typed(key, [row.get(key) for row in rows]) for key in wanted)


def _typed(name: str, values: Sequence[Any]) -> pl.Series:
    """A column of the values' own type. Values of several types, such as 100 and "epoch", become text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int, float}:
        return pl.Series(name, values, pl.Float64, strict=False)
    if len(kinds) == 1:
        with suppress(TypeError, OverflowError, pl.exceptions.PolarsError):  # Lists may mix types too.
            return pl.Series(name, values)
    return pl.Series(name, [None if value is None else as_text(value) for value in values], pl.String)
