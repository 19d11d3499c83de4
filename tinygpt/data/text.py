"""A corpus as clean text: UTF-8, with LF line ends and no byte-order marks, however it was saved."""

import codecs
import io
from collections.abc import Iterator

from tinygpt.data.corpora import Corpus
from tinygpt.errors import InputError

_CHUNK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # which begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def marked_encoding(corpus: Corpus) -> str | None:
    """The encoding that the corpus's byte-order mark names, if it has one."""
    with corpus.path.open("rb") as file:
        start = file.read(4)
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def clean_text(corpus: Corpus, encoding: str | None) -> Iterator[bytes]:
    name = encoding or marked_encoding(corpus) or "utf-8"
    decoder = codecs.getincrementaldecoder(name)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    fix = "Name its encoding, as in --set data.encoding=cp1252, or use a tokenizer of bytes."
    with corpus.path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            last = file.tell() == corpus.size
            try:
                text = newlines.decode(decoder.decode(chunk, last), last)
                clean = text.replace("\ufeff", "").encode()
            except UnicodeDecodeError as error:
                offset = file.tell() - len(error.object) + error.start
                raise InputError(f"corpus {corpus.name} is not {name} text at byte offset {offset}. {fix}") from None
            except UnicodeError as error:
                raise InputError(f"corpus {corpus.name} is not {name} text: {error}. {fix}") from None
            if encoding is None and name == "utf-8" and "\0" in text:  # valid UTF-8, but hardly what was meant
                offset = file.tell() - len(chunk) + chunk.index(0)
                raise InputError(
                    f"corpus {corpus.name} has a zero byte at offset {offset}, like UTF-16 without a byte-order mark. "
                    "Name its encoding, as in --set data.encoding=utf-16-le, or utf-8 if zero bytes are meant."
                )
            yield clean
