"""What every tracker is told of a run."""

import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from tinygpt.analysis.grouping.conditions import as_text, shown
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.settings.identity import digest, is_tuning_seed
from tinygpt.settings.layers import flatten
from tinygpt.store.tables.schemas import run_size
from tinygpt.system.store_paths import slug

_METRICS = ("validation_loss", "best_validation_loss", "training_loss", "bits_per_byte")
_SIZES = ("parameters", "tokens_seen", "seconds")


@dataclass(frozen=True)
class TrackedRun:
    run_id: str
    label: str
    """Such as `prose context=16 seed=3`."""
    status: str
    started_at: datetime
    finished_at: datetime
    settings: dict[str, bool | int | float | str]
    """By dotted key, with the corpus, the arm, and whether the run only served tuning."""
    scalars: list[tuple[str, int, float]]
    """Each one's name, step and value: the curves, and at the last step the final metrics."""


def tracked_runs(selection: Selection) -> list[TrackedRun]:
    """The stored runs, in planned order."""
    members = selection.members.unique("run_id", keep="last", maintain_order=True).select("run_id", "corpus", "varied")
    rows = members.join(selection.runs.drop("corpus"), on="run_id", maintain_order="left")
    losses, metrics = (
        selection.read_rows(table, rows["run_id"].to_list()).rows_by_key("run_id", named=True)
        for table in ("losses", "metrics")
    )
    return [_tracked(row, losses[row["run_id"]], metrics[row["run_id"]]) for row in rows.iter_rows(named=True)]


@cache
def _plain(name: str) -> str:
    """A metric's name as MLflow accepts it. One that has to change gets a hash, so that no two become one."""
    is_plain = len(name) <= 200 and re.fullmatch(r"[\w-]+([./ ][\w-]+)*", name)
    return name if is_plain else f"{slug(name)}-{digest(name, 6)}"


def _tracked(row: dict[str, Any], curve: list[dict[str, Any]], metrics: list[dict[str, Any]]) -> TrackedRun:
    varied = {key: value for key, value in json.loads(row["varied"]).items() if key != "corpus" and value is not None}
    is_tuning = is_tuning_seed(row["seed"])
    settings = varied | flatten(json.loads(row["settings"])) | {"corpus": row["corpus"], "tuning": is_tuning}
    words = [f"{key.rpartition('.')[2]}={shown(value, key)}" for key, value in varied.items()]
    scalars = [(f"loss/{it['split']}", it["step"], it["loss"]) for it in curve]
    scalars += [("learning_rate", it["step"], it["learning_rate"]) for it in curve if it["split"] == "batch"]
    scalars += [(f"metrics/{_plain(it['name'])}/{it['split']}", it["step"], it["value"]) for it in metrics]
    scalars += [(name, row["steps"] or 0, row[name]) for name in (*_METRICS, *_SIZES)]
    scalars.append(("flops", row["steps"] or 0, run_size(row).flops))
    return TrackedRun(
        row["run_id"],
        " ".join([row["corpus"], *words, "tuning" if is_tuning else f"seed={row['seed']}"]),
        row["status"],
        row["finished_at"] - timedelta(seconds=row["seconds"] or 0),
        row["finished_at"],
        {key: value if isinstance(value, bool | int | float) else as_text(value) for key, value in settings.items()},
        [scalar for scalar in scalars if scalar[2] is not None],
    )
