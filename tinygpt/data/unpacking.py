"""The bytes of one file or URL, unpacked if its name says that it is compressed."""

import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO

from tinygpt.system.errors import InputError
from tinygpt.system.remote import download
from tinygpt.system.urls import redacted

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
"""fsspec's name for the compression that each ending stands for."""

PACKED_STARTS = {".gz": b"\x1f\x8b\x08", ".bz2": b"BZh91AY&SY", ".xz": b"\xfd7zXZ\0", ".zip": b"PK\3\4"}

_CHUNK = 2**20
_LARGEST_ZIP_DOWNLOAD = 8 * 2**30


class Archive(InputError):
    """An archive that cannot be read as one file. It is an error as a corpus, and is skipped inside a folder."""


def file_chunks(location: str) -> Iterator[bytes]:
    """Yield the bytes of a file or URL in chunks, decompressed if its name ends in one of `COMPRESSIONS`."""
    suffixes = [suffix.lower() for suffix in PurePosixPath(redacted(location)).suffixes] or [""]
    try:
        if re.search(r"\.(tar|tar\.gz|tar\.bz2|tar\.xz|tgz|zst|7z)$", "".join(suffixes)):
            raise Archive("it is an archive that is not read. Unpack it and give the result.")
        with ExitStack() as stack:
            is_url = "://" in location
            file = stack.enter_context(download(location)) if is_url else stack.enter_context(Path(location).open("rb"))
            if compression := COMPRESSIONS.get(suffixes[-1]):
                if compression == "zip" and is_url and not file.seekable():  # A zip archive is read from its end.
                    file = _copied(file, stack.enter_context(tempfile.TemporaryFile()))
                file = stack.enter_context(_unpacked(file, compression))
            while chunk := file.read(_CHUNK):
                yield chunk
    except Archive as error:
        raise Archive(f"cannot read corpus {redacted(location)}: {error}") from None
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read corpus {redacted(location)}: {reason}") from None


def _unpacked(file: IO[bytes], compression: str) -> IO[bytes]:
    from fsspec.compression import compr

    options = {"filename": _only_member(file)} if compression == "zip" else {}
    unpacked: IO[bytes] = compr[compression](file, mode="rb", **options)
    return unpacked


def _copied(source: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    while chunk := source.read(_CHUNK):
        if copy.write(chunk) + copy.tell() > _LARGEST_ZIP_DOWNLOAD:
            raise Archive(f"it is over {_LARGEST_ZIP_DOWNLOAD:,} bytes. Use a part of it.")
    return copy


def _only_member(file: IO[bytes]) -> str:
    """The name of a zip archive's only file. Several are refused, because fsspec would silently read just the first."""
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if len(members) != 1:
        raise Archive(f"it holds {len(members)} files, not one; unpack it and give the folder")
    return members[0]
