"""Scoring a trained model on the whole of a text that it need not have been made for."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.data.examples import Examples, chance, examples_to_score, left_out
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.splits import pieces
from tinygpt.data.tokenizing.encoder import Encoder
from tinygpt.data.tokenizing.tokenizers import LibraryTokenizer, Tokenizer
from tinygpt.data.windows import scored_count
from tinygpt.engines.fused.spec import is_traced
from tinygpt.engines.interface import Engine, Floats, Tokens
from tinygpt.engines.registry import make_engine, process_bytes
from tinygpt.own_code.isolation import isolated
from tinygpt.settings.optimizer import OptimizerSettings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError
from tinygpt.system.limits import available_memory
from tinygpt.training.checks import resolve_auto
from tinygpt.training.evaluation import LN_2, accuracies_on
from tinygpt.training.responses import restore_checked

_MOST_NAMED = 20


@dataclass(frozen=True)
class Score:
    loss: float | None
    """In nats per token. None if it is not finite, or if the model knows fewer than two of the text's tokens."""
    bits_per_byte: float | None
    tokens: int
    """How many were predicted."""
    unknown_characters: int
    """How many of the text's characters, or ids, the model has no token for."""
    unknown_share: float
    """Their share of the text's bytes."""
    unknown: dict[str, int]
    """The commonest of them, with their counts."""
    of_examples: dict[str, Any] = field(default_factory=dict)
    """The `ACCURACIES`, and the `chance`, `part` and `left_out` of `ExampleFacts`."""


def score_checkpoint(checkpoint: Checkpoint, text: Corpus, threads: int = 1) -> Score:
    """Predict each token but the first once, in adjacent windows. The text is read piece by piece."""
    checkpoint.allow_code()
    settings = scoring_settings(checkpoint)
    if text.kind == "text":
        return cast(Score, isolated(settings.code_by_kind(), _score, checkpoint, text, threads))
    examples = examples_to_score(text, settings.data, settings.context, checkpoint.tokenizer)
    return cast(Score, isolated(settings.code_by_kind(), _score_examples, checkpoint, examples, threads))


def _score_examples(checkpoint: Checkpoint, examples: Examples, threads: int) -> Score:
    data = checkpoint.settings.data.model_copy(update={"kind": "examples"})  # The model may be of a text.
    settings, engine = scoring_engine(
        replace(checkpoint, settings=checkpoint.settings.model_copy(update={"data": data}))
    )
    engine.use_threads(threads)
    tokens, starts = examples.tokens, np.arange(len(examples.tokens))
    loss, count = engine.loss(tokens, starts), scored_count(tokens, starts, settings.context)
    # The commonest answer is taken from other examples than it is scored on.
    facts = {
        "chance": chance(tokens[::2], tokens[min(1, len(tokens) - 1) :: 2]),
        "part": examples.part,
        "left_out": left_out(examples),
    }
    if not math.isfinite(loss):
        return Score(None, None, count, 0, 0.0, {}, facts)
    bits = loss * count / sum(examples.scored_bytes) / LN_2 if examples.scored_bytes else None
    return Score(loss, bits, count, 0, 0.0, {}, accuracies_on(engine, tokens, checkpoint.tokenizer.vocabulary) | facts)


def _score(checkpoint: Checkpoint, text: Corpus, threads: int) -> Score:
    tokens = _TokenizedText(text, checkpoint.tokenizer)
    settings, engine = scoring_engine(checkpoint)
    engine.use_threads(threads)

    nats, predicted = 0.0, 0
    for losses in _token_losses(engine, settings.context, tokens):
        nats, predicted = nats + float(losses.sum()), predicted + losses.size
    if not predicted and not tokens.unknown:
        raise InputError(f"{text.name} is a single token, so there is nothing to predict. Give a longer text.")
    loss = nats / predicted if predicted and math.isfinite(nats) else None
    if text.holds_ids:
        lacking, share = tokens.unknown.total(), tokens.unknown.total() / len(text.array())
    else:
        lacking = sum(len(it) * count for it, count in tokens.unknown.items())
        share = (unknown_bytes := sum(len(_bytes(it)) * count for it, count in tokens.unknown.items())) / text.size
    bits = None
    if loss is not None and tokens.is_reversible:  # The first token counts as an average one.
        bits = loss * (predicted + 1) / (text.size - unknown_bytes) / LN_2
    return Score(
        loss,
        bits,
        tokens=predicted,
        unknown_characters=lacking,
        unknown_share=share,
        unknown={_bytes(it).decode(errors="backslashreplace"): n for it, n in tokens.unknown.most_common(_MOST_NAMED)},
    )


