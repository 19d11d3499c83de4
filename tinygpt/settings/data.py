"""The `[data]` table of settings."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, JsonValue, ValidationInfo, field_serializer, field_validator

from tinygpt.settings.section import Section
from tinygpt.system.urls import redacted

Format = Literal["text", "bytes", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "npy", "bin", "uint16", "uint32"]

READING_KEYS = ("data.format", "data.column", "data.prompt", "data.answer", "data.config", "data.validation")
"""These say how a run's texts are found. Their hashes stand for them in its id."""
SPLIT_KEYS = ("data.split", "data.training_share", "data.stripes")
"""These say which part of a corpus validates, where there is no validation text."""


TASK_OPTIONS = ("data.options", "data.validation_options")
Columns = str | Annotated[tuple[str, ...], Field(min_length=1)]
CorpusKind = Literal["text", "examples", "task"]


class DataSettings(Section):
    """How a corpus becomes a training and a validation split of tokens."""

    tokenizer: Literal["bytes", "seen-bytes", "characters", "bpe", "wordpiece", "file", "ids"] = "bytes"
    """All 256 bytes; the corpus's bytes in order of first appearance; its code points, sorted; [byte-level
    BPE](data.md#tokenizers) fitted to its training split; WordPiece, which loses spacing; or `data.tokenizer_file`.
    `ids` is filled in for a corpus of token ids that has no tokenizer file."""
    vocabulary: int = Field(1024, ge=1, le=2**21)
    """The size that `bpe` or `wordpiece` is fitted to; for `bpe` at least 256. `seen-bytes` and `characters` take
    theirs from the corpus, and `tinygpt describe` assumes this one when it has no corpus."""
    format: Format | None = None
    """How to read the files. `bytes` takes them exactly as they are. Unset: as each name's ending says."""
    column: Columns | None = None
    """The column of a table that holds the documents or [chats](tasks.md#chats), or several to join by newlines.
    Unset: `text`, `messages`, `conversations`, or else the only column of text."""
    prompt: Columns | None = None
    """The column of a table that holds the [prompts](tasks.md#prompts-and-answers), or several to join by newlines."""
    answer: str | None = None
    """The column with the answer to each prompt. Only answers are scored."""
    config: str | None = None
    """Which configuration of a Hugging Face dataset to read. Unset: its only one, or its default."""
    encoding: str | None = None
    """The encoding of the text files. Unset: UTF-8."""
    tokenizer_file: str | None = None
    """A JSON file of the `tokenizers` library, which replaces `data.tokenizer`. It may be a model's folder. The
    corpus is then text, or that tokenizer's ids."""
    tokenizer_sha256: str | None = None
    """The hash of `data.tokenizer_file`, which stands for it in a run's id. It is filled in for you."""
    fit_bytes: int | None = Field(None, ge=2**16)
    """Fit the merges to about this many bytes, spread evenly over the text. That bounds the memory that fitting takes.
    Unset: 8 MiB for `bpe`, and all of it for `wordpiece`."""
    validation: str | None = None
    """A text to validate on, given like a corpus. The corpus then trains whole."""
    validation_sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    """The hash of the validation text, which stands for it in a run's id. It is filled in for you."""
    split: Literal["tail", "interleaved"] = "tail"
    """Without a validation text, validate on the end of the corpus, or on the end of each stripe."""
    training_share: float = Field(0.9, gt=0, lt=1)
    """The share of the corpus's bytes, or of its examples, that trains."""
    stripes: int = Field(100, ge=1, le=10_000)
    """The number of stripes in an interleaved split."""
    kind: CorpusKind = "text"
    """Whether the corpus is a text, a table of examples, or a [task](tasks.md). It is filled in for you."""
    options: dict[str, JsonValue] = Field({})
    """A task's options, over those of its entry in `corpora`. Each is a key of its own, such as `options.pairs`."""
    validation_options: dict[str, JsonValue] = Field({})
    """The options that differ for a task's validation examples."""
    examples: int = Field(50_000, ge=1, le=10**7)
    """How many training examples a task draws."""

    @property
    def has_examples(self) -> bool:
        return self.kind != "text"

    def __hash__(self) -> int:
        return hash((self.tokenizer, self.vocabulary, self.kind))

    @field_serializer("tokenizer_file", "validation")
    def _without_token(self, location: str | None) -> str | None:
        """Settings are stored and shown only as dumps, so a URL's token goes no further than this object."""
        return location and redacted(location)

    @field_validator("vocabulary")
    @classmethod
    def _holds_the_bytes(cls, vocabulary: int, info: ValidationInfo) -> int:
        if info.data.get("tokenizer") == "bpe" and vocabulary < 256:
            raise ValueError(
                "should be at least 256 for bpe, which has a token for each byte. Set data.vocabulary=1024, for example"
            )
        return vocabulary

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name.strip())
        except (LookupError, ValueError):
            raise ValueError("should be a text encoding, such as utf-8, utf-16, cp1252 or gb18030") from None
        return codecs.lookup(name.strip()).name
