"""Joining files of one kind (text, tables or token ids) into a corpus's bytes."""

import codecs
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tinygpt.data.reading import unpacking
from tinygpt.data.reading.columns import Table, table_chunks
from tinygpt.data.reading.files import DataFile
from tinygpt.data.reading.folders import is_held_out, is_hidden, some
from tinygpt.data.reading.formats import FORMATS, FileFormat, Kind, format_of
from tinygpt.data.reading.rows import EXAMPLES_HEADER
from tinygpt.data.reading.text import clean_chunks, looks_like_jsonl, why_not_text, why_packed
from tinygpt.data.reading.token_files import npy_chunks
from tinygpt.data.reading.unpacking import Archive, check_size, file_chunks, local_file
from tinygpt.settings.data import Columns, Format
from tinygpt.system.errors import InputError, counted

_log = logging.getLogger(__name__)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MOST_EMPTY = 0.1
_STORE_MARKER = b'{"format": "tinygpt-store"'


@dataclass(frozen=True)
class Reading:
    """How a corpus's files are read. These are the settings of the same names."""

    format: Format | None = None
    column: Columns | None = None
    config: str | None = None
    encoding: str | None = None
    prompt: Columns | None = None
    answer: str | None = None
    task_options: str = "[{}, {}]"
    """As JSON: a task's options, and those that differ for validation."""


