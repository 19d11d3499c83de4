"""The four Parquet tables. Their columns and types never change: later facts go into `settings` or `extra`."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import polars as pl

from tinygpt.store.records import STORE_VERSION, Plan, RunEntry, sha256
from tinygpt.store.runs import StoredRun
from tinygpt.system.errors import DamageError

RUN_TABLES = ("runs", "losses", "audits")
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
}

# A file's hash stands in its own footer, after this mark. It is taken with zeros in its place.
_SEAL_MARK, _BLANK_SEAL = b"tinygpt-sha256:", b"0" * 64


def _split_at_seal(content: bytes) -> tuple[bytes, bytes, bytes]:
    before, mark, rest = content.rpartition(_SEAL_MARK)
    return before + mark, rest[:64], rest[64:]


def to_parquet(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    footer = {"tinygpt.version": str(STORE_VERSION), "tinygpt.seal": (_SEAL_MARK + _BLANK_SEAL).decode()}
    frame.write_parquet(buffer, metadata=footer)
    before, _, after = _split_at_seal(buffer.getvalue())
    return before + sha256(buffer.getvalue()).encode() + after


def checked_parquet(content: bytes | None, key: str) -> bytes:
    if content is None:
        raise DamageError(key, "is missing")
    before, seal, after = _split_at_seal(content)
    if sha256(before + _BLANK_SEAL + after).encode() != seal:
        raise DamageError(key, "does not match its hash")
    return content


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
        "settings": _json(settings),
        "extra": _json(record.extra),
    }


def _frame(table: str, rows: Iterable[Sequence[Any]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), schema=SCHEMAS[table], orient="row")


def run_frames(runs: Sequence[StoredRun], store_url: str) -> dict[str, pl.DataFrame]:
    """These runs' rows of each of the `RUN_TABLES`."""
    return {
        "runs": pl.DataFrame([_run_row(run, store_url) for run in runs], schema=SCHEMAS["runs"]),
        "losses": _frame("losses", ((run.record.run_id, *point) for run in runs for point in run.curve.points)),
        "audits": _frame(
            "audits", ((run.record.run_id, name, *span) for run in runs for name, span in run.audit.ranges.items())
        ),
    }


def members_frame(plan: Plan, entries: Mapping[str, RunEntry]) -> pl.DataFrame:
    rows = []
    for group in [] if plan.pruned else plan.configurations:
        varied = _json(group.varied)
        for seed, run_id in zip(group.seeds, group.run_ids(), strict=True):
            standing = entries[run_id]
            sweep = plan.sweep, plan.sweep_id, plan.night
            run = run_id, group.config_id, standing.status, group.corpus, group.settings["context"], seed
            rows.append((*sweep, *run, varied, standing.error))
    return _frame("members", rows)
