"""Comparisons of real sweeps: tuned, on one validation text, and from trained weights."""

import json

import polars as pl
import pytest

import tinygpt
from tests.rigs.stores import plan_of, sweep_here, table
from tinygpt.analysis.verdicts.byte_pairs import byte_pair_bits
from tinygpt.analysis.verdicts.stored_sweeps import best_run_id, select_and_compare
from tinygpt.cli.compare import compare as compare_command
from tinygpt.cli.report import report as report_command
from tinygpt.reports.recipe_files import write_recipes
from tinygpt.settings.identity import is_tuning_seed
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError

TUNED = """
[arms.short]
context = 4
[arms.long]
context = 8
[tune]
trials = 3
space."optimizer.learning_rate" = { low = 1e-3, high = 0.1, log = true }
"""


def judged_runs(store, sweep):
    return {name for name, seed in tinygpt.results(store).members(sweep).collect()["run_id", "seed"].rows() if seed < 9}


def test_a_winner_saved_as_a_recipe_gives_its_runs_again(tmp_path, capsys):
    store, winners = tmp_path / "store", tmp_path / "winners"
    (tmp_path / "tuned.toml").write_text(TUNED)
    sweep_here(store, "0-1", "tuned", files=[str(tmp_path / "tuned.toml")])
    compare_command(["tuned"], store=str(store), save_recipes=winners, as_json=True)
    rows = json.loads(capsys.readouterr().out)
    trials = tinygpt.results(store).trials("tuned").collect()
    assert trials.height == 6 and all(map(is_tuning_seed, trials["seed"]))
    chosen = [(json.loads(values), score) for values, score in trials.filter("chosen")["values", "score"].rows()]
    assert [(row["tuned"], row["tuning_score"]) for row in rows] == chosen
    assert [(row["group"], row["completed"]) for row in rows] == [("arm=short", 2), ("arm=long", 2)]

    frame = tinygpt.results(store).frame("tuned")
    assert frame.select("arm", "optimizer.learning_rate", "context").dtypes == [pl.String, pl.Float64, pl.Int64]
    assert (frame.height, frame["tuning"].sum(), (frame["flops"] > frame["tokens_seen"]).all()) == (10, 6, True)
    means = frame.filter(~pl.col("tuning")).group_by("arm", maintain_order=True).agg(pl.mean("bits_per_byte"))
    assert means["bits_per_byte"].to_list() == pytest.approx([row["mean"] for row in rows])
    assert best_run_id(Store(store), "tuned") == min(rows, key=lambda row: row["mean"])["best_run_id"]

    for arm in ("short", "long"):
        assert sweep_here(store, "0-1", "again", recipe=str(winners / f"{arm}.toml")).trained == 0
    assert judged_runs(store, "again") == judged_runs(store, "tuned")

    (winners / "short.toml").write_text("# my own")
    with pytest.raises(InputError, match="did not write"):
        compare_command(["tuned"], store=str(store), save_recipes=winners)


def test_the_first_arm_is_the_baseline_although_another_needs_no_tuning(tmp_path):
    arms = '[arms.tuned]\ntune.space."optimizer.learning_rate" = [0.01, 0.02]\n[arms.plain]\n[tune]\ntrials = 2'
    (tmp_path / "arms.toml").write_text(f"context = 4\n{arms}")
    sweep_here(tmp_path / "store", "0", files=[str(tmp_path / "arms.toml")])
    table = tinygpt.results(tmp_path / "store").compare()
    assert table.select("group", "baseline").rows() == [("arm=tuned", "arm=tuned"), ("arm=plain", "arm=tuned")]


def test_until_the_best_is_decided_only_contenders_get_more_seeds(tmp_path):
    rates = {"grid.optimizer.learning_rate": [1e-6, 0.03, 0.031], "training.steps": 30, "context": 4}
    sweep_here(tmp_path, "0-5", baseline="best", until_decided=True, max_seeds=8, margin=0, **rates)
    table = tinygpt.results(tmp_path).compare()
    assert table.select("completed", "contender").rows() == [(6, False), (8, True), (8, True)]


