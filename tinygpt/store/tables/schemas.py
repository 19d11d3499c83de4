"""A sweep's Parquet tables. Their columns and types never change: later facts go into `settings` or `extra`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any, NamedTuple

import polars as pl

from tinygpt.outcomes import FinalMetrics
from tinygpt.settings.identity import run_id
from tinygpt.store.parquet import checked_parquet, to_parquet
from tinygpt.store.records import Outcomes, Plan, RunEntry, sha256
from tinygpt.store.runs import StoredRun
from tinygpt.store.upgrade import unrecorded_size, without_tokens
from tinygpt.system.store_paths import outcomes_key, table_key
from tinygpt.system.urls import redacted_values

RUN_TABLES = ("runs", "losses", "metrics", "audits")
"""The tables that hold a run in the files of the sweep that trained it."""

_TEXT, _WHOLE, _REAL = pl.String(), pl.Int64(), pl.Float64()

SCHEMAS: dict[str, pl.Schema] = {
    "runs": pl.Schema(
        {
            **dict.fromkeys(["run_id", "config_id", "parent_run_id", "sweep", "sweep_id", "status"], _TEXT),
            "recipe": _TEXT,
            "engine": _TEXT,
            "numerics_version": _WHOLE,
            **dict.fromkeys(["device", "precision", "tokenizer", "corpus", "corpus_sha256"], _TEXT),
            **dict.fromkeys(["context", "seed", "steps", "batch_size"], _WHOLE),
            "learning_rate": _REAL,
            "parameters": _WHOLE,
            "tokens_seen": _WHOLE,
            **dict.fromkeys(["training_loss_before", "validation_loss_before", "training_loss"], _REAL),
            **dict.fromkeys(["validation_loss", "best_validation_loss", "bits_per_byte", "seconds"], _REAL),
            "finished_at": pl.Datetime("us", "UTC"),
            **dict.fromkeys(["checkpoint", "settings", "extra"], _TEXT),
        }
    ),
    "losses": pl.Schema({"run_id": _TEXT, "step": _WHOLE, "split": _TEXT, "loss": _REAL, "learning_rate": _REAL}),
    "metrics": pl.Schema({"run_id": _TEXT, "step": _WHOLE, "split": _TEXT, "name": _TEXT, "value": _REAL}),
    "audits": pl.Schema({"run_id": _TEXT, "activation": _TEXT, "min": _REAL, "max": _REAL}),
    "members": pl.Schema(
        {
            "sweep": _TEXT,
            "sweep_id": _TEXT,
            "night": pl.Date(),
            **dict.fromkeys(["run_id", "config_id", "status", "corpus"], _TEXT),
            "context": _WHOLE,
            "seed": _WHOLE,
            "varied": _TEXT,
            "error": _TEXT,
        }
    ),
    "trials": pl.Schema(
        {
            **dict.fromkeys(["sweep_id", "group"], _TEXT),
            **dict.fromkeys(["trial", "rung", "seed"], _WHOLE),
            **dict.fromkeys(["run_id", "values"], _TEXT),
            "score": _REAL,
            "chosen": pl.Boolean(),
        }
    ),
}


def checkpoint_below(store_url: str) -> pl.Expr:
    """The `checkpoint` column for a store that may have moved since its tables were written."""
    return (pl.lit(f"{store_url}/") + pl.col("checkpoint").str.extract(r"(runs/[^/]+/[^/]+)$")).alias("checkpoint")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _run_row(run: StoredRun, store_url: str) -> dict[str, Any]:
    record, settings = run.record, run.record.settings
    checkpoint = record.files.get("checkpoint")
    return {
        **{name: value for name, value in record if name in SCHEMAS["runs"]},
        **{name: settings[name] for name in ("recipe", "engine", "device", "precision", "context", "seed")},
        **asdict(record.figures),
        "tokenizer": settings["data"]["tokenizer"],
        "batch_size": settings["training"]["batch_size"],
        "learning_rate": settings["optimizer"]["learning_rate"],
        "checkpoint": checkpoint and f"{store_url}/runs/{record.run_id}/{checkpoint.name}",
        "settings": _json(without_tokens(settings)),
        "extra": _json(record.extra),
    }


def _frame(table: str, rows: Iterable[Sequence[Any]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), schema=SCHEMAS[table], orient="row")


def run_frames(runs: Sequence[StoredRun], store_url: str) -> dict[str, pl.DataFrame]:
    """These runs' rows of each of the `RUN_TABLES`."""
    return {
        "runs": pl.DataFrame([_run_row(run, store_url) for run in runs], schema=SCHEMAS["runs"]),
        "losses": _frame("losses", ((run.record.run_id, *point) for run in runs for point in run.curve.points)),
        "metrics": _frame("metrics", ((run.record.run_id, *point) for run in runs for point in run.curve.metrics)),
        "audits": _frame(
            "audits", ((run.record.run_id, name, *span) for run in runs for name, span in run.audit.ranges.items())
        ),
    }


