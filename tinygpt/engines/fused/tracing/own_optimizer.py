"""A user's own optimizer on the fused engine: the kernel gives the gradients, and `step()` updates its weights."""

import numpy as np
import torch
from torch import Tensor

from tinygpt.data.windows import Starts
from tinygpt.engines.fused.tracing.checks import Changes
from tinygpt.engines.fused.tracing.engine import TracedEngine
from tinygpt.engines.interface import Floats, Heartbeat, Ranges, Tokens
from tinygpt.engines.pytorch.engine import TorchEngine
from tinygpt.settings.run import Settings
from tinygpt.system.errors import TinyGPTError


class OwnOptimizerEngine(TorchEngine):
    """The torch engine runs the optimizer and keeps the state. All else goes to the kernel."""

    def __init__(self, settings: Settings, kernel: TracedEngine, seed: int, heartbeat: Heartbeat) -> None:
        self._kernel, self._views = kernel, kernel.weight_tensors()
        self._reached, self._changes = kernel.with_gradients, Changes(kernel.model.plain)
        self._share_memory()
        super().__init__(settings, kernel.model.vocabulary, seed, heartbeat, kernel.model)

    def _share_memory(self) -> None:
        """An optimizer may have assigned other tensors to the parameters' `data`."""
        for name, view in self._views.items():
            if (parameter := self._kernel.trained[name]).data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _differentiate(self, windows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        self._share_memory()
        starts = np.arange(len(windows)) * windows.shape[1]
        figures, gradients = self._kernel.gradients(windows.numpy().ravel(), starts, self._updates)
        for name in self._reached:
            self._trained[name].grad = torch.from_numpy(gradients[name])
        loss, *metrics = torch.from_numpy(figures)
        return loss, dict(zip(self._kernel.metric_names, metrics, strict=True))

    def _scorer(self) -> TracedEngine:
        self._stop_training()
        self._share_memory()
        if name := next((it for it in self._changes if it.startswith("self.")), None):
            raise TinyGPTError(
                f"the optimizer changed the model's {name}, which its trace had frozen. Set engine=torch."
            )
        return self._kernel

    def use_threads(self, count: int) -> None:
        self._kernel.use_threads(count)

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
        self._kernel.weights_were_loaded()
        self._changes = Changes(self.model.plain)
