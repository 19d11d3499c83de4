"""What runs can be compared by: a column of the table `runs`, or the last value of a metric that they logged."""

import re
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from tinygpt.outcomes import ACCURACIES, FinalMetrics
from tinygpt.system.errors import InputError, did_you_mean

METRICS = ("validation_loss", "bits_per_byte", "best_validation_loss", "training_loss", "seconds")
"""The columns. A model's metric of the same name never stands in for one."""
BUILT_IN = (*METRICS, "gradient_norm")
SOLVED = 0.95
"""A run has solved its examples if its accuracy or exact match is at least this."""
_MOST_LISTED = 20


def metric_name(word: str | None) -> str | None:
    """A built-in name may be written in any case and with hyphens. A model's own is taken as it is."""
    if not word:
        return None
    name = word.strip().lower().replace("-", "_")
    return name if name in BUILT_IN else word


def check_metric(word: str | None, logged: Collection[str]) -> None:
    """`logged` has the names that the models return."""
    known = list(dict.fromkeys([*BUILT_IN, *sorted(logged)]))
    if (name := metric_name(word)) and name not in known:
        choices = ", ".join(it[:80] for it in known[:_MOST_LISTED]) + ", …" * bool(known[_MOST_LISTED:])
        raise InputError(f"--metric: {name[:80]!r} is not a metric.{did_you_mean(name, known)} Choose from: {choices}.")


def is_accuracy(metric: str | None) -> bool:
    """Whether its name says that it is a share of right answers, so that higher is better."""
    words = re.findall("[a-z]+", (metric or "").lower())
    says_so = "accuracy" in words or "acc" in words or words[-2:] == ["exact", "match"]
    return says_so and {"loss", "error", "gap", "drop"}.isdisjoint(words)


def chance_of(metric: str | None) -> pl.Expr:
    """For rows of the table `runs`. It is null unless the metric is one of the `ACCURACIES` of examples."""
    found = pl.col("extra").str.json_path_match(f"$.chance.{metric}") if metric in ACCURACIES else pl.lit(None)
    return found.cast(pl.Float64).alias("chance")


def loss_growth(metric: str | None) -> pl.Expr:
    """The last loss over the first. Null under an accuracy, which is sound even if wrong answers are given surely."""
    return pl.when(chance_of(metric).is_null()).then(pl.col("validation_loss") / pl.col("validation_loss_before"))


def may_jump(metric: str, kind: str | None, values: Iterable[float | None]) -> bool:
    """Whether seeds may split into those that solve the examples and those that do not. `kind` is `data.kind`."""
    is_solvable = kind == "task" or (kind == "examples" and any(abs(it or 0) >= SOLVED for it in values))
    return metric in ACCURACIES and is_solvable


def is_maximized(metric: str | None, maximize: bool | None) -> bool:
    """Whether higher is better: as the user said, or else as the metric's name implies."""
    return is_accuracy(metric) if maximize is None else maximize


def last_values(finals: Mapping[str, FinalMetrics], name: str) -> dict[str, float | None]:
    """A logged metric by run id. To be comparable, all are of one split: validation, if any run has that."""
    split = "validation" if any("validation" in its.get(name, ()) for its in finals.values()) else "batch"
    return {run_id: its.get(name, {}).get(split) for run_id, its in finals.items()}
