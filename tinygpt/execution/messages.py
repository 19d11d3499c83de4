"""What passes between a sweep and its trainers. These records are small: text and tensors go through the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygpt.engines.registry import engine_spec
from tinygpt.outcomes import RunStatus
from tinygpt.settings.run import Settings

_FLOPS_PER_SECOND = 5e10
"""Roughly what one core reaches."""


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
    """The name of the tokenized corpus; None where the tokens are the corpus's bytes."""
    sweep: str
    sweep_id: str
    store: str
    scratch: str | None
    """The folder with the sweep's copies of its corpora, for a trainer on the same machine."""
    parent: Mapping[str, Any] | None = None
    """The checkpoint that it starts from: the fields of a `ParentFile`."""
    replay: bool = False
    """Train a stored run again, store nothing, and say whether the bits are the same."""

    def estimated_seconds(self) -> float:
        """A guess at the run's time on one core."""
        settings = Settings.model_validate_json(self.settings)
        training = settings.training
        if training.flops:
            return training.flops / _FLOPS_PER_SECOND
        steps = training.steps or 1000 * (training.epochs or 1)  # An epoch's true length depends on the corpus.
        token_count = training.tokens or steps * training.batch_size * settings.context
        return engine_spec(settings).estimated_seconds(settings, token_count)


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: RunStatus
    detail: str = ""
    """One line for a log: the final loss, or the cause of a failure."""
    trained: bool = False
    """False where another sweep stored the run first."""
    store_failed: bool = False
    """Whether the store caused the failure. The trainer has then already waited for it to come back."""
    row_files: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The record, curve and audit that the trainer has just stored, by key. This spares the sweep fetching them."""


@dataclass(frozen=True)
class RunsSubmitted:
    requests: Sequence[RunRequest]


@dataclass(frozen=True)
class RunAdvanced:
    request: RunRequest
    step: int
    steps: int


@dataclass(frozen=True)
class RunWarned:
    """Something happened that the user should hear of, such as a retry."""

    request: RunRequest
    text: str


@dataclass(frozen=True)
class RunFinished:
    request: RunRequest
    result: RunResult


@dataclass(frozen=True)
class ClusterNews:
    """Of no one run, such as that the jobs are waiting in Slurm's queue."""

    text: str


@dataclass(frozen=True)
class Waiting:
    """Nothing has happened for a moment. This lets the consumer of events do its periodic work."""


SweepEvent = RunsSubmitted | RunAdvanced | RunWarned | RunFinished | ClusterNews | Waiting
Listener = Callable[[SweepEvent], None]
