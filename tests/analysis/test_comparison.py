from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tinygpt.analysis.grouping.selection import Scores
from tinygpt.analysis.verdicts.comparison import check_options, compare
from tinygpt.data.reading.corpora import Corpus
from tinygpt.reports.text.comparison import as_markdown, as_terminal
from tinygpt.system.errors import InputError

RATE = "optimizer.learning_rate"


def noisy(mean, seeds=12, std=0.03, seed=0):
    return np.random.default_rng(seed).normal(mean, std, seeds).tolist()


def column(comparison, name):
    return comparison.table[name].to_list()


def notes(comparison):
    return " ".join(comparison.notes)


@pytest.fixture
def grid(sweeps):
    for place, (context, rate) in enumerate([(64, 0.003), (64, 0.001), (4, 0.003), (4, 0.001)]):
        sweeps.add(noisy(2 + place, seed=place), {"context": context, RATE: rate})
    return sweeps.selection()


def test_each_verdict_and_who_needs_more_seeds(sweeps):
    base, near = np.array(noisy(2.7)), np.array(noisy(0, std=0.001, seed=1))
    for rate, losses in enumerate([base, base + near - 0.1, base + near + 0.1, base + near, noisy(2.7, seed=2)]):
        sweeps.add(list(losses), {RATE: rate})
    found = compare(sweeps.selection())
    assert column(found, "verdict") == [None, "better", "worse", "equivalent", "undecided"]
    assert found.undecided == {column(found, "config_id")[place] for place in (0, 4)}
    assert [needed is not None for needed in column(found, "seeds_needed")] == [False] * 4 + [True]
    row = found.table.row(0, named=True)
    assert (row["mean"], row["std"], row["best"]) == pytest.approx((base.mean(), base.std(ddof=1), base.min()))
    assert row["mean_low"] < row["mean"] < row["mean_high"]
    assert sweeps.selection().runs.filter(run_id=row["best_run_id"])["validation_loss"].item() == base.min()


@pytest.mark.parametrize("seeds", [2, 6])
def test_the_same_results_on_every_seed_are_identical_whether_or_not_batches_are_shared(sweeps, seeds):
    for width in (4, 8):
        sweeps.add([*noisy(2, seeds), "diverged"], {"model.width": width})
    found = compare(sweeps.selection())
    row = found.table.select("verdict", "standing", "contender", "difference_high", "seeds_needed", "seed_wins").row(1)
    assert (row, found.undecided, found.headlines) == (("identical", "identical", True, 0, None, 0), set(), ())
    assert "Identical to it on every seed: width=8" in as_terminal(found) and " 0 of " not in as_terminal(found)
    assert column(compare(sweeps.selection(), baseline="width=8"), "standing") == ["leader", "identical"]


def test_a_tie_in_the_metric_alone_or_another_divergence_is_not_identical(sweeps):
    sweeps.add(noisy(2), {RATE: 1}, seconds=1.0).add(noisy(2, seed=1), {RATE: 2}, seconds=1.0)
    sweeps.add(["diverged", *noisy(2)[1:]], {RATE: 3}, seconds=1.0)
    assert column(compare(sweeps.selection(), metric="seconds"), "verdict") == [None, "equivalent", "undecided"]


def test_paired_groups_show_the_seeds_won_and_others_the_share_of_all_pairs(sweeps):
    base = np.array(noisy(2, 6))
    sweeps.add(list(base), {"training.batch_size": 8, RATE: 1})
    sweeps.add(list(base - noisy(0.02, 6, 0.001, 1)), {"training.batch_size": 8, RATE: 2})
    sweeps.add(list(base + 1), {"training.batch_size": 4, RATE: 1})
    found = compare(sweeps.selection())
    assert found.table.select("paired", "seed_wins", "paired_seeds").rows()[1:] == [(True, 6, 6), (False, None, None)]
    text = as_markdown(found)
    assert "| yes | 6 of 6 |" in text and "| no | 0% |" in text and "Paired: " in text and "Unpaired: " in text


