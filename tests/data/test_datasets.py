import codecs
import io
import tracemalloc

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from tokenizers.models import BPE

from tinygpt.data.datasets import dataset_key, open_dataset, prepare_dataset, write_dataset
from tinygpt.data.reading.corpora import read_corpus
from tinygpt.data.reading.joining import Reading
from tinygpt.data.splits import STRETCH_BYTES, split
from tinygpt.settings.data import DataSettings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError
from tinygpt.training.checks import resolve_auto

TEXT = "".join(f"Line {i}: naïve 天下 😀 text.\n" for i in range(200))


@pytest.fixture
def prepare(tmp_path):
    def call(content, **data):
        (path := tmp_path / ("corpus.npy" if content.startswith(b"\x93NUMPY") else "corpus")).write_bytes(content)
        corpus = read_corpus(str(path), tmp_path, reading=Reading(data.get("format"), encoding=data.get("encoding")))
        return prepare_dataset(corpus, resolve_auto(Settings(data=data)), tmp_path)

    return call


@pytest.fixture
def byte_pairs(tmp_path):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 300, show_progress=False)
    tokenizer.save(file := str(tmp_path / "tokenizer.json"))
    return tokenizer, file


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_the_format_bytes_takes_a_file_exactly_as_it_is(prepare):
    content = codecs.BOM_UTF8 + b"a\r\n\xff\0" * 20
    dataset = prepare(content, format="bytes")
    assert (dataset.training.tobytes(), dataset.validation.tobytes()) == (content[:92], content[92:])


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize(
    ("encoding", "mark", "newline", "named"),
    [
        ("utf-8", "\ufeff", "\r\n", None),
        ("utf-8", "", "\r", None),
        ("utf-16-le", "\ufeff", "\r\n", "utf-16"),
        ("utf-16-be", "\ufeff", "\n", "utf-16"),
        ("utf-32-le", "\ufeff", "\n", "utf-32"),
        ("utf-16-le", "", "\n", "UTF-16LE"),
        ("gb18030", "", "\r\n", "gb18030"),
    ],
)
def test_text_gives_the_same_tokens_however_it_was_saved(prepare, tokenizer, encoding, mark, newline, named):
    clean = prepare(TEXT.encode(), tokenizer=tokenizer)
    saved = prepare((mark + TEXT.replace("\n", newline)).encode(encoding), tokenizer=tokenizer, encoding=named)
    assert saved.tokenizer.to_json() == clean.tokenizer.to_json()
    assert (saved.training.tolist(), saved.validation.tolist()) == (clean.training.tolist(), clean.validation.tolist())


@pytest.mark.parametrize(
    ("content", "offset"),
    [
        (b"caf\xe9 au lait", 3),
        (codecs.BOM_UTF8 + b"ab\xff", 5),
        (b"a" * (2**20 - 1) + "天".encode() + b"b\xff", 2**20 + 3),
        (b"abc" + "天".encode()[:2], 3),
        ("ab".encode("utf-16"), 0),
        ("no mark".encode("utf-16-le"), 1),
    ],
    ids=range(6),
)
def test_undecodable_bytes_give_the_offset_and_the_option(prepare, content, offset):
    with pytest.raises(InputError, match=rf"offset {offset}\b.*data.encoding"):
        prepare(content, tokenizer="characters")


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
def test_a_marked_file_is_not_misread_in_another_encoding(prepare, saved):
    with pytest.raises(InputError, match="as UTF-8"):
        prepare("café au lait".encode(saved), encoding="cp1252")


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
def test_a_copy_as_an_old_store_has_it_still_gives_its_characters(prepare, saved):
    dataset = prepare(TEXT.replace("\n", "\r\n").encode(saved), format="bytes", tokenizer="characters")
    assert dataset.tokenizer.decode(dataset.tokens.tolist()) == TEXT


@pytest.mark.parametrize("kind", ["tail", "interleaved"])
def test_every_tokenizer_is_scored_on_the_same_text(prepare, byte_pairs, kind):
    content = (TEXT * 250).encode()
    stretches = []
    for data in [{"tokenizer": "characters"}, {"tokenizer_file": byte_pairs[1]}]:
        dataset = prepare(content, split=kind, **data)
        stretches.append(dataset.tokenizer.decode(dataset.validation[: dataset.stretch_tokens].tolist()).encode())
        assert STRETCH_BYTES - 4 < len(stretches[-1]) == dataset.stretch_bytes <= STRETCH_BYTES
    assert stretches[0] == stretches[1]
    if kind == "tail":
        assert prepare(content).validation.tobytes()[:1000] in stretches[0][:1004]
    assert prepare(TEXT.encode(), tokenizer="wordpiece").stretch_tokens == 0


def test_an_interleaved_split_takes_the_end_of_each_stripe(prepare):
    dataset = prepare(bytes(range(42)), format="bytes", split="interleaved", stripes=4, training_share=0.8)
    assert dataset.validation.tolist() == [8, 9, 18, 19, 28, 29, 38, 39]
    assert dataset.training.tolist() == [i for i in range(42) if i % 10 < 8]
    spans = split(8_650_026, DataSettings(split="interleaved"))
    sizes = [sum(end - start for start, end in part) for part in (spans.training, spans.stretch + spans.rest)]
    assert sizes == [7_785_026, 865_000]


