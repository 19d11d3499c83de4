"""The `leanexe` kernel behind the `Engine` protocol, which names the tensors as PyTorch's module does."""

import numpy as np

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts
from tinygpt.engines.fused.leanexe.engine import LeanexeKernel
from tinygpt.engines.interface import GRADIENT_NORM, Floats, Ranges, Tokens, Updates
from tinygpt.models.gpt.leanexe import from_leanexe, to_leanexe
from tinygpt.settings.run import Settings


class LeanexeEngine:
    def __init__(self, settings: Settings, seed: int) -> None:
        self._batch_size = settings.training.batch_size
        self._kernel = LeanexeKernel(
            context=settings.context,
            batch_size=self._batch_size,
            seed=seed,
            beta1=settings.optimizer.beta1,
            beta2=settings.optimizer.beta2,
            epsilon=settings.optimizer.epsilon,
            weight_decay=settings.optimizer.weight_decay,
            decay_vectors=settings.optimizer.decayed == "all",
            decoupled=settings.optimizer.kind == "adamw",
            clip=settings.optimizer.clip,
        )

    def use_threads(self, count: int) -> None:
        """This kernel runs on one thread."""

    def advance(self, tokens: Tokens, rates: Floats) -> Updates:
        norms = np.empty(len(rates))
        losses = self._kernel.advance(tokens, rates, norms)
        return Updates(losses, np.full(len(losses), self._batch_size), {GRADIENT_NORM: norms[: len(losses)]})

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        return self._kernel.loss(tokens, starts)

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        return {}

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return self._kernel.token_losses(tokens, starts)

    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        return self._kernel.logits(inputs)[:, first:]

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