def test_a_terminal_shows_the_seeds_won_and_the_pairing_however_long_the_names(sweeps):
    for place, (name, size) in enumerate([("a", 8), ("b", 8), ("c", 4)]):
        sweeps.add(noisy(2 - place, 6), {"arm": name * 40}, fixed={"training.batch_size": size, RATE: place})
    lines = [line.split() for line in as_terminal(compare(sweeps.selection())).splitlines()]
    assert ["b" * 40, "yes", "6", "of", "6"] in [line[:5] for line in lines]
    assert ["c" * 40, "no", "100%"] in [line[:3] for line in lines]


def test_more_comparisons_widen_each_interval(grid):
    one, three = (
        compare(grid, where=where, metric="validation_loss").table.row(1, named=True) for where in (["context=64"], [])
    )
    assert one["difference"] == three["difference"]
    assert three["difference_low"] < one["difference_low"] < one["difference_high"] < three["difference_high"]


def test_only_runs_with_the_same_batches_are_paired(grid):
    assert column(compare(grid), "paired") == [None, True, False, False]


def test_versions_of_code_are_paired_across_sweeps_and_releases(sweeps):
    own = {"training.streams": "separate", "model.kind": "idea.py:Net"}
    sweeps.add(noisy(2), fixed=own | {"model.code": "a" * 64}, sweep="a")
    sweeps.add(noisy(3), fixed=own | {"model.code": "b" * 64, "data.fit_bytes": None, "engine": "torch"}, sweep="b")
    assert column(compare(sweeps.selection()), "paired") == [None, True]


@pytest.mark.parametrize(("first", "paired"), [(2, True), (9, False), (100, False)])
def test_pairing_needs_most_seeds_in_common(sweeps, first, paired):
    found = compare(sweeps.add(noisy(2), {RATE: 1}).add(noisy(3), {RATE: 2}, first=first).selection())
    assert (column(found, "paired")[1], column(found, "verdict")[1]) == (paired, "worse")
    assert ("only the seeds shared" in notes(found)) == paired


@pytest.mark.parametrize(
    ("baseline", "label"),
    [
        ((), "context=64, learning_rate=0.003"),
        ("context=4", "context=4, learning_rate=0.003"),
        ([" Learning-Rate = 1e-3"], "context=64, learning_rate=0.001"),
        ("context=4, learning_rate=0.001", "context=4, learning_rate=0.001"),
        ({"context": 4, RATE: 0.001}, "context=4, learning_rate=0.001"),
    ],
)
def test_the_baseline_takes_the_first_value_of_each_axis_not_named(grid, baseline, label):
    assert set(column(compare(grid, baseline=baseline), "baseline")) == {label}


@pytest.mark.parametrize(
    ("where", "runs"),
    [
        (["context=4"], 24),
        (["context=4", "context=64"], 48),
        (["context!=4", "learning_rate<0.002"], 12),
        (["seed>=10"], 8),
        (["context=4,64,learning_rate<0.002"], 24),
        (["seed=0-2,7", "context=4,64"], 16),
        (["model.width=4", "corpus=prose", "recipe=LeanExe"], 48),
    ],
)
def test_where(grid, where, runs):
    assert sum(column(compare(grid, where=where), "completed")) == runs


def test_by_averages_the_runs_of_a_seed(grid):
    found = compare(grid, by=["context"], metric="validation_loss")
    per_seed = np.mean([noisy(2, seed=0), noisy(3, seed=1)], axis=0)
    row = found.table.row(0, named=True)
    assert (row["group"], row["completed"], row["config_id"]) == ("context=64", 24, None)
    assert (row["mean"], row["std"]) == pytest.approx((per_seed.mean(), per_seed.std(ddof=1)))
    assert "averaged" in notes(found)


