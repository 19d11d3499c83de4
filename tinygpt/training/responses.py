"""Telling whether a user's model, built again from its checkpoint, still computes what it did in training.

Its code may depend on files, variables and packages that have changed since, in more ways than a list of them shows.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tinygpt.checkpoints.checkpoint import Arrays, Checkpoint, Responses
from tinygpt.data.windows import hashed
from tinygpt.engines.interface import Floats, Tokens
from tinygpt.system.errors import InputError

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel

_WINDOWS, _STRETCH = 3, 6
_LOWEST = -1000
_TOLERANCE, _GPU_TOLERANCE = 1e-3, 0.1
"""In nats. On a GPU a model may round to fewer bits than it does here."""
_NUDGE = 1e-5

_Logits = Callable[[Tokens], Floats]


def record_responses(logits_of: _Logits, vocabulary: int, context: int) -> Responses:
    """Each stretch of a window is a random token and the likeliest ones after it.

    So the windows resemble the training text, which a table of n-grams needs, and tell no more of it than the weights.
    """
    windows = _random_tokens(_WINDOWS * context, vocabulary).reshape(_WINDOWS, context)
    for window in windows:
        for place in range(1, min(_STRETCH, context)):
            window[place::_STRETCH] = logits_of(window[None])[0, place - 1 : -1 : _STRETCH].argmax(-1)
    return Responses(windows.tolist(), _summaries(logits_of, windows).round(5).tolist())


def _random_tokens(count: int, vocabulary: int) -> Tokens:
    return (hashed(np.arange(count, dtype=np.uint64)) % np.uint64(vocabulary)).astype(np.int64)


def _summaries(logits_of: _Logits, windows: Tokens) -> Floats:
    """For each position, the mean logit plus that of one token, both less the greatest. This is part of the format."""
    found = []
    for window in windows:
        logits = logits_of(window[None])[0]
        for row, token in zip(map(np.nan_to_num, logits), _random_tokens(*logits.shape), strict=True):
            below = np.maximum(row - row.max(), _LOWEST)
            found.append(below.mean() + below[token])
    return np.reshape(found, windows.shape)


def restore_checked(checkpoint: Checkpoint, advice: str = "") -> "LanguageModel":
    """The checkpoint's model. Raises InputError if that does not give the responses that the checkpoint records."""
    import torch

    from tinygpt.models.build import restore_model

    settings = checkpoint.settings

    def restored(weights: Arrays) -> "LanguageModel":
        return restore_model(settings.model, checkpoint.tokenizer.vocabulary, settings.context, weights)

    model = restored(checkpoint.weights)
    if not (then := checkpoint.responses):
        return model

    @torch.no_grad()
    def summaries_of(model: "LanguageModel") -> Floats:
        return _summaries(lambda it: model(torch.tensor(it)).double().numpy(), np.array(then.windows))

    now = summaries_of(model)
    excess = _distance(now - then.summaries) - (_TOLERANCE if settings.device == "cpu" else _GPU_TOLERANCE)
    # A model that rounds to bfloat16 inside differs between processors about as much as when its weights are nudged.
    if excess > 0 and excess > 5 * _distance(now - summaries_of(restored(_nudged(checkpoint.weights)))):
        read = ", ".join(sorted({*checkpoint.code["model"].inputs.values()})[:8])
        raise InputError(
            f"{settings.model.kind} gives other logits here than it did in training. Give it the files, environment "
            f"variables and working folder that it had then.{f' It read {read}.' if read else ''}{advice}"
        )
    return model


def _distance(differences: Floats) -> float:
    """The median over the windows, since rounding may send a token of one to another expert."""
    return float(np.median(np.abs(differences).mean(1)))


def _nudged(weights: Arrays) -> Arrays:
    random = np.random.default_rng(0)
    return {
        name: (it * random.normal(1, _NUDGE, it.shape)).astype(it.dtype) if it.dtype.kind == "f" else it
        for name, it in weights.items()
    }
