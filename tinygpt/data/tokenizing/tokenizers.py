"""Text to token ids and back. Every tokenizer saves as JSON, and is stored inside datasets and checkpoints."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from tinygpt.system.errors import InputError

VERSION = 1
LARGEST_VOCABULARY = 2**21
UNKNOWN = "\ufffd"

END_OF_TEXT = "<|endoftext|>"
_MOST_LISTED = 200

Kind = Literal["bytes", "seen-bytes", "characters", "bpe", "wordpiece", "file", "ids"]


class Tokenizer(ABC):
    kind: Kind
    vocabulary: int

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Turn text into token ids. Raises InputError for a character outside the vocabulary."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Turn token ids into text. It never fails: invalid ids and bytes become U+FFFD."""

    @abstractmethod
    def _definition(self) -> Any: ...

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, "kind": self.kind, "definition": self._definition()})


def _refuse_unknown(characters: Iterable[str]) -> None:
    if unknown := list(dict.fromkeys(characters)):
        names = ", ".join(map(repr, unknown[:_MOST_LISTED])) + (", …" if len(unknown) > _MOST_LISTED else "")
        verb, pronoun = ("are", "them") if len(unknown) > 1 else ("is", "it")
        raise InputError(f"{names} {verb} not in the model's vocabulary. Leave {pronoun} out of the text.")


class ByteTokenizer(Tokenizer):
    """One token per byte: token i is `symbols[i]`, which by default is byte i."""

    def __init__(self, symbols: bytes | None = None) -> None:
        self.kind = "bytes" if symbols is None else "seen-bytes"
        self.symbols = bytes(range(256)) if symbols is None else symbols
        self.vocabulary = len(self.symbols)
        self._ids = {byte: index for index, byte in enumerate(self.symbols)}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        unknown = []
        for character in text:
            try:
                ids.extend(self._ids[byte] for byte in character.encode(errors="surrogateescape"))
            except (KeyError, UnicodeEncodeError):
                unknown.append(character)
        _refuse_unknown(unknown)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(self.symbols[i] if 0 <= i < self.vocabulary else 0xFF for i in ids).decode(errors="replace")

    def _definition(self) -> list[int] | None:
        return None if self.kind == "bytes" else list(self.symbols)


class CharacterTokenizer(Tokenizer):
    """One token per Unicode code point: token i is `symbols[i]`."""

    def __init__(self, symbols: str) -> None:
        self.kind = "characters"
        self.symbols = symbols
        self.vocabulary = len(symbols)
        self._ids = {character: index for index, character in enumerate(symbols)}

    def encode(self, text: str) -> list[int]:
        _refuse_unknown(character for character in text if character not in self._ids)
        return [self._ids[character] for character in text]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.symbols[i] if 0 <= i < self.vocabulary else UNKNOWN for i in ids)

    def _definition(self) -> str:
        return self.symbols


class IdTokenizer(Tokenizer):
    """Stands in for the unknown tokenizer that made a corpus of token ids. Its text is the ids, as numbers."""

    def __init__(self, vocabulary: int) -> None:
        self.kind = "ids"
        self.vocabulary = vocabulary

    def encode(self, text: str) -> list[int]:
        if not all(re.fullmatch("[0-9]{1,9}", word) and int(word) < self.vocabulary for word in text.split()):
            raise InputError(
                "the model was trained on token ids without their tokenizer. Give that as --tokenizer, or give "
                f"ids from 0 to {self.vocabulary - 1} with spaces between them."
            )
        return [int(word) for word in text.split()]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))

    def _definition(self) -> int:
        return self.vocabulary


class LibraryTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, from the text of its JSON file."""

    def __init__(self, text: str, kind: Literal["bpe", "wordpiece", "file"] = "file") -> None:
        import tokenizers

        try:
            self.library = tokenizers.Tokenizer.from_str(text)
        except BaseException as error:  # the library raises Exception itself, or a Rust panic
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise InputError(f"not a tokenizer file of the `tokenizers` library: {str(error)[:200]}") from None
        self.library.no_truncation()
        self.library.no_padding()
        if getattr(self.library.model, "dropout", None):  # It would give other tokens each time.
            self.library.model.dropout = None
        self.kind = kind
        self.vocabulary = max(self.library.get_vocab().values(), default=-1) + 1
        self._text = text
        self._unknown = getattr(self.library.model, "unk_token", None) or "<unk>"
        self._dropped: dict[str, bool] = {}
        if not 0 < self.vocabulary <= LARGEST_VOCABULARY:
            raise InputError(f"the tokenizer has {self.vocabulary:,} ids; from 1 to {LARGEST_VOCABULARY:,} are allowed")

    def encode(self, text: str) -> list[int]:
        _refuse_unknown(re.findall("[\ud800-\udfff]", text))
        ids, lost = self.encode_and_count_lost(text)
        _refuse_unknown(
            it for word in lost for it in [c for c in word if self.library.token_to_id(c) is None] or [word]
        )
        return ids

    def encode_and_count_lost(self, text: str) -> tuple[list[int], Counter[str]]:
        """Return the token ids, and counts of the words that became the unknown token and the characters dropped."""
        try:
            encoding = self.library.encode(text, add_special_tokens=False)
        except Exception as error:
            if all(len(token) == 1 for token in self.library.get_vocab()) and not self.library.pre_tokenizer:
                _refuse_unknown(it for it in dict.fromkeys(text) if self.library.token_to_id(it) is None)
            raise InputError(f"the tokenizer cannot encode the text: {error}") from None
        ids, unknown = list(encoding.ids), self.library.token_to_id(self._unknown)
        lost = Counter({character: text.count(character) for character in sorted(set(text)) if self._drops(character)})
        if unknown in ids:
            lost.update(text[start:end] for i, (start, end) in zip(ids, encoding.offsets, strict=True) if i == unknown)
            del lost[self._unknown]
        return ids, lost

    def _drops(self, character: str) -> bool:
        """Whether encoding loses this character or some of its bytes.

        Whitespace does not count: many tokenizers drop it by design.
        """
        if character not in self._dropped:
            try:
                ids = self.library.encode(character, add_special_tokens=False).ids
            except Exception:  # With no unknown token, the library refuses what it lacks.
                return False
            is_lost = not ids or UNKNOWN in self.library.decode(ids).replace(character, "")
            self._dropped[character] = is_lost and not character.isspace()
        return self._dropped[character]

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(i) for i in ids if 0 <= i < self.vocabulary]
        text: str = self.library.decode(known, skip_special_tokens=False)
        if self.kind == "wordpiece":
            # WordPiece keeps no spacing, so rejoin punctuation and contractions. It also leaves a leading "##".
            text = re.sub(r" (?=[.,!?:;)])|(?<=\w) (') (?=(?:s|t|d|m|ll|re|ve)\b)", r"\1", text.removeprefix("##"))
        return text

    def _definition(self) -> str:
        return self._text


def tokenizer_from_json(text: str) -> Tokenizer:
    """Read what `to_json` wrote, or any JSON file of the `tokenizers` library."""
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError("the tokenizer is not valid JSON") from None
    match saved:
        case {"model": _}:
            return LibraryTokenizer(text)
        case {"version": int(version)} if version > VERSION:
            raise InputError(f"the tokenizer has format version {version}, newer than this tinygpt. Upgrade tinygpt.")
        case {"kind": "bytes"}:
            return ByteTokenizer()
        case {"kind": "seen-bytes", "definition": [_, *_] as symbols} if all(
            type(symbol) is int and 0 <= symbol < 256 for symbol in symbols
        ):
            return ByteTokenizer(bytes(symbols))
        case {"kind": "characters", "definition": str(symbols)} if re.fullmatch("[^\ud800-\udfff]+", symbols):
            return CharacterTokenizer(symbols)
        case {"kind": "ids", "definition": int(vocabulary)} if 0 < vocabulary <= LARGEST_VOCABULARY:
            return IdTokenizer(vocabulary)
        case {"kind": "bpe" | "wordpiece" | "file" as kind, "definition": str(definition)}:
            return LibraryTokenizer(definition, kind)
    raise InputError("the JSON describes no tokenizer. Give a tokenizer.json of the `tokenizers` library.")
