"""Measuring a model on a dataset: its losses and accuracies, its bits per byte, and the range of each activation.

The windows are fixed by the settings, so no random stream of training is touched.
"""

import math
from collections.abc import Iterator

import numpy as np

from tinygpt.checkpoints.checkpoint import Losses
from tinygpt.data.datasets import Dataset
from tinygpt.data.windows import UNSCORED, Starts, evaluated_starts, evenly_spaced, every_start, some_starts, windows_at
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import Engine, Floats, Heartbeat, Ranges, Tokens, widest
from tinygpt.outcomes import Split
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings

LN_2 = 0.6931471805599453

_AUDIT_SEED = 1729
_TOKENS_AT_ONCE = 2**19
_LOGITS_AT_ONCE, _MOST_ROWS = 2**20, 64


def evaluate(engine: Engine, settings: Settings, dataset: Dataset, *, untrained: bool = False) -> Losses:
    training, validation = _scored_starts(settings, dataset, untrained=untrained)
    return Losses(engine.loss(dataset.training, training), engine.loss(dataset.validation, validation))


def validation_metrics(engine: Engine, settings: Settings, dataset: Dataset, *, untrained: bool) -> dict[str, float]:
    """A model's own metrics on the windows of the validation loss. The last batch is filled with the first windows."""
    if not settings.model.is_own:
        return {}
    (_, starts), batch_size = _scored_starts(settings, dataset, untrained=untrained), settings.training.batch_size
    return engine.metrics(dataset.validation, np.resize(starts, -(-len(starts) // batch_size) * batch_size))


def accuracies(
    engine: Engine, settings: Settings, dataset: Dataset, *, untrained: bool = False, most: int | None = None
) -> dict[Split, dict[str, float]]:
    """For each split, those of the examples that its loss is of, or of the `most` of them. A text has none."""
    if not dataset.examples:
        return {}
    starts = _scored_starts(settings, dataset, untrained=untrained)
    training, validation = (it[evenly_spaced(len(it), most or len(it))] for it in starts)
    return {
        "training": accuracies_on(engine, dataset.training[training], dataset.tokenizer.vocabulary),
        "validation": accuracies_on(engine, dataset.validation[validation], dataset.tokenizer.vocabulary),
    }


def accuracies_on(engine: Engine, examples: Tokens, vocabulary: int) -> dict[str, float]:
    rows, guesses = min(_MOST_ROWS, max(1, _LOGITS_AT_ONCE // (examples.shape[2] * vocabulary))), []
    for start in range(0, len(examples), rows):
        inputs, targets = examples[start : start + rows].swapaxes(0, 1)
        first = int((targets != UNSCORED).any(0).argmax())
        guesses.append(np.pad(engine.logits(inputs, first).argmax(-1), [(0, 0), (first, 0)]))
    is_scored = examples[:, 1] != UNSCORED
    is_wrong = is_scored & (np.concatenate(guesses) != examples[:, 1])
    return {"accuracy": float((~is_wrong[is_scored]).mean()), "exact_match": float((~is_wrong.any(1)).mean())}


def _scored_starts(settings: Settings, dataset: Dataset, *, untrained: bool = False) -> tuple[Starts, Starts]:
    """In the training split, and in the validation split."""
    most = settings.evaluation.windows
    rough = min(most, settings.evaluation.rough_windows or most)
    validation = some_starts(evaluated_starts(dataset.validation, settings), rough if untrained else most)
    if not settings.evaluation.overlap:
        rough = min(rough, len(validation))
    return some_starts(evaluated_starts(dataset.training, settings), rough), validation


def bits_per_byte(engine: Engine, settings: Settings, dataset: Dataset, validation_loss: float | None) -> float | None:
    """Bits per byte of the validation text, scoring each token once. None where the tokenizer loses text.

    `validation_loss`, if known, saves scoring the same windows twice.
    """
    context, tokens = settings.context, dataset.stretch_tokens
    if not tokens:
        return None
    if dataset.examples:
        return _bits(engine.token_losses(dataset.validation, np.arange(tokens // context)).ravel(), dataset)
    whole, left_over = divmod(tokens - 1, context)
    side_by_side = np.arange(whole) * context
    _, evaluated = _scored_starts(settings, dataset)
    if validation_loss is not None and np.array_equal(side_by_side, evaluated):
        nats = np.array([validation_loss * (whole * context)])
    else:
        nats = engine.token_losses(dataset.validation, side_by_side).ravel() if whole else np.empty(0)
    # Two more windows end at the first token and at the last. They may reach back into the training split.
    ends = dataset.training_tokens + np.array([0, tokens - 1])
    first, last = engine.token_losses(dataset.tokens, ends - context)
    return _bits(np.concatenate([nats, first[-1:], last[context - left_over :]]), dataset)


def _bits(nats: Floats, dataset: Dataset) -> float:
    return math.fsum((nats / dataset.stretch_bytes).tolist()) / LN_2 if np.isfinite(nats).all() else math.nan


def predict(engine: Engine, settings: Settings, dataset: Dataset, step: int) -> tuple[str, str]:
    """A validation window's scored targets, and a token drawn from the model in place of each."""
    random = np.random.default_rng(stream_seed(settings.seed, f"predictions/{step}"))
    start = random.integers(len(every_start(dataset.validation, settings.context)))
    [(inputs, targets)] = windows_at(dataset.validation, np.array([start]), settings.context)
    [logits], is_scored = engine.logits(inputs[None]), targets != UNSCORED
    drawn = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    return dataset.tokenizer.decode(targets[is_scored].tolist()), dataset.tokenizer.decode(drawn[is_scored].tolist())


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
        starts = some_starts(every_start(training, context), windows)
        for first in range(0, len(starts), rows):
            yield windows_at(training, starts[first : first + rows], context)[:, 0]
    repeated = evenly_spaced(vocabulary, windows)
    for first in range(0, len(repeated), rows):
        yield np.repeat(repeated[first : first + rows, None], context, axis=1)
    random = Twister(_AUDIT_SEED)
    for first in range(0, windows, rows):
        yield random.randint(vocabulary, min(rows, windows - first) * context).reshape(-1, context)
