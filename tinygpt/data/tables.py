"""Reading the documents of a table, a batch at a time. Polars and pyarrow are imported only when there is one."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tinygpt.data.decoding import clean_chunks
from tinygpt.data.listing import DataFile
from tinygpt.data.refusals import why_not_text
from tinygpt.data.unpacking import file_chunks, local_file, write_chunks
from tinygpt.system.errors import InputError

if TYPE_CHECKING:
    import polars as pl

LARGEST_JSON_VALUE = 2**28
"""A line of JSONL, or the array of a JSON file, is held in memory whole."""

_BATCH_BYTES = 2**23
_FLAT = 'Save one document a row, as pandas does with orient="records".'
_NO_HEADER = re.compile(r"_duplicated_\d+|.{40,}", re.DOTALL)
"""Columns' names that show the first row to be a title or a document."""
_NOT_DOCUMENTS = re.compile(rf"(.*[_ -])?(id|uuid|url)|{_NO_HEADER.pattern}", re.IGNORECASE | re.DOTALL)
_QUOTED_CELL = re.compile(rb'(?<![^\t\n])"(?:[^"]|"")*+(?:"(?![^\t\n])|\Z)')


@dataclass
class Table:
    """One file that is being read, and what has been found in it so far."""

    file: DataFile
    work: Path
    """A folder for temporary files."""
    encoding: str | None
    column: str | None
    """The one that was asked for, and then the one that is read."""
    documents: int = 0
    size: int = 0
    """Of the documents, in bytes."""
    empty: int = 0
    """Rows without a document."""

    def error(self, fault: str) -> InputError:
        return InputError(f"corpus {self.file.label} {fault}")

    def clean_chunks(self) -> Iterator[bytes]:
        first = next(chunks := file_chunks(self.file.location), b"")
        if reason := why_not_text("", first):
            raise self.error(reason)
        return clean_chunks(chain([first], chunks), self.encoding, f"corpus {self.file.label}")

    def choose_column(self, sample: "pl.DataFrame") -> str:
        """The column that was asked for, else `text`, else the only one of text. Case and outer spaces may differ."""
        import polars as pl

        texts = [it.name for it in sample if it.dtype in (pl.String, pl.Categorical, pl.Enum)]
        filled = [name for name in texts if sample.is_empty() or sample[name].count()]
        wanted = self.column or "text"
        found = [name for name in sample.columns if name == wanted]
        found = found or [name for name in sample.columns if name.strip().lower() == wanted.strip().lower()]
        # Beside a nested column, which may well hold the documents, the only one of text is often a mere label.
        nested = [it.name for it in sample if it.dtype.is_nested()]
        if not (found or self.column or nested) and len(filled) == 1 and not _NOT_DOCUMENTS.fullmatch(filled[0]):
            found = filled
        if len(found) != 1:
            names = ", ".join(map(reprlib.repr, sample.columns[:20])) + (", …" if sample.width > 20 else "")
            fix = "Name the one with the documents, as in --set data.column=NAME."
            if nested:
                fix += f" Nested columns, such as {reprlib.repr(nested[0])}, are not read. {_FLAT}"
            if any(map(_NO_HEADER.fullmatch, sample.columns)):
                fix = "Make the first row name the columns, with nothing above it."
            raise self.error(f"has no column {wanted!r}. Its columns are {names}. {fix}")
        if f"{found[0]}_duplicated_0" in sample.columns:  # as Polars renames the second
            raise self.error(f"has two columns called {found[0]!r}. Rename one.")
        if found[0] not in texts and (dtype := sample[found[0]].dtype) not in (pl.Null, pl.Binary):
            raise self.error(f"has {dtype.base_type()} in its column {found[0]!r}, not text. {_FLAT}")
        self.column = found[0]
        return self.column


Reader = Callable[[Table], Iterator["pl.Series"]]


def table_chunks(table: Table, read: Reader, label: str) -> Iterator[bytes]:
    """Yield a table's documents as clean text, a batch at a time. Newlines stand between a batch's documents."""
    import polars as pl

    with _library_errors(table, f"is not readable as {label}", "Check the file, and that its name's ending fits."):
        for batch in read(table):
            cells = batch.cast(pl.String).str.replace_all("\ufeff", "", literal=True).str.replace_all("\r\n?", "\n")
            documents = cells.filter(cells != "")
            table.documents += len(documents)
            table.empty += len(cells) - len(documents)
            table.size += int(documents.str.len_bytes().cast(pl.Int64).sum())
            if len(documents):
                yield documents.str.join("\n").cast(pl.Binary).item()


@contextmanager
def _library_errors(table: Table, fault: str, fix: str) -> Iterator[None]:
    import polars as pl
    import pyarrow

    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The disk is at fault, not the table.
            raise
        raise table.error(f"{fault} ({_cause(error)}). {fix}") from None


def _cause(error: BaseException) -> str:
    return str(error).partition("\n")[0][:160].rstrip(".")


