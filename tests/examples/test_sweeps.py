"""Examples in sweeps, tuning, `try`, `evaluate`, bundles and reports, and the verdicts on their accuracies."""

import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from tests.examples.test_tables import SUMS, jsonl
from tests.examples.test_tasks import PARITY
from tests.rigs.stores import bits, plan_of, stored_plan, sweep_here, try_here
from tinygpt.analysis.verdicts.intervals import Difference
from tinygpt.analysis.verdicts.stored_sweeps import select_and_compare
from tinygpt.reports.html.page import page_contents
from tinygpt.reports.text.comparison import as_terminal
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError

COPY = {"task": "copy", "options": {"tokens": 1, "symbols": 16}}
SMALL = {"recipe": "speedrun-3", "context": 8, "data.examples": 500, "evaluation.windows": 200}


def test_a_task_is_judged_by_accuracy_on_each_of_its_settings(tmp_path, tinygpt_here):
    arms = {"arms.idle.optimizer.kind": "adamw", "arms.idle.optimizer.learning_rate": 1e-9, "arms.trained": {}}
    grid = {"training.steps": 150, "grid.data.options.length": [6, 8]}
    sweep_here(store := tmp_path / "store", "0-3", corpora=[COPY], **SMALL, **arms, **grid)
    selection, comparison = select_and_compare(Store(store), "sweep")
    rows = comparison.table.sort("group")
    assert (comparison.metric, comparison.maximize) == ("accuracy", True)
    assert rows["solved"].to_list() == [0, 0, 4, 4] and rows["verdict"].to_list() == [None, None, "better", "better"]
    assert rows["chance"].to_list() == pytest.approx([1 / 16] * 4, abs=0.07)
    assert re.search(
        r"accuracy on copy-tokens-1-symbols-16 \(length=6,.*solved.*Chance is 0\.", as_terminal(comparison), re.DOTALL
    )

    page = page_contents(selection, comparison)
    [axis] = [it for it in page["axes"] if it["chart"]]
    assert [label for label, _ in axis["legend"]] == ["arm=trained", "arm=idle"]
    for chart in (*axis["chart"], page["metrics"][0]["chart"][0]):
        assert "chance" in json.dumps(chart["layer"]) and chart["datasets"]["rows"][0]["chance"] is not None

    evaluate = ("evaluate", "sweep", "--store", store, "--corpus", "task:copy", "--set", "data.options.tokens=1")
    scores = json.loads(tinygpt_here(*evaluate, "--workers", 1, "--json").stdout)
    accuracies = {it["run_id"]: it["accuracy"] for it in scores}
    for group in (it for it in comparison.groups if it.values["data.options.length"] == 8):
        assert [accuracies[it.run_id] > 0.95 for it in group.runs] == [group.values["arm"] == "trained"] * 4
    assert "leads on copy-tokens-1, after training on" in tinygpt_here(*evaluate).stdout


def test_a_users_task_is_tuned_nightly_and_bundled(tmp_path, tinygpt_here):
    Path("parity.py").write_text(PARITY.format(""))
    entry = {"task": "parity.py:make", "options": {"bits": 6}, "validation": {"options": {"bits": 8}}}
    tune = {"tune.trials": 2, "tune.space.optimizer.learning_rate": [0.01, 0.03]}
    summary = sweep_here(store := tmp_path / "store", "0", corpora=[entry], **SMALL, **tune)
    assert [it.metric for it in stored_plan(store, summary).searches] == ["accuracy"]
    tinygpt_here("bundle", "sweep", "--store", store, "--output", "shared")
    Path("parity.py").unlink()
    sweep_here(again := tmp_path / "again", "0", files=["shared/sweep.toml"], corpora=None, **SMALL)
    assert bits(again) == bits(store)
    assert sweep_here(store, "0", "night", corpora="task:copy", night=date(2026, 1, 1), **SMALL).trained == 1
    tinygpt_here("verify", "--store", store)


def test_a_table_is_compared_only_on_the_same_examples_and_evaluated_whole(tmp_path, tinygpt_here, caplog):
    entry = {"path": jsonl(SUMS), "prompt": ["question", "hint"], "answer": "answer"}
    sweep_here(store := tmp_path / "store", corpora=[entry], contexts=[11, 12, 16], recipe="speedrun-3")
    _, comparison = select_and_compare(Store(store), "sweep")
    texts = [group.scored_on for group in comparison.groups]
    assert comparison.metric == "bits_per_byte" and texts[0] != texts[1] == texts[2]

    reading = ("--set", 'data.prompt=["question", "hint"]', "--set", "data.answer=answer")
    scored = tinygpt_here(
        "evaluate", "sweep", "--store", store, "--corpus", "rows.jsonl", *reading, "--workers", 1, "--json"
    )
    assert max(it["tokens"] for it in json.loads(scored.stdout)) == sum(len(f"{it['answer']}\n") for it in SUMS)
    assert "12 of its 81 examples do not fit" in caplog.text and "also occurs in the training text" in caplog.text
    tinygpt_here("bundle", "sweep", "--store", store, "--output", "shared")
    assert sweep_here(store, files=["shared/sweep.toml"], corpora=None).trained == 0


