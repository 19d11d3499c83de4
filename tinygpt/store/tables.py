"""The four Parquet tables. Their columns and types never change: later facts go into `settings` or `extra`."""

import polars as pl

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
