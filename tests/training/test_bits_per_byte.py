"""Every tokenizer scores the same text over the same count of bytes, however the corpus was saved."""

import numpy as np
import pytest

import tinygpt
from tests.rigs.stores import sweep_here
from tinygpt.data.reading.builtin import NAMED
from tinygpt.settings.data import DataSettings
from tinygpt.store.upgrade import bits_correction

BLANK = {"model.head_init": "zero", "model.init_scale": 1e-9, "optimizer.learning_rate": 1e-12}
"""A model that gives every token the same chance."""
DENSE_END = b"long lines " * 1000 + b"a\r\n" * 1000


def test_an_untrained_model_of_bytes_pays_eight_bits_a_byte_however_the_corpus_was_saved(tmp_path):
    def trained(content, **settings):
        (tmp_path / "text.txt").write_bytes(content)
        outcome = tinygpt.train(tmp_path / "text.txt", tmp_path / "model.json", steps=1, overrides=BLANK | settings)
        assert outcome.figures.bits_per_byte == pytest.approx(8, rel=0.005)
        return outcome.extra

    clean = trained(b"abc\n" * 500)
    assert trained(b"\xef\xbb\xbf" + b"abc\r\n" * 500)["weights_sha256"] == clean["weights_sha256"]
    assert clean["scored_text"] == "clean"
    assert "scored_text" not in trained(b"abc\r\n" * 500, **{"data.format": "bytes"})


@pytest.mark.parametrize(
    ("content", "data", "own", "common"),
    [
        (b"abc\n" * 500, {}, (1, False), 1),
        (b"abc\r\n" * 500, {}, (5 / 4, False), 1),
        (b"abc\r\n" * 500, {"split": "interleaved", "stripes": 10}, (5 / 4, True), 1),
        (b"caf\xe9\n" * 500, {"encoding": "cp1252"}, (5 / 6, False), 1),
        (b"a" * 9000 + "bbbbé".encode() + b"c" * 988 + b"\r\n" * 6, {}, (1001 / 995, False), None),
        (DENSE_END, {}, (1400 / 933, True), None),
        (b"a\r\n" * 1000 + b"long lines " * 1000, {}, (None, False), 1),
        (("abc\n" * 500).encode("utf-16"), {}, (None, False), None),
    ],
    ids=["clean", "crlf", "stripes", "cp1252", "a little trained on", "much trained on", "far apart", "utf-16"],
)
def test_a_score_on_bytes_as_they_were_saved_is_rescaled_or_left_out(content, data, own, common):
    raw, data = np.frombuffer(content, np.uint8), DataSettings(**data)
    assert bits_correction(raw, data, is_common=False) == own
    assert bits_correction(raw, data, is_common=True) == (common, False)


def raw_sweep(folder, content):
    (folder / "text.txt").write_bytes(content)
    settings = {"grid.data.tokenizer": ["bytes", "seen-bytes", "characters"], "data.format": "bytes"}
    sweep_here(folder / "store", "0-1", corpora=[str(folder / "text.txt")], **settings)
    return tinygpt.results(folder / "store")


def test_bytes_that_score_their_own_text_are_not_ranked_with_characters(tmp_path):
    assert raw_sweep(tmp_path, DENSE_END).compare()["difference"].is_null().to_list() == [True, False, True]


def test_they_are_rescaled_where_they_meet_characters(tmp_path, caplog):
    results = raw_sweep(tmp_path, b"abc\r\n" * 500)
    stored = results.runs().collect().select("tokenizer", "bits_per_byte").group_by("tokenizer").mean()
    assert "This table has the stored values" in caplog.text
    means = dict(stored.rows())
    expected = [means["bytes"] * 5 / 4, means["seen-bytes"] * 5 / 4, means["characters"]]
    assert sorted(results.compare()["mean"]) == pytest.approx(sorted(expected))
    assert "4 runs counted" in caplog.text


BPE = {"recipe": "speedrun-2", "context": 8, "model.width": 8, "data.tokenizer": "bpe", "data.vocabulary": 280}


def test_bpe_pays_for_each_token_of_the_validation_text_once(tmp_path):
    (tmp_path / "text.txt").write_text("the naïve 天下.\n" * 500, encoding="utf-8")
    path = tmp_path / "model.safetensors"
    blank = BLANK | {"data.vocabulary": 262, "optimizer.muon_learning_rate": 1e-12}
    outcome = tinygpt.train(tmp_path / "text.txt", path, steps=1, overrides=BPE | blank)
    held_out = "the naïve 天下.\n" * 50
    tokens = len(tinygpt.load(path).tokenizer.encode(held_out))
    assert outcome.figures.bits_per_byte == pytest.approx(np.log2(262) * tokens / len(held_out.encode()))
    with pytest.raises(ValueError, match=r"Leave data\.vocabulary unset"):
        tinygpt.train(tmp_path / "text.txt", tmp_path / "more", start_from=path, overrides={"data.vocabulary": 300})


def test_bpe_is_judged_by_its_loss_only_where_the_tokens_are_the_same(tmp_path):
    for name in ("prose", "code"):
        (tmp_path / name).write_bytes(NAMED[f"builtin:{name}"]()[:5000])
    store, texts = tmp_path / "store", [str(tmp_path / name) for name in ("prose", "code")]

    def judged(name, **settings):
        sweep_here(store, "0", name, **{"corpora": texts[:1]} | settings)
        found = tinygpt.results(store).compare(name)
        return found["metric"][0], sorted(found["rank"])

    assert judged("rates", **BPE, **{"grid.optimizer.learning_rate": [0.01, 0.1]}) == ("validation_loss", [1, 2])
    assert judged("sizes", **BPE, **{"grid.data.vocabulary": [260, 280]}) == ("bits_per_byte", [1, 2])
    assert tinygpt.results(store).compare("sizes", metric="validation_loss")["rank"].to_list() == [1, 1]
    sweep_here(store, "0", "parents", corpora=texts, **BPE)
    assert judged("children", start_from="parents") == ("bits_per_byte", [1, 2])
