"""A corpus as clean text: UTF-8, with LF line ends and no byte-order marks, however it was saved."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from tinygpt.data.corpora import Corpus, CorpusFile
from tinygpt.system.errors import InputError

_CHUNK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # which begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def evident_encodings(corpus: Corpus) -> set[str]:
    """Detect the encodings of a corpus's files from byte-order marks or, for UTF-16, from alternating zero bytes."""
    with corpus.path.open("rb") as file:
        found = (_marked_encoding(file, part) or _unmarked_utf16(file, part) for part in _parts(corpus))
        return {name for name in found if name}


def clean_text(corpus: Corpus, encoding: str | None) -> Iterator[bytes]:
    """Yield a corpus as chunks of clean UTF-8.

    Each file is decoded on its own: as its byte-order mark says, else in `encoding`, else as UTF-8.
    """
    with corpus.path.open("rb") as file:
        for index, part in enumerate(_parts(corpus)):
            if index:
                yield b"\n"
            yield from _clean_part(file, part, encoding, f"corpus {corpus.name}{part.name and f': {part.name}'}")


def _parts(corpus: Corpus) -> tuple[CorpusFile, ...]:
    return corpus.parts or (CorpusFile("", 0, corpus.size),)


def _marked_encoding(file: IO[bytes], part: CorpusFile) -> str | None:
    file.seek(part.start)
    start = file.read(min(4, part.end - part.start))
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def _unmarked_utf16(file: IO[bytes], part: CorpusFile) -> str | None:
    file.seek(part.start)
    start = file.read(min(512, part.end - part.start))
    few, many = sorted(start[offset::2].count(0) for offset in (0, 1))
    return "utf-16" if many > len(start) / 4 and few < many / 8 else None


def _clean_part(file: IO[bytes], part: CorpusFile, encoding: str | None, what: str) -> Iterator[bytes]:
    name = _marked_encoding(file, part) or encoding or "utf-8"
    decoder = codecs.getincrementaldecoder(name)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    fix = "Name its encoding, as in --set data.encoding=cp1252, or use a tokenizer of bytes."
    file.seek(part.start)
    while chunk := file.read(min(_CHUNK, part.end - file.tell())):
        last, read = file.tell() == part.end, file.tell() - part.start
        try:
            text = newlines.decode(decoder.decode(chunk, last), last)
            clean = text.replace("\ufeff", "").encode()
        except UnicodeDecodeError as error:
            offset = read - len(error.object) + error.start
            raise InputError(f"{what} is not {name} text at byte offset {offset}. {fix}") from None
        except UnicodeError as error:
            raise InputError(f"{what} is not {name} text: {error}. {fix}") from None
        if encoding is None and name == "utf-8" and "\0" in text:  # valid UTF-8, but hardly what was meant
            raise InputError(
                f"{what} has a zero byte at offset {read - len(chunk) + chunk.index(0)}, like UTF-16 without a "
                "byte-order mark. Name its encoding, as in --set data.encoding=utf-16-le, or utf-8 if it is meant."
            )
        yield clean