def test_a_frame_has_unfinished_runs_and_settings_of_mixed_types(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep_here(tmp_path, "0", stop_after=1, context=4, **{"grid.evaluation.every": [2, "epoch"]})
    frame = tinygpt.results(tmp_path).frame()
    assert frame.select("evaluation.every", pl.col("flops").is_null()).rows() == [("2", False), ("epoch", True)]


def test_corpora_on_one_validation_text(tmp_path):
    texts = {"ab": "ab " * 300, "xy": "xy " * 300, "held": "ab ab ba " * 30}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    options = {"corpora": [str(tmp_path / "xy.txt"), str(tmp_path / "ab.txt")], "context": 4, "baseline": "corpus=ab"}
    with pytest.raises(InputError, match="cannot be a baseline"):
        sweep_here(tmp_path / "store", **options)
    options |= {"validation": str(tmp_path / "held.txt"), "until_decided": True, "max_seeds": 8}
    sweep_here(tmp_path / "store", "0-1", **options, **{"training.steps": 40, "optimizer.learning_rate": 0.03})
    _, found = select_and_compare(Store(tmp_path / "store"), None)
    assert found.table.select("group", "validation", "baseline", "verdict").rows() == [
        ("corpus=xy", "held", "corpus=ab", "worse"),
        ("corpus=ab", "held", "corpus=ab", None),
    ]
    tables = [byte_pair_bits([texts[name].encode()], [texts["held"].encode()]) for name in ("xy", "ab")]
    assert found.table["byte_pair_bits"].to_list() == tables
    [sentence] = found.byte_pairs.values()
    assert f"counted on ab, scores {tables[1]:.3f} bits" in sentence and "xy" not in sentence

    [_, recipe] = write_recipes(Store(tmp_path / "store"), found, tmp_path / "recipes")
    again = {"corpora": str(tmp_path / "ab.txt"), "recipe": str(recipe), "training.steps": 40}
    assert sweep_here(tmp_path / "store", "0-1", "again", **again).trained == 0


def test_continued_runs_form_one_group_and_other_parents_another(tmp_path):
    for name, steps in [("short", 2), ("long", 3)]:
        sweep_here(tmp_path, "0-1", name, context=4, **{"training.steps": steps})
        sweep_here(tmp_path, None, "more", start_from=name, **{"grid.optimizer.learning_rate": [0.1, 0.2]})
    table = tinygpt.results(tmp_path).compare("more")
    parents = [tinygpt.results(tmp_path).members(name).collect()["run_id"][0] for name in ("short", "long")]
    labels = [f"learning_rate={rate}, parent={parent}" for parent in parents for rate in (0.1, 0.2)]
    assert table.select("group", "completed").rows() == [(label, 2) for label in labels]


@pytest.mark.slow
def test_edited_code_is_told_apart_and_saved_with_its_recipe(tmp_path):
    store, source = tmp_path / "store", tmp_path / "idea.py"
    for width in (4, 6):
        layers = f"nn.Embedding(vocabulary, {width}), nn.Linear({width}, vocabulary)"
        source.write_text(f"from torch import nn\ndef Net(vocabulary, context):\n    return nn.Sequential({layers})\n")
        sweep_here(store, "0", "idea", context=4, **{"model.kind": f"{source}:Net"})
    source.unlink()
    _, found = select_and_compare(Store(store), "idea")
    assert any(note.startswith("The code changed") for note in found.notes)
    report_command(["idea"], tmp_path / "report.html", store=str(store))
    assert "from its best run" not in (tmp_path / "report.html").read_text()
    recipes = write_recipes(Store(store), found, tmp_path / "saved")
    assert [sweep_here(store, "0", "again", recipe=str(path)).reused for path in recipes] == [1, 1]
    assert judged_runs(store, "again") == judged_runs(store, "idea")


def test_a_sweep_is_tuned_judged_and_shared_by_a_metric_to_maximize(tmp_path, tinygpt_here):
    (file := tmp_path / "norms.toml").write_text(f'metric = "gradient_norm"\nmaximize = true\n{TUNED}rungs = [0.5, 1]')
    summary = sweep_here(store := tmp_path / "tinygpt-store", "0-1", "norms", files=[file], **{"training.steps": 4})
    results = tinygpt.results(store)
    last = table(store, "metrics").filter(pl.col("step") == pl.col("step").max().over("run_id"))
    trials = results.trials().collect().join(last, on="run_id")
    assert trials.height == 10 and trials["score"].equals(trials["value"])
    for _, its in trials.group_by("group"):
        first, second = (its.filter(rung=rung).sort("score") for rung in (0, 1))
        assert set(second["trial"]) == set(first["trial"][1:]) and second["chosen"].to_list() == [False, True]
    judged = last.filter(pl.col("run_id").is_in(judged_runs(store, "norms")))
    leader = results.compare().filter(rank=1).row(0, named=True)
    assert leader["mean"] == results.compare()["mean"].max() and leader["best"] in judged["value"]
    assert best_run_id(Store(store), "norms") == leader["best_run_id"]

    # The direction belongs to its metric.
    assert "(lower is better)" in tinygpt_here("compare", "--metric", "seconds").stdout
    assert "(higher is better)" in tinygpt_here("compare", "--metric", "gradient-norm").stdout
    assert results.compare(maximize=False).filter(rank=2)["group"].item() == leader["group"]
    assert "maximize" not in plan_of(file.read_text(), tmp_path, metric="seconds").rule

    tinygpt_here("bundle", "norms", "--output", "shared")
    assert json.loads(tinygpt_here("sweep", "shared/sweep.toml", "--dry-run", "--json").stdout)["reused"] == (
        summary.planned
    )
    assert "maximize = true" in (tmp_path / "shared/sweep.toml").read_text()


def test_a_direction_that_changes_nothing_changes_no_id_and_mistakes_train_nothing(tmp_path):
    for text in ("", 'metric = "seconds"\n', f'metric = "seconds"\n{TUNED}'):
        assert plan_of(text, tmp_path).sweep_id == plan_of(text, tmp_path, maximize=False).sweep_id
    with pytest.raises(InputError, match="maximize needs a metric"):
        plan_of("maximize = true", tmp_path)
    with pytest.raises(InputError, match=r"'accuracy' is not a metric\. Choose from: .*seconds, gradient_norm\.$"):
        plan_of('metric = "accuracy"', tmp_path)


MEASURED = """
from torch import nn
class Net(nn.Embedding):
    def __init__(self, vocabulary, context, level=0):
        super().__init__(vocabulary, vocabulary)
        self.level = level
    def forward(self, tokens):
        metrics = dict.fromkeys(["accuracy", "exact_match"], -self.level if self.training else self.level)
        return {"logits": super().forward(tokens), "metrics": metrics}
"""


def test_a_models_metric_is_checked_before_training_and_judged_on_validation(tmp_path):
    (tmp_path / "idea.py").write_text(MEASURED)
    text = 'recipe = "speedrun-2"\ncontexts = [4]\noptimizer.kind = "adamw"\nmetric = "accuracy"\n'
    text += "".join(f'[arms.at{it}]\nmodel = {{ kind = "idea.py:Net", options.level = {it} }}\n' for it in (1, 2))
    with pytest.raises(InputError, match=r"Did you mean 'accuracy'\? Choose from: .*norm, accuracy, exact_match\.$"):
        plan_of(text, tmp_path, metric="acuracy")
    with pytest.raises(InputError, match="arm=plain returns no accuracy to be tuned by"):
        plan_of(f'{text}[arms.plain]\ntune.space."optimizer.learning_rate" = [0.1, 0.2]', tmp_path)

    (file := tmp_path / "levels.toml").write_text(text)
    sweep_here(store := tmp_path / "store", "0", files=[file])
    for metric in (None, "exact_match"):
        assert tinygpt.results(store).compare(metric=metric)["mean", "rank"].rows() == [(1, 2), (2, 1)]
    assert set(table(store, "metrics").filter(name="accuracy", split="batch")["value"]) == {-1, -2}
