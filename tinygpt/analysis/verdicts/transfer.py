"""How much of a study's gain holds on another text.

A long series fits its validation text, since every idea is chosen by that. Each champion is set against the one before
it on the runs of its test, on both texts, so the two differences share their seeds' luck.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import polars as pl

from tinygpt.analysis.grouping.selection import Scores
from tinygpt.analysis.verdicts.series import Pair, difference_of, means_of
from tinygpt.analysis.verdicts.standings import interval_columns
from tinygpt.settings.identity import run_id
from tinygpt.store.studies import Idea, Study


def champions_runs(study: Study) -> list[str]:
    return [run_id(name, seed) for it in study.champions for name in (*_own(it), *it.rivals) for seed in it.seeds]


def transfer(study: Study, runs: pl.DataFrame, scores: Scores) -> list[dict[str, Any]]:
    """A row for each champion. `runs` has the rows of `champions_runs`, and `scores` theirs on the other text."""
    is_bits = any(idea.metric == "bits_per_byte" for idea in study.champions)
    metric = "bits_per_byte" if is_bits else "loss"
    other = {name: dict(scores.frame.select("run_id", name).rows()) for name in ("loss", "bits_per_byte")}
    validation = dict(runs.select("run_id", "bits_per_byte" if is_bits else "validation_loss").rows())
    rows = []
    for idea in study.champions:
        row: dict[str, Any] = {"idea": idea.number, "note": idea.note, "corpus": scores.text.name, "metric": metric}
        for name, values in other.items():
            known = [it for it in _by_seed(_own(idea), idea, values) if it is not None]
            row[name] = fmean(known) if known else None
        row |= dict.fromkeys(["difference", "difference_low", "difference_high", "validation_difference"])
        pairs = _pairs(idea, other[metric])
        if means := means_of(pairs):
            row["difference"] = means[0] - means[1]
        if difference := difference_of(pairs):
            row |= interval_columns("difference", *difference.interval)
        if means := means_of(_pairs(idea, validation)):
            row["validation_difference"] = means[0] - means[1]
        rows.append(row | {"seeds": len(idea.seeds)})
    return rows


def _own(idea: Idea) -> list[str]:
    return [it.configuration.config_id for it in idea.entrants]


def _pairs(idea: Idea, values: Mapping[str, float | None]) -> list[Pair]:
    return list(zip(_by_seed(_own(idea), idea, values), _by_seed(idea.rivals, idea, values), strict=True))


def _by_seed(config_ids: Sequence[str], idea: Idea, values: Mapping[str, float | None]) -> list[float | None]:
    """For each of the idea's seeds the mean over the corpora, or None if any lacks a value."""
    found = ([it for name in config_ids if (it := values.get(run_id(name, seed))) is not None] for seed in idea.seeds)
    return [fmean(its) if its and len(its) == len(config_ids) else None for its in found]
