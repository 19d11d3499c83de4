"""What the training loop asks of an engine, and the fused kernel in that shape."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts
from tinygpt.models.leanexe import from_leanexe, to_leanexe
from tinygpt.settings.run import Settings

Tokens = NDArray[Any]
Floats = NDArray[np.float64]
Ranges = dict[str, tuple[float, float]]
Pulse = Callable[[], None]
"""Called often during long work that changes nothing, where a run can report, save or stop."""


class Engine(Protocol):
    """One run's weights, optimizer and random streams. No result depends on how updates are divided among calls."""

    def advance(self, tokens: Tokens, rates: Floats) -> tuple[Floats, NDArray[np.int64]]:
        """One update per rate. Returns each batch's loss before its update, and its number of windows.

        What follows a non-finite loss may be missing.
        """

    def loss(self, tokens: Tokens, starts: Starts) -> float: ...

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        """As [windows, context]."""

    def ranges(self, inputs: Tokens) -> Ranges:
        """Each activation's least and greatest value over inputs [n, context]."""

    def weights(self) -> Arrays:
        """Copies, keyed like `state_dict()`."""

    def load_weights(self, weights: Arrays) -> None: ...

    def state(self) -> Arrays:
        """Copies of all that the next update depends on: `weights/…`, `optimizer/…` and `random/…`."""

    def restore(self, state: Arrays) -> None: ...


def make_engine(settings: Settings, vocabulary: int, seed: int, pulse: Pulse = lambda: None) -> Engine:
    """The engine that settled settings name. Only that one is imported."""
    if settings.engine == "fused":
        return KernelEngine(settings, seed)
    from tinygpt.training.torch_engine import TorchEngine

    return TorchEngine(settings, vocabulary, seed, pulse)


def widest(*parts: Ranges) -> Ranges:
    """The union of ranges. NaN spreads, so that it is noticed."""
    return {
        name: (float(np.min([p[name][0] for p in parts])) + 0.0, float(np.max([p[name][1] for p in parts])) + 0.0)
        for name in parts[0]
    }


class KernelEngine:
    def __init__(self, settings: Settings, seed: int) -> None:
        from tinygpt.fused.engine import FusedEngine

        self._batch_size = settings.training.batch_size
        self._kernel = FusedEngine(
            context=settings.context,
            batch_size=self._batch_size,
            seed=seed,
            beta1=settings.optimizer.beta1,
            beta2=settings.optimizer.beta2,
            epsilon=settings.optimizer.epsilon,
        )

    def advance(self, tokens: Tokens, rates: Floats) -> tuple[Floats, NDArray[np.int64]]:
        losses = self._kernel.advance(tokens, rates)
        return losses, np.full(len(losses), self._batch_size)

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        return self._kernel.loss(tokens, starts)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return self._kernel.token_losses(tokens, starts)

    def ranges(self, inputs: Tokens) -> Ranges:
        return self._kernel.ranges(inputs.astype(np.uint8, copy=False))

    def weights(self) -> Arrays:
        return from_leanexe(self._kernel.weights())

    def load_weights(self, weights: Arrays) -> None:
        self._kernel.load_weights(to_leanexe(weights))

    def state(self) -> Arrays:
        return self._kernel.state()

    def restore(self, state: Arrays) -> None:
        self._kernel.restore(state)
