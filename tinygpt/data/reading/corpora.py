"""Reading a corpus (a file, folder, glob, URL or name) into a private copy, which later edits cannot affect.

Whatever its format, the copy is one file: clean text, raw bytes, a `.npy` array of token ids, examples or a task.
"""

import glob
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from numpy.typing import NDArray

from tinygpt.data.reading import folders
from tinygpt.data.reading.builtin import NAMED
from tinygpt.data.reading.cards import declared_splits
from tinygpt.data.reading.files import DataFile, glob_root, list_files
from tinygpt.data.reading.joining import Joiner, Reading
from tinygpt.data.reading.rows import EXAMPLES_HEADER
from tinygpt.data.reading.tasks import TASK, TASK_HEADER, TaskCode, locate_task, read_task, task_name
from tinygpt.data.reading.text import NPY_MAGIC
from tinygpt.data.reading.token_files import map_array, map_ids
from tinygpt.data.reading.unpacking import COMPRESSIONS, write_chunks
from tinygpt.settings.data import CorpusKind
from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted

Split = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Corpus:
    """A corpus that has been copied to one local file. Its hash identifies it; its name is only a label."""

    name: str
    path: Path
    """The private copy."""
    sha256: str
    size: int
    is_clean: bool = False
    """Whether it is known to need no decoding. That is not so in the format `bytes`, or of a copy from a store."""
    validation: "Corpus | None" = None
    """The text to validate on. With one, the whole corpus trains."""
    summary: str = ""
    """What was read, in words."""
    repeats: tuple[tuple[str, float], ...] = ()
    """For a mixture, how many times over it holds each of its corpora."""
    split: str | None = None
    """For a text to score models on, which of its folder's splits it is."""
    origins: frozenset[str] = frozenset()
    """The locations of the files that it was read from."""
    task_code: TaskCode | None = None

    @property
    def kind(self) -> CorpusKind:
        with self.path.open("rb") as file:
            start = file.read(len(EXAMPLES_HEADER))
        return "examples" if start == EXAMPLES_HEADER else "task" if start.startswith(TASK_HEADER) else "text"

    @property
    def holds_ids(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(len(NPY_MAGIC)) == NPY_MAGIC

    def array(self) -> NDArray[Any]:
        """Its ids, or else its bytes, memory-mapped."""
        return map_ids(self.path, self.name) if self.holds_ids else map_array(self.path)


def locate(source: str, folder: Path) -> str:
    """Make a corpus's path absolute, starting a relative one at `folder`. URLs and built-in names stay as such."""
    source = source.strip()
    if source.lower().startswith(TASK) and not os.path.lexists(folder / source):
        return locate_task(source[len(TASK) :], folder)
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
    if source.startswith(TASK):
        return task_name(source)
    path = PurePosixPath(redacted(source))
    if glob.has_magic(str(path)) and not os.path.lexists(source):
        path = glob_root(path)
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    name = path.name if os.path.isdir(source) else path.stem  # noqa: PTH112
    return name.encode(errors="replace").decode() or "corpus"


def read_corpus(
    source: str,
    scratch: Path,
    name: str | None = None,
    reading: Reading | None = None,
    *,
    split: Split = "train",
    held_out: frozenset[str] = frozenset(),
) -> Corpus:
    """Copy a corpus into the folder `scratch`, as one file named by its hash. `source` comes from `locate`.

    Of a folder with splits that is `split`. The training split carries the validation split, and the other two stand
    in for each other. `held_out` are the `origins` of a validation text, and those files are left out.
    """
    name, reading, label = name or default_name(source), reading or Reading(), redacted(source)

    def copy(joiner: Joiner, chunks: Iterable[bytes], files: Sequence[DataFile]) -> Corpus:
        corpus = write_corpus(chunks, scratch, name, label)
        origins = frozenset(map(_origin, files))
        return described(replace(corpus, is_clean=reading.format != "bytes", origins=origins), joiner.facts)

    def trainable(files: Sequence[DataFile]) -> list[DataFile]:
        if files and not (files := [file for file in files if _origin(file) not in held_out]):
            raise InputError(f"corpus {label} is also the validation text. Validate on a text that does not train.")
        return list(files)

    if source in NAMED:
        return described(replace(write_corpus([NAMED[source]()], scratch, name), is_clean=True), ["text"])
    if source.startswith(TASK):
        task, code = read_task(source, *json.loads(reading.task_options))
        return replace(write_corpus([task.to_bytes()], scratch, name), summary="a task", task_code=code, is_clean=True)
    with _work_folder(scratch, label) as work:
        files = list_files(source, work)
        if isinstance(files, DataFile):
            is_unseen = files.location != source and not folders.is_held_out(default_name(source))  # in an archive
            if split == "train" and reading.format != "bytes" and is_unseen and folders.is_held_out(files.name):
                raise _only_held_out(label, [files])
            return copy(joiner := Joiner(label, reading, work), joiner.single(files), trainable([files]))
        declared: dict[DataFile, set[str]] = {file: set() for file in files}
        if reading.format != "bytes":
            declared = declared_splits(source, files, reading.config, label, is_needed=split == "train")
        kind, splits = folders.select(declared, reading.format, label)

        def copy_split(which: str) -> Corpus:
            return copy(joiner := Joiner(label, reading, work), joiner.several(kind, splits[which]), splits[which])

        if split != "train":
            corpus = copy_split(found := next(it for it in (split, "validation", "test", "train") if it in splits))
            summary = f"its {found} split, {corpus.summary}"
            return replace(corpus, summary=summary, split=found) if len(splits) > 1 else corpus
        if "train" not in splits:
            raise _only_held_out(label, [file for its in splits.values() for file in its])
        splits["train"] = trainable(splits["train"])
        corpus = copy_split("train")
        if "validation" in splits:
            corpus = replace(corpus, validation=replace(copy_split("validation"), name=f"{name} (validation split)"))
        return (
            replace(corpus, summary=f"{corpus.summary}; its test split is left alone") if "test" in splits else corpus
        )


def _origin(file: DataFile) -> str:
    return file.location if "://" in file.location else os.path.realpath(file.location)


def _only_held_out(label: str, files: Sequence[DataFile]) -> InputError:
    return InputError(
        f"corpus {label} has only validation and test files ({folders.some([file.name for file in files])}). Give the "
        "training files. To train on one of these all the same, give that file alone."
    )


@contextmanager
def _work_folder(scratch: Path, label: str) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as work:
            yield Path(work)
    except OSError as error:
        raise InputError(f"cannot copy corpus {label} to {scratch}: {error.strerror}. Set TMPDIR.") from None


def write_corpus(chunks: Iterable[bytes], scratch: Path, name: str, label: str | None = None) -> Corpus:
    """Write bytes to a file in `scratch` that is named by their hash. Errors call it `label`."""
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            digest.update(chunk)
            yield chunk

    with _work_folder(scratch, label or name) as work:
        path = write_chunks(hashed(), work, label or name)
        if not (size := path.stat().st_size):
            raise InputError(f"corpus {label or name} is empty")
        return Corpus(name, path.replace(scratch / digest.hexdigest()), digest.hexdigest(), size)


def described(corpus: Corpus, facts: Sequence[str]) -> Corpus:
    """The corpus with its summary: these facts, its size, and how it begins."""
    if corpus.holds_ids:
        ids = corpus.array()
        ending = f"{len(ids):,} ids, begins {' '.join(map(str, ids[:8].tolist()))}"
    else:
        text = corpus.array()[:1024].tobytes().removeprefix(EXAMPLES_HEADER).decode(errors="replace").lstrip()
        start = text[:60].splitlines()[0] if text and corpus.kind == "examples" else repr(text[:60])
        ending = f"{corpus.size:,} bytes, begins {start}"
    return replace(corpus, summary=", ".join([*facts, ending]))
