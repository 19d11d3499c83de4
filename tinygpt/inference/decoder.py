"""The logits of a PyTorch model as its text grows, with the keys and values of earlier tokens cached."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tinygpt.models.interface import LanguageModel


class Decoder:
    """Feeds a growing text to a model, which remembers what it has read.

    Where the model can take only so many tokens, the window slides: past that, every token moves to a new position,
    so the model reads the last of them afresh.
    """

    def __init__(self, model: LanguageModel, window: int | None = None) -> None:
        self._model, self._window = model, window
        self._device = next(model.parameters()).device
        self._read, self._limit = model.reader(window)
        self._recent: deque[int] = deque(maxlen=self._limit or 0)

    @torch.no_grad()
    def logits_after(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        """The logits that follow these further tokens."""
        overflows = self._limit is not None and len(self._recent) + len(tokens) > self._limit
        self._recent.extend(tokens)
        if overflows:
            self._read, _ = self._model.reader(self._window)
            tokens = list(self._recent)
        return self._read(torch.tensor([tokens], device=self._device))[0].cpu().double().numpy()
