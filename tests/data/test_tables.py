"""Tables of documents: every container of one text gives that text, and anything else a message."""

import csv
import gzip
import io
import json
import logging

import polars as pl
import pyarrow
import pytest
from pyarrow import feather, parquet

from tinygpt.data.reading import columns
from tinygpt.system.errors import InputError


def as_csv(documents, header=("id", "text"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *enumerate(documents)])
    return file.getvalue()


def as_jsonl(documents, key="text"):
    return "".join(json.dumps({"id": f"d{i}", key: text}) + "\n" for i, text in enumerate(documents))


def by_polars(method, column, **options):
    getattr(pl.DataFrame({"n": range(len(column)), "text": column}), method)(file := io.BytesIO(), **options)
    return file.getvalue()


def with_huge_numbers(method, documents):
    numbers = pl.Series([2**100] * len(documents), dtype=pl.Int128)
    getattr(pl.DataFrame({"n": numbers, "body": documents}), method)(file := io.BytesIO())
    return file.getvalue()


def with_odd_types(write, documents):
    types = [pyarrow.timestamp("s", "+05:30"), pyarrow.decimal256(70, 2), pyarrow.list_(pyarrow.int8())]
    columns = {str(kind): pyarrow.nulls(len(documents), kind) for kind in types}
    write(pyarrow.table(columns | {"text": documents}), file := io.BytesIO())
    return file.getvalue()


def with_odd_values(documents):
    values = [float("nan"), float("inf"), 2**130, "a", [1, "a"], {"k": None}, "\ud83d"]
    return [{"meta": values[i % 7], "text": text} for i, text in enumerate([*documents, float("nan")])]


