"""`tinygpt evaluate`, and the scores that it keeps."""

import json
import logging
from unittest import mock

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import tinygpt as package
from tests.rigs.stores import harm, sweep_here, table
from tinygpt.cli.main import app
from tinygpt.execution.scorer import score_checkpoint
from tinygpt.store.store import Store
from tinygpt.store.upkeep.pruning import prune
from tinygpt.store.upkeep.verification import verify
from tinygpt.system.errors import InputError

LINES = ["so foul and fair a day", "I have not seen"] * 10
IDEA = """
from torch import nn

def net(vocabulary, context):
    print("the code runs")
    return nn.Embedding(vocabulary, vocabulary)
"""


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Run the command in this process. Returns its rows or its text, and how many runs it scored."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.txt").write_text("\n".join(LINES))

    def run(source, *options, store="tinygpt-store", corpus="test.txt", as_json=True, scorer=score_checkpoint):
        arguments = ["evaluate", source, "--corpus", corpus, "--store", store, "--workers", "1", *options]
        with mock.patch("tinygpt.execution.scorer.score_checkpoint", side_effect=scorer) as scored:
            done = CliRunner().invoke(app, [*arguments, *["--json"] * as_json], catch_exceptions=False)
        return json.loads(done.stdout) if as_json and not done.exit_code else done.stdout, scored.call_count

    return run


def test_a_run_is_scored_once_whichever_sweep_name_or_format_asks(evaluate, store, tmp_path):
    sweep_here(store, "0-1", "first")
    sweep_here(store, "0-2", "second")
    rows, scored = evaluate("first", store=store)
    assert scored == 2 and [it["corpus"] for it in rows] == ["test"] * 2 and rows[0]["loss"] != rows[1]["loss"]
    assert evaluate(rows[0]["run_id"][:8], store=store) == (rows[:1], 0)

    pl.DataFrame({"id": list("ab") * 10, "body": LINES}).write_csv(tmp_path / "test.csv", line_terminator="\r\n")
    again, scored = evaluate("second", "--set", "data.column=body", store=store, corpus="test.csv")
    assert (again[:2], scored) == (rows, 1)
    assert evaluate("first", store=store, corpus="builtin:code")[1] == 2

    results = package.results(store)
    assert results.evaluations().collect().height == table(store, "evaluations").height == 5
    assert results.evaluations("second").filter(corpus="test").collect()["loss"].sort().to_list() == sorted(
        it["loss"] for it in again
    )
    assert not verify(Store(store), repair=False).faults


def test_a_sweep_ends_with_its_comparison_on_that_text(evaluate):
    sweep_here("tinygpt-store", "0-2", **{"grid.training.steps": [1, 300], "training.steps": None})
    rows, scored = evaluate("sweep", "--where", "training.steps=300")
    assert scored == 3
    shown, scored = evaluate("sweep", "--metric", "loss", as_json=False)
    assert evaluate("sweep:best")[0][0] in rows
    assert scored == 3 and "better" in shown and f"{sum(it['loss'] for it in rows) / 3:.4f}" in shown


def test_tuning_runs_are_not_scored(evaluate):
    search = {"tune.trials": 2, "tune.space.optimizer.learning_rate": [0.01, 0.02]}
    sweep_here("tinygpt-store", "0-1", **search)
    runs = table("tinygpt-store")
    judged = runs.filter(pl.col("seed") < 2).sort("seed")["run_id"].to_list()
    assert runs.height == 4 and [it["run_id"] for it in evaluate("sweep")[0]] == judged


