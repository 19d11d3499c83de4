"""A corpus of examples as tokens. Each example is one window, which says which of its targets are scored."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.drawing import draw, widened
from tinygpt.data.fitting import fit, load_tokenizer_file
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.reading.tasks import Task
from tinygpt.data.splits import STRETCH_BYTES
from tinygpt.data.tokenizing.encoder import Encoder
from tinygpt.data.tokenizing.tokenizers import IdTokenizer, Tokenizer
from tinygpt.data.windows import UNSCORED, evenly_spaced
from tinygpt.outcomes import ACCURACIES
from tinygpt.settings.data import DataSettings
from tinygpt.settings.identity import digest
from tinygpt.settings.layers import as_toml
from tinygpt.system.errors import InputError, counted

MOST_TOKENS = 2**28
"""A bound on examples × context. Tokenizing holds them all in memory."""

_MOST_COUNTED = 20_000

Parts = list[str]
"""An example's texts, of which every second is scored."""


@dataclass
class Examples:
    """One split."""

    tokens: NDArray[Any]
    """[example, 2, context]"""
    part: str = ""
    """What tells these examples from others of the same corpus."""
    scored_bytes: list[int] = field(default_factory=list)
    """Each one's. It is empty for a task, and where the tokenizer loses text."""
    too_long: dict[int, int] = field(default_factory=dict)
    """The context that each of those that were left out needs, by its number."""

    def stretch(self) -> tuple[int, int]:
        """The tokens and the scored bytes of the first examples, which `bits_per_byte` scores."""
        count = min(len(self.scored_bytes), int(np.searchsorted(np.cumsum(self.scored_bytes), STRETCH_BYTES)) + 1)
        return count * self.tokens.shape[2], sum(self.scored_bytes[:count])


class ExampleFacts(NamedTuple):
    """What a dataset records of its examples."""

    part: str
    """As `ScoredText` has it."""
    chance: dict[str, float]
    """The `ACCURACIES` of always giving the commonest answer."""
    left_out: str
    """A sentence on the examples that are too long, if there are any."""
    shared_share: float
    """Of the validation examples, those whose first prompt occurs in training."""


def split_examples(
    corpus: Corpus, data: DataSettings, context: int, tokenizer: Tokenizer | None
) -> tuple[Tokenizer, Examples, Examples, ExampleFacts]:
    """The tokenizer, which is fitted unless it is given, and the training and validation splits."""
    if corpus.kind == "task":
        return _split_task(corpus, data, context, tokenizer)
    for text in filter(None, (corpus, corpus.validation)):
        _check_size(text, sum(1 for _ in _lines(text)), context)
    trained, held_out = list[Parts](), list(_rows(corpus.validation)) if corpus.validation else []
    for parts in _rows(corpus):
        (trained if corpus.validation or _place(parts) < data.training_share else held_out).append(parts)
    if not (trained and held_out):
        raise InputError(
            f"corpus {corpus.name} has too few different prompts to split. Add more, or give some as --validation."
        )
    tokenizer = tokenizer or _fitted(trained, held_out, data)
    training = _tokenized(trained, tokenizer, context, corpus.name)
    validation = _tokenized(held_out, tokenizer, context, (corpus.validation or corpus).name, counts_bytes=True)
    share = "" if corpus.validation else f"{100 * (1 - data.training_share):.10g}% of the examples"
    facts = ExampleFacts(
        ", ".join(filter(None, [share, validation.part])),
        chance(training.tokens, validation.tokens),
        left_out(training, validation),
        _shared_share(trained, held_out) if corpus.validation else 0.0,
    )
    return tokenizer, training, validation, facts


def _split_task(
    corpus: Corpus, data: DataSettings, context: int, tokenizer: Tokenizer | None
) -> tuple[Tokenizer, Examples, Examples, ExampleFacts]:
    _check_size(corpus, data.examples, context)
    training, validation = (_of_task(corpus, data, context, is_held_out=it) for it in (False, True))
    greatest = int(max(training.tokens.max(), validation.tokens.max()))
    tokenizer = tokenizer or (load_tokenizer_file(data) if data.tokenizer == "file" else IdTokenizer(greatest + 1))
    _check_ids(corpus, greatest, tokenizer)
    facts = ExampleFacts(validation.part, chance(training.tokens, validation.tokens), "", 0.0)
    return tokenizer, training, validation, facts


def examples_to_score(text: Corpus, data: DataSettings, context: int, tokenizer: Tokenizer) -> Examples:
    """All of a table. Of a task, examples that a model with these settings cannot have trained on."""
    if text.kind == "task":
        examples = _of_task(text, DataSettings(training_share=data.training_share), context, is_held_out=True)
        if tokenizer.kind != "ids" and data.kind != "task":
            raise InputError(f"the model was trained on text, and {text.name} is a task. Give a text or a table.")
        _check_ids(text, int(examples.tokens.max()), tokenizer)
        return examples
    _check_size(text, sum(1 for _ in _lines(text)), context)
    return _tokenized(_rows(text), tokenizer, context, text.name, counts_bytes=True)


def trained_share(text: Corpus, corpus: Corpus, data: DataSettings) -> float:
    """The share of one table's examples whose first prompt occurs in the training split of another."""
    training = (it for it in _rows(corpus) if data.validation_sha256 or _place(it) < data.training_share)
    return _shared_share(training, _rows(text))


