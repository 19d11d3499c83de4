"""The table `ideas`, which is derived from the studies' records, with a file for each study."""

from typing import Any

import polars as pl

from tinygpt.store.parquet import to_parquet
from tinygpt.store.studies import Idea, Study
from tinygpt.store.tables.sweep_tables import MOST_REWRITES, write_derived
from tinygpt.system.store_paths import ideas_key

SCHEMA = pl.Schema(
    {
        "study": pl.String(),
        "idea": pl.Int64(),
        **dict.fromkeys(["note", "decision", "reason"], pl.String()),
        "champion": pl.Int64(),
        "metric": pl.String(),
        **dict.fromkeys(["score", "difference", "difference_low", "difference_high", "level"], pl.Float64()),
        **dict.fromkeys(["seeds", "trained"], pl.Int64()),
        **dict.fromkeys(["seconds", "flops_ratio", "parameters_ratio"], pl.Float64()),
        "decided_at": pl.Datetime("us", "UTC"),
        **dict.fromkeys(["sweep_id", "diff"], pl.String()),
    }
)


def idea_row(study: Study, idea: Idea) -> dict[str, Any]:
    renamed = {"study": study.name, "idea": idea.number, "seeds": len(idea.seeds)}
    return {column: renamed[column] if column in renamed else getattr(idea, column) for column in SCHEMA}


def idea_json(study: Study, idea: Idea) -> dict[str, Any]:
    """The row as JSON values."""
    return idea_row(study, idea) | {"decided_at": idea.decided_at.isoformat()}


def ideas_frame(*studies: Study) -> pl.DataFrame:
    return pl.DataFrame([idea_row(study, idea) for study in studies for idea in study.ideas], schema=SCHEMA)


def write_ideas(study: Study) -> None:
    """Write the study's table, and check it afterwards, since another try may have added an idea meanwhile."""
    study.make_missing_copies()
    for _ in range(MOST_REWRITES):
        study.read_new()
        content = to_parquet(ideas_frame(study)) if study.ideas else None
        if study.store.read(ideas_key(study.id)) == content:
            return
        write_derived(study.store, {ideas_key(study.id): content})
