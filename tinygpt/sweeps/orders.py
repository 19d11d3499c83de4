"""The small records that pass between a sweep and its trainers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Order:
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
class Receipt:
    run_id: str
    status: Literal["completed", "diverged", "failed", "cancelled", "same", "drifted", "skipped"]
    detail: str = ""
    trained: bool = False
    """False where another sweep got there first."""
    store_failed: bool = False
