"""Validation texts and mixtures, in one run and in sweeps."""

import hashlib
import json
import shlex

import polars as pl
import pytest

import tinygpt
from tests.rigs.stores import harm, sweep_here, table
from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.datasets import prepare_dataset
from tinygpt.data.reading.builtin import NAMED
from tinygpt.settings.run import Settings
from tinygpt.store.plans import read_plan
from tinygpt.store.store import Store
from tinygpt.store.upkeep.pruning import prune
from tinygpt.store.upkeep.verification import verify
from tinygpt.system.errors import InputError

PROSE, CODE = NAMED["builtin:prose"]().decode()[:9000], NAMED["builtin:code"]().decode()[:6000]
HELD_OUT = "A held-out text, with a 天 that no corpus has.\n" * 9
BLEND = {"name": "blend", "mix": [{"path": "prose.txt", "weight": [0, 0.5]}, {"path": "code.txt"}]}


@pytest.fixture
def folder(write, monkeypatch):
    folder = write({"prose.txt": PROSE, "code.txt": CODE, "held.txt": "\ufeff" + HELD_OUT.replace("\n", "\r\n")})
    pl.DataFrame({"story": [PROSE], "title": ["t"]}).write_parquet(folder / "prose.parquet")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("tokenizer", ["bytes", "seen-bytes", "characters", "bpe", "wordpiece"])
def test_the_corpus_trains_whole_and_its_tokenizer_covers_the_validation_text(folder, load, tokenizer, caplog):
    corpus = load("prose.txt", validation="held.txt")
    settings = Settings(data={"tokenizer": tokenizer, "vocabulary": 270, "validation_sha256": corpus.validation.sha256})
    dataset = prepare_dataset(corpus, settings, folder)
    training, validation = (dataset.tokenizer.decode(it.tolist()) for it in (dataset.training, dataset.validation))
    assert validation.count("天") == 9 and not caplog.text
    if tokenizer != "wordpiece":
        assert (training, validation, dataset.stretch_bytes) == (PROSE, HELD_OUT, len(HELD_OUT.encode()))


def test_a_runs_id_comes_from_its_two_texts_alone(folder):
    def run_id(corpus, validation, **data):
        overrides = {f"data.{key}": value for key, value in data.items()}
        tinygpt.train(corpus, "m.json", steps=1, validation=validation, overrides=overrides)
        return read_checkpoint(folder / "m.json", "m").run_id

    (folder / "clean.txt").write_text(HELD_OUT, "utf-8")
    (folder / "wide.txt").write_text(HELD_OUT, "utf-8-sig", newline="\r")
    first = run_id("prose.txt", "held.txt")
    assert run_id("prose.parquet", "clean.txt", column="story", training_share=0.5, encoding="cp1252") != first
    assert run_id("prose.parquet", "wide.txt", column="story", training_share=0.5, encoding="utf-8") == first
    assert len({first, run_id("prose.txt", "code.txt"), run_id("prose.txt", None)}) == 3


def test_the_validation_text_is_not_overwritten_nor_silently_dropped_by_a_child(folder):
    with pytest.raises(InputError, match="is the validation text"):
        tinygpt.train("prose.txt", "held.txt", steps=1, validation="held.txt")
    tinygpt.train("prose.txt", "m.json", steps=1, validation="held.txt")
    with pytest.raises(InputError, match="trained on all of this corpus"):
        tinygpt.train("prose.txt", "child.json", steps=1, start_from="m.json")
    with pytest.raises(InputError, match="trained on all of this corpus"):
        sweep_here(folder / "store", corpora="prose.txt", start_from="m.json")
    tinygpt.train("prose.txt", "child.json", steps=1, start_from="m.json", validation="held.txt")


def test_a_child_does_not_validate_on_what_its_parent_trained_on(folder):
    tinygpt.train("prose.txt", "m.json", steps=1)
    for key, value in (("data.training_share", 0.5), ("data.split", "interleaved")):
        with pytest.raises(InputError, match=f"Keep its split, with --set {key}="):
            tinygpt.train("prose.txt", "child.json", start_from="m.json", overrides={key: value})
    tinygpt.train("prose.txt", "child.json", steps=1, start_from="m.json", overrides={"data.training_share": 0.95})


def test_a_sweep_stores_its_validation_text_and_keeps_it_while_it_is_needed(folder):
    store, key = folder / "store", f"corpora/{hashlib.sha256(HELD_OUT.encode()).hexdigest()}"
    corpora = [{"path": "prose.parquet", "column": "story"}, BLEND]
    first = sweep_here(store, "0", "first", corpora=corpora, validation="held.txt")
    assert sorted(table(store)["corpus"]) == ["blend-0-1", "blend-0.5-0.5", "prose"]
    own = [{"path": "prose.txt", "validation": "held.txt"}, {"path": "code.txt", "validation": "held.txt"}]
    second = sweep_here(store, "0", "second", corpora=own)
    assert second.reused == 2

    prune(Store(store), [first.sweep_id])
    assert (store / key).read_text("utf-8") == HELD_OUT and not verify(Store(store), repair=False).faults
    harm(store, key, "delete")
    assert [fault.file for fault in verify(Store(store), repair=False).faults] == [key]
    sweep_here(store, "0", "second", corpora=own)
    prune(Store(store), [second.sweep_id])
    assert not list(store.glob("corpora/*"))


def test_what_is_read_cannot_be_an_axis(folder):
    with pytest.raises(InputError, match=r"data\.validation cannot vary"):
        sweep_here(folder / "store", corpora="prose.txt", **{"grid.data.validation": ["held.txt", "code.txt"]})


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_mixture_gives_the_same_bits_in_another_store(folder, engine):
    def weights(store):
        sweep_here(store, "0", corpora=[{"mix": ["prose.txt", "code.txt"]}], engine=engine)
        return table(store).select("run_id", "corpus", pl.col("extra").str.json_path_match("$.weights_sha256")).rows()

    assert weights(folder / "one") == weights(folder / "two")


def test_a_plans_command_repeats_its_mixtures_from_any_folder(folder, tinygpt):
    sweep_id = sweep_here(folder / "store", "0", corpora=[BLEND], validation="held.txt").sweep_id
    _, *arguments = shlex.split(read_plan(Store(folder / "store"), sweep_id).command)
    done = tinygpt(
        *arguments, "--store", "store", "--dry-run", "--json", env={"TINYGPT_FOLDER": "/", "PREFECT_API_URL": ""}
    )
    assert json.loads(done.stdout)["sweep_id"] == sweep_id
    assert "corpus blend-0.5-0.5: mixture, 0.5 of prose (× 1), 0.5 of code (× 1.5)" in done.stderr


def test_train_says_what_it_read_and_that_a_second_corpus_replaces_the_first(folder, tinygpt):
    corpora = ["--corpus", "code.txt", "--corpus", "prose.txt"]
    lines = tinygpt("train", *corpora, "--validation", "held.txt", "--steps", 1, "--output", "m.json").stderr
    assert "only the last, prose.txt, is used" in lines and "corpus prose: text, 9,0" in lines
    assert "validation text held: text, 432 bytes, begins 'A held-out text" in lines
