import hashlib
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tinygpt.data.fitting import fit, load_tokenizer_file
from tinygpt.data.tokenizing import subwords
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer, CharacterTokenizer, tokenizer_from_json
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError

TEXT = "Once upon a time, Lily's café opened. The cats came; they liked it!\n"


def fitted(kind, text=TEXT, **more):
    source = np.frombuffer(text.encode(), np.uint8)
    return fit(source, [(0, len(source))], DataSettings(tokenizer=kind, **more))


@pytest.fixture(scope="module", params=["bytes", "seen-bytes", "characters", "wordpiece"])
def tokenizer(request):
    return tokenizer_from_json(fitted(request.param, vocabulary=60).to_json())


def test_text_survives_encoding_and_saving(tokenizer):
    assert tokenizer.decode(tokenizer.encode(TEXT)) == (TEXT.strip() if tokenizer.kind == "wordpiece" else TEXT)


@given(ids=st.lists(st.integers(-5, 300)))
def test_any_ids_decode_to_valid_text(tokenizer, ids):
    text = tokenizer.decode(ids)
    if tokenizer.kind == "bytes":
        assert text == bytes(i if 0 <= i < 256 else 0xFF for i in ids).decode(errors="replace")
    elif tokenizer.kind == "wordpiece":
        assert text.isprintable() and "##" not in text
    else:
        assert set(text) <= {*TEXT, "\ufffd"} and bool(text) == bool(ids)


@pytest.mark.parametrize("kind", ["seen-bytes", "characters", "wordpiece"])
def test_an_unknown_character_is_named(kind):
    with pytest.raises(InputError, match="'Z' is not in"):
        fitted(kind).encode("the caZe")


def test_each_kind_numbers_its_tokens_in_its_own_order():
    assert fitted("bytes", "cab").encode("abc") == [97, 98, 99]
    assert fitted("seen-bytes", "cabbac").encode("abc") == [1, 2, 0]
    assert fitted("characters", "é😀a").encode("aé😀") == [0, 1, 2]
    pieces = fitted("wordpiece", vocabulary=60)
    assert [pieces.library.id_to_token(i) for i in range(3)] == ["[UNK]", "[SEP]", "[PAD]"]
    assert pieces.vocabulary == 60


def test_wordpiece_is_fitted_the_same_way_every_time():
    text = " ".join(a + b + c for a in "abcdefg" for b in "abcdefg" for c in "abcdefg")  # every merge is a tie
    assert len({fitted("wordpiece", text, vocabulary=60).to_json() for _ in range(5)}) == 1


def test_wordpiece_says_when_the_alphabet_alone_is_too_large():
    with pytest.raises(InputError, match=r"data.vocabulary is 10"):
        fitted("wordpiece", vocabulary=10)


JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner), max_leaves=5)


@given(st.sampled_from(["bytes", "seen-bytes", "characters", "bpe", "wordpiece", "file", "other"]), JSON, JSON)
def test_any_description_gives_a_tokenizer_or_an_input_error(kind, definition, version):
    try:
        tokenizer = tokenizer_from_json(json.dumps({"version": version, "kind": kind, "definition": definition}))
    except InputError:
        return
    assert tokenizer.vocabulary > 0
    assert tokenizer.decode([0])


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_fitting_is_refused_where_memory_would_run_out_and_a_sample_fits(monkeypatch, kind):
    chance = np.random.default_rng(0)
    unspaced = "。".join("".join(map(chr, row)) for row in chance.integers(0x4E00, 0x4E40, (8000, 10)))
    monkeypatch.setattr(subwords, "available_memory", lambda: 12 * 2**20)
    with pytest.raises(InputError, match=r"more than the 12 MiB.*data.fit_bytes=100000"):
        fitted(kind, unspaced + "z", vocabulary=300)
    sampled = fitted(kind, unspaced + "z", vocabulary=300, fit_bytes=100_000)
    assert (sampled.vocabulary, sampled.decode(sampled.encode("z"))) == (300, "z")
    assert len(fitted(kind, TEXT * 4000, vocabulary=300).encode(TEXT)) < len(TEXT) / 2  # As large, but words repeat.


