"""Fitting a tokenizer to a corpus, deterministically, or loading one from a file."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.reading.token_files import vocabulary_of
from tinygpt.data.splits import Span, pieces
from tinygpt.data.tokenizing.encoder import CODE_POINTS, code_points
from tinygpt.data.tokenizing.subwords import fit_bpe, fit_wordpiece
from tinygpt.data.tokenizing.tokenizers import (
    ByteTokenizer,
    CharacterTokenizer,
    IdTokenizer,
    LibraryTokenizer,
    Tokenizer,
)
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError
from tinygpt.system.remote import download
from tinygpt.system.urls import redacted

LARGEST_TOKENIZER_FILE = 64 * 2**20

_CONVERSION = "Give the model's tokenizer.json. The `transformers` library's `save_pretrained` writes one."
_OTHER_KINDS = {
    rb"\n.\n.<(unk|pad|s)>": "a SentencePiece model",
    rb"[A-Za-z0-9+/=]+ 0\r?\n": "a tiktoken file",
    rb"#version": "the merges.txt of a BPE tokenizer",
    rb"\[(PAD|UNK)\]\r?\n": "the vocab.txt of a WordPiece tokenizer",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded",
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
    rb"(?i)\s*<(!doctype|html)": "a web page",
    rb'\s*\{.*"(tokenizer_class|model_max_length|model_type|[bu][on][sk]_token)"\s*:': "a configuration file",
    rb'\s*\{\s*"([^"\\]|\\.)*"\s*:\s*\d': "the vocab.json of a BPE tokenizer",
}
"""What people take for a tokenizer.json, by how it begins."""


def fit(
    source: NDArray[Any], training: list[Span], data: DataSettings, validation: NDArray[Any] | None = None
) -> Tokenizer:
    """Make the tokenizer that `data` asks for. It has tokens for all of a separate `validation` text too.

    `source` is the corpus's own bytes for a tokenizer of bytes, its ids for `ids`, and otherwise its clean text.
    `training` is the part of it that trains.
    """
    sources = [source] if validation is None else [source, validation]

    def whole(*, is_text: bool) -> Iterator[NDArray[np.uint8]]:
        return (piece for each in sources for piece in pieces(each, [(0, len(each))], is_text=is_text))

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
        case "bpe":
            return fit_bpe(source, training, data)
        case "wordpiece":
            return fit_wordpiece(source, data, validation)
        case "file":
            return load_tokenizer_file(data)
        case "ids":
            return IdTokenizer(max(vocabulary_of(each, "the corpus") for each in sources))


def read_tokenizer_file(location: str) -> tuple[bytes, str]:
    """Read a tokenizer file from a path, a URL or a model's folder, and return its bytes and their SHA-256."""
    if os.path.isdir(location) or (location.startswith("s3://") and location.endswith("/")):  # noqa: PTH112
        location = f"{location.rstrip('/')}/tokenizer.json"
        if "://" not in location and not os.path.lexists(location):
            raise InputError(f"data.tokenizer_file {Path(location).parent} has no tokenizer.json. {_CONVERSION}")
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
        return LibraryTokenizer(content.decode("utf-8-sig", "replace"))
    except ValueError as error:
        kind = next((kind for start, kind in _OTHER_KINDS.items() if re.match(start, content, re.DOTALL)), None)
        fault = f" is {kind}, not a tokenizer.json" if kind else ": " + str(error).rstrip(".")
        raise InputError(f"{name}{fault}. {_CONVERSION}") from None