def test_ready_made_ids_are_used_as_they_are(prepare, byte_pairs):
    library, file = byte_pairs
    ids = library.encode(TEXT).ids
    dataset = prepare(npy(np.array(ids, np.int16)), tokenizer_file=file)
    assert dataset.tokens.tolist() == ids
    assert dataset.training_tokens == len(ids) * 9 // 10
    assert dataset.tokenizer.decode(ids) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([1, 300])), "ids from 1 to 300"),
        (npy(np.array([-1, 3])), "ids from -1 to 3"),
        (npy(np.ones(9)), "one row of integers"),
        (npy(np.ones((3, 3), int)), "one row of integers"),
        (npy(np.array([{}, {}])), "not a readable .npy"),
        (npy(np.ones(99, int))[:-9], "not a readable .npy"),
    ],
    ids=range(6),
)
def test_wrong_ids_are_refused(prepare, byte_pairs, content, message):
    with pytest.raises(InputError, match=message):
        prepare(content, tokenizer_file=byte_pairs[1])


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
def test_ids_are_never_taken_for_text(prepare, tokenizer):
    with pytest.raises(InputError, match=r"Set data.tokenizer_file"):
        prepare(npy(np.arange(99)), tokenizer=tokenizer)


def test_the_key_follows_the_tokenizers_content_and_not_its_path(tmp_path, byte_pairs):
    def key(**data):
        return dataset_key("0" * 64, resolve_auto(Settings(data=data)))

    content = (tmp_path / "tokenizer.json").read_text("utf-8")
    (tmp_path / "same").write_text(content, "utf-8")
    (tmp_path / "other").write_text(content + " ", "utf-8")
    same, other = (key(tokenizer_file=str(tmp_path / name)) for name in ("same", "other"))
    assert key(tokenizer_file=byte_pairs[1]) == same != other
    assert key() is None


@pytest.mark.parametrize("tokenizer", ["bytes", "seen-bytes", "characters"])
def test_a_large_corpus_is_never_held_in_memory(tmp_path, tokenizer):
    (tmp_path / "large").write_bytes(b"some words\r\n" * 2**22)
    corpus, settings = read_corpus(str(tmp_path / "large"), tmp_path), Settings(data={"tokenizer": tokenizer})
    tracemalloc.start()
    dataset = prepare_dataset(corpus, settings, tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < corpus.size / 3 < len(dataset.tokens)
    assert not dataset.tokens.flags.writeable


def test_a_damaged_dataset_file_is_refused(tmp_path):
    corpus, settings = read_corpus("builtin:code", tmp_path), Settings(data={"tokenizer": "characters"})
    write_dataset(corpus, settings, file := tmp_path / "dataset")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        open_dataset(corpus, settings, file)


def test_each_file_of_a_folder_is_decoded_on_its_own(prepare, tmp_path):
    (folder := tmp_path / "books").mkdir()
    for name, encoding in {"a": "utf-8-sig", "b": "utf-8", "c": "utf-8-sig", "d": "utf-8"}.items():
        (folder / name).write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    settings = resolve_auto(Settings(data={"tokenizer": "characters"}))
    dataset = prepare_dataset(read_corpus(str(folder), tmp_path), settings, tmp_path)
    assert dataset.tokenizer.decode(dataset.tokens.tolist()) == "\n".join([TEXT] * 4)

    (folder / "e").write_bytes(b"caf\xe9 au lait")
    with pytest.raises(InputError, match="books: e is not utf-8 text at byte offset 3"):
        prepare_dataset(read_corpus(str(folder), tmp_path), settings, tmp_path)


def test_text_without_tokens_is_reported_and_much_of_it_refused(prepare, caplog):
    prepare((TEXT + "acgt" * 30).encode(), tokenizer="wordpiece")
    assert "no token for 1.71% of it" in caplog.text and "acgt" in caplog.text
    with pytest.raises(InputError, match=r"no token for 99.2% of it"):
        prepare(("acgt" * 30 + "\n").encode() * 20, tokenizer="wordpiece")


def test_characters_that_a_tokenizer_leaves_out_are_noticed(prepare, tmp_path, caplog):
    library = Tokenizer(BPE({"a": 0, "b": 1}, []))
    library.save(file := str(tmp_path / "ab.json"))
    dataset = prepare(b"ab" * 49 + "é".encode(), tokenizer_file=file)
    assert "no token for 2% of it ('é')" in caplog.text
    with pytest.raises(InputError, match="'é' is not in the model's vocabulary"):
        dataset.tokenizer.encode("abé")


@pytest.mark.parametrize("stripes", [1, 4])
def test_bpe_is_fitted_to_the_training_split_alone_and_loses_nothing(prepare, stripes):
    data = {"tokenizer": "bpe", "split": "interleaved", "stripes": stripes, "training_share": 0.5, "encoding": "utf-8"}
    training = "the cat\0 " * 100
    datasets = {it: prepare(((training + it) * stripes).encode(), **data) for it in ("zq " * 300, "天下\n\0 " * 100)}
    assert len({it.tokenizer.to_json() for it in datasets.values()}) == 1
    for held_out, it in datasets.items():
        assert it.tokenizer.decode(it.tokens.tolist()) == training * stripes + held_out * stripes
        assert len(it.training) < 400 * stripes
        assert (it.stretch_tokens, it.stretch_bytes) == (len(it.validation), 900 * stripes)
