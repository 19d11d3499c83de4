"""What the training loop asks of an engine, and what planning needs to know about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts
from tinygpt.settings.run import Settings

Tokens = NDArray[Any]
"""A text or examples, as `data/windows.py` describes them."""
Floats = NDArray[np.float64]
Ranges = dict[str, tuple[float, float]]
Heartbeat = Callable[[], None]
"""An engine calls this often while it evaluates or audits, so that the run can report progress, save or stop."""


GRADIENT_NORM = "gradient_norm"


class Updates(NamedTuple):
    """What a call to `Engine.advance` measured. Each array has one value for each update."""

    losses: Floats
    """The batch's plain cross-entropy, before its update."""
    windows: NDArray[np.int64]
    """How many the batch had."""
    metrics: dict[str, Floats]
    """The L2 norm of the whole gradient before clipping, as `GRADIENT_NORM`, and the model's own metrics."""


class Engine(Protocol):
    """One run's weights, optimizer and random streams. No result depends on how updates are divided among calls."""

    def use_threads(self, count: int) -> None:
        """Let later calls use up to this many threads, which changes no result. An engine starts with one."""

    def advance(self, tokens: Tokens, rates: Floats) -> Updates:
        """Train: one update per learning rate. What follows a non-finite loss may be missing."""

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        """The mean cross-entropy over the scored targets of the windows at `starts`, without dropout."""

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        """The mean of each metric of a user's model in evaluation mode, over whole batches of `training.batch_size`."""

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        """Each prediction's cross-entropy, as [windows, context]. It is 0 where the target is not scored."""

    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        """The logits [n, length − first, vocabulary] of inputs [n, length ≤ context], from position `first` on."""

    def ranges(self, inputs: Tokens) -> Ranges:
        """Each activation's least and greatest value over inputs [n, context]."""

    def weights(self) -> Arrays:
        """Copies of the weights, keyed like `state_dict()`."""

    def load_weights(self, weights: Arrays) -> None: ...

    def state(self) -> Arrays:
        """Copies of all that the next update depends on: `weights/…`, `optimizer/…`, `random/…` and `attributes/…`."""

    def restore(self, state: Arrays) -> None: ...


class EngineSpec(ABC):
    """One kind of engine, listed in `registry.py`. Importing a spec must not import PyTorch or the kernels."""

    trains_everything = False
    """Whether `obstacles` is always empty."""

    @abstractmethod
    def obstacles(self, settings: Settings) -> list[str]:
        """What the engine needs and these settings lack, as phrases for an error message."""

    def is_preferred(self, settings: Settings) -> bool:
        """Whether `auto` should take this engine, for settings with no obstacles, over those listed after it."""
        return True

    @abstractmethod
    def resolve(self, settings: Settings) -> Settings:
        """The settings with an `auto` device or precision replaced by this engine's choice."""

    @abstractmethod
    def create(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> Engine: ...

    @abstractmethod
    def warm_up(self, settings: Settings) -> None:
        """Import and compile what such a run needs, so that the first one does not wait."""

    @abstractmethod
    def numerics_version(self, settings: Settings) -> int:
        """Part of a run's id. It rises with any change to the engine that moves a result."""

    @abstractmethod
    def environment(self, settings: Settings) -> dict[str, str]:
        """What a run's bits depend on besides its settings, such as the processor."""

    @abstractmethod
    def host_bytes(self, settings: Settings, vocabulary: int) -> int:
        """About how much of the host's memory a process needs for such a run. The corpus is mapped, and not counted."""

    def gpu_bytes(self, settings: Settings, vocabulary: int) -> int | None:
        """About how much GPU memory such a run needs; None if it needs none of its own."""
        return None

    def sampling_multiple(self, settings: Settings) -> int | None:
        """For an engine that samples without PyTorch: the multiple of tokens that it computes at once. Else None."""
        return None

    @abstractmethod
    def estimated_seconds(self, settings: Settings, tokens: int) -> float:
        """A guess at the time to train on this many tokens on one core. It only weighs runs against each other."""


def widest(*parts: Ranges) -> Ranges:
    """The union of ranges. NaN spreads, so that it is noticed. A layer that only some inputs reach may be missing."""
    names = dict.fromkeys(name for part in parts for name in part)
    ends = {name: np.array([part[name] for part in parts if name in part]) for name in names}
    return {name: (float(it[:, 0].min()) + 0.0, float(it[:, 1].max()) + 0.0) for name, it in ends.items()}