def test_by_gives_no_verdict_where_the_sides_pool_different_values(sweeps):
    for context, rate, mean in [(4, 0.01, 3.1), (8, 0.001, 5), (8, 0.01, 3)]:
        sweeps.add(noisy(mean, seed=context), {"context": context, RATE: rate})
    found = compare(sweeps.selection(), by=["context"])
    assert (column(found, "verdict"), column(found, "difference")) == ([None, None], [None, None])
    assert "other values of optimizer.learning_rate" in notes(found)
    assert column(compare(sweeps.selection(), by=["context"], where="learning_rate=0.01"), "verdict")[1] == "better"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["contxt"]}, "Did you mean 'context'"),
        ({"by": ["seed"]}, "no spread"),
        ({"where": ["context"]}, "KEY=VALUE"),
        ({"where": ["context=5"]}, "context is one of: 64, 4"),
        ({"where": ["context<big"]}, "is a number"),
        ({"where": ["context!=four"]}, "is a number"),
        ({"where": ["context=64,lerning_rate=0.001"]}, "is a number"),
        ({"where": ["night>=12/03/2026"]}, "not a night"),
        ({"by": ["context"], "baseline": ["learning_rate=0.001"]}, "what --by pools"),
        ({"baseline": ["context=5"]}, "context is one of: 64, 4"),
        ({"baseline": ["context=4", "context=64"]}, "one baseline"),
        ({"baseline": ["corpus=prose"]}, "cannot be a baseline"),
        ({"metric": "bits_per_bite"}, "Did you mean 'bits_per_byte'"),
        ({"margin": -1}, "0 or more"),
        ({"margin": float("nan")}, "0 or more"),
    ],
)
def test_bad_options(grid, options, message):
    with pytest.raises(InputError, match=message):
        compare(grid, **options)


def test_options_can_be_checked_before_training():
    planned = [{"context": 4}, {"context": 64}]
    check_options(planned, ["context=64"], "bits_per_byte", 0)
    with pytest.raises(InputError, match="3 problems"):
        check_options(planned, ["context=8"], "loss", -1)


@pytest.mark.parametrize(
    ("key", "metric"), [("context", "bits_per_byte"), ("data.tokenizer", "bits_per_byte"), (RATE, "validation_loss")]
)
def test_the_default_metric_is_fair(sweeps, key, metric):
    selection = sweeps.add([2.0], {key: 1}).add([2.0], {key: 2}).selection()
    assert compare(selection).metric == metric
    assert ("is the fair metric" in notes(compare(selection, metric="validation_loss"))) == (key != RATE)


def test_a_tokenizer_without_bits_per_byte_gets_no_verdict(sweeps):
    sweeps.add(noisy(3), {"data.tokenizer": "bytes"}).add(noisy(2), {"data.tokenizer": "wordpiece"}, bits_per_byte=None)
    found = compare(sweeps.selection())
    assert (column(found, "verdict"), found.undecided) == ([None, None], set())
    assert "No bits_per_byte" in notes(found)


def test_unequal_tokens_are_noted(sweeps):
    sweeps.add([2.0], {"context": 4}).add([2.0], {"context": 64}, tokens_seen=16_000)
    assert "from 1,000 (context=4) to 16,000 (context=64)" in notes(compare(sweeps.selection()))


def test_corpora_that_validate_on_themselves_are_never_ranked(sweeps):
    sweeps.add(noisy(2), {"corpus": "a"}, corpus="a").add(noisy(3), {"corpus": "b"}, corpus="b")
    for by in ([], ["corpus"], ["context"]):
        found = compare(sweeps.selection(), by=by)
        assert (column(found, "corpus"), column(found, "difference")) == (["a", "b"], [None, None])
        assert found.undecided == set()


@pytest.mark.parametrize("split", [{"data.split": "interleaved"}, {"data.training_share": 0.8}])
@pytest.mark.parametrize("options", [{}, {"baseline": "best"}, {"metric": "bits_per_byte"}, {"by": RATE}])
def test_groups_that_held_out_different_text_are_never_ranked_together(sweeps, split, options):
    for arm, mean, fixed in [("a", 3, {}), ("b", 2, split)]:
        for rate in (1, 2):
            sweeps.add(noisy(mean + rate / 4), {"arm": arm, RATE: rate}, fixed=fixed)
    found = compare(sweeps.selection(), **options)
    assert (column(found, "rank"), column(found, "verdict")) == ([1, 2] * 2, [None, "worse"] * 2)
    assert column(found, "completed") == [12] * 4 and not found.table.select("corpus", "group").is_duplicated().any()
    assert "prose (last 10%)" in as_terminal(found)


