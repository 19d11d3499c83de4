"""Fitting a tokenizer to a corpus, deterministically, or loading one from a file."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.encoder import CODE_POINTS, code_points
from tinygpt.data.splits import pieces
from tinygpt.data.tokenizers import ByteTokenizer, CharacterTokenizer, LibraryTokenizer, Tokenizer
from tinygpt.data.wordpiece import fit_wordpiece
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError
from tinygpt.system.remote import download
from tinygpt.system.urls import redacted

LARGEST_TOKENIZER_FILE = 64 * 2**20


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
            return fit_wordpiece(source, data)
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
