"""Reading the documents of a table, a batch at a time. Polars and pyarrow are imported only when there is one.

Only the columns that are read are converted, so the types and values of the others cannot make a table unreadable.
"""

import hashlib
import json
import mmap
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinygpt.data.reading.files import DataFile
from tinygpt.data.reading.rows import CHAT_COLUMNS, BadCell, Layout, is_missing
from tinygpt.data.reading.text import clean_chunks, why_not_text
from tinygpt.data.reading.unpacking import check_size, file_chunks, local_file, write_chunks
from tinygpt.settings.data import Columns
from tinygpt.system.errors import InputError

if TYPE_CHECKING:
    import polars as pl

LARGEST_JSON_VALUE = 2**28
"""A line of JSONL, or the array of a JSON file, is held in memory whole."""

_BATCH_BYTES = 2**23
_FLAT = 'Save one document a row, as pandas does with orient="records".'
_JSON_FORM = 'Give one whole object on each line, such as {"text": "…"}, or an array of them.'
_NO_HEADER = re.compile(r"_duplicated_\d+|.{40,}", re.DOTALL)
"""Columns' names that show the first row to be a title or a document."""
_NOT_DOCUMENTS = re.compile(rf"(.*[_ -])?(id|uuid|url)|{_NO_HEADER.pattern}", re.IGNORECASE | re.DOTALL)
_QUOTED_TSV = re.compile(rb'(?:[^"]*+(?<![^\t\n])(?:"[^"]*+")++(?![^\t\n]))*+[^"]*+')
"""A file in which every quote belongs to a quoted cell."""
_JSON_CONTENTS = {list: "lists", dict: "objects", str: "text", int: "numbers", float: "numbers", bool: "booleans"}
_NESTED = ("lists", "objects")
_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{(\s*["'](content|value)|[^{}]*["'](role|from))["']""")
_MOST_NAMED = 5


@dataclass
class Table:
    """One file that is being read, and what has been found in it so far."""

    file: DataFile
    work: Path
    """A folder for temporary files."""
    encoding: str | None
    asked: Columns | None
    prompt: Columns | None
    answer: str | None
    column: str | None = None
    """The one whose cells are the documents. There is none with a `layout`, or in a JSON file of bare strings."""
    layout: Layout | None = None
    rows: int = 0
    incomplete: list[str] = field(default_factory=list)
    """The places of the first rows that lack a prompt or an answer."""
    documents: int = 0
    sha256: str = ""
    """Of the documents."""
    empty: int = 0
    """Rows without a document."""
    split_column: str | None = None
    splits: set[str] = field(default_factory=set)
    """The values of its column `split`, if it has one."""

    @property
    def read_columns(self) -> Sequence[str]:
        return self.layout.columns if self.layout else [] if self.column is None else [self.column]

    @property
    def has_examples(self) -> bool:
        return self.layout is not None and self.layout.kind != "joined"

    def document(self, cells: Sequence[Any], place: str | None = None) -> str | None:
        """Of the next row's cells in the columns of the `layout`."""
        assert self.layout
        self.rows += 1
        place = place or f"in row {self.rows:,}"
        try:
            document = self.layout.document(cells)
        except BadCell as bad:
            raise self.error(f"has {bad.args[0]} {place}. {bad.args[1]}") from None
        if document is None and self.has_examples and len(self.incomplete) <= _MOST_NAMED:
            self.incomplete.append(place if len(self.incomplete) < _MOST_NAMED else "…")
        return document

    def note_splits(self, values: Iterable[object]) -> None:
        self.splits |= {it for it in values if isinstance(it, str) and 0 < len(it) < 30}

    def error(self, fault: str) -> InputError:
        return InputError(f"corpus {self.file.label} {fault}")

    def clean_chunks(self) -> Iterator[bytes]:
        first = next(chunks := file_chunks(self.file.location), b"")
        if reason := why_not_text("", first):
            raise self.error(reason)
        return clean_chunks(chain([first], chunks), self.encoding, f"corpus {self.file.label}")

    def choose_columns(self, columns: Mapping[str, str], first_cells: Callable[[str], Iterable[Any]]) -> None:
        """`columns` says what each holds: `text`, `bytes`, `nothing`, one of `_NESTED`, or any other word."""

        def has_chats(name: str) -> bool:
            cells = first_cells(name) if columns[name] == "text" else ()
            return columns[name] == "lists" or any(isinstance(it, str) and _CHAT_IN_A_CELL.match(it) for it in cells)

        def named(key: str, asked: Columns) -> tuple[str, ...]:
            return tuple(self._column(it, columns, key) for it in ([asked] if isinstance(asked, str) else asked))

        folded = {_folded(name): name for name in columns}
        usual = (folded[it] for it in ("text", *CHAT_COLUMNS) if it in folded)
        if self.prompt and self.answer:
            self.layout = Layout("pairs", named("prompt", self.prompt) + named("answer", self.answer))
            if self.layout.columns[-1] in self.layout.columns[:-1]:
                raise self.error(f"would have its answer, {self.answer!r}, in the prompt too. Name another column.")
        elif len(names := named("column", self.asked or tuple(islice(usual, 1)))) > 1:
            self.layout = Layout("joined", names)
        elif names and _folded(names[0]) != "text" and has_chats(names[0]):
            system = [folded[it] for it in ("system", "system_prompt") if it in folded]
            self.layout = Layout("chats", (*names, *system[:1]))
        else:
            self.column = names[0] if self.asked else self._column(None, columns, "column")
        others = (it for it, content in columns.items() if content == "text" and it not in self.read_columns)
        self.split_column = next((it for it in others if _folded(it) == "split"), None)

    def _column(self, asked: str | None, columns: Mapping[str, str], key: str) -> str:
        """The column that was asked for, else `text`, else the only one of text. Case and outer spaces may differ."""
        wanted = asked or "text"
        found = [wanted] if wanted in columns else [name for name in columns if _folded(name) == _folded(wanted)]
        # Beside a nested column, which may well hold the documents, the only one of text is often a mere label.
        nested = [name for name, content in columns.items() if content in _NESTED]
        texts = [name for name, content in columns.items() if content == "text"]
        if not (found or asked or nested) and len(texts) == 1 and not _NOT_DOCUMENTS.fullmatch(texts[0]):
            found = texts
        if len(found) != 1:
            names = ", ".join(map(reprlib.repr, islice(columns, 20))) + (", …" if len(columns) > 20 else "")
            fix = f"Name the one with the {'documents' if key == 'column' else f'{key}s'}, as in --set data.{key}=NAME."
            fix += " For prompts and answers, set data.prompt and data.answer." * (not asked and len(texts) > 1)
            if nested and key == "column":
                fix += f" Nested columns, such as {reprlib.repr(nested[0])}, are read only as chats. {_FLAT}"
            if any(map(_NO_HEADER.fullmatch, columns)):
                fix = "Make the first row name the columns, with nothing above it."
            raise self.error(f"has no column {wanted!r}. Its columns are {names}. {fix}")
        if f"{found[0]}_duplicated_0" in columns:  # as Polars renames the second
            raise self.error(f"has two columns called {found[0]!r}. Rename one.")
        return found[0]


def _folded(name: str) -> str:
    return name.strip().lower()


Reader = Callable[[Table], Iterator["pl.Series"]]


def table_chunks(table: Table, read: Reader, label: str) -> Iterator[bytes]:
    """Yield a table's documents as clean text, a batch at a time. Newlines stand between a batch's documents."""
    import polars as pl

    digest = hashlib.sha256()
    with _library_errors(table, f"is not readable as {label}", "Check the file, and that its name's ending fits."):
        for batch in read(table):
            cells = batch.cast(pl.String).str.replace_all("\ufeff", "", literal=True).str.replace_all("\r\n?", "\n")
            documents = cells.filter(cells != "")
            table.documents += len(documents)
            table.empty += len(cells) - len(documents)
            if len(documents):
                yield (chunk := documents.str.join("\n").cast(pl.Binary).item())
                digest.update(chunk)
                digest.update(b"\n")
    table.sha256 = digest.hexdigest()


@contextmanager
def _library_errors(table: Table, fault: str, fix: str) -> Iterator[None]:
    import polars as pl
    import pyarrow

    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The disk is at fault, not the table.
            raise
        if isinstance(error, pyarrow.ArrowNotImplementedError):
            fix = "Save it without columns of that type, such as 128-bit integers."
        cause = str(error).partition("\n")[0][:160].rstrip(".")
        raise table.error(f"{fault} ({cause}). {fix}") from None


def read_parquet(table: Table) -> Iterator["pl.Series"]:
    from pyarrow import parquet

    # Without these options a whole row group is loaded, and some writers make just one.
    with parquet.ParquetFile(local_file(table.file.location, table.work), buffer_size=2**20, pre_buffer=False) as file:
        _choose_arrow_columns(table, file.schema_arrow, lambda name: file.iter_batches(100, columns=[name]))
        columns, facts = table.read_columns, file.metadata
        leaves = [at for at, it in enumerate(file.schema) if f"{it.path}.".startswith(tuple(f"{c}." for c in columns))]
        groups = map(facts.row_group, range(facts.num_row_groups))
        size = sum(group.column(index).total_uncompressed_size for group in groups for index in leaves)
        check_size(size - 4 * facts.num_rows, table.file.label)  # Each document is stored with its length.
        rows = max(1, min(4096, facts.num_rows * _BATCH_BYTES // max(1, size)))
        for batch in file.iter_batches(
            rows, columns=[*set(columns), *filter(None, [table.split_column])], use_threads=False
        ):
            yield _documents(table, batch)


def read_arrow(table: Table) -> Iterator["pl.Series"]:
    """Either of Arrow's two layouts: the file, as Feather has it, or the stream, as Hugging Face saves it."""
    from pyarrow import ipc

    with local_file(table.file.location, table.work).open("rb") as file:
        is_stream = not file.peek(6).startswith(b"ARROW1")
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        batches = iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        first = list(islice(batches, 1))
        _choose_arrow_columns(table, reader.schema, lambda _: first)
        for batch in chain(first, batches):
            yield from (_documents(table, batch.slice(start, 4096)) for start in range(0, len(batch), 4096))


def _documents(table: Table, batch: Any) -> "pl.Series":
    """Of a batch of rows from pyarrow or Polars."""
    import polars as pl

    table.note_splits(pl.Series(batch[table.split_column]).unique() if table.split_column else ())
    if table.layout:
        rows = zip(*(pl.Series(batch[name]).to_list() for name in table.layout.columns), strict=True)
        return pl.Series(list(map(table.document, rows)), dtype=pl.String)
    return pl.Series(batch[table.column])


def _choose_arrow_columns(table: Table, schema: Any, batches: Callable[[str], Iterable[Any]]) -> None:
    import pyarrow

    def content(kind: Any) -> str:
        name = str(kind.value_type if pyarrow.types.is_dictionary(kind) else kind)
        if pyarrow.types.is_nested(kind):
            return "lists" if "list" in name.partition("<")[0] else "objects"
        plain = name.removeprefix("large_").removesuffix("_view")
        return {"string": "text", "binary": "bytes", "null": "nothing"}.get(plain, name)

    def first_cells(name: str) -> Iterator[Any]:
        for batch in islice(batches(name), 1):
            yield from batch.column(batch.schema.names.index(name))[:100].to_pylist()

    table.choose_columns(columns := {it.name: content(it.type) for it in schema}, first_cells)
    for column in table.read_columns:
        if not table.layout and columns[column] not in ("text", "bytes", "nothing"):
            raise table.error(f"has {columns[column]} in its column {column!r}, not text. {_FLAT}")
        if schema.names.count(column) > 1:
            raise table.error(f"has two columns called {column!r}. Rename one.")


def read_delimited(table: Table, usual: str) -> Iterator["pl.Series"]:
    """The separator that the header has most of divides the cells. With one column it is the `usual` one."""
    import polars as pl

    path = write_chunks(table.clean_chunks(), table.work, table.file.label)
    with path.open("rb") as file:
        start = file.read(2**20)
    skipped = int(start.startswith(b"sep="))  # Excel's note of the separator
    start = start.split(b"\n", skipped)[-1].lstrip(b"\n")
    if not start:
        return
    header = re.sub(rb'"[^"]*"', b"", start.partition(b"\n")[0])
    separator = max(usual + ",;\t|", key=lambda it: header.count(it.encode()))
    # Spreadsheets quote the cells of a TSV file, and most programs do not. There a quote is part of the text.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        quote = '"' if separator != "\t" or _QUOTED_TSV.fullmatch(whole) else None
    fix = "The first line must name the columns, and a cell with a quote, separator or line end must be in quotes."
    with _library_errors(table, f"has a row that does not fit its header {reprlib.repr(header.decode())}", fix):
        rows = pl.scan_csv(
            path, separator=separator, quote_char=quote, skip_lines=skipped, infer_schema=False, glob=False
        )
        head = rows.head(100).collect()
        table.choose_columns({cells.name: _cell_content(cells) for cells in head}, head.get_column)
        # Every column is parsed, since only then does Polars notice a row with too many cells.
        yield from (_documents(table, batch) for batch in rows.collect_batches(chunk_size=4096))


def _cell_content(cells: "pl.Series") -> str:
    """Every cell of a CSV file is text. This only tells which column has the documents, where none is named."""
    import polars as pl

    if cells.str.contains(f"^{_CHAT_IN_A_CELL.pattern}").any():
        return "lists"
    is_value = cells.cast(pl.Float64, strict=False).is_not_null() | cells.str.to_lowercase().is_in(["true", "false"])
    return "numbers" if len(cells) and is_value.all() else "text"


def read_json(table: Table) -> Iterator["pl.Series"]:
    """Objects or strings, in an array or one on each line. Each layout is often saved under the other's ending.

    Python's parser reads them, since it takes the NaN that Python writes, and gives no column a type.
    """
    import polars as pl

    rows = _json_rows(table)
    sample = list(islice(rows, 1000))
    are_strings = isinstance(next((row for _, row in sample if row is not None), ""), str)
    is_guessed, columns = table.asked is None, {} if are_strings else _json_columns(table, sample)
    if not are_strings:
        table.choose_columns(columns, lambda name: (row.get(name) for _, row in sample if row))
    batch, size = list[str | None](), 0
    for place, row in chain(sample, rows):
        batch.append(document := _json_document(table, place, row))
        if isinstance(row, dict):
            table.note_splits([row[table.split_column]] if table.split_column in row else ())
            if (
                document is None
                and is_guessed
                and not table.layout
                and (new := [k for k in row if k not in columns and type(row[k]) is str])
            ):
                raise table.error(
                    f"has {table.column!r} in its first rows, but {reprlib.repr(new[0])} {place}. Give all documents "
                    "the same key, or choose one, as in --set data.column=NAME."
                )
        if (size := size + 64 + len(document or "")) >= _BATCH_BYTES:
            yield pl.Series(batch, dtype=pl.String)
            batch, size = [], 0
    yield pl.Series(batch, dtype=pl.String)


def _json_rows(table: Table) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place in the file, in words."""
    first = next(chunks := table.clean_chunks(), b"")
    is_array = first.lstrip().startswith(b"[")
    waiting, number = bytearray(), 0
    for chunk in chain([first], chunks, [b"\n"]):
        waiting += chunk
        if not is_array and b"\n" in chunk:
            *lines, waiting = waiting.split(b"\n")
            for line in lines:
                number += 1
                if line and not line.isspace():
                    yield f"on line {number}", _parsed(table, line, number)
        if len(waiting) > LARGEST_JSON_VALUE:
            raise table.error(
                f"has a JSON value of over {LARGEST_JSON_VALUE:,} bytes. Save it as JSONL, a document a line."
            )
    if is_array:
        yield from ((f"in row {number}", row) for number, row in enumerate(_parsed(table, waiting, 1), 1))


def _parsed(table: Table, content: bytearray, first_line: int) -> Any:
    try:
        return json.loads(text := content.decode())
    except json.JSONDecodeError as error:
        line, near = first_line + error.lineno - 1, text[max(0, error.pos - 20) : error.pos + 20]
        raise table.error(f"is not valid JSON on line {line}, near {near!r}. {_JSON_FORM}") from None
    except (ValueError, RecursionError):
        raise table.error(f"has a value that is too large or too deeply nested, from line {first_line}") from None


def _json_columns(table: Table, sample: Iterable[tuple[str, Any]]) -> dict[str, str]:
    types: dict[str, set[type]] = {}
    for place, row in sample:
        for name, value in _json_object(table, place, row).items():
            types.setdefault(name, set()).add(type(value))
    # Of a column's several types, the first in the table counts.
    return {name: next((v for k, v in _JSON_CONTENTS.items() if k in its), "nothing") for name, its in types.items()}


def _json_object(table: Table, place: str, row: Any) -> dict[str, Any]:
    if not isinstance(row, dict | None):
        raise table.error(f"has no JSON object {place}. {_JSON_FORM}")
    return row or {}


def _json_cell(table: Table, place: str, row: Any, column: str) -> Any:
    cells = _json_object(table, place, row)
    if (cell := cells.get(column)) is None:
        return next((cells[name] for name in cells if name != column and _folded(name) == _folded(column)), None)
    return cell


def _json_document(table: Table, place: str, row: Any) -> str | None:
    if table.layout:
        return table.document([_json_cell(table, place, row, name) for name in table.layout.columns], place)
    cell = row if (column := table.column) is None else _json_cell(table, place, row, column)
    if is_missing(cell):
        return None
    what = "half of a surrogate pair" if isinstance(cell, str) else reprlib.repr(cell)
    if isinstance(cell, str):
        with suppress(UnicodeEncodeError):
            cell.encode()
            return cell
    where = place if column is None else f"in {column!r} {place}"
    raise table.error(f"has {what} {where}, which is not text. {_FLAT}")