def test_split_settings_that_move_no_text_keep_groups_together(sweeps):
    sweeps.add(noisy(2), {"arm": "a"}).add(noisy(3), {"arm": "b"}, fixed={"data.stripes": 7})
    assert column(compare(sweeps.selection()), "verdict") == [None, "worse"]


@pytest.mark.parametrize(("tokenizer", "verdict"), [("seen-bytes", "better"), ("wordpiece", None)])
def test_a_loss_per_token_does_not_rank_different_tokens(sweeps, tokenizer, verdict):
    sweeps.add(noisy(3), {"data.tokenizer": "bytes"}).add(noisy(2), {"data.tokenizer": tokenizer})
    assert column(compare(sweeps.selection(), metric="validation_loss"), "verdict") == [None, verdict]


def test_by_gives_no_verdict_where_the_sides_pool_in_other_proportions(sweeps):
    for context, rate, seeds in [(4, 1, 12), (4, 2, 12), (8, 1, 12), (8, 2, 1)]:
        sweeps.add(noisy(1 + rate, seeds), {"context": context, RATE: rate})
    assert column(compare(sweeps.selection(), by="context"), "verdict") == [None, None]


def on_one_text(sweeps, text="a" * 64, **fixed):
    fixed |= {"data.validation": "/texts/alice.txt", "data.validation_sha256": text}
    for place, corpus in enumerate("ab"):
        for rate in (1, 2):
            losses = noisy(3 - place + rate / 4, seed=place)
            sweeps.add(losses, {"corpus": corpus, RATE: rate}, corpus=corpus, fixed=fixed, sweep=text[0])
    return sweeps


def test_corpora_that_share_a_validation_text_are_an_axis(sweeps):
    selection = on_one_text(sweeps).selection()
    found = compare(selection)
    assert found.table.select("group", "corpus", "validation", "verdict", "paired").rows() == [
        ("corpus=a, learning_rate=1", "a", "alice", None, None),
        ("corpus=a, learning_rate=2", "a", "alice", "worse", True),
        ("corpus=b, learning_rate=1", "b", "alice", "better", False),
        ("corpus=b, learning_rate=2", "b", "alice", "better", False),
    ]
    assert (found.metric, found.notes) == ("validation_loss", ())
    for baseline in ("corpus=b", "b"):
        assert set(column(compare(selection, baseline=baseline), "baseline")) == {"corpus=b, learning_rate=1"}
    assert column(compare(selection, by="corpus"), "verdict") == [None, "better"]
    assert compare(selection, by="learning_rate").table.select("corpus", "completed").rows() == [("a, b", 24)] * 2


def test_training_losses_on_different_corpora_are_not_ranked(sweeps):
    found = compare(on_one_text(sweeps).selection(), metric="training_loss")
    assert column(found, "baseline") == ["corpus=a, learning_rate=1"] * 2 + ["corpus=b, learning_rate=1"] * 2


def test_a_tokenizer_fitted_to_each_corpus_is_another_tokenizer(sweeps):
    assert compare(on_one_text(sweeps, **{"data.tokenizer": "characters"}).selection()).metric == "bits_per_byte"


def test_an_edited_validation_text_is_another_text(sweeps):
    found = compare(on_one_text(on_one_text(sweeps), "b" * 64).selection())
    assert column(found, "validation") == ["alice"] * 4 + ["alice@bbbbbbbb"] * 4
    assert column(found, "verdict") == [None, "worse", "better", "better"] * 2
    assert not found.table.select("corpus", "group").is_duplicated().any()