def test_an_idea_is_kept_by_accuracy_and_cannot_change_the_task(tmp_path):
    (file := tmp_path / "study.toml").write_text('corpora = [{ task = "copy", options = { tokens = 1 } }]')
    settings = SMALL | {"training.steps": 80, "audit.windows": 2}
    idle = {"optimizer.learning_rate": 1e-9, "optimizer.kind": "adamw"}
    assert try_here(file, tmp_path / "store", settings | idle)["metric"] == "accuracy"
    kept = try_here(file, tmp_path / "store", settings)
    assert kept["decision"] == "kept" and 0 < kept["difference_low"] < 0.6 < kept["difference"]
    with pytest.raises(InputError, match="changes what is scored"):
        try_here(file, tmp_path / "store", settings | {"data.options.symbols": 2})


def test_a_tasks_options_make_no_runs_on_a_text(tmp_path):
    text = 'recipe = "speedrun-3"\ncontext = 8\ncorpora = ["builtin:prose", "task:copy"]\ngrid.data.options.tokens = [1, 2]'  # noqa: E501
    plan = plan_of(text, tmp_path)
    assert [it.corpus for it in plan.configurations] == ["prose", "copy", "copy"] and plan.rule is None


@pytest.mark.parametrize("shares", [(0.5, 0.5), (1, 0.8), (0, 0.15), (0.9, 0.9)])
def test_intervals_hold_where_some_seeds_solve_the_task(shares):
    """Looking after every few seeds. Without the allowance for jumps, most of the middle two would miss."""
    random, misses = np.random.default_rng(0), 0
    for _ in range(200):
        sides = [np.where(random.random(24) < it, 0.998, 0.1) + random.uniform(-0.002, 0.002, 24) for it in shares]
        looks = ([dict(enumerate(-side[:seeds])) for side in sides] for seeds in (3, 4, 6, 8, 12, 16, 24))
        intervals = (Difference.between(*it, pairable=True, error_rate=0.05, may_jump=True).interval for it in looks)
        misses += any(not low <= 0.898 * (shares[1] - shares[0]) <= high for low, high in intervals)
    assert misses <= 10


def test_a_parents_options_continue_its_own_task_and_override_no_other(tmp_path, caplog):
    sweep_here(store := tmp_path / "store", "0", corpora="task:copy", **SMALL, **{"data.options.tokens": 2})
    for name, entry, tokens in (("same", "task:copy", 2), ("stored", None, 2), ("other", [COPY], 1)):
        summary = sweep_here(store, "0", name, corpora=entry, start_from="sweep", **SMALL)
        [configuration] = stored_plan(store, summary).configurations
        assert f"tokens={tokens}" in configuration.scored_on.part
    assert "data.options.tokens was for the checkpoint's task" in caplog.text


def test_a_text_model_that_went_on_to_a_task_is_scored_on_it_without_a_warning(tmp_path, tinygpt_here, caplog):
    Path("small.toml").write_text('recipe = "speedrun-3"\ncontext = 8\ntraining.steps = 5')
    tinygpt_here("train", "--config", "small.toml", "--corpus", "builtin:prose", "--output", "a.safetensors")
    tinygpt_here("train", "--from", "a.safetensors", "--corpus", "task:copy", "--output", "b.safetensors")
    [row] = json.loads(tinygpt_here("evaluate", "b.safetensors", "--corpus", "task:copy", "--json").stdout)
    assert row["tokens"] == 1000 and "memorizing" not in caplog.text


def test_the_dark_line_passes_through_the_best_group_of_all_a_tasks_settings(tmp_path):
    grid = {"training.steps": 30, "grid.data.options.symbols": [64, 2], "grid.model.width": [16, 32]}
    sweep_here(store := tmp_path / "store", "0", corpora="task:copy", **SMALL | {"context": 16}, **grid)
    for figure in page_contents(*select_and_compare(Store(store), "sweep"))["axes"]:
        points = figure["chart"][0]["datasets"]["rows"]
        assert max(it["mean"] for it in points if it["line"] == 0) == max(it["mean"] for it in points)


def test_all_against_none_takes_three_seeds_and_all_against_all_stays_open():
    def verdict(mine, theirs, seeds):
        sides = (dict.fromkeys(range(seeds), -it) for it in (mine, theirs))
        return Difference.between(*sides, pairable=True, error_rate=0.05, may_jump=True).verdict(0.01)

    assert [verdict(1, 0.01, 3), verdict(1, 1, 32), verdict(1, 0.9, 32), verdict(1, 0.9, 36)] == [
        "better",
        "undecided",
        "undecided",
        "better",
    ]
