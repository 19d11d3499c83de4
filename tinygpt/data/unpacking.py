"""The bytes of one file or URL, unpacked if its name says that it is compressed."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tinygpt.data.download import download, redacted
from tinygpt.errors import InputError

PACKED_STARTS = {".gz": b"\x1f\x8b\x08", ".bz2": b"BZh91AY&SY", ".xz": b"\xfd7zXZ\0", ".zip": b"PK\3\4"}

_CHUNK = 2**20


class Archive(InputError):
    """Refused as a corpus, and skipped in a folder."""


@contextmanager
def _only_member(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = [info for info in archive.infolist() if not info.is_dir() and "__MACOSX/" not in info.filename]
        if len(members) != 1:
            raise Archive(f"it holds {len(members)} files, not one; unpack it and give the folder")
        with archive.open(members[0]) as member:
            yield member


UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def file_chunks(location: str) -> Iterator[bytes]:
    suffixes = [suffix.lower() for suffix in PurePosixPath(redacted(location)).suffixes] or [""]
    try:
        if re.search(r"\.(tar|tar\.gz|tar\.bz2|tar\.xz|tgz|zst|7z)$", "".join(suffixes)):
            raise Archive("it is an archive that is not read. Unpack it and give the result.")
        with ExitStack() as stack:
            is_url = "://" in location
            file = stack.enter_context(download(location)) if is_url else stack.enter_context(Path(location).open("rb"))
            if unpack := UNPACKERS.get(suffixes[-1]):
                file = stack.enter_context(unpack(file))
            while chunk := file.read(_CHUNK):
                yield chunk
    except Archive as error:
        raise Archive(f"cannot read corpus {redacted(location)}: {error}") from None
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read corpus {redacted(location)}: {reason}") from None
