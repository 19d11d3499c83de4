"""The small records that pass between a sweep and its trainers."""

from dataclasses import dataclass
from typing import Literal

from tinygpt.engines.registry import engine_spec
from tinygpt.settings.run import Settings


@dataclass(frozen=True)
class RunRequest:
    """One run to train."""

    run_id: str
    config_id: str
    label: str
    settings: str
    """As JSON."""
    numerics_version: int
    corpus: str
    corpus_sha256: str
    tokens: str | None
    sweep: str
    sweep_id: str
    store: str
    scratch: str | None
    """The sweep's copies of its corpora, for a trainer on the same machine."""
    replay: bool = False
    """Train a stored run again, store nothing, and say whether the bits are the same."""


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: Literal["completed", "diverged", "failed", "cancelled", "same", "drifted", "skipped"]
    detail: str = ""
    trained: bool = False
    """False where another sweep got there first."""
    store_failed: bool = False


def effort(order: RunRequest) -> float:
    """A guess at a run's seconds on one core."""
    settings = Settings.model_validate_json(order.settings)
    training = settings.training
    steps = training.steps or 1000 * (training.epochs or 1)  # An epoch's length depends on the corpus.
    tokens = training.tokens or steps * training.batch_size * settings.context
    return engine_spec(settings).estimated_seconds(settings, tokens)