def _token_losses(engine: Engine, context: int, tokens: Iterable[Tokens]) -> Iterator[Floats]:
    rest: Tokens = np.empty(0, np.uint8)
    for piece in tokens:
        rest = np.concatenate([rest, piece])
        if (windows := (len(rest) - 1) // context) > 0:
            yield engine.token_losses(rest, np.arange(windows) * context)
            rest = rest[windows * context :]
    if len(rest) > 1:  # The last window is filled up, which changes no prediction before the filling.
        yield engine.token_losses(np.pad(rest, (0, context + 1 - len(rest))), np.arange(1))[0, : len(rest) - 1]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class _TokenizedText:
    """A text's token ids, in pieces. Reading them fills in `unknown` and `is_reversible`."""

    def __init__(self, text: Corpus, tokenizer: Tokenizer) -> None:
        self._text, self._tokenizer = text, tokenizer
        self.unknown = Counter[str]()
        self.is_reversible = not text.holds_ids and tokenizer.kind != "wordpiece"
        """Whether the tokens give back the text, less its unknown characters, as bits per byte require."""
        if tokenizer.kind == "ids" and not text.holds_ids:
            raise InputError(f"the model was trained on token ids, and {text.name} is text. Give a corpus of its ids.")

    def __iter__(self) -> Iterator[Tokens]:
        dtype = np.min_scalar_type(self._tokenizer.vocabulary - 1)
        return (piece.astype(dtype) for piece in (self._ids() if self._text.holds_ids else self._encoded()))

    def _ids(self) -> Iterator[Tokens]:
        ids, vocabulary = self._text.array(), self._tokenizer.vocabulary
        # A vocabulary of ids ends at the greatest that training saw, so a test split may have a few more.
        if ids.min() < 0 or (ids.max() >= vocabulary and self._tokenizer.kind != "ids"):
            raise InputError(
                f"{self._text.name} has ids from {ids.min()} to {ids.max()}, but the model has 0 to {vocabulary - 1}. "
                "Give ids that the model's own tokenizer made."
            )
        for piece in pieces(ids, [(0, len(ids))], is_text=False):
            self.unknown.update(map(str, piece[piece >= vocabulary].tolist()))
            yield piece[piece < vocabulary]

    def _encoded(self) -> Iterator[Tokens]:
        tokenizer, encode = self._tokenizer, Encoder(self._tokenizer)
        for piece in pieces(self._text.array(), [(0, self._text.size)], is_text=True):
            text = piece.tobytes().decode(errors="surrogateescape")
            if lacking := "".join(filter(self._lacks, set(text))):
                pattern = re.compile(f"[{re.escape(lacking)}]")
                self.unknown.update(pattern.findall(text))
                text = pattern.sub("", text)
            if isinstance(tokenizer, LibraryTokenizer):
                ids, lost = tokenizer.encode_and_count_lost(text)
                self.unknown.update(lost)
                self.is_reversible = self.is_reversible and not lost and tokenizer.decode(ids) == text
                yield np.array(ids)
            elif text:
                yield encode(np.frombuffer(_bytes(text), np.uint8))

    def _lacks(self, character: str) -> bool:
        if isinstance(self._tokenizer, LibraryTokenizer):  # It may know a word but not its letters, so it counts later.
            return "\udc80" <= character <= "\udcff"  # A byte that is not UTF-8.
        try:
            self._tokenizer.encode(character)
        except InputError:
            return True
        return False


def scoring_settings(checkpoint: Checkpoint) -> Settings:
    """The settings to score with: on the CPU, in the weights' precision, and without what only training needs."""
    settings = checkpoint.settings
    changes = {
        "engine": "auto",
        "device": "cpu",
        "precision": "float64" if settings.precision == "float64" else "float32",
        "data": settings.data.model_copy(update={"tokenizer": checkpoint.tokenizer.kind, "tokenizer_file": None}),
        "training": settings.training.model_copy(
            update={"batch_size": 1, "compile": False, "loss": None, "loss_code": None}
        ),
        "optimizer": OptimizerSettings() if settings.own_code() else settings.optimizer,
        "generation": settings.generation.model_copy(update={"enabled": False}),
    }
    settings = settings.model_copy(update=changes)
    # Tracing and checking a module takes longer than most scoring.
    return resolve_auto(settings.model_copy(update={"engine": "torch"}) if is_traced(settings) else settings)


def scoring_engine(checkpoint: Checkpoint) -> tuple[Settings, Engine]:
    """Those settings, and an engine with the checkpoint's weights."""
    settings, vocabulary = scoring_settings(checkpoint), checkpoint.tokenizer.vocabulary
    if process_bytes(settings, vocabulary) > available_memory():
        raise InputError("scoring this checkpoint needs more memory than is available")
    if settings.model.is_own:
        restore_checked(checkpoint)
    engine = make_engine(settings, vocabulary, 0)
    engine.load_weights(checkpoint.weights)
    return settings, engine
