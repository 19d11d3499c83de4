"""A corpus as tokens: written once to a file, and memory-mapped by every run that trains on it.

The file is the training tokens, the validation tokens, a JSON description, its length in 8 bytes, and `MAGIC`.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.corpora import Corpus
from tinygpt.data.encoder import Encoder
from tinygpt.data.fitting import fit, load_tokenizer_file
from tinygpt.data.scored_text import ScoredBytes, scored_bytes
from tinygpt.data.splits import Span, Split, character_start, pieces, split
from tinygpt.data.text import clean_text
from tinygpt.data.tokenizers import ByteTokenizer, Tokenizer, tokenizer_from_json
from tinygpt.settings.identity import digest, identifying_settings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

VERSION = 1
MAGIC = b"tinygpt-dataset\n"

BYTE_TOKENIZERS = ("bytes", "seen-bytes")


@dataclass(frozen=True)
class Dataset:
    """A tokenized corpus, split into training and validation tokens. It stays usable once its files are deleted."""

    corpus: Corpus
    tokenizer: Tokenizer
    tokens: NDArray[Any]
    """The training split and then the validation split, mapped read-only."""
    training_tokens: int
    stretch_tokens: int
    """How many of the first validation tokens `bits_per_byte` scores. 0 if the tokenizer loses text."""
    stretch_bytes: int
    """The length in bytes of the text that those tokens encode."""
    scored: ScoredBytes | None = None
    """What a tokenizer of bytes scores instead, if the corpus was not saved as clean text."""

    @property
    def training(self) -> NDArray[Any]:
        return self.tokens[: self.training_tokens]

    @property
    def validation(self) -> NDArray[Any]:
        return self.tokens[self.training_tokens :]


def dataset_key(corpus_sha256: str, settings: Settings) -> str | None:
    """A hash that names this tokenization of a corpus. None if the corpus's own bytes are the tokens."""
    data = settings.data
    if data.tokenizer == "bytes" and data.split == "tail":
        return None
    return digest([VERSION, corpus_sha256, identifying_settings(settings)["data"]], 32)


def write_dataset(corpus: Corpus, settings: Settings, target: Path, tokenizer: Tokenizer | None = None) -> None:
    """Tokenize a corpus piece by piece into the file `target`.

    A tokenizer is fitted unless one is given, as from a checkpoint.
    """
    data = settings.data
    target.parent.mkdir(parents=True, exist_ok=True)
    if _is_npy(corpus):
        if tokenizer is None and data.tokenizer != "file":
            raise _needs_tokenizer(corpus)
        tokenizer = tokenizer or load_tokenizer_file(data)
        ids = _map_ids(corpus, tokenizer)
        _write(target, ids, split(len(ids), data), tokenizer, np.asarray, is_text=False, scored=False)
        return
    if (tokenizer.kind if tokenizer else data.tokenizer) in BYTE_TOKENIZERS:
        source = _map(corpus.path, np.dtype("u1"), corpus.size)
        tokenizer = tokenizer or fit(source, data)
        _write(target, source, split(len(source), data), tokenizer, encoder := Encoder(tokenizer), is_text=False)
    else:
        with _mapped_text(corpus, data.encoding, target.parent) as text:
            tokenizer = tokenizer or fit(text, data)
            spans = split(len(text), data, partial(character_start, text))
            scored = _keeps_text(tokenizer, text, spans.stretch)
            _write(target, text, spans, tokenizer, encoder := Encoder(tokenizer), is_text=True, scored=scored)
    encoder.check_lost_text(corpus.name)


def _keeps_text(tokenizer: Tokenizer, text: NDArray[Any], spans: list[Span]) -> bool:
    """Whether these spans survive encoding and decoding unchanged, as `bits_per_byte` requires."""
    encode = Encoder(tokenizer)
    return tokenizer.kind != "wordpiece" and all(
        tokenizer.decode(encode(piece).tolist()) == piece.tobytes().decode()
        for piece in pieces(text, spans, is_text=True)
    )


def open_dataset(corpus: Corpus, settings: Settings, prepared: Path | None) -> Dataset:
    """Memory-map the file that `write_dataset` wrote, or the corpus itself if `dataset_key` is None."""
    dataset = _mapped_dataset(corpus, settings, prepared)
    if dataset.tokenizer.kind in BYTE_TOKENIZERS and dataset.stretch_tokens:
        return replace(dataset, scored=scored_bytes(corpus, settings.data))
    return dataset