def test_a_corpus_is_a_baseline_at_planning_only_with_a_validation_text():
    check_options([{"corpus": name, "data.validation_sha256": "a" * 64} for name in "ab"], "corpus=b")
    with pytest.raises(InputError, match="--validation"):
        check_options([{"corpus": name, "data.validation_sha256": None} for name in "ab"], "corpus=b")


def test_scores_on_another_text_rank_all_corpora(sweeps):
    sweeps.add(noisy(2), {"corpus": "a"}, corpus="a").add(noisy(3), {"corpus": "b"}, corpus="b")
    selection = sweeps.selection()
    frame = selection.runs.select("run_id", "bits_per_byte", loss=9 - pl.col("validation_loss"))
    found = compare(replace(selection, scores=Scores(Corpus("test", Path(), "", 0), frame)))
    assert found.table.select("group", "validation", "verdict").row(1) == ("corpus=b", "test", "better")
    assert column(found, "mean") == pytest.approx([7, 6], abs=0.02)
    left_out = dict.fromkeys(frame["run_id"][12:], "less 50 unknown characters")
    found = compare(replace(selection, scores=Scores(Corpus("test", Path(), "", 0), frame, left_out)))
    assert column(found, "verdict") == [None, None] and "less 50 unknown characters" in as_terminal(found)
    found = compare(replace(selection, scores=Scores(Corpus("test", Path(), "", 0), frame.head(10))))
    assert "No score on this text, and so no verdict: corpus=b" in notes(found) and "--metric" not in notes(found)
    assert "only those that do: corpus=a (2 of 12)" in notes(found)


@pytest.mark.parametrize("blown", [[3e6, 9e8, 5e5, 2e7], [3.0, 3.01, 2.99, 4e9], [2.0, 2.0, 2.0, 1e200]])
def test_a_group_that_blew_up_is_said_to_have_and_is_not_undecided(sweeps, blown):
    for rate, losses in enumerate([noisy(3.1, 4), blown]):
        sweeps.add(losses, {RATE: rate}, validation_loss_before=5.5)
    for baseline in ("learning_rate=0", "learning_rate=1"):
        found = compare(sweeps.selection(), baseline=baseline)
        assert (column(found, "verdict"), column(found, "seeds_needed")) == ([None, None], [None, None])
        assert (column(found, "blown_up"), found.undecided) == ([0, sum(loss > 55 for loss in blown)], set())
        assert found.notes[0].startswith("Runs blew up") and "shared" not in notes(found)
    assert "The baseline (learning_rate=1) blew up" in notes(found)


@pytest.mark.parametrize(("seeds", "groups", "fewest"), [(1, 2, 3), (2, 2, 3), (3, 2, None), (3, 50, 4), (1, 1, None)])
def test_too_few_seeds_are_said_first(sweeps, seeds, groups, fewest):
    for rate in range(groups):
        sweeps.add(noisy(2 + rate, seeds, seed=rate), {RATE: rate})
    first = " ".join(as_terminal(compare(sweeps.selection())).split("\n\n")[0].split())
    assert first.startswith("Too few seeds for any verdict") == bool(fewest)
    assert not fewest or (f"at least {fewest}" in first and "--seeds 0-7" in first)


@pytest.mark.parametrize(("baseline_lost", "verdict"), [(0, "undecided"), (1, "better")])
def test_a_group_that_diverged_more_is_not_better(sweeps, baseline_lost, verdict):
    sweeps.add(noisy(3) + ["diverged"] * baseline_lost, {RATE: 1}).add([*noisy(2, seed=1), "diverged"], {RATE: 2})
    found = compare(sweeps.selection())
    assert (column(found, "verdict")[1], column(found, "diverged")[1], found.undecided) == (verdict, 1, set())
    assert ("not called better" in notes(found)) == (verdict == "undecided")
    reverse = column(compare(sweeps.selection(), baseline=f"{RATE}=2"), "verdict")[0]
    close = column(compare(sweeps.selection(), margin=5), "verdict")[1]
    assert (reverse, close) == (("worse", "equivalent") if baseline_lost else ("undecided", "undecided"))


