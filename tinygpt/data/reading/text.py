"""Turning a file's bytes into clean text: UTF-8, with LF line ends and no byte-order marks.

Some kinds of file are refused by their name or their first bytes, since training on those is never what was meant.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from tinygpt.data.reading.unpacking import inner_ending
from tinygpt.system.errors import InputError

NPY_MAGIC = b"\x93NUMPY"

_AS_TEXT = "Save it as plain text."
_ENDINGS = {
    ".pdf": f"is a PDF. {_AS_TEXT}",
    ".epub": f"is an EPUB book. {_AS_TEXT}",
    ".odt": f"is an OpenDocument text. {_AS_TEXT}",
    **dict.fromkeys([".doc", ".docx"], f"is a Word document. {_AS_TEXT}"),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "is a spreadsheet. Save it as CSV."),
    ".rar": "is an archive. Unpack it and give the result.",
    **dict.fromkeys([".pkl", ".pickle", ".pt"], "is a pickle, which is never loaded. Save text, a table or .npy ids."),
    ".npz": "is an archive of arrays. Save the token ids with numpy.save.",
}
_STARTS = {
    b"%PDF-": _ENDINGS[".pdf"],
    b"PAR1\x15": "holds Parquet data. End its name in .parquet, or set data.format=parquet.",
    NPY_MAGIC: "holds a NumPy array. End its name in .npy, or set data.format=npy.",
    b"ARROW1\0": "holds Arrow data. End its name in .arrow, or set data.format=arrow.",
    b"\x28\xb5\x2f\xfd": "holds .zst data. Unpack it, or end its name in .zst.",
}
_PACKED_STARTS = {b"\x1f\x8b\x08": ".gz", b"BZh91AY&SY": ".bz2", b"\xfd7zXZ\0": ".xz", b"PK\3\4": ".zip"}


def clean_chunks(chunks: Iterable[bytes], encoding: str | None, what: str) -> Iterator[bytes]:
    """Decode one file in `encoding`, by default UTF-8. `what` names it in errors."""
    name, read = encoding or "utf-8", 0
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    fix = (
        "Save it as UTF-8, or name the encoding that it was saved in, as in --set data.encoding=utf-16 or cp1252. "
        "If it is not text, set data.format, as to bytes or uint16."
    )
    for chunk in chain(filter(None, chunks), [b""]):
        if not read and chunk.startswith(codecs.BOM_UTF8) and not name.startswith("utf-8"):
            raise InputError(f"{what} is marked as UTF-8, but data.encoding is {name}. Save all files as UTF-8.")
        read += len(chunk)
        try:
            text = decoder.decode(chunk, not chunk)
        except UnicodeDecodeError as error:
            offset = read - len(error.object) + error.start
            raise InputError(f"{what} is not {name} text at byte offset {offset}. {fix}") from None
        except UnicodeError as error:
            raise InputError(f"{what} is not {name} text: {error}. {fix}") from None
        if "\0" in text and encoding != "utf-8":  # UTF-16 is often valid in other encodings.
            offset = read - len(chunk) + chunk.find(0)
            raise InputError(
                f"{what} has a zero byte at offset {offset}, which is rare in {name} text. {fix} To keep zero bytes "
                "in UTF-8 text, set data.encoding=utf-8."
            )
        yield text.replace("\ufeff", "").encode()


def why_not_text(name: str, start: bytes) -> str | None:
    """What a file with this name and these first bytes is, and what to do about it. None if it may be text."""
    reasons = (reason for mark, reason in _STARTS.items() if start.startswith(mark))
    return _ENDINGS.get(inner_ending(name)) or next(reasons, None) or why_packed(start)


def looks_like_jsonl(start: bytes) -> bool:
    return bool(re.match(rb'\{ ?"[^\n]*\}\r?\n\{ ?"', start.removeprefix(codecs.BOM_UTF8)))


def why_packed(start: bytes) -> str | None:
    """What to do about data that is compressed although its name does not say so. None for any other."""
    ending = next((ending for mark, ending in _PACKED_STARTS.items() if start.startswith(mark)), None)
    return ending and f"holds {ending} data. Unpack it, or end its name in {ending}."