def members_frame(plan: Plan, entries: Mapping[str, RunEntry]) -> pl.DataFrame:
    rows = []
    for each in [] if plan.pruned else plan.configurations:
        varied = _json(redacted_values(each.varied))
        for seed, name in zip(each.seeds, each.run_ids(), strict=True):
            entry = entries[name]
            sweep = plan.sweep, plan.sweep_id, plan.night
            run = name, each.config_id, entry.status, each.corpus, each.settings["context"], seed
            rows.append((*sweep, *run, varied, entry.error))
    return _frame("members", rows)


def trials_frame(plan: Plan) -> pl.DataFrame:
    """A row for each seed of each trial, at each rung that it reached."""
    rows = []
    for search in [] if plan.pruned else plan.searches:
        for number, trial in enumerate(search.trials):
            values = _json(redacted_values(trial.values))
            for rung, attempt in enumerate(trial.attempts):
                for seed, score in zip_longest(search.seeds, attempt.scores or ()):
                    name = attempt.config_id and run_id(attempt.config_id, seed)
                    place = plan.sweep_id, search.group, number, rung, seed
                    rows.append((*place, name, values, score, number == search.chosen))
    return _frame("trials", rows)


def tables_of(plan: Plan) -> list[str]:
    """The tables in which a sweep may have a file."""
    return [table for table in SCHEMAS if table != "trials" or plan.searches]


def sweep_frames(
    plan: Plan, entries: Mapping[str, RunEntry], rows: Mapping[str, pl.DataFrame]
) -> dict[str, pl.DataFrame]:
    """A sweep's part of each table, from its plan, each planned run's entry, and the rows of the runs that it trained.

    A pruned sweep with no run left has no tables. Nor has a sweep `metrics` unless that has rows, so the files that
    earlier releases wrote are still all that their records give.
    """
    if plan.pruned and rows["runs"].is_empty():
        return {}
    frames = {table: rows[table].sort("run_id", maintain_order=True) for table in RUN_TABLES}
    if frames["metrics"].is_empty():
        del frames["metrics"]
    frames["runs"] = frames["runs"].sort("corpus", "context", "config_id", "seed")
    frames["members"] = members_frame(plan, entries)
    return frames | ({"trials": trials_frame(plan)} if plan.searches else {})


def derived_keys(sweep_id: str, tables: Iterable[str] = SCHEMAS) -> list[str]:
    """The keys of a sweep's tables, and last of its outcomes."""
    return [*(table_key(table, sweep_id) for table in tables), outcomes_key(sweep_id)]


def derived_files(
    plan: Plan, entries: Mapping[str, RunEntry], frames: Mapping[str, pl.DataFrame]
) -> dict[str, bytes | None]:
    """What each of `derived_keys` should hold. None means that it should not exist."""
    keys = derived_keys(plan.sweep_id, tables_of(plan))
    if not frames:
        return dict.fromkeys(keys)
    tables = {table: to_parquet(frames[table]) for table in tables_of(plan) if table in frames}
    outcomes = Outcomes(runs=dict(entries), tables={table: sha256(content) for table, content in tables.items()})
    return dict(zip(keys, [*map(tables.get, tables_of(plan)), outcomes.to_bytes()], strict=True))


def read_table(content: bytes | None, key: str, store_url: str) -> pl.DataFrame:
    """Raises DamageError unless the file is intact."""
    frame = pl.read_parquet(checked_parquet(content, key))
    return frame.with_columns(checkpoint_below(store_url)) if "checkpoint" in frame.columns else frame


def final_metrics(runs: pl.DataFrame) -> dict[str, FinalMetrics]:
    """By run id, for these rows of the table `runs`. It lacks the runs from before metrics were stored."""
    found = runs.select("run_id", pl.col("extra").str.json_path_match("$.final_metrics")).drop_nulls()
    return {name: json.loads(text) for name, text in found.iter_rows()}


class RunSize(NamedTuple):
    flops: float
    non_embedding_parameters: int


def run_size(row: Mapping[str, Any]) -> RunSize:
    """Of a stored row of the `runs` table."""
    settings, extra = (json.loads(it) if isinstance(it, str) else it for it in (row["settings"], row["extra"]))
    if extra.keys() >= set(RunSize._fields):
        return RunSize(*(extra[name] for name in RunSize._fields))
    return RunSize(*unrecorded_size(settings, row["parameters"], row["tokens_seen"]))
