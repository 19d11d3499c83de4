"""Fitting a BPE or a WordPiece tokenizer, the same way every time and within the memory that there is."""

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.splits import Span, pieces
from tinygpt.data.tokenizing.tokenizers import LibraryTokenizer, Tokenizer
from tinygpt.data.windows import evenly_spaced
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError
from tinygpt.system.limits import available_memory, readable_bytes

if TYPE_CHECKING:
    import tokenizers

_BPE_SAMPLE_BYTES = 8 * 2**20
"""The most text that BPE is fitted to unless `data.fit_bytes` is set. Whatever it holds, about 1 GiB is then enough."""
_BPE_WORDS = r"[ '\x{2019}]?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|[\r\n]{1,32}|\s{1,32}(?!\S)|\s"
"""What merges stay within: letters and their accents, digits, other signs, line ends, or spaces.

The lengths are bounded because fitting takes time in the square of a word's length, and some texts have no spaces.
"""
_PIECE_BYTES = 2**14
"""A sample is made of pieces of up to this size."""
_SPECIAL = ["[UNK]", "[SEP]", "[PAD]"]
_ALPHABET_BYTES = 2**21
"""How much text is searched for its characters at once."""
# About what the library needs for each byte and each character of the distinct words. Text without spaces, such as
# Chinese, has few words that repeat.
_MEMORY = {"BPE": (120, 0), "WordPiece": (50, 70)}

_log = logging.getLogger(__name__)


def fit_bpe(text: NDArray[np.uint8], training: list[Span], data: DataSettings) -> Tokenizer:
    """From the `training` spans of a corpus's clean text. Every byte has a token, so any text can be encoded."""
    import tokenizers
    from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

    parts = list(pieces(text, training, is_text=True, size=_PIECE_BYTES))
    most, size = data.fit_bytes or _BPE_SAMPLE_BYTES, sum(map(len, parts))
    if size > most:
        parts = [parts[index] for index in evenly_spaced(len(parts), max(1, len(parts) * most // size))]
    _check_memory(parts, "BPE")
    library = tokenizers.Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_BPE_WORDS), "isolated"), as_bytes])
    library.decoder = decoders.ByteLevel()
    # The library sorts this alphabet and breaks ties between merges by id, so no thread or hash order has a say.
    trainer = trainers.BpeTrainer(vocab_size=data.vocabulary, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    library.train_from_iterator((part.tobytes().decode() for part in parts), trainer)
    if (found := library.get_vocab_size()) < data.vocabulary:
        _log.warning(
            "the text has too few different words for data.vocabulary = %d, so BPE has %d tokens",
            data.vocabulary,
            found,
        )
    return LibraryTokenizer(library.to_str(), "bpe")


def fit_wordpiece(
    text: NDArray[np.uint8], data: DataSettings, validation: NDArray[np.uint8] | None = None
) -> Tokenizer:
    """From a corpus's clean text. Every character of it gets a token, also where `data.fit_bytes` takes a sample.

    So does every character of a separate `validation` text, which has no say in the merges.
    """
    parts = list(pieces(text, [(0, len(text))], is_text=True))
    # The library numbers the single characters in hash order, and breaks ties between merges by those numbers.
    # So one pass finds them, and a second is given them sorted.
    at_once = max(1, _ALPHABET_BYTES * len(parts) // len(text))
    every = parts if validation is None else [*parts, *pieces(validation, [(0, len(validation))], is_text=True)]
    alphabet = set[str]().union(*(_train(every[i : i + at_once], 0, []) for i in range(0, len(every), at_once)))
    first = [*_SPECIAL, *sorted(alphabet)]
    if len(first) > data.vocabulary:
        raise InputError(
            f"WordPiece needs {len(first):,} tokens for this corpus's characters alone, and data.vocabulary is "
            f"{data.vocabulary:,}. Raise it, or set data.tokenizer=characters."
        )
    if data.fit_bytes and data.fit_bytes < len(text):
        small = list(pieces(text, [(0, len(text))], is_text=True, size=_PIECE_BYTES))
        parts = [small[index] for index in evenly_spaced(len(small), data.fit_bytes // _PIECE_BYTES)]
    _check_memory(parts, "WordPiece")
    fitted = _tokenizer(_train(parts, data.vocabulary, first))
    fitted.add_special_tokens(_SPECIAL)
    return LibraryTokenizer(fitted.to_str(), "wordpiece")


def _train(parts: Sequence[NDArray[np.uint8]], size: int, first: list[str]) -> dict[str, int]:
    from tokenizers.trainers import WordPieceTrainer

    tokenizer = _tokenizer({})
    trainer = WordPieceTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator((part.tobytes().decode() for part in parts), trainer)
    return dict(tokenizer.get_vocab())


def _check_memory(parts: Sequence[NDArray[np.uint8]], name: str) -> None:
    """Refuse what would not fit. Sampling as much as fits would make the tokens depend on the machine."""
    available, (per_byte, per_character) = available_memory(), _MEMORY[name]
    room = available // (per_byte + per_character)  # Bytes of any text that surely fit.
    if sum(map(len, parts)) <= room:
        return
    words, needed = set[str](), 0
    for part in parts:
        new = set(re.findall(r"\w+|[^\w\s]+", part.tobytes().decode())) - words
        words |= new
        joined = "".join(new)
        needed += per_byte * len(joined.encode()) + per_character * len(joined)
        if needed > available:
            raise InputError(
                f"fitting {name} to this corpus needs more than the {readable_bytes(available)} of memory that is "
                f"available. Set data.fit_bytes={max(2**16, 10 ** (len(str(room)) - 1))} to fit it to a sample."
            )


def _tokenizer(vocabulary: dict[str, int]) -> "tokenizers.Tokenizer":
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=_SPECIAL[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    return tokenizer