def left_out(*splits: Examples) -> str:
    if not (lengths := [length for it in splits for length in it.too_long.values()]):
        return ""
    total, context = len(lengths) + sum(len(it.tokens) for it in splits), splits[0].tokens.shape[2]
    return (
        f"{len(lengths):,} of its {counted(total, 'example')} do not fit the context of {context:,}, and are left out. "
        f"The longest needs {max(lengths):,}"
    )


def chance(known: NDArray[Any], scored: NDArray[Any]) -> dict[str, float]:
    """What the commonest token, and the commonest whole answer, of the `known` examples get right of the `scored`."""

    def answers(examples: NDArray[Any]) -> list[tuple[int, ...]]:
        return [tuple(it[it != UNSCORED].tolist()) for it in examples[evenly_spaced(len(examples), _MOST_COUNTED), 1]]

    seen, asked = answers(known), answers(scored)
    [(token, _)], [(answer, _)] = Counter(chain(*seen)).most_common(1), Counter(seen).most_common(1)
    shares = sum(it.count(token) for it in asked) / sum(map(len, asked)), asked.count(answer) / len(asked)
    return dict(zip(ACCURACIES, shares, strict=True))


def _of_task(corpus: Corpus, data: DataSettings, context: int, *, is_held_out: bool) -> Examples:
    options = (task := Task.from_file(corpus.path)).options | data.options
    options |= task.validation_options | data.validation_options if is_held_out else {}
    tokens = draw(corpus, task, options, data, context, is_held_out=is_held_out)
    words = [f"{name}={as_toml(value)}" for name, value in sorted(({"length": tokens.shape[2]} | options).items())]
    words += [f"{data.training_share:.10g} for training"] * (data.training_share != DataSettings().training_share)
    if task.code and is_held_out:  # Its examples may depend on the context in other ways than their length.
        words.append(hashlib.sha256(tokens.tobytes()).hexdigest()[:6])
    return Examples(widened(tokens, context), ", ".join(words))


def _check_size(corpus: Corpus, examples: int, context: int) -> None:
    if examples * context > MOST_TOKENS:
        raise InputError(
            f"corpus {corpus.name}: {examples:,} examples of {context:,} tokens are over the limit of "
            f"{MOST_TOKENS:,} tokens. Use fewer examples or a shorter context."
        )


def _check_ids(corpus: Corpus, greatest: int, tokenizer: Tokenizer) -> None:
    if greatest >= tokenizer.vocabulary:
        raise InputError(
            f"task {corpus.name} has tokens up to {greatest}, but the model has 0 to {tokenizer.vocabulary - 1}. Give "
            "the task the options that the model was trained with."
        )


def _lines(corpus: Corpus) -> Iterator[bytes]:
    with corpus.path.open("rb") as file:
        next(file)
        yield from file


def _rows(corpus: Corpus) -> Iterator[Parts]:
    for number, line in enumerate(_lines(corpus), 2):
        try:
            parts = json.loads(line)
            if not (isinstance(parts, list) and parts and len(parts) % 2 == 0 and all(map(str.encode, parts))):
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(f"corpus {corpus.name} is damaged on line {number}. Give the original table.") from None
        yield parts


def _place(parts: Parts) -> float:
    """A number from 0 to 1. Examples with the same first prompt have the same, and so stay in one split."""
    prompt = parts[0] if len(parts) == 2 or "user: " in parts[0] else "".join(parts[:3])  # The assistant may greet.
    return (int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8]) >> 11) / 2**53


def _shared_share(training: Iterable[Parts], scored: Iterable[Parts]) -> float:
    known = set(map(_place, training))
    return float(np.mean([_place(it) in known for it in scored]))


def _fitted(trained: list[Parts], held_out: list[Parts], data: DataSettings) -> Tokenizer:
    training, validation = (np.frombuffer("".join(chain(*it)).encode(), np.uint8) for it in (trained, held_out))
    return fit(training, [(0, len(training))], data, validation)


def _tokenized(
    rows: Iterable[Parts], tokenizer: Tokenizer, context: int, name: str, *, counts_bytes: bool = False
) -> Examples:
    """Each text is tokenized alone, so that no token is partly scored."""
    if tokenizer.kind == "ids":
        raise InputError(f"{name} is text, but the model takes token ids whose tokenizer is unknown. Give it a task.")
    encode, windows, scored_bytes, too_long = Encoder(tokenizer), [], [], {}
    counts_bytes &= tokenizer.kind != "wordpiece"
    for number, parts in enumerate(rows):
        ids = [encode(np.frombuffer(it.encode(), np.uint8)).astype(np.int32) for it in parts]
        targets = np.concatenate([it if place % 2 else np.full_like(it, UNSCORED) for place, it in enumerate(ids)])[1:]
        if len(targets) > context:
            too_long[number] = len(targets)
        elif (targets != UNSCORED).any():  # A tokenizer may drop an answer's characters.
            windows.append(widened(np.stack([np.concatenate(ids)[:-1], targets])[None], context))
            scored_bytes.append(sum(len(it.encode()) for it in parts[1::2]))
            counts_bytes = counts_bytes and [tokenizer.decode(it.tolist()) for it in ids[1::2]] == parts[1::2]
    encode.check_lost_text(name)
    if not windows:
        raise InputError(
            f"corpus {name}: no example of a split fits the context of {context:,}. The shortest needs "
            f"{min(too_long.values(), default=0):,} tokens, and the longest {max(too_long.values(), default=0):,}. "
            "Raise context."
        )
    part = f"less {len(too_long):,} too long, {digest(list(too_long), 6)}" if too_long else ""
    return Examples(np.concatenate(windows), part, scored_bytes if counts_bytes else [], too_long)