SAVED = {
    "odd.jsonl": lambda it: "\n".join(map(json.dumps, with_odd_values(it))),
    "odd.json": lambda it: json.dumps(with_odd_values(it)),
    "odd.parquet": lambda it: with_odd_types(parquet.write_table, it),
    "odd.feather": lambda it: with_odd_types(feather.write_feather, it),
    "strings.json": lambda it: json.dumps([None, *it]),
    "cases.jsonl": lambda it: as_jsonl(it[:20]) + as_jsonl(it[20:], "Text"),
    "a.jsonl": as_jsonl,
    "a.JSONL.gz": lambda it: gzip.compress(as_jsonl(it).encode()),
    "a.jsonl.zst": lambda it: pyarrow.compress(as_jsonl(it).encode(), "zstd", asbytes=True),
    "lines.json": as_jsonl,
    "windows.jsonl": lambda it: (
        "\ufeff" + as_jsonl([d.replace("\n", "\r\n") for d in it], "Text").replace("\n", "\r\n\r\n")
    ),
    "gaps.jsonl": lambda it: as_jsonl([None, *it, ""]),
    "array.json": lambda it: json.dumps([{"text": d} for d in it], indent=2),
    "a.csv": as_csv,
    "excel.csv": lambda it: (
        "\ufeffsep=;\r\n" + as_csv([d.replace("\n", "\r\n") for d in it], ("ID", " TEXT"), delimiter=";")
    ),
    "gaps.csv": lambda it: "\n" + as_csv(["", *it]) + "\n,\n",
    "only.csv": lambda it: as_csv(it, ("n", "body")),
    "commas.tsv": as_csv,
    "a.parquet": lambda it: by_polars("write_parquet", [*it, None], row_group_size=7),
    "categories.parquet": lambda it: by_polars("write_parquet", pl.Series(it, dtype=pl.Categorical)),
    "a.parquet.gz": lambda it: gzip.compress(by_polars("write_parquet", it)),
    "a.feather": lambda it: by_polars("write_ipc", it),
    "stream.arrow": lambda it: by_polars("write_ipc_stream", it),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_container_gives_the_same_text(name, documents, write, load):
    write({name: SAVED[name](documents)})
    assert load(name).path.read_text("utf-8") == "\n".join(documents)


def test_batches_of_lines_lose_nothing_and_count_their_lines(write, load, monkeypatch):
    monkeypatch.setattr(columns, "_BATCH_BYTES", 10**5)
    documents = [f"{i} " + "x" * 1000 for i in range(3000)]
    write({"a.jsonl": as_jsonl(documents), "b.jsonl": as_jsonl(documents) + '{"text": "cut'})
    assert load("a.jsonl").path.read_text() == "\n".join(documents)
    with pytest.raises(InputError, match="not valid JSON on line 3001"):
        load("b.jsonl")


@pytest.mark.parametrize("name", ["a.csv", "a.ndjson", "a.parquet", "a.ipc"])
def test_rows_that_are_marked_as_held_out_do_not_train_with_the_others(load, name):
    def saved(splits):
        getattr(pl.DataFrame({"text": ["a", "b"], "Split": splits}), f"write_{name[2:]}")(name)
        return name

    assert load(saved(["train", "train"])).size == load(saved(["test", "test"])).size == 3
    with pytest.raises(InputError, match="'Split' says 'test'"):
        load(saved(["train", "test"]))


def test_a_tsv_without_quoting_keeps_its_quotes(write, load):
    write({"a.tsv": 'id\ttext\n1\t"Look," she said\n2\ta 5" nail\n3\t"Yes"\n'})
    assert load("a.tsv").path.read_text() == '"Look," she said\na 5" nail\n"Yes"'


def test_a_quote_that_comes_late_is_read_like_an_early_one(write, load):
    plain = ["x" * 2000] * 600
    write(
        {
            "a.tsv": "\n".join(["text", *plain, '"Look," she said']),
            "b.tsv": as_csv([*plain, 'a "b"\nc'], delimiter="\t"),
        }
    )
    assert load("a.tsv").path.read_text() == "\n".join([*plain, '"Look," she said'])
    assert load("b.tsv").path.read_text() == "\n".join([*plain, 'a "b"\nc'])


def test_a_column_of_digits_is_text_as_it_was_written(write, load):
    write({"a.csv": as_csv(["007", "1.50", "9" * 50])})
    assert load("a.csv").path.read_text() == "007\n1.50\n" + "9" * 50


def test_the_same_documents_twice_are_refused(write, load):
    write({"d/a.jsonl": as_jsonl("ab"), "d/a.csv": as_csv("ab"), "e/a.jsonl": as_jsonl("ab"), "e/b.csv": as_csv("cd")})
    assert load("e").path.read_text() == "a\nb\nc\nd"
    with pytest.raises(InputError, match="hold the same documents"):
        load("d")


def test_settings_choose_the_column_the_format_and_the_encoding(documents, write, load):
    write({"export.dat": as_csv(documents, ("n", "Story")).encode("cp1252"), "a.jsonl": as_jsonl(documents)})
    assert load("export.dat", format="csv", column="story", encoding="cp1252").sha256 == load("a.jsonl").sha256
    assert load("a.jsonl", format="bytes").path.read_text() == as_jsonl(documents)


def test_one_line_says_what_was_read(write, load, caplog):
    caplog.set_level(logging.INFO)
    write({"posts.jsonl": as_jsonl(["<html>\n\x1b", None, "b"], "Text")})
    load("posts.jsonl")
    assert caplog.messages[-1:] == [
        r"corpus posts: JSONL, column 'Text', 2 documents, 1 empty row skipped, 10 bytes, begins '<html>\n\x1b\nb'"
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"story": "a", "source": "b"}]', "columns are 'story', 'source'.*data.column"),
        ("a.jsonl", '{"id": "a", "turns": [{"content": "b"}]}', "columns are 'id', 'turns'"),
        ("a.jsonl", '{"source": "web", "ids": [1, 2]}', "Nested columns, such as 'ids'"),
        ("a.jsonl", '{"text": "a"}\n' * 1000 + '{"text": ["b"]}', "in 'text' on line 1001"),
        ("a.jsonl", '{"text": "a\\ud83d b"}', "half of a surrogate pair"),
        ("a.jsonl", '{"text": ["a", "b"]}', "in 'text' on line 1, which is not text"),
        ("a.json", '["a", {"text": "b"}]', "in row 2, which is not text"),
        ("a.parquet", by_polars("write_parquet", [["a"]]), "lists in its column 'text'"),
        ("a.txt", as_jsonl("ab"), "looks like JSONL"),
        ("a.jsonl", '{"text": "a"}\n"b"', "no JSON object on line 2"),
        ("a.json", '[{"text": "a"},\n]', "not valid JSON on line 2"),
        ("a.csv", "id,text\n1,a, b\n", "does not fit its header"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "does not fit its header"),
        ("a.csv", "My export,,\nid,text,n\n1,a,2\n", "first row name the columns"),
        ("a.csv", "Once upon a time there was a file without any header\nThe end\n", "first row name the columns"),
        ("a.csv", "text,text\na,b\n", "two columns called 'text'"),
        ("a.csv", b"text\ncaf\xe9\n", "offset 8.*data.encoding"),
        ("a.csv", "id,text\n", "holds no documents"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.csv", b"PK\3\4\0", r"holds \.zip data"),
        ("a.parquet", b"PAR1 cut short", "not readable as Parquet"),
        ("a.arrow", b"\xff\xff\xff\xff\xf8\0\0\0", "not readable as Arrow"),
        ("data", b"PAR1\x15\0", "data.format=parquet"),
        ("a.parquet", with_huge_numbers("write_parquet", ["a"]), "Save it without columns of that type"),
        ("a.arrow", with_huge_numbers("write_ipc_stream", ["a"]), "Save it without columns of that type"),
        ("a.tsv", "text\na\n".encode("utf-16"), "data.encoding=utf-16"),
        ("data", b"SQLite format 3\0", "zero byte at offset 15.*data.format"),
        ("data", b"\x93NUMPY\1\0", "data.format=npy"),
        ("a.npy", b"\1\0\2\0", "no .npy header"),
        ("a.jsonl", '{"body": "a"}\n' * 1000 + '{"text": "b"}', "'body' in its first rows, but 'text' on line 1001"),
        ("a.pdf", b"%PDF-1.4", "is a PDF"),
        ("a.docx", b"PK\3\4", "is a Word document"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd\0", "cannot read corpus"),
    ],
    ids=range(33),
)
def test_what_cannot_be_read_is_named(name, content, message, write, load):
    write({name: content})
    with pytest.raises(InputError, match=message):
        load(name)


def test_many_rows_without_a_document_get_a_warning(write, load, caplog):
    write({"d/a.jsonl": as_jsonl("ab") + as_jsonl("cd", "body")})
    load("d")
    assert "2 of its 4 rows have nothing" in caplog.text