def test_finding_wordpieces_characters_in_parts_changes_no_token(monkeypatch):
    text = TEXT * 4000 + "Quite new ZZ"
    whole = fitted("wordpiece", text, vocabulary=80).to_json()
    monkeypatch.setattr(subwords, "_ALPHABET_BYTES", 1)
    assert fitted("wordpiece", text, vocabulary=80).to_json() == whole


@pytest.fixture(scope="module")
def bpe():
    return tokenizer_from_json(fitted("bpe", TEXT + "天下 <unk> <|endoftext|>\r\n\0\0", vocabulary=300).to_json())


@given(text=st.text() | st.text(" \t\r\n\0\x85\xa0\ufeff\ufffd'a1é天\u0301😀", max_size=200))
@example(text="<unk> <|endoftext|>" + " " * 70 + "a" * 70 + "\r\n" * 40)
def test_bpe_gives_back_any_text(bpe, text):
    assert (bpe.kind, bpe.vocabulary) == ("bpe", 300)
    assert bpe.decode(bpe.encode(text)) == text


@pytest.mark.parametrize("in_threads", ["true", "false"])
def test_bpe_is_fitted_the_same_way_every_time_and_in_every_release(monkeypatch, in_threads):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", in_threads)
    text = " ".join(a + b + c for a in "abcdefg" for b in "abcdefg" for c in "abcdefg") * 30  # every merge is a tie
    [saved] = {fitted("bpe", text + TEXT, vocabulary=400).to_json() for _ in range(3)}
    ids = tokenizer_from_json(saved).encode(text + TEXT)
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:8] == "6094aeb2"


def test_bpe_takes_a_sample_from_all_over_a_long_text_and_cuts_long_words(monkeypatch):
    monkeypatch.setattr(subwords, "_BPE_SAMPLE_BYTES", 2**15)
    text = "".join(letter * 2**14 for letter in "abcde")
    assert [len(fitted("bpe", text).encode(letter * 64)) for letter in "ace"] == [2, 64, 2]
    assert len(fitted("bpe", text, fit_bytes=2**20).encode("c" * 64)) == 2


def test_bpe_needs_room_for_the_bytes_and_says_when_it_runs_out_of_merges(caplog):
    with pytest.raises(ValueError, match="at least 256 for bpe"):
        fitted("bpe", vocabulary=255)
    assert fitted("bpe", vocabulary=256).vocabulary == 256 and not caplog.text
    assert fitted("bpe", "abc").vocabulary == 258 and "258" in caplog.text


def byte_pair_file(folder, **options):
    library = Tokenizer(BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], **options))
    library.save(str(folder / "tokenizer.json"))


def test_a_models_folder_stands_for_its_tokenizer_file_and_dropout_is_off(tmp_path):
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_tokenizer_file(DataSettings(tokenizer_file=str(tmp_path)))
    byte_pair_file(tmp_path, dropout=0.5)
    tokenizer = load_tokenizer_file(DataSettings(tokenizer_file=str(tmp_path)))
    assert tokenizer.encode("ab" * 50) == tokenizer_from_json(tokenizer.to_json()).encode("ab" * 50) == [2] * 50


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\xff", "SentencePiece model"),
        (b"IQ== 0\nIg== 1\n", "tiktoken file"),
        (b"#version: 0.2\nt h\n", "merges.txt"),
        (b'{"!": 0, "a": 1}', "vocab.json"),
        (b"[PAD]\n[unused0]\n", "vocab.txt"),
        (b'{\n "model_max_length": 1024}', "configuration file"),
        (b"\x80\x04\x95", "pickle"),
    ],
)
def test_other_kinds_of_tokenizer_file_are_named(tmp_path, content, kind):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=f"{kind}.*not a tokenizer.json"):
        load_tokenizer_file(DataSettings(tokenizer_file=str(tmp_path / "file")))


def test_every_unknown_character_of_a_prompt_is_listed(tmp_path):
    byte_pair_file(tmp_path)
    from_file = load_tokenizer_file(DataSettings(tokenizer_file=str(tmp_path)))
    for tokenizer in (ByteTokenizer(b"ab"), CharacterTokenizer("ab"), from_file):
        with pytest.raises(InputError, match="'x', 'é', '天' are not in the model's vocabulary"):
            tokenizer.encode("axébx天")
