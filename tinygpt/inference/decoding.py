"""Token after token: a model's logits as its text grows, and the draw of each next token."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tinygpt.models.interface import LanguageModel
from tinygpt.settings.run import GenerationSettings
from tinygpt.system.errors import TinyGPTError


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


def draw(logits: NDArray[np.float64], temperature: float, top_k: int, random: np.random.Generator) -> int:
    """Tokens that tie with the k-th likeliest stay in the draw."""
    if not np.isfinite(logits).all():
        raise TinyGPTError("the model's logits are not finite: its weights are too large. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.partition(logits, -top_k)[-top_k]] = 0
    return int(random.choice(len(weights), p=weights / weights.sum()))


def continuation(
    model: LanguageModel, prompt: Sequence[int], generation: GenerationSettings, window: int | None = None
) -> Iterator[int]:
    """The tokens that follow a prompt of at least one, from a model in evaluation mode."""
    decoder, random = Decoder(model, window), np.random.default_rng(generation.seed)
    unread = prompt
    for _ in range(generation.tokens):
        unread = [draw(decoder.logits_after(unread), generation.temperature, generation.top_k, random)]
        yield unread[0]
