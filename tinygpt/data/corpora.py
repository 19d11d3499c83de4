"""Reading a corpus (a file, folder, glob, URL or name) into one private file, which later edits cannot reach."""

import bz2
import codecs
import glob
import gzip
import hashlib
import logging
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tinygpt.data.builtin import NAMED
from tinygpt.data.download import download, redacted
from tinygpt.errors import InputError, did_you_mean

LARGEST_CORPUS = 8 * 2**30

_log = logging.getLogger(__name__)
_CHUNK = 2**20
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class Corpus:
    name: str
    path: Path
    """The private copy."""
    sha256: str
    size: int


def locate(source: str, folder: Path) -> str:
    """A corpus's source made absolute, with a relative path starting at `folder`."""
    source = source.strip()
    if "://" in source or source.lower().startswith("builtin:"):
        return source if "://" in source else source.lower()
    if source.lower() in NAMED and not os.path.lexists(folder / source):
        return source.lower()
    if not source or "\0" in source:
        raise InputError(f"{source!r} is no corpus. Give a file, a folder, a glob, a URL or builtin:prose.")
    return os.path.normpath(folder.absolute() / os.path.expanduser(source))  # noqa: PTH111


def default_name(source: str) -> str:
    """A file's stem, a folder's name, or the folder in which a glob starts."""
    if source in NAMED:
        return source.removeprefix("builtin:")
    path = PurePosixPath(redacted(source))
    if glob.has_magic(str(path)) and not os.path.lexists(source):
        path = _glob_root(path)
    if path.suffix.lower() in _UNPACKERS:
        path = path.with_suffix("")
    name = path.name if os.path.isdir(source) else path.stem  # noqa: PTH112
    return name.encode(errors="replace").decode() or "corpus"


def _glob_root(pattern: PurePosixPath) -> PurePosixPath:
    """A folder that exists is taken by its name, even if that has brackets."""
    return next(parent for parent in pattern.parents if not glob.has_magic(str(parent)) or os.path.lexists(parent))


def read_corpus(source: str, scratch: Path, name: str | None = None) -> Corpus:
    """Copy a located corpus into the folder `scratch`, under its hash."""
    digest, size = hashlib.sha256(), 0
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        for chunk in _chunks(source):
            size += len(chunk)
            if size > LARGEST_CORPUS:
                raise InputError(f"corpus {redacted(source)} is over {LARGEST_CORPUS:,} bytes. Use a part of it.")
            digest.update(chunk)
            copy.write(chunk)
    if size == 0:
        raise InputError(f"corpus {redacted(source)} is empty")
    path = Path(copy.name).replace(scratch / digest.hexdigest())
    return Corpus(name or default_name(source), path, digest.hexdigest(), size)


def _chunks(source: str) -> Iterator[bytes]:
    if source in NAMED:
        yield NAMED[source]()
        return
    files = _members(source)
    if files is None:
        yield from _file_chunks(source)
        return
    joined, skipped = 0, []
    for relative, location in sorted(files.items(), key=lambda item: os.fsencode(item[0])):
        if any(part.startswith(".") for part in PurePosixPath(relative).parts):
            skipped.append(relative)
            continue
        chunks = _file_chunks(location)
        first = next(chunks, b"")
        if b"\0" in first[:8192] and not first.startswith(_UTF16_MARKS):
            skipped.append(relative)
            continue
        yield b"\n" + first if joined else first
        yield from chunks
        joined += 1
    if skipped:
        examples = ", ".join(skipped[:3]) + (", …" if len(skipped) > 3 else "")
        _log.warning("corpus %s: skipped %d hidden or binary files (%s)", source, len(skipped), examples)
    if not joined:
        raise InputError(f"corpus {source} holds no text files. Check the path.")


def _members(source: str) -> dict[str, str] | None:
    """The files of a folder or glob, by relative path; None for a single file."""
    if source.startswith("s3://"):
        from tinygpt.store.s3 import list_members

        return list_members(source)
    if source.startswith(("http://", "https://")):
        return None
    if "://" in source:
        raise InputError(f"cannot read corpus {source.partition('://')[0]}://…. URLs start with s3:// or https://.")
    root = Path(source)
    if os.path.isdir(root):  # noqa: PTH112
        return {path.relative_to(root).as_posix(): str(path) for path in root.rglob("*") if path.is_file()}
    if os.path.exists(root):  # noqa: PTH110
        return None
    if not glob.has_magic(source):
        siblings = os.listdir(root.parent) if os.access(root.parent, os.R_OK) and root.parent.is_dir() else []  # noqa: PTH208
        hint = did_you_mean(root.name, [*NAMED, *siblings]) or " Check the path, or try builtin:prose."
        raise InputError(f"corpus {source} does not exist.{hint}")
    root = Path(_glob_root(PurePosixPath(source)))
    matches = glob.glob(os.path.relpath(source, root), root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
    return {match: str(root / match) for match in matches if (root / match).is_file()}


@contextmanager
def _only_member(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = [info for info in archive.infolist() if not info.is_dir() and "__MACOSX/" not in info.filename]
        if len(members) != 1:
            raise OSError(f"it holds {len(members)} files, not one; unpack it and give the folder")
        with archive.open(members[0]) as member:
            yield member


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def _file_chunks(location: str) -> Iterator[bytes]:
    suffixes = [suffix.lower() for suffix in PurePosixPath(redacted(location)).suffixes] or [""]
    if {".tar", ".tgz", ".zst", ".7z"} & set(suffixes[-2:]):
        raise InputError(f"corpus {redacted(location)} is an archive that is not read. Unpack it and give the result.")
    try:
        with ExitStack() as stack:
            is_url = "://" in location
            file = stack.enter_context(download(location)) if is_url else stack.enter_context(Path(location).open("rb"))
            if unpack := _UNPACKERS.get(suffixes[-1]):
                file = stack.enter_context(unpack(file))
            while chunk := file.read(_CHUNK):
                yield chunk
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read corpus {redacted(location)}: {reason}") from None
