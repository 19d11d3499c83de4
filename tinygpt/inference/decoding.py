"""Drawing token after token from any source of logits. Nothing here imports PyTorch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tinygpt.settings.run import GenerationSettings
from tinygpt.system.errors import TinyGPTError

NextLogits = Callable[[Sequence[int]], NDArray[np.float64]]
"""Takes the next tokens of a text, remembers them, and gives the logits that follow the last. It serves one text."""


def rereading(last_logits: Callable[[Sequence[int]], NDArray[np.float64]], context: int) -> NextLogits:
    """For a model that remembers nothing: `last_logits` is given the last `context` tokens afresh each time."""
    recent: deque[int] = deque(maxlen=context)

    def next_logits(tokens: Sequence[int]) -> NDArray[np.float64]:
        recent.extend(tokens)
        return last_logits(list(recent))

    return next_logits


def draw(logits: NDArray[np.float64], temperature: float, top_k: int, random: np.random.Generator) -> int:
    """Sample one token. Tokens that tie with the k-th likeliest stay in the draw."""
    if not np.isfinite(logits).all():
        raise TinyGPTError("the model's logits are not finite: its weights are too large. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.partition(logits, -top_k)[-top_k]] = 0
    return int(random.choice(len(weights), p=weights / weights.sum()))


def continuation(next_logits: NextLogits, prompt: Sequence[int], generation: GenerationSettings) -> Iterator[int]:
    """The tokens that follow a prompt of at least one."""
    random = np.random.default_rng(generation.seed)
    unread = prompt
    for _ in range(generation.tokens):
        unread = [draw(next_logits(unread), generation.temperature, generation.top_k, random)]
        yield unread[0]