def read_parquet(table: Table) -> Iterator["pl.Series"]:
    import polars as pl
    from pyarrow import parquet

    # Without these options a whole row group is loaded, and some writers make just one.
    path = local_file(table.file.location, table.work)
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        column, facts = table.choose_column(pl.DataFrame(file.schema_arrow.empty_table())), file.metadata
        size = sum(facts.row_group(index).total_byte_size for index in range(facts.num_row_groups))
        rows = max(1, min(4096, facts.num_rows * _BATCH_BYTES // max(1, size)))
        for batch in file.iter_batches(rows, columns=[column], use_threads=False):
            yield pl.Series(batch[column])


def read_arrow(table: Table) -> Iterator["pl.Series"]:
    """Either of Arrow's two layouts: the file, as Feather has it, or the stream, as Hugging Face saves it."""
    import polars as pl
    from pyarrow import ipc

    with local_file(table.file.location, table.work).open("rb") as file:
        is_stream = not file.peek(6).startswith(b"ARROW1")
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        column = table.choose_column(pl.DataFrame(reader.schema.empty_table()))
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            yield from (pl.Series(batch[column].slice(start, 4096)) for start in range(0, len(batch), 4096))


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
    quote = None if separator == "\t" and b'"' in _QUOTED_CELL.sub(b"", start) else '"'
    fix = "The first line must name the columns, and a cell with a quote, separator or line end must be in quotes."
    with _library_errors(table, f"has a row that does not fit its header {reprlib.repr(header.decode())}", fix):
        scan = partial(pl.scan_csv, path, separator=separator, quote_char=quote, skip_lines=skipped, glob=False)
        column = table.choose_column(scan(ignore_errors=True).head(100).collect())
        # Every column is parsed, since only then does Polars notice a row with too many cells.
        yield from (batch[column] for batch in scan(infer_schema=False).collect_batches(chunk_size=4096))


def read_json(table: Table) -> Iterator["pl.Series"]:
    """An array of objects, or an object on each line. Each is often saved under the other's ending."""
    import polars as pl

    first = next(chunks := table.clean_chunks(), b"")
    if not first.lstrip().startswith(b"["):
        yield from _json_lines(table, chain([first], chunks))
        return
    content = bytearray()
    for chunk in chain([first], chunks):
        content += chunk
        _check_json_size(table, content)
    try:
        rows = pl.read_json(bytes(content), infer_schema_length=None)
    except pl.exceptions.PolarsError as error:
        fault = (
            _json_fault(content.decode(), 1)
            or f"has rows that are no objects, or differ in their types ({_cause(error)})"
        )
        raise table.error(f'{fault}. It should look like [{{"text": "…"}}, {{"text": "…"}}].') from None
    if rows.height:
        yield rows[table.choose_column(rows)]


def _json_lines(table: Table, chunks: Iterable[bytes]) -> Iterator["pl.Series"]:
    """Polars finds the columns. pyarrow reads the documents, since Polars would turn a list among them into text."""
    import polars as pl
    import pyarrow
    from pyarrow.json import ParseOptions, ReadOptions, read_json

    column, first_line = None, 1
    for lines in _whole_lines(table, chunks):
        try:
            if lines.strip():
                column = column or table.choose_column(pl.read_ndjson(lines, infer_schema_length=1000))
                only = ParseOptions(pyarrow.schema({column: pyarrow.string()}), unexpected_field_behavior="ignore")
                yield pl.Series(
                    read_json(pyarrow.BufferReader(lines), ReadOptions(False, len(lines) + 1), only)[column]
                )
        except (pl.exceptions.PolarsError, pyarrow.ArrowException):
            _name_wrong_line(table, lines, first_line, column)
            raise
        first_line += lines.count(b"\n")


def _whole_lines(table: Table, chunks: Iterable[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for chunk in chunks:
        waiting += chunk
        if len(waiting) >= _BATCH_BYTES and b"\n" in chunk:
            end = waiting.rindex(b"\n") + 1
            yield bytes(waiting[:end])
            del waiting[:end]
        _check_json_size(table, waiting)
    yield bytes(waiting)


def _check_json_size(table: Table, value: bytearray) -> None:
    if len(value) > LARGEST_JSON_VALUE:
        raise table.error(
            f"has a JSON value of over {LARGEST_JSON_VALUE:,} bytes. Save it as JSONL, a document a line."
        )


def _name_wrong_line(table: Table, lines: bytes, first_line: int, column: str | None) -> None:
    for number, line in enumerate(lines.decode().split("\n"), first_line):
        fault = _json_fault(line, number) if line.strip() else None
        if fault or line.strip()[:1] not in "{":
            fault = fault or f"has no JSON object on line {number}"
            raise table.error(f'{fault}. Each line should be one whole object, such as {{"text": "…"}}.') from None
        cell = json.loads(line.strip() or "{}").get(column)
        if cell is not None and (not isinstance(cell, str) or re.search("[\ud800-\udfff]", cell)):
            what = "half of a surrogate pair" if isinstance(cell, str) else reprlib.repr(cell)
            raise table.error(f"has {what} in {column!r} on line {number}, which is not text. Mend that row.") from None


def _json_fault(text: str, first_line: int) -> str | None:
    """The libraries do not say where a mistake is, so Python's parser is asked."""
    constants: list[str] = []
    try:
        json.loads(text, parse_constant=constants.append)
    except json.JSONDecodeError as error:
        line, near = first_line + error.lineno - 1, text[max(0, error.pos - 20) : error.pos + 20]
        return f"is not valid JSON on line {line}, near {near!r}"
    except (ValueError, RecursionError):
        return f"has a value that is too large or too deeply nested, from line {first_line}"
    return f"has {constants[0]} from line {first_line}, where JSON needs null" if constants else None
