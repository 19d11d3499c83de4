"""How long a run is, and its learning rate at each update.

Only +, −, ×, ÷ and √ are used, which round alike everywhere. The system's `cos` and `pow` do not.
"""

import math
import reprlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tinygpt.models.registry import flops_per_token
from tinygpt.own_code.loading import definition, located_errors
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError


@dataclass(frozen=True)
class Length:
    """The lengths of an epoch, of the learning-rate schedule and of the run, in updates."""

    epoch: int
    schedule: int
    """The updates that the schedule spans."""
    steps: int
    """The updates that are trained: fewer than `schedule` if `training.max_steps` cuts the run short."""


def run_length(settings: Settings, training_tokens: int, vocabulary: int | None = None) -> Length:
    training, context = settings.training, settings.context
    per_step = training.batch_size * context
    if training.batches == "sequential":
        epoch = -(-_adjacent_windows(settings, training_tokens) // training.batch_size)
    else:
        epoch = -(-training_tokens // per_step)
    epoch = min(epoch, training.epoch_steps or epoch)
    if training.steps:
        schedule = training.steps
    elif training.tokens:
        schedule = -(-training.tokens // per_step)
    elif training.flops:
        assert vocabulary, "a budget of FLOPs needs the vocabulary"
        schedule = math.ceil(training.flops / (flops_per_token(settings.model, vocabulary, context) * per_step))
    else:
        schedule = epoch * (training.epochs or 1)
    return Length(epoch, schedule, min(schedule, training.max_steps or schedule))


def _adjacent_windows(settings: Settings, training_tokens: int) -> int:
    return (training_tokens if settings.data.has_examples else training_tokens - 1) // settings.context


def tokens_read(settings: Settings, training_tokens: int, steps: int) -> int:
    """In that many updates. The last sequential batch of each pass ends with the split, and may be short."""
    batch_size = settings.training.batch_size
    if settings.training.batches != "sequential":
        return steps * batch_size * settings.context
    windows = _adjacent_windows(settings, training_tokens)
    whole_passes, steps_left = divmod(steps, -(-windows // batch_size))
    return (whole_passes * windows + steps_left * batch_size) * settings.context


def passes(settings: Settings, training_tokens: int, vocabulary: int | None = None) -> float:
    """How many times over a run reads its training split."""
    steps = run_length(settings, training_tokens, vocabulary).steps
    return tokens_read(settings, training_tokens, steps) / training_tokens


def learning_rates(settings: Settings, span: int, first: int, count: int) -> NDArray[np.float64]:
    """The rates of `count` updates, starting at update `first` (from 0), in a schedule over `span` updates."""
    optimizer = settings.optimizer
    update = np.arange(first, first + count)
    if optimizer.has_own_schedule:
        return optimizer.learning_rate * own_shares(optimizer.schedule, optimizer.schedule_code, span, update.tolist())
    warmup, end = optimizer.warmup_steps, optimizer.decay_steps or span
    since = np.maximum(0, update - warmup)
    share: NDArray[np.float64]
    match optimizer.schedule:
        case "constant":
            share = np.ones(count)
        case "cosine" | "linear":
            hold = optimizer.hold_share * max(0, end - warmup)
            fallen = np.clip((since - hold) / max(1, end - warmup - hold), 0, 1)
            left = (1 + _cos_pi(fallen)) / 2 if optimizer.schedule == "cosine" else 1 - fallen
            share = optimizer.final_share + (1 - optimizer.final_share) * left
        case "exponential":
            assert optimizer.gamma is not None
            share = _power(optimizer.gamma, since)
        case "step":
            share = _power(optimizer.gamma or 0.1, since // end)
        case "noam":
            warmup = warmup or span
            share = 1 / np.sqrt(float(settings.model.base_model.width) * np.maximum(update + 1, warmup))
    if warmup:
        share = share * np.minimum(1, (update + 1) / warmup)
    return optimizer.learning_rate * share


def own_shares(schedule: str, code: str | None, span: int, updates: list[int]) -> NDArray[np.float64]:
    """What a user's `rate(step, steps)` gives for these updates. Raises InputError if one is no multiple of a rate."""
    from tinygpt.own_code.building import loaded  # It imports PyTorch.

    rate = loaded(schedule, code)
    where, shares = definition(rate) or schedule, []
    with located_errors(where):
        for update in updates:
            share = rate(update, span)
            if not (hasattr(share, "__float__") and 0 <= float(share) < math.inf):
                raise InputError(
                    f"{where}: rate(step={update}, steps={span}) is {reprlib.repr(share)}, but should be a multiple "
                    "of the peak rate: a finite number that is 0 or more"
                )
            shares.append(float(share))
    return np.array(shares)


def _cos_pi(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """cos(πx) for x in [0, 1], as the Taylor series of sin(π(½ − x))."""
    angle = math.pi * (0.5 - x)
    series = np.ones_like(angle)
    for order in range(24, 0, -2):
        series = 1 - series * angle * angle / (order * (order + 1))
    return np.clip(angle * series, -1, 1)


def _power(base: float, exponents: NDArray[np.int64]) -> NDArray[np.float64]:
    """`base` to each whole exponent, by repeated squaring."""
    result = np.ones(len(exponents))
    with np.errstate(under="ignore"):
        while exponents.any():
            result = np.where(exponents & 1, result * base, result)
            base, exponents = base * base, exponents >> 1
    return result
