"""Fitting a tokenizer to a corpus, deterministically, or loading one from a file."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.encoder import CODE_POINTS, code_points
from tinygpt.data.splits import pieces
from tinygpt.data.tokenizers import ByteTokenizer, CharacterTokenizer, LibraryTokenizer, Tokenizer
from tinygpt.settings.run import DataSettings
from tinygpt.system.errors import InputError
from tinygpt.system.remote import download
from tinygpt.system.urls import redacted

if TYPE_CHECKING:
    import tokenizers

LARGEST_TOKENIZER_FILE = 64 * 2**20

_SPECIAL = ["[UNK]", "[SEP]", "[PAD]"]


def fit(source: NDArray[np.uint8], data: DataSettings) -> Tokenizer:
    """Make the tokenizer that `data` asks for.

    `source` is the corpus's own bytes for a tokenizer of bytes, and otherwise its clean text.
    """

    def whole(*, is_text: bool) -> Iterator[NDArray[np.uint8]]:
        return pieces(source, [(0, len(source))], is_text=is_text)

    match data.tokenizer:
        case "bytes":
            return ByteTokenizer()
        case "seen-bytes":
            order: dict[int, None] = {}
            for piece in whole(is_text=False):
                present = np.flatnonzero(np.bincount(piece)).tolist()
                order.update(dict.fromkeys(sorted(present, key=piece.tobytes().index)))
            return ByteTokenizer(bytes(order))
        case "characters":
            seen = np.zeros(CODE_POINTS, bool)
            for piece in whole(is_text=True):
                seen[code_points(piece)] = True
            return CharacterTokenizer("".join(map(chr, np.flatnonzero(seen))))
        case "wordpiece":
            return _fit_wordpiece(lambda: (p.tobytes().decode() for p in whole(is_text=True)), data.vocabulary)
        case "file":
            return load_tokenizer_file(data)


def read_tokenizer_file(location: str) -> tuple[bytes, str]:
    """Read a tokenizer file from a path or URL, and return its bytes and their SHA-256."""
    try:
        with download(location) if "://" in location else Path(location).open("rb") as file:
            content = file.read(LARGEST_TOKENIZER_FILE + 1)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read data.tokenizer_file {location}: {reason}. Check the path.") from None
    if len(content) > LARGEST_TOKENIZER_FILE:
        raise InputError(f"{redacted(location)} is over 64 MiB, too large for a tokenizer file")
    return content, hashlib.sha256(content).hexdigest()


def load_tokenizer_file(data: DataSettings) -> Tokenizer:
    if data.tokenizer_file is None:
        raise InputError("data.tokenizer is 'file', so set data.tokenizer_file to a tokenizer.json")
    name = redacted(data.tokenizer_file)
    content, sha256 = read_tokenizer_file(data.tokenizer_file)
    if data.tokenizer_sha256 not in (None, sha256):
        raise InputError(f"{name} changed while it was being read. Try again.")
    try:
        return LibraryTokenizer(content.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _fit_wordpiece(texts: Callable[[], Iterator[str]], size: int) -> Tokenizer:
    from tokenizers.trainers import WordPieceTrainer

    def train(size: int, first: list[str]) -> dict[str, int]:
        tokenizer = _wordpiece({})
        trainer = WordPieceTrainer(vocab_size=size, special_tokens=first, show_progress=False)
        tokenizer.train_from_iterator(texts(), trainer)
        return dict(tokenizer.get_vocab())

    # The library numbers the single characters in hash order, and breaks ties between merges by those numbers.
    # So one pass finds them, and a second is given them sorted.
    first = [*_SPECIAL, *sorted(train(0, []))]
    if len(first) > size:
        raise InputError(
            f"WordPiece needs {len(first):,} tokens for this corpus's characters alone, and data.vocabulary is "
            f"{size:,}. Raise it, or set data.tokenizer=characters."
        )
    fitted = _wordpiece(train(size, first))
    fitted.add_special_tokens(_SPECIAL)
    return LibraryTokenizer(fitted.to_str(), "wordpiece")


def _wordpiece(vocabulary: dict[str, int]) -> "tokenizers.Tokenizer":
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=_SPECIAL[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    return tokenizer
