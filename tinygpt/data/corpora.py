"""Reading a corpus (a file, folder, glob, URL or name) into a private copy, which later edits cannot affect."""

import codecs
import glob
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tinygpt.data.builtin import NAMED
from tinygpt.data.unpacking import COMPRESSIONS, PACKED_STARTS, Archive, file_chunks
from tinygpt.system.errors import InputError, did_you_mean
from tinygpt.system.store_paths import is_own
from tinygpt.system.urls import redacted

LARGEST_CORPUS = 8 * 2**30

_log = logging.getLogger(__name__)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_STORE_MARKER = b'{"format": "tinygpt-store"'


class CorpusFile(NamedTuple):
    """One file of a folder or glob, and where it lies in the joined bytes."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Corpus:
    """A corpus that has been copied to one local file. Its hash identifies it; its name is only a label."""

    name: str
    path: Path
    """The private copy."""
    sha256: str
    size: int
    parts: tuple[CorpusFile, ...] = ()
    """The files that were joined to make it. Empty for a single file."""


def locate(source: str, folder: Path) -> str:
    """Make a corpus's path absolute, starting a relative one at `folder`. URLs and built-in names stay as such."""
    source = source.strip()
    if "://" in source or source.lower().startswith("builtin:"):
        return source if "://" in source else source.lower()
    if source.lower() in NAMED and not os.path.lexists(folder / source):
        return source.lower()
    if not source or "\0" in source:
        raise InputError(f"{source!r} is no corpus. Give a file, a folder, a glob, a URL or builtin:prose.")
    start = folder.resolve() if ".." in source else folder.absolute()  # The parent of a link is its target's.
    return os.path.normpath(start / os.path.expanduser(source))  # noqa: PTH111


def default_name(source: str) -> str:
    """A corpus's default name: a file's stem, a folder's name, or the folder in which a glob starts."""
    if source in NAMED:
        return source.removeprefix("builtin:")
    path = PurePosixPath(redacted(source))
    if glob.has_magic(str(path)) and not os.path.lexists(source):
        path = _glob_root(path)
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    name = path.name if os.path.isdir(source) else path.stem  # noqa: PTH112
    return name.encode(errors="replace").decode() or "corpus"


def _glob_root(pattern: PurePosixPath) -> PurePosixPath:
    """The folder in which a glob starts. An existing folder is taken literally, even if its name has brackets."""
    return next(parent for parent in pattern.parents if not glob.has_magic(str(parent)) or os.path.lexists(parent))


def read_corpus(source: str, scratch: Path, name: str | None = None) -> Corpus:
    """Copy a corpus into the folder `scratch`, as one file named by its hash. `source` comes from `locate`."""
    try:
        return _copy(source, scratch, name or default_name(source))
    except OSError as error:
        raise InputError(f"cannot copy corpus {redacted(source)} to {scratch}: {error.strerror}. Set TMPDIR.") from None


def _copy(source: str, scratch: Path, name: str) -> Corpus:
    digest, size, parts = hashlib.sha256(), 0, dict[str, CorpusFile]()
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        for member, chunk in _chunks(source):
            if member:
                parts[member] = CorpusFile(member, parts[member].start if member in parts else size, size + len(chunk))
            size += len(chunk)
            if size > LARGEST_CORPUS:
                raise InputError(f"corpus {redacted(source)} is over {LARGEST_CORPUS:,} bytes. Use a part of it.")
            digest.update(chunk)
            copy.write(chunk)
    if size == 0:
        raise InputError(f"corpus {redacted(source)} is empty")
    path = Path(copy.name).replace(scratch / digest.hexdigest())
    return Corpus(name, path, digest.hexdigest(), size, tuple(parts.values()))


def _chunks(source: str) -> Iterator[tuple[str | None, bytes]]:
    """Yield a corpus's bytes in chunks, each with the name of its file if the corpus is a folder or a glob."""
    if source in NAMED:
        yield None, NAMED[source]()
        return
    files = _members(source)
    if files is None:
        first = next(chunks := file_chunks(source), b"")
        for suffix in (suffix for suffix, start in PACKED_STARTS.items() if first.startswith(start)):
            raise InputError(f"corpus {redacted(source)} holds {suffix} data. Unpack it, or end its name in {suffix}.")
        yield from ((None, chunk) for chunk in chain([first], chunks))
        return
    joined, skipped = 0, []
    for relative, location in sorted(files.items(), key=lambda item: os.fsencode(item[0])):
        if any(part.startswith(".") for part in PurePosixPath(relative).parts):
            skipped.append(relative)
            continue
        if _is_in_a_store(relative):
            continue
        chunks = file_chunks(location)
        try:
            first = next(chunks, b"")
        except Archive:
            first = b"\0"  # so that it is skipped below, like a binary file
        if first.startswith(_STORE_MARKER):
            _log.warning("corpus %s: skipped the store of %s", source, relative)
            continue
        if b"\0" in first[:8192] and not first.startswith(_UTF16_MARKS):
            skipped.append(relative)
            continue
        if joined:
            yield None, b"\n"
        yield from ((relative, chunk) for chunk in chain([first], chunks))
        joined += 1
    if skipped:
        examples = ", ".join(skipped[:3]) + (", …" if len(skipped) > 3 else "")
        _log.warning("corpus %s: skipped %d hidden or binary files (%s)", source, len(skipped), examples)
    if not joined:
        raise InputError(f"corpus {source} holds no text files. Check the path.")


def _is_in_a_store(relative: str) -> bool:
    """Whether a path ends like one of a store's own files, which must not become training text."""
    parts = relative.split("/")
    return any(is_own("/".join(parts[-depth:])) for depth in (2, 3))


def _members(source: str) -> dict[str, str] | None:
    """The files of a folder or glob, by relative path; None for a single file."""
    if source.startswith("s3://"):
        from tinygpt.system.s3 import list_members

        return list_members(source)
    if source.startswith(("http://", "https://")):
        return None
    if "://" in source:
        raise InputError(f"cannot read corpus {source.partition('://')[0]}://…. URLs start with s3:// or https://.")
    root = Path(source)
    if os.path.isdir(root):  # noqa: PTH112
        paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
        if links := sorted(name for name, path in paths.items() if path.is_symlink() and not path.is_file()):
            _log.warning("corpus %s: skipped links that lead to no file (%s)", source, ", ".join(links[:3]))
        return {name: str(path) for name, path in paths.items() if path.is_file()}
    if os.path.exists(root):  # noqa: PTH110
        return None
    if not glob.has_magic(source):
        siblings = os.listdir(root.parent) if os.access(root.parent, os.R_OK) and root.parent.is_dir() else []  # noqa: PTH208
        hint = did_you_mean(root.name, [*NAMED, *siblings]) or " Check the path, or try builtin:prose."
        raise InputError(f"corpus {source} does not exist.{hint}")
    root = Path(_glob_root(PurePosixPath(source)))
    matches = glob.glob(os.path.relpath(source, root), root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
    return {match: str(root / match) for match in matches if (root / match).is_file()}
