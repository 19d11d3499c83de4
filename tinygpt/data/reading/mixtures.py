"""Mixing corpora by weight. A mixture is written out as one text, so a run reads it like any other corpus."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.reading.corpora import Corpus, described, write_corpus
from tinygpt.data.reading.token_files import npy_chunks
from tinygpt.data.reading.unpacking import LARGEST_CORPUS
from tinygpt.data.splits import Span, character_start, pieces, release, split
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError

_ALWAYS_ALLOWED = 2**26
"""A mixture may have this many bytes or ids, or twice as many as its corpora together if that is more."""
_TRAINING_PIECE = 2**14
"""The least length of a piece. It is far longer than a context, so few windows span two corpora."""
_VALIDATION_PIECE = 2**11
"""Shorter, since `bits_per_byte` scores only the start of the validation text."""
_LINE_END = re.compile(b"\n")
_LONGEST_LINE = 256


class _Part:
    """What one corpus gives to a mixture: a span of its bytes or ids, and its share of the whole."""

    def __init__(self, corpus: Corpus, share: float, span: Span | None = None) -> None:
        self.name, self.share, self.is_text = corpus.name, share, not corpus.holds_ids
        self.source = corpus.array()[slice(*span or [None])]
        self.size = len(self.source)
        if not self.size:
            raise InputError(f"corpus {corpus.name} is too short to mix. Leave it out.")

    def stretch(self, start: int, end: int) -> Iterator[NDArray[Any]]:
        """Yield what lies between two offsets of the endlessly repeated source. A newline ends each run of text."""
        for lap in range(start // self.size, -(-end // self.size)):
            first, last = (self._boundary(offset - lap * self.size) for offset in (start, end))
            yield from pieces(self.source, [(first, last)], is_text=False)
            if self.is_text and first < last and self.source[last - 1] != ord("\n"):
                yield np.frombuffer(b"\n", np.uint8)

    def _boundary(self, offset: int) -> int:
        """The start of the next line if that is near, and else of the character at the offset."""
        offset = min(max(offset, 0), self.size)
        if not self.is_text or offset == 0:
            return offset
        found = _LINE_END.search(self.source[offset - 1 : offset + _LONGEST_LINE].tobytes())
        return offset + found.start() if found else character_start(self.source, offset)


def mix(
    name: str, weighted: Sequence[tuple[Corpus, float]], scratch: Path, data: DataSettings, *, validates: bool
) -> Corpus:
    """A corpus in which each of these has a share of the bytes (or ids) that is in proportion to its weight.

    With `validates`, its validation text is the same mixture of theirs. One that has none holds out its end.
    """
    if any(corpus.kind != "text" for corpus, _ in weighted):
        raise InputError(f"mixture {name} has examples, which cannot be mixed by weight. Put the tables in one folder.")
    if len({it.holds_ids for corpus, _ in weighted for it in (corpus, corpus.validation or corpus)}) > 1:
        raise InputError(f"mixture {name} has both text and token ids. Give all of its corpora in one of those forms.")
    total, training, validation = sum(weight for _, weight in weighted), [], []
    for corpus, weight in weighted:
        share, trained = weight / total, None
        if validates and corpus.validation:
            validation.append(_Part(corpus.validation, share))
        elif validates:
            trained, held_out = _tail_split(corpus, data)
            validation.append(_Part(corpus, share, held_out))
        training.append(_Part(corpus, share, trained))

    # It is long enough to hold all of each corpus, within limits. A corpus that would not fit is sampled evenly.
    most = min(max(_ALWAYS_ALLOWED, 2 * sum(part.size for part in training)), LARGEST_CORPUS // 5 * 4)
    size = min(max(part.size / part.share for part in training), most if training[0].is_text else most // 2)
    repeats = tuple((part.name, size * part.share / part.size) for part in training)
    is_clean = all(corpus.is_clean for corpus, _ in weighted)
    held = None
    if validation:  # Here nothing is repeated.
        held_size = min(part.size / part.share for part in validation)
        held = _written(f"{name} (validation split)", validation, held_size, _VALIDATION_PIECE, scratch)
        held = described(replace(held, is_clean=is_clean), ["the same mixture of held-out text"])
    shares = (f"{p.share:.3g} of {p.name} (× {times:.3g})" for p, (_, times) in zip(training, repeats, strict=True))
    mixture = _written(name, training, size, _TRAINING_PIECE, scratch)
    return described(replace(mixture, is_clean=is_clean, validation=held, repeats=repeats), ["mixture", *shares])


def _tail_split(corpus: Corpus, data: DataSettings) -> tuple[Span, Span]:
    source = corpus.array()
    [(_, middle)] = split(len(source), data.model_copy(update={"split": "tail"})).training
    middle = middle if corpus.holds_ids else character_start(source, middle)
    return (0, middle), (middle, len(source))


def _written(name: str, parts: Sequence[_Part], size: float, piece: int, scratch: Path) -> Corpus:
    """The parts take turns, so that every stretch of the mixture has them in their shares."""
    turns = max(1, int(size * min(part.share for part in parts) / piece))

    def arrays() -> Iterator[NDArray[Any]]:
        for turn in range(turns):
            for part in parts:
                taken = size * part.share / turns
                stride = max(taken, part.size / turns)
                yield from part.stretch(round(turn * stride), round((turn + 1) * stride - (stride - taken)))
                release(part.source)

    chunks = (array.tobytes() for array in arrays()) if parts[0].is_text else npy_chunks(arrays, name)
    return write_corpus(chunks, scratch, name)
