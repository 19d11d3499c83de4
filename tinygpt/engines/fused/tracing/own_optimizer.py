"""A user's own optimizer on the fused engine: the kernel gives the gradients, and `step()` updates the weights.

It updates the module's, which the kernel copies before each call. An optimizer may keep a parameter's `data` and assign
another tensor to it, so memory that both shared could not be written without changing what it had kept.
"""

import numpy as np
import torch
from torch import Tensor

from tinygpt.data.windows import Starts
from tinygpt.engines.fused.tracing.checks import Changes
from tinygpt.engines.fused.tracing.engine import TracedEngine
from tinygpt.engines.interface import Floats, Ranges, Tokens
from tinygpt.engines.pytorch.engine import TorchEngine
from tinygpt.models.interface import LanguageModel
from tinygpt.settings.run import Settings
from tinygpt.system.errors import TinyGPTError


class OwnOptimizerEngine(TorchEngine):
    """The torch engine runs the optimizer and keeps the state. All else goes to the kernel."""

    def __init__(self, settings: Settings, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, model.vocabulary, seed, lambda: None, model)  # The optimizer may adapt the model.
        self.kernel = TracedEngine(settings, model, seed)
        self._reached = {name: self.kernel.trained[name] for name in self.kernel.with_gradients}
        self._changes: Changes | None = None
        """Since the first of the updates that have not been checked."""

    def _differentiate(self, windows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        self.kernel.take_module_weights()
        self._changes = self._changes or Changes(self.model.plain)
        figures, gradients = self.kernel.gradients(windows.numpy(), np.arange(len(windows)), self._updates)
        for name, parameter in self._reached.items():
            parameter.grad = torch.from_numpy(gradients[name])
        loss, *metrics = torch.from_numpy(figures)
        return loss, dict(zip(self.kernel.metric_names, metrics, strict=True))

    def _stop_training(self) -> None:
        super()._stop_training()
        if name := next(iter(self._changes or ()), None):
            raise TinyGPTError(f"the optimizer changed {name}, which the model's trace had frozen. Set engine=torch.")
        self._changes = None

    def _scorer(self) -> TracedEngine:
        self._stop_training()
        self.kernel.take_module_weights()
        return self.kernel

    def use_threads(self, count: int) -> None:
        self.kernel.use_threads(count)

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        return self._scorer().loss(tokens, starts)

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        return self._scorer().metrics(tokens, starts)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return self._scorer().token_losses(tokens, starts)

    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        return self._scorer().logits(inputs, first)

    def ranges(self, inputs: Tokens) -> Ranges:
        return self._scorer().ranges(inputs)

    def _weights_were_loaded(self) -> None:
        self.kernel.weights_were_loaded()