def _mapped_dataset(corpus: Corpus, settings: Settings, prepared: Path | None) -> Dataset:
    if prepared is None:
        assert dataset_key(corpus.sha256, settings) is None
        if _is_npy(corpus):
            raise _needs_tokenizer(corpus)
        spans = split(corpus.size, settings.data)
        [(middle, cut)] = spans.stretch
        tokens = _map(corpus.path, np.dtype("u1"), corpus.size)
        return Dataset(corpus, ByteTokenizer(), tokens, middle, cut - middle, cut - middle)
    try:
        facts, size = _description(prepared)
        dtype = np.dtype(facts["dtype"])
        tokens = _map(prepared, dtype, size // dtype.itemsize)
        counts = (facts[name] for name in ("training_tokens", "stretch_tokens", "stretch_bytes"))
        return Dataset(corpus, tokenizer_from_json(facts["tokenizer"]), tokens, *counts)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read the tokenized corpus {prepared}: {error}") from None


def prepare_dataset(corpus: Corpus, settings: Settings, scratch: Path, tokenizer: Tokenizer | None = None) -> Dataset:
    """Write and open a dataset in a scratch folder, for one use."""
    if (key := dataset_key(corpus.sha256, settings)) is None:
        return open_dataset(corpus, settings, None)
    write_dataset(corpus, settings, scratch / key, tokenizer)
    return open_dataset(corpus, settings, scratch / key)


def _write(
    target: Path,
    source: NDArray[Any],
    spans: Split,
    tokenizer: Tokenizer,
    encode: Callable[[NDArray[Any]], NDArray[Any]],
    *,
    is_text: bool,
    scored: bool = True,
) -> None:
    dtype = np.min_scalar_type(tokenizer.vocabulary - 1).newbyteorder("<")

    def append(file: IO[bytes], spans: list[Span]) -> int:
        written = (file.write(encode(p).astype(dtype).tobytes()) for p in pieces(source, spans, is_text=is_text))
        return sum(written) // dtype.itemsize

    with target.open("wb") as file:
        training, stretch, _ = (append(file, part) for part in spans)
        facts = {
            "version": VERSION,
            "dtype": dtype.str,
            "training_tokens": training,
            "stretch_tokens": stretch if scored else 0,
            "stretch_bytes": sum(end - start for start, end in spans.stretch),
            "tokenizer": tokenizer.to_json(),
        }
        description = json.dumps(facts).encode()
        file.write(description + len(description).to_bytes(8, "little") + MAGIC)


def _description(path: Path) -> tuple[dict[str, Any], int]:
    """A dataset file's description, and the size of the tokens before it."""
    with path.open("rb") as file:
        end = file.seek(-8 - len(MAGIC), os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        if file.read() != MAGIC or length > end:
            raise ValueError("it is damaged")
        file.seek(end - length)
        facts = json.loads(file.read(length))
    if facts["version"] != VERSION:
        raise ValueError(f"it has format version {facts['version']}. Upgrade tinygpt.")
    return facts, end - length


def _map(path: Path | IO[bytes], dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r", shape=count)) if count else np.empty(0, dtype)


@contextmanager
def _mapped_text(corpus: Corpus, encoding: str | None, folder: Path) -> Iterator[NDArray[np.uint8]]:
    """Decode a corpus to clean UTF-8 in a temporary file, and memory-map that."""
    with tempfile.TemporaryFile(dir=folder) as file:
        size = sum(file.write(chunk) for chunk in clean_text(corpus, encoding))
        if size == 0:
            raise InputError(f"corpus {corpus.name} holds no text")
        file.flush()
        yield _map(file, np.dtype("u1"), size)


def _is_npy(corpus: Corpus) -> bool:
    with corpus.path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _needs_tokenizer(corpus: Corpus) -> InputError:
    return InputError(f"corpus {corpus.name} is an array of token ids. Set data.tokenizer_file to their tokenizer.")


def _map_ids(corpus: Corpus, tokenizer: Tokenizer) -> NDArray[Any]:
    """Memory-map a `.npy` corpus of token ids, and check that they are in the tokenizer's vocabulary."""
    try:
        ids: NDArray[Any] = np.load(corpus.path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, and lets the parser's own errors through
        raise InputError(f"corpus {corpus.name} is not a readable .npy array: {error}") from None
    if ids.dtype.kind not in "iu" or ids.size == 0 or ids.size != max(ids.shape, default=0):
        raise InputError(
            f"corpus {corpus.name} holds {ids.dtype} of shape {list(ids.shape)}, but token ids are one row of integers"
        )
    least, greatest = int(ids.min()), int(ids.max())
    if least < 0 or greatest >= tokenizer.vocabulary:
        raise InputError(
            f"corpus {corpus.name} has ids from {least} to {greatest}, but its tokenizer has 0 to "
            f"{tokenizer.vocabulary - 1}. Give the tokenizer file that made them."
        )
    return ids.reshape(-1)