@pytest.mark.parametrize(
    ("baseline", "group", "verdict", "helped", "note"),
    [
        ([2.0], [3.0], None, True, "One seed gives no spread"),
        ([2.0, 2.1], [3.0, 3.2], "undecided", True, "at least 3 seeds"),
        ([2.0] * 3, [3.0] * 3, "worse", False, ""),
        ([2.0] * 3, ["pending", "failed"], None, True, "2 planned runs"),
        ([2.0] * 3, ["diverged"] * 3, None, False, "3 of 3"),
        (["diverged"] * 3, [2.0] * 3, None, False, "Choose another with --baseline"),
        (["failed"] * 3, [2.0] * 3, None, True, "Choose another with --baseline"),
    ],
)
def test_little_evidence(sweeps, baseline, group, verdict, helped, note):
    found = compare(sweeps.add(baseline, {RATE: 1}).add(group, {RATE: 2}).selection())
    assert column(found, "planned") == [len(baseline), len(group)]
    assert (column(found, "verdict")[1], len(found.undecided)) == (verdict, 2 * helped)
    assert note in notes(found)


def test_no_runs(sweeps):
    found = compare(sweeps.selection(), baseline=["context=4"])
    assert (found.table.height, found.undecided) == (0, set())


def test_a_seed_counts_once_across_sweeps_and_engines(sweeps):
    sweeps.add(["failed", 2.1], sweep="a").add([2.0, 2.1, 2.2], sweep="b")
    sweeps.add([2.0, 2.1, 2.2, 2.3], fixed={"engine": "torch"}, sweep="c").add([2.0], first=2**32, sweep="d")
    found = compare(sweeps.selection())
    assert found.table.select("completed", "planned", "mean").rows() == [(4, 4, pytest.approx(2.15))]
    assert "4 runs that repeated a seed" in notes(found)


def test_engines_are_compared_when_they_are_what_varies(sweeps):
    selection = sweeps.add(noisy(2), {"engine": "fused"}).add(noisy(2), {"engine": "torch"}).selection()
    assert compare(selection).table.select("group", "verdict").row(1) == ("engine=torch", "identical")
    assert column(compare(selection, by=["context"]), "completed") == [12]


def test_nights_pool_until_the_file_or_the_corpus_is_edited(sweeps):
    for day, edit in enumerate([{}, {}, {"fixed": {"training.steps": 200}}, {"text": "edited"}], 1):
        sweeps.add(noisy(2, 4, seed=day), night=date(2026, 1, day), first=100 * day, **edit)
    found = compare(sweeps.selection())
    assert found.table.select("group", "completed").rows() == [("steps=100", 8), ("steps=200", 4), ("steps=100", 4)]
    assert [name[:6] for name in column(found, "corpus")] == ["prose", "prose", "prose@"]
    assert "corpus prose changed" in notes(found)
    assert "differ in training.steps" in notes(found)
    assert column(compare(sweeps.selection(), where=["night>=2026-01-02"]), "completed") == [4, 4, 4]
    assert column(compare(sweeps.selection(), where=[f"corpus={column(found, 'corpus')[2]}"]), "completed") == [4]


def test_after_an_edit_the_baseline_is_the_latest_nights(sweeps):
    for day, steps in enumerate([20, 60], 1):
        for context in (4, 8):
            night = {"night": date(2026, 1, day), "first": 100 * day, "fixed": {"training.steps": steps}}
            sweeps.add(noisy(5 - day), {"context": context}, **night)
    assert set(column(compare(sweeps.selection()), "baseline")) == {"context=4, steps=60"}
    assert set(column(compare(sweeps.selection(), baseline="steps=20"), "baseline")) == {"context=4, steps=20"}


def test_pooled_recipes_are_labelled_by_the_recipe_alone(sweeps):
    sweeps.add([2.0], sweep="a").add([2.0], fixed={"recipe": "wide", "model.width": 64}, sweep="b")
    assert column(compare(sweeps.selection()), "group") == ["recipe=leanexe", "recipe=wide"]
