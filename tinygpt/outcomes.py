"""How a run ends: its status, its metrics, and the events that it reports on the way."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal, NamedTuple

Event = dict[str, Any]
"""What a run reports while it trains. The key `event` names its kind; docs/training.md lists them."""


Split = Literal["batch", "training", "validation"]

ACCURACIES = ("accuracy", "exact_match")
"""The metrics of examples: the shares of scored targets, and of whole examples, that the likeliest tokens get right."""


class RunStatus(StrEnum):
    # A stored run has one of these two.
    COMPLETED = "completed"
    DIVERGED = "diverged"
    # Why a planned run is not stored.
    PENDING = "pending"
    FAILED = "failed"
    CANCELLED = "cancelled"
    # What came of training a stored run again, to check its bits. These are never stored.
    REPRODUCED = "reproduced"
    DRIFTED = "drifted"
    SKIPPED = "skipped"

    def __repr__(self) -> str:
        return repr(self.value)


STORED = (RunStatus.COMPLETED, RunStatus.DIVERGED)


class LossPoint(NamedTuple):
    step: int
    split: Split
    loss: float
    learning_rate: float | None


class MetricPoint(NamedTuple):
    """A value of `gradient_norm`, of one of the `ACCURACIES`, or of a metric that a user's model returns."""

    step: int
    split: Split
    name: str
    value: float


FinalMetrics = dict[str, dict[str, float | None]]
"""Each metric's value at the last step, by name and split. None if it was not finite there, or the run diverged."""


@dataclass(frozen=True)
class Metrics:
    """A run's numeric columns in the `runs` table. A missing value is None, never NaN or 0."""

    steps: int
    """Updates made."""
    parameters: int
    tokens_seen: int
    training_loss_before: float | None
    validation_loss_before: float | None
    training_loss: float | None
    validation_loss: float | None
    best_validation_loss: float | None
    bits_per_byte: float | None
    seconds: float


TAKEN_NAMES = frozenset(it.name for it in fields(Metrics)) | {
    *("gradient_norm", "loss", "flops", "non_embedding_parameters", "step", "arm"),
    *("run_id", "config_id", "parent_run_id", "sweep", "sweep_id", "status", "recipe", "engine", "numerics_version"),
    *("device", "precision", "tokenizer", "corpus", "corpus_sha256", "context", "seed", "batch_size", "learning_rate"),
    *("finished_at", "checkpoint", "settings", "extra"),
}
"""What a model cannot call a metric: the built-in metrics, and the columns that stand beside one in a table."""


@dataclass(frozen=True)
class Outcome:
    """The result of training one run. Every number in it is finite."""

    status: RunStatus
    figures: Metrics
    curve: list[LossPoint]
    ranges: dict[str, tuple[float, float]]
    """Each activation's least and greatest sampled value."""
    files: dict[str, bytes]
    """By name: `checkpoint.json` or `checkpoint.safetensors` (neither after divergence), and any others."""
    extra: dict[str, Any]
    """Further facts, as JSON values: `diverged_at`, `largest_weight`, `weights_sha256`, `sample`, and so on."""
    metric_curves: list[MetricPoint] = field(default_factory=list)

    @property
    def final_metrics(self) -> FinalMetrics:
        found: FinalMetrics = {}
        for step, split, name, value in sorted(self.metric_curves):
            is_final = self.status == RunStatus.COMPLETED and step == self.figures.steps
            found.setdefault(name, {})[split] = value if is_final else None
        return found