class Joiner:
    """Yields one corpus's bytes. Once they have all been taken, `facts` says what was read."""

    def __init__(self, label: str, reading: Reading, work: Path) -> None:
        """`label` names the corpus in messages, and `work` is a folder for temporary files."""
        self._label, self._reading, self._work = label, reading, work
        self._is_raw = reading.format == "bytes"
        self._joined: list[DataFile] = []
        self.facts: list[str] = []

    def single(self, file: DataFile) -> Iterator[bytes]:
        found = self._format(file)
        self.facts = [found.label]
        if found.kind == "table":
            yield from self._tables([file])
        elif found.kind == "ids":
            yield from self._ids([file])
        else:
            first = next(chunks := file_chunks(file.location, raw=self._is_raw), b"")
            if reason := why_packed(first) if self._is_raw else why_not_text(file.name, first):
                raise InputError(f"corpus {file.label} {reason}")
            if not self._reading.format and looks_like_jsonl(first):
                raise InputError(
                    f"corpus {file.label} looks like JSONL. Set data.format to jsonl, or to text if that is meant."
                )
            yield from self._decoded(chain([first], chunks), file)

    def several(self, kind: Kind, files: Sequence[DataFile]) -> Iterator[bytes]:
        yield from {"text": self._texts, "table": self._tables, "ids": self._ids}[kind](files)
        names = [file.name for file in self._joined or files]
        formats = [FORMATS["bytes" if self._is_raw else "text"]] if kind == "text" else map(self._format, files)
        self.facts[:0] = [
            " and ".join(sorted({it.label for it in formats})),
            f"{counted(len(names), 'file')} ({some(names)})",
        ]

    def _format(self, file: DataFile) -> FileFormat:
        return format_of(file.name, self._reading.format)

    def _decoded(self, chunks: Iterable[bytes], file: DataFile) -> Iterable[bytes]:
        return chunks if self._is_raw else clean_chunks(chunks, self._reading.encoding, f"corpus {file.label}")

    def _texts(self, files: Sequence[DataFile]) -> Iterator[bytes]:
        if sum(file.size for file in files) > unpacking.LARGEST_CORPUS:  # The files that are skipped do not count.
            check_size(sum(file.size for file, _ in self._text_files(files)), self._label)
        for file, chunks in self._text_files(files):
            yield b"\n" if self._joined else b""
            yield from self._decoded(chunks, file)
            self._joined.append(file)
        if not self._joined:
            raise InputError(f"corpus {self._label} holds no text files. Check the path.")

    def _text_files(self, files: Sequence[DataFile]) -> Iterator[tuple[DataFile, Iterable[bytes]]]:
        """Yield the files that hold text, each with its bytes, and say which others were skipped."""
        skipped = []
        for file in files:
            chunks = file_chunks(file.location, raw=self._is_raw, any_size=True)
            try:
                first = b"\0" if is_hidden(file) else next(chunks, b"")
            except Archive:
                first = b"\0"  # so that it is skipped below, like a binary file
            is_binary = b"\0" in first[:8192] and not first.startswith(_UTF16_MARKS)
            if first.startswith(_STORE_MARKER):
                _log.warning("corpus %s: skipped the store of %s", self._label, file.name)
            elif is_binary or (first.startswith(b"%PDF-") and not self._is_raw):
                skipped.append(file.name)
            else:
                yield file, chain([first], chunks)
        if skipped:
            _log.warning("corpus %s: skipped %d hidden or binary files (%s)", self._label, len(skipped), some(skipped))

    def _tables(self, files: Sequence[DataFile]) -> Iterator[bytes]:
        # Of Parquet only one column is read, so the files' size says little.
        check_size(sum(file.size for file in files if self._format(file) != FORMATS["parquet"]), self._label)
        tables, separator, reading = [], b"", self._reading
        for file in files:
            found = self._format(file)
            assert found.read_table
            with tempfile.TemporaryDirectory(dir=self._work) as work:
                table = Table(file, Path(work), reading.encoding, reading.column, reading.prompt, reading.answer)
                tables.append(table)
                for chunk in table_chunks(table, found.read_table, found.label):
                    yield from (separator or EXAMPLES_HEADER * table.has_examples, chunk)
                    separator = b"\n"
        if not (filled := [it for it in tables if it.documents]):
            if any(it.has_examples for it in tables):
                raise InputError(f"corpus {self._label} has no row with both a prompt and an answer. Check the file.")
            raise InputError(f"corpus {self._label} holds no documents. Check the file, or set data.column.")
        if len({it.has_examples for it in filled}) > 1:
            raise InputError(f"corpus {self._label} has both tables of chats and tables of text. Give one kind.")
        if columns := dict.fromkeys(repr(name) for it in filled for name in it.read_columns):
            self.facts.append(f"column {' and '.join(columns)}")
        documents = sum(it.documents for it in filled)
        self.facts.append(counted(documents, "example" if filled[0].has_examples else "document"))
        if empty := sum(table.empty for table in tables):
            self.facts.append(f"{counted(empty, 'empty row')} skipped")
        for table in (it for it in tables if it.incomplete):
            _log.warning(
                "corpus %s: skipped %s without a prompt or an answer: %s",
                *(table.file.label, counted(table.empty, "row"), ", ".join(table.incomplete)),
            )
        self._check_tables(tables, documents, empty)

    def _check_tables(self, tables: Sequence[Table], documents: int, empty: int) -> None:
        if empty > _MOST_EMPTY * (documents + empty) and not any(it.incomplete for it in tables):
            _log.warning(
                "corpus %s: %s of its %s rows have nothing in the column that is read. Do they use another?",
                *(self._label, f"{empty:,}", f"{documents + empty:,}"),
            )
        seen: dict[str, Table] = {}
        trains = any(not is_held_out(split) for table in tables for split in table.splits)
        for table in tables:
            if trains and (held_out := sorted(filter(is_held_out, table.splits))):
                raise table.error(
                    f"has rows whose column {table.split_column!r} says {held_out[0]!r} among the others. Save each "
                    "split as a file of its own, such as train.csv and test.csv, or remove that column to use all rows."
                )
            if (first := seen.setdefault(table.sha256, table)) is not table and table.documents > 1:
                raise InputError(
                    f"corpus {self._label}: {first.file.name} and {table.file.name} hold the same documents, so a run "
                    "could validate on what it trained on. Give one of them, or a glob."
                )

    def _ids(self, files: Sequence[DataFile]) -> Iterator[bytes]:
        check_size(sum(file.size for file in files), self._label)
        paths = [local_file(file.location, self._work) for file in files]

        def arrays() -> Iterator[NDArray[Any]]:
            for file, path in zip(files, paths, strict=True):
                map_ids = self._format(file).map_ids
                assert map_ids
                yield map_ids(path, file.label)

        return npy_chunks(arrays, self._label)
