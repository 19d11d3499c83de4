"""A trained model with all that is needed to use it, whichever format it was read from."""

import hashlib
import logging
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tinygpt.data.tokenizing.tokenizers import Tokenizer
from tinygpt.own_code.loading import allow
from tinygpt.own_code.snapshots import Snapshot
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

_log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Losses:
    training: float
    validation: float


@dataclass(frozen=True)
class Parent:
    """The checkpoint that a run started from. Imported weights and the original trainer's files have no run id."""

    run_id: str | None
    weights_sha256: str


@dataclass(frozen=True)
class Responses:
    """Some windows of tokens, and a summary of the logits at each position. `training/responses.py` makes them."""

    windows: list[list[int]]
    summaries: list[list[float]]


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, tokenizer and weights, and how it was trained. Imported weights have only the first three."""

    settings: Settings
    tokenizer: Tokenizer
    weights: Arrays
    """Keyed like the model's `state_dict()`."""
    run_id: str | None = None
    parent: Parent | None = None
    steps: int = 0
    """Updates made by this run, not counting its parent's."""
    tokens_seen: int = 0
    corpus_sha256: str | None = None
    corpus_bytes: int | None = None
    training_tokens: int | None = None
    loss_before: Losses | None = None
    loss_after: Losses | None = None
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each activation's least and greatest sampled value. Empty in a checkpoint from the middle of a run."""
    state: Arrays = field(default_factory=dict)
    """The optimizer's and the random generators' state (`optimizer/…`, `random/…`), if `checkpoint.keep_state` is on.
    """
    code: dict[str, Snapshot] = field(default_factory=dict)
    """The source of a user's own `model`, `optimizer`, `loss` and `schedule`, under those names."""
    responses: Responses | None = None
    """Those of a user's own model. 0.2.0 recorded none."""
    is_trusted: bool = False
    """Whether the user lets the code that is stored with it run. This is never read from a file."""

    def allow_code(self, piece: str = "model") -> None:
        """Call this before running a piece of the checkpoint's code. Raises InputError if that needs trust."""
        if not (snapshot := self.code.get(piece)):
            return
        if not self.is_trusted:
            raise InputError(
                f"the checkpoint's {piece} is Python code ({self.settings.name_of(piece)}), which can do all "
                "that you can. If you trust where it came from, add --trust-code (in Python, trust_code=True)."
            )
        allow(snapshot)
        if others := snapshot.other_versions():
            _log.warning("the checkpoint's %s runs with %s, and may compute otherwise", piece, ", ".join(others))


def weights_sha256(weights: Arrays) -> str:
    """A hash of the names, shapes and little-endian values, the same in either format."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name}{list(array.shape)}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()
