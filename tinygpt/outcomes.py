"""What a run hands back."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class LossPoint(NamedTuple):
    step: int
    split: Literal["batch", "training", "validation"]
    loss: float
    learning_rate: float | None


@dataclass(frozen=True)
class Metrics:
    """A run's columns in the `runs` table. A missing figure is None, never NaN or 0."""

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


@dataclass(frozen=True)
class Outcome:
    """Every number in it is finite."""

    status: Literal["completed", "diverged"]
    figures: Metrics
    curve: list[LossPoint]
    ranges: dict[str, tuple[float, float]]
    """Each activation's least and greatest sampled value."""
    files: dict[str, bytes]
    """By name: `checkpoint.json` or `checkpoint.safetensors` (neither after divergence), and any others."""
    extra: dict[str, Any]
    """Further facts, as JSON values: `diverged_at`, `largest_weight`, `weights_sha256`, `sample`, and so on."""
