"""Measuring a model on a dataset: its losses, its bits per byte, and the range of each activation.

The windows are fixed by the settings, so no random stream of training is touched.
"""

import math
from collections.abc import Iterator

import numpy as np

from tinygpt.checkpoints.checkpoint import Losses
from tinygpt.data.datasets import Dataset
from tinygpt.data.windows import Starts, adjacent_windows, evenly_spaced, gather, overlapping_windows
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import Engine, Heartbeat, Ranges, Tokens, widest
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings

LN_2 = 0.6931471805599453

_AUDIT_SEED = 1729
_TOKENS_AT_ONCE = 2**19


def evaluate(engine: Engine, settings: Settings, dataset: Dataset, *, untrained: bool = False) -> Losses:
    most = settings.evaluation.windows
    rough = min(most, settings.evaluation.rough_windows or most)
    validation = _scored_starts(settings, len(dataset.validation), rough if untrained else most)
    if not settings.evaluation.overlap:
        rough = min(rough, len(validation))
    training = _scored_starts(settings, len(dataset.training), rough)
    return Losses(engine.loss(dataset.training, training), engine.loss(dataset.validation, validation))


def validation_metrics(engine: Engine, settings: Settings, dataset: Dataset, *, untrained: bool) -> dict[str, float]:
    """A model's own metrics on the windows of the validation loss. The last batch is filled with the first windows."""
    if not settings.model.is_own:
        return {}
    most, batch_size = settings.evaluation.windows, settings.training.batch_size
    rough = min(most, settings.evaluation.rough_windows or most)
    starts = _scored_starts(settings, len(dataset.validation), rough if untrained else most)
    return engine.metrics(dataset.validation, np.resize(starts, -(-len(starts) // batch_size) * batch_size))


def _scored_starts(settings: Settings, tokens: int, most: int) -> Starts:
    if settings.evaluation.overlap:
        return evenly_spaced(overlapping_windows(tokens, settings.context), most)
    return evenly_spaced(adjacent_windows(tokens, settings.context), most) * settings.context


def bits_per_byte(engine: Engine, settings: Settings, dataset: Dataset, validation_loss: float | None) -> float | None:
    """Bits per byte of the validation text, scoring each token once. None where the tokenizer loses text.

    `validation_loss`, if known, saves scoring the same windows twice.
    """
    context, tokens = settings.context, dataset.stretch_tokens
    if not tokens:
        return None
    whole, left_over = divmod(tokens - 1, context)
    side_by_side = np.arange(whole) * context
    evaluated = _scored_starts(settings, len(dataset.validation), settings.evaluation.windows)
    if validation_loss is not None and np.array_equal(side_by_side, evaluated):
        nats = np.array([validation_loss * (whole * context)])
    else:
        nats = engine.token_losses(dataset.validation, side_by_side).ravel() if whole else np.empty(0)
    # Two more windows end at the first token and at the last. They may reach back into the training split.
    ends = dataset.training_tokens + np.array([0, tokens - 1])
    first, last = engine.token_losses(dataset.tokens, ends - context)
    scored = np.concatenate([nats, first[-1:], last[context - left_over :]])
    if not np.isfinite(scored).all():
        return math.nan
    return math.fsum((scored / dataset.stretch_bytes).tolist()) / LN_2


def predict(engine: Engine, settings: Settings, dataset: Dataset, step: int) -> tuple[str, str]:
    """A validation window's targets, and a token drawn from the model in place of each."""
    random = np.random.default_rng(stream_seed(settings.seed, f"predictions/{step}"))
    start = random.integers(overlapping_windows(len(dataset.validation), settings.context))
    window = dataset.validation[start : start + settings.context + 1]
    [logits] = engine.logits(window[None, :-1])
    drawn = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    return dataset.tokenizer.decode(window[1:].tolist()), dataset.tokenizer.decode(drawn.tolist())


def audit(
    engine: Engine, settings: Settings, vocabulary: int, training: Tokens | None, heartbeat: Heartbeat = lambda: None
) -> Ranges:
    """Measure each activation's range. Without the training split, only the inputs that need no corpus are used."""
    parts = []
    for inputs in _audited_inputs(settings, vocabulary, training):
        heartbeat()
        parts.append(engine.ranges(inputs))
    return widest(*parts)


def _audited_inputs(settings: Settings, vocabulary: int, training: Tokens | None) -> Iterator[Tokens]:
    """Training windows, inputs that repeat one token, and random tokens, in blocks of bounded size."""
    context, windows = settings.context, settings.audit.windows
    rows = max(1, _TOKENS_AT_ONCE // context)
    if training is not None:
        starts = evenly_spaced(overlapping_windows(len(training), context), windows)
        for first in range(0, len(starts), rows):
            yield gather(training, starts[first : first + rows], context)
    repeated = evenly_spaced(vocabulary, windows)
    for first in range(0, len(repeated), rows):
        yield np.repeat(repeated[first : first + rows, None], context, axis=1)
    random = Twister(_AUDIT_SEED)
    for first in range(0, windows, rows):
        yield random.randint(vocabulary, min(rows, windows - first) * context).reshape(-1, context)