def test_mistakes_are_reported_before_any_run_is_scored(evaluate):
    sweep_here("tinygpt-store")
    run_id = table("tinygpt-store")["run_id"][0]
    for arguments, message in [
        (["swep"], "Did you mean 'sweep'"),
        (["sweep", "--corpus", "absent.txt"], "absent.txt"),
        (["sweep", "--baseline", "widht=3"], "widht"),
        (["sweep", "--metric", "seconds"], "must be loss, bits_per_byte, accuracy or exact_match"),
        (["sweep", "--set", "context=8"], "has its own context"),
        ([run_id, "--where", "seed=0"], "--where is for a sweep"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(*arguments, scorer=AssertionError)


def test_an_interruption_keeps_what_was_scored(evaluate):
    sweep_here("tinygpt-store", "0-2")
    answers = iter([score_checkpoint, score_checkpoint, mock.Mock(side_effect=KeyboardInterrupt)])
    evaluate("sweep", scorer=lambda *arguments: next(answers)(*arguments))
    assert evaluate("sweep")[1] == 1


def test_a_model_that_lacks_much_of_the_text_is_named_and_not_compared(evaluate, tmp_path, caplog):
    (tmp_path / "other.txt").write_text("a fair 三国 day\n" * 10)
    sweep_here("tinygpt-store", "0-1", **{"grid.data.tokenizer": ["bytes", "characters"]})
    for _ in ("scored", "stored"):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            rows, _ = evaluate("sweep", corpus="other.txt")
        assert [it["unknown_characters"] for it in rows] == [0, 0, 20, 20]
        assert "2 of 4 models lack 20 of the characters in other, 33.3% of its bytes: '三' × 10" in caplog.text
    shown, _ = evaluate("sweep", corpus="other.txt", as_json=False)
    means = [f"{sum(it['bits_per_byte'] for it in its) / 2:.4f}" for its in (rows[:2], rows[2:])]
    assert means[0] in shown and means[1] not in shown


def test_a_model_of_text_is_scored_on_ids_only_with_a_warning(evaluate, tmp_path, caplog):
    np.save(tmp_path / "ids.npy", np.arange(50, dtype=np.uint16))
    sweep_here("tinygpt-store", "0")
    for source in ("sweep", table("tinygpt-store")["checkpoint"][0]):
        caplog.clear()
        evaluate(source, corpus="ids.npy")
        assert "holds token ids, but the model was trained on text (tokenizer bytes)" in caplog.text


def test_pruning_takes_the_scores_of_the_runs_that_go(evaluate):
    first, second = sweep_here("tinygpt-store", "0-2", "first"), sweep_here("tinygpt-store", "2", "second")
    rows, _ = evaluate("first")
    store = Store("tinygpt-store")
    prune(store, [first.sweep_id])
    assert table(store.url, "evaluations")["run_id"].to_list() == [rows[2]["run_id"]]
    assert evaluate("second") == (rows[2:], 0) and not verify(store, repair=False).faults
    prune(store, [second.sweep_id])
    assert not store.files.list_under(["tables"])


@pytest.mark.parametrize(("part", "lost"), [("tables/evaluations", 2), ("/checkpoint-", 1)])
def test_verify_drops_doubtful_scores_and_they_are_computed_again(evaluate, part, lost):
    sweep_here("tinygpt-store")
    rows, _ = evaluate("sweep")
    store = Store("tinygpt-store")
    harm(store.url, part, "alter")
    assert any(fault.file.startswith("tables/evaluations") for fault in verify(store, repair=True).faults)
    assert not verify(store, repair=False).faults
    assert package.results(store.url).evaluations().collect().height == 2 - lost
    sweep_here("tinygpt-store")
    assert evaluate("sweep") == (rows, lost)


@pytest.mark.slow
def test_stored_code_runs_only_when_it_is_trusted(evaluate, tinygpt, tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    sweep_here("tinygpt-store", "0-1", **{"model.kind": f"{tmp_path}/idea.py:net"})
    (tmp_path / "idea.py").unlink()
    with pytest.raises(InputError, match="--trust-code"):
        evaluate("sweep", scorer=AssertionError)
    done = tinygpt("evaluate", "sweep", "--corpus", "test.txt", "--workers", 2, "--json", "--trust-code")
    rows = json.loads(done.stdout)  # What the code prints must not get in here.
    assert len(rows) == 2 and evaluate("sweep") == (rows, 0)


@pytest.mark.slow
def test_several_processes_give_the_scores_of_the_checkpoints_files(evaluate, tinygpt):
    sweep_here("tinygpt-store", "0-4")
    done = tinygpt("evaluate", "sweep", "--corpus", "test.txt", "--workers", 2, "--json")
    files = dict(table("tinygpt-store").select("run_id", "checkpoint").rows())
    rows = json.loads(done.stdout)
    assert len(rows) == 5 and "Scoring 5 runs on test" in done.stderr
    for row in rows:
        [alone], _ = evaluate(files[row["run_id"]])
        assert alone | {"run_id": row["run_id"]} == row
    assert f"{row['loss']:.4f}" in tinygpt("evaluate", files[row["run_id"]], "--corpus", "test.txt").stdout


def test_ids_that_training_never_saw_are_counted_and_the_split_is_named(evaluate, tmp_path, caplog):
    (tmp_path / "ids").mkdir()
    for split, ids in {"train": np.arange(900) % 20, "val": np.arange(90) % 20, "test": [*range(20), 130] * 5}.items():
        np.array(ids, "<u2").tofile(tmp_path / "ids" / f"{split}.bin")
    sweep_here("tinygpt-store", "0", corpora=str(tmp_path / "ids"))
    [row], _ = evaluate("sweep", corpus="ids")
    assert (row["tokens"], row["unknown_characters"]) == (99, 5) and "lacks 5 of the ids in ids, 4.76%" in caplog.text
    assert "on ids (test split)" in evaluate("sweep", corpus="ids", as_json=False)[0]


def test_scoring_the_training_text_gets_a_warning(evaluate, tmp_path, caplog):
    lines = [f"{number} squared is {number**2}" for number in range(1000)]
    (tmp_path / "all.txt").write_text("\r\n".join(lines))
    (tmp_path / "start.txt").write_text("\n".join(lines[:300]))
    (tmp_path / "end.txt").write_text("\n".join(lines[-50:]))
    sweep_here("tinygpt-store", "0", corpora=str(tmp_path / "all.txt"))
    evaluate("sweep", corpus="end.txt")
    assert "memorizing" not in caplog.text
    evaluate("sweep", corpus="start.txt")
    assert "about 100% of start also occurs in the training text of all" in caplog.text
