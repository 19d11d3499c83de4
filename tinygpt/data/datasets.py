"""A corpus as tokens: written once to a file, and memory-mapped by every run that trains on it.

The file is the training tokens, the validation tokens, a JSON description, its length in 8 bytes, and `MAGIC`.
Examples are stored as `windows.py` describes them.
"""

import codecs
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.examples import ExampleFacts, split_examples
from tinygpt.data.fitting import fit
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.reading.text import clean_chunks
from tinygpt.data.reading.token_files import id_range, map_array
from tinygpt.data.splits import Span, character_start, pieces, split, whole_split
from tinygpt.data.tokenizing.encoder import Encoder
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer, Tokenizer, tokenizer_from_json
from tinygpt.settings.data import DataSettings
from tinygpt.settings.identity import digest, identifying_settings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

VERSION, VERSION_OF_EXAMPLES = 1, 2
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
    saved: NDArray[Any] | None = None
    """For a tokenizer of bytes, the corpus's own. They stay mapped once its file is deleted."""
    examples: ExampleFacts | None = None

    @property
    def validation_tokens(self) -> int:
        return len(self.validation) * self._row_tokens

    @property
    def training(self) -> NDArray[Any]:
        return self.tokens[: self.training_tokens // self._row_tokens]

    @property
    def validation(self) -> NDArray[Any]:
        return self.tokens[self.training_tokens // self._row_tokens :]

    @property
    def _row_tokens(self) -> int:
        return int(self.tokens.shape[2]) if self.examples else 1


_are_clean: dict[str, bool] = {}


def scored_text(dataset: Dataset, data: DataSettings) -> dict[str, str]:
    """For the `extra` of a model of bytes: that it scored clean text, as other tokenizers do.

    Only the format `bytes` leaves a corpus otherwise. Comparisons then have to look at its text.
    """
    if (saved := dataset.saved) is None or not dataset.stretch_tokens:
        return {}
    if not data.validation_sha256:
        if (key := dataset.corpus.sha256) not in _are_clean:
            chunks = (saved[start : start + 2**20 + 2].tobytes() for start in range(0, len(saved), 2**20))
            _are_clean[key] = not any(b"\r\n" in it or codecs.BOM_UTF8 in it or b"\0" in it for it in chunks)
        if data.encoding not in (None, "utf-8", "utf-8-sig") or not _are_clean[key]:
            return {}
    return {"scored_text": "clean"}


def dataset_key(corpus_sha256: str, settings: Settings, tokenizer: Tokenizer | None = None) -> str | None:
    """A hash that names this tokenization of a corpus. None if the corpus's own bytes are the tokens.

    `tokenizer` is one that is given instead of fitted, as from a checkpoint.
    """
    data = settings.data
    if data.tokenizer == "bytes" and data.split == "tail" and not (data.validation_sha256 or data.has_examples):
        return None
    given = [tokenizer.to_json()] if tokenizer and tokenizer.kind != "bytes" else []
    context = [settings.context] * data.has_examples
    return digest([VERSION, corpus_sha256, identifying_settings(settings)["data"], *given, *context], 32)


class _Source(NamedTuple):
    """A corpus or its validation text, in the form that the tokenizer takes: bytes, clean text or ids."""

    corpus: Corpus
    array: NDArray[Any]
    is_text: bool

    def boundary(self) -> Callable[[int], int]:
        return partial(character_start, self.array) if self.is_text else int


def write_dataset(corpus: Corpus, settings: Settings, target: Path, tokenizer: Tokenizer | None = None) -> None:
    """Tokenize a corpus and its validation text piece by piece into the file `target`.

    A tokenizer is fitted unless one is given, as from a checkpoint.
    """
    data = settings.data
    _check_validation(corpus, data)
    target.parent.mkdir(parents=True, exist_ok=True)
    if (corpus.kind == "text") == data.has_examples or corpus.kind != (corpus.validation or corpus).kind:
        raise InputError(
            f"corpus {corpus.name}: a text and examples do not go together. Give the run, its corpus and any "
            "validation text all as the one or all as the other."
        )
    if data.has_examples:
        return _write_examples(corpus, settings, target, tokenizer)
    texts = [corpus, *filter(None, [corpus.validation])]
    sources = [_source(text, data, tokenizer, target.parent) for text in texts]
    trained, held_out = sources[0], sources[-1]
    if corpus.validation:
        spans = whole_split(len(trained.array), len(held_out.array), held_out.boundary())
    else:
        spans = split(len(trained.array), data, trained.boundary())
    tokenizer = tokenizer or fit(trained.array, spans.training, data, held_out.array if corpus.validation else None)
    encoders = [_encoder(source, tokenizer) for source in sources]
    dtype = np.min_scalar_type(tokenizer.vocabulary - 1).newbyteorder("<")

    def append(file: IO[bytes], index: int, spans: list[Span]) -> int:
        parts = pieces(sources[index].array, spans, is_text=sources[index].is_text)
        encode = encoders[index] or np.asarray
        return sum(file.write(encode(part).astype(dtype).tobytes()) for part in parts) // dtype.itemsize

    with target.open("wb") as file:
        training, stretch = append(file, 0, spans.training), append(file, -1, spans.stretch)
        append(file, -1, spans.rest)
        facts = {
            "version": VERSION,
            "dtype": dtype.str,
            "training_tokens": training,
            "stretch_tokens": stretch if _keeps_text(tokenizer, held_out, spans.stretch) else 0,
            "stretch_bytes": sum(end - start for start, end in spans.stretch),
            "tokenizer": tokenizer.to_json(),
        }
        file.write(_ending(facts))
    try:
        for text, encoder in zip(texts, encoders, strict=True):
            if encoder:
                encoder.check_lost_text(text.name)
    except InputError:
        target.unlink()  # A file that is there counts as ready.
        raise


def _write_examples(corpus: Corpus, settings: Settings, target: Path, given: Tokenizer | None) -> None:
    tokenizer, training, validation, found = split_examples(corpus, settings.data, settings.context, given)
    dtype, (stretch_tokens, stretch_bytes) = "<i2" if tokenizer.vocabulary <= 2**15 else "<i4", validation.stretch()
    facts = {
        "version": VERSION_OF_EXAMPLES,
        "dtype": dtype,
        "context": settings.context,
        "training_tokens": len(training.tokens) * settings.context,
        "stretch_tokens": stretch_tokens,
        "stretch_bytes": stretch_bytes,
        "tokenizer": tokenizer.to_json(),
        "examples": found._asdict(),
    }
    with target.open("wb") as file:
        file.writelines([*(it.tokens.astype(dtype).data for it in (training, validation)), _ending(facts)])


def _ending(facts: dict[str, Any]) -> bytes:
    description = json.dumps(facts).encode()
    return description + len(description).to_bytes(8, "little") + MAGIC


def _check_validation(corpus: Corpus, data: DataSettings) -> None:
    """Settings that come from a checkpoint know their validation text only by its hash."""
    if (corpus.validation and corpus.validation.sha256) != data.validation_sha256:
        wanted = f"the text with SHA-256 {data.validation_sha256}" if data.validation_sha256 else "the corpus's own end"
        raise InputError(f"this run validates on {wanted}. Give corpus {corpus.name} the same --validation as it had.")


def _source(text: Corpus, data: DataSettings, given: Tokenizer | None, folder: Path) -> _Source:
    kind = given.kind if given else data.tokenizer
    if text.holds_ids:
        if not given and kind not in ("ids", "file"):
            raise _needs_tokenizer(text)
        return _Source(text, text.array(), is_text=False)
    if kind == "ids":
        raise InputError(
            f"{text.name} is text, but the model takes token ids whose tokenizer is unknown. Give the text as ids too, "
            "or train with data.tokenizer_file."
        )
    if kind in BYTE_TOKENIZERS or text.is_clean:
        return _Source(text, text.array(), is_text=kind not in BYTE_TOKENIZERS)
    raw = text.array()
    # Releases up to 0.2.0 stored UTF-16 as it was saved, with no word of it in the settings.
    encoding = "utf-16" if raw[:2].tobytes() in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else data.encoding
    chunks = (piece.tobytes() for piece in pieces(raw, [(0, len(raw))], is_text=False))
    with tempfile.NamedTemporaryFile(dir=folder) as file:  # The mapping outlives the file.
        if not sum(map(file.write, clean_chunks(chunks, encoding, f"corpus {text.name}"))):
            raise InputError(f"corpus {text.name} holds no text")
        file.flush()
        return _Source(text, map_array(Path(file.name)), is_text=True)


def _encoder(source: _Source, tokenizer: Tokenizer) -> Encoder | None:
    """None for ready-made ids, which are checked to be in the tokenizer's vocabulary."""
    if not source.corpus.holds_ids:
        return Encoder(tokenizer)
    least, greatest = id_range(source.array)
    if least < 0 or greatest >= tokenizer.vocabulary:
        raise InputError(
            f"corpus {source.corpus.name} has ids from {least} to {greatest}, but its tokenizer has 0 to "
            f"{tokenizer.vocabulary - 1}. Give the tokenizer file that made them."
        )
    return None


def _keeps_text(tokenizer: Tokenizer, source: _Source, spans: list[Span]) -> bool:
    """Whether these spans are text that survives encoding and decoding unchanged, as `bits_per_byte` requires."""
    if not source.is_text:
        return not source.corpus.holds_ids
    encode = Encoder(tokenizer)
    return tokenizer.kind != "wordpiece" and all(
        tokenizer.decode(encode(piece).tolist()) == piece.tobytes().decode()
        for piece in pieces(source.array, spans, is_text=True)
    )


def open_dataset(corpus: Corpus, settings: Settings, prepared: Path | None) -> Dataset:
    """Memory-map the file that `write_dataset` wrote, or the corpus itself if `dataset_key` is None."""
    if prepared is None:
        assert dataset_key(corpus.sha256, settings) is None
        _check_validation(corpus, settings.data)
        if corpus.holds_ids:
            raise _needs_tokenizer(corpus)
        [(middle, cut)] = split(corpus.size, settings.data).stretch
        return Dataset(corpus, ByteTokenizer(), corpus.array(), middle, cut - middle, cut - middle, corpus.array())
    try:
        facts, size = _description(prepared)
        dtype = np.dtype(facts["dtype"])
        tokens = map_array(prepared, dtype, size // dtype.itemsize)
        counts = (facts[name] for name in ("training_tokens", "stretch_tokens", "stretch_bytes"))
        dataset = Dataset(corpus, tokenizer_from_json(facts["tokenizer"]), tokens, *counts)
        if facts["version"] == VERSION_OF_EXAMPLES:
            examples = ExampleFacts(**facts["examples"])
            dataset = replace(dataset, tokens=tokens.reshape(-1, 2, facts["context"]), examples=examples)
        return replace(dataset, saved=corpus.array()) if dataset.tokenizer.kind in BYTE_TOKENIZERS else dataset
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read the tokenized corpus {prepared}: {error}") from None


def prepare_dataset(corpus: Corpus, settings: Settings, scratch: Path, tokenizer: Tokenizer | None = None) -> Dataset:
    """Write and open a dataset in a scratch folder, for one use."""
    if (key := dataset_key(corpus.sha256, settings, tokenizer)) is None:
        return open_dataset(corpus, settings, None)
    write_dataset(corpus, settings, scratch / key, tokenizer)
    return open_dataset(corpus, settings, scratch / key)


def _description(path: Path) -> tuple[dict[str, Any], int]:
    """A dataset file's description, and the size of the tokens before it."""
    with path.open("rb") as file:
        end = file.seek(-8 - len(MAGIC), os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        if file.read() != MAGIC or length > end:
            raise ValueError("it is damaged")
        file.seek(end - length)
        facts = json.loads(file.read(length))
    if facts["version"] not in (VERSION, VERSION_OF_EXAMPLES):
        raise ValueError(f"it has format version {facts['version']}. Upgrade tinygpt.")
    return facts, end - length


def _needs_tokenizer(corpus: Corpus) -> InputError:
    return InputError(f"corpus {corpus.name} is an array of token ids. Set data.tokenizer_file to their tokenizer.")
