"""Scaling fits: against published figures, on simulated laws, from tables as people save them, and from a sweep."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.scaling import TRUTH, coverage, curve_coverage, grid, one_size, simulated
from tests.rigs.stores import sweep_here, table
from tinygpt.analysis.grouping.selection import select
from tinygpt.analysis.scaling.fit import fit
from tinygpt.analysis.scaling.from_sweeps import sweep_points
from tinygpt.analysis.scaling.from_table import table_points
from tinygpt.analysis.scaling.law import Cost
from tinygpt.analysis.scaling.study import Questions, as_json, study
from tinygpt.api.results import results
from tinygpt.reports.html.page import render_report
from tinygpt.reports.html.renderer import Renderer
from tinygpt.reports.html.scaling_charts import fit_part
from tinygpt.reports.text.scaling import as_terminal
from tinygpt.store.store import Store
from tinygpt.store.tables.schemas import run_size
from tinygpt.system.errors import InputError


def test_chinchillas_runs_give_the_published_law(tinygpt_here, shared):
    """Besiroglu et al. (2024) give standard errors of 0.015 and 0.02 for the exponents."""
    found = json.loads(tinygpt_here("scaling", "--table", shared / "scaling" / "chinchilla.csv", "--json").stdout)
    wanted = {"E": 1.817, "A": 478, "B": 2143, "alpha": 0.3473, "beta": 0.3672}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    for name, error in {"alpha": 0.015, "beta": 0.02}.items():
        assert found[f"{name}_high"] - found[f"{name}_low"] == pytest.approx(2 * 1.96 * error, rel=0.15)


@pytest.mark.slow
def test_intervals_cover_a_known_law_about_95_times_in_100():
    shares = coverage(5, 3, 0.003, trials=60)
    assert min(shares.values()) >= 0.875 and 0.92 <= np.mean(list(shares.values())) <= 0.99


def test_the_best_size_is_the_least_of_its_budgets_curve_and_a_bent_law_misses_the_largest_budget():
    points = simulated(*grid(6, 4), noise=0, seed=0)
    exact, sizes = fit(points), np.geomspace(1e8, 1e11, 10**4)
    best = sizes[TRUTH.loss(sizes, 1e21 / (6 * sizes)).argmin()]
    assert exact.best(1e21)["parameters"].value == pytest.approx(best, rel=1e-2)
    assert abs(exact.held_out.largest_miss) < 1e-4
    cost = Cost(40, 0.8)
    assert TRUTH.frontier(1e19, cost) == pytest.approx(TRUTH.loss(sizes, cost.tokens(sizes, 1e19)).min())
    bent = fit(replace(points, losses=points.losses + 0.05 * (points.flops > 9e19)))
    assert (bent.held_out.points, bent.held_out.mean_miss) == (6, pytest.approx(-0.05, abs=1e-3))
    assert re.search(
        r"At 1e18 FLOPs .* edge .* Add a smaller", " ".join(fit(points.only(points.parameters > 1e8)).warnings())
    )


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (simulated(*grid(2, 6), 0, 0), "3 or more sizes, and they have 2. Add values of model.width"),
        (simulated(*grid(9, 1), 0, 0), "cannot be told apart. Add budgets"),
        (simulated(sizes := np.geomspace(1e7, 1e9, 9), 20 * sizes, 0, 0), "cannot be told apart"),
        (simulated(sizes, np.full(9, 1e9), 0, 0), "3 or more numbers of tokens"),
        (simulated(*grid(5, 3), 0.001, 0, replace(TRUTH, A=np.zeros(1))), "does not measurably fall with size"),
    ],
)
def test_runs_that_cannot_determine_the_law_are_refused_with_what_to_add(points, message):
    with pytest.raises(InputError, match=message):
        fit(points)


@pytest.mark.parametrize(
    ("changes", "noise", "expected"),
    [
        ({"B": TRUTH.B / 2**0.37}, 1e-4, ("better", "holds", 2)),  # Each token is worth two.
        ({"B": TRUTH.B * 2**0.37}, 1e-4, ("worse", "holds", 0.5)),
        ({"E": TRUTH.E - 0.15}, 1e-4, ("better", "grows", None)),
        ({"E": TRUTH.E + 0.2, "B": TRUTH.B / 4}, 1e-4, ("better", "shrinks", None)),
        ({}, 0.01, ("undecided", "undecided", None)),
    ],
)
def test_a_verdict_across_scale(changes, noise, expected):
    groups = [simulated(*grid(6, 4), noise, seed, law) for seed, law in enumerate([TRUTH, replace(TRUTH, **changes)])]
    [verdict] = as_json(found := study(groups, "loss"), Questions())["verdicts"]
    assert (verdict["verdict"], verdict["trend"]) == expected[:2]
    assert expected[2] is None or verdict["saving"] == pytest.approx(expected[2], rel=0.01)
    shown = " ".join(as_terminal(found, Questions()).split())
    assert shown.startswith(f"seed 1 against seed 0: {expected[0]}.")
    assert expected[2] is None or f"seed {int(expected[2] < 1)} needs 2 (" in shown
    assert verdict["loss"] == pytest.approx(TRUTH.frontier(1e19, Cost())[0], rel=0.01)
    assert f"For a loss of {verdict['loss']:.4f}" in shown


def curves(worth, seeds=4, lengths=(1e8, 2e8, 4e8, 8e8), noise=1e-4):
    random = np.random.default_rng(0)
    return [one_size(it, noise, lengths, f"arm={it}", random, np.zeros(seeds)) for it in (1, worth)]


@pytest.mark.parametrize(("worth", "word"), [(1.5, "better"), (0.7, "worse")])
def test_one_size_at_several_lengths_gives_the_saving_and_the_loss_that_it_is_for(worth, word):
    [verdict] = as_json(study(curves(worth), "loss"), Questions())["verdicts"]
    assert (verdict["verdict"], verdict["trend"]) == (word, "holds")
    assert [verdict[f"saving{at}"] for at in ("", "_at_smallest", "_at_largest")] == pytest.approx([worth] * 3, 0.005)
    assert verdict["loss"] == pytest.approx(TRUTH.loss(1e7, verdict["flops"] / 6e7)[0], rel=1e-3)


@pytest.mark.parametrize("points", [curves(1)[0], simulated(*grid(4, 3), 0.003, 0)])
def test_an_arm_with_the_baselines_very_losses_is_identical(points):
    found = study([replace(points, group=name) for name in "ab"], "loss")
    assert as_json(found, Questions())["verdicts"][0]["verdict"] == "identical"
    assert "b against a: identical" in as_terminal(found, Questions())


def test_the_saving_at_one_size_has_an_honest_interval_or_none():
    assert curve_coverage(3, 2, 3, 0.005, trials=100).min() >= 0.9
    lone = study(curves(1.5, seeds=1), "loss")
    assert lone.verdicts[0].verdict == "undecided" and "no interval" in as_terminal(lone, Questions())
    json.dumps(as_json(lone, Questions()), allow_nan=False)
    with pytest.raises(InputError, match="need a law"):
        as_json(lone, Questions([1e20]))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (curves(1.5, lengths=(1e8, 2e8)), "3 or more lengths"),
        (curves(20), "no loss in common"),
        (curves(1.5, noise=1), "does not fall"),
    ],
)
def test_curves_that_give_no_saving_say_what_to_add(groups, message):
    with pytest.raises(InputError, match=message):
        study(groups, "loss")


def test_arms_of_one_size_get_a_saving_from_the_command_and_in_the_report(tmp_path, tinygpt_here):
    rates = {"arms.slow.optimizer.learning_rate": 0.002, "arms.fast.optimizer.learning_rate": 0.004}
    sweep_here(store := str(tmp_path / "store"), "0-2", **rates, **{"grid.training.steps": [8, 16, 32, 64]})
    found = json.loads(tinygpt_here("scaling", "--by", "arm", "--json", "--store", store).stdout)
    [verdict] = found["verdicts"]
    assert (verdict["group"], verdict["verdict"], found["fits"]) == ("arm=fast", "better", [])
    assert 1.5 < verdict["saving"] < 2.5 and [it["runs"] for it in found["curves"]] == [12, 12]
    page = render_report(select(Store(store), []), SimpleNamespace(draw=lambda chart: "<svg></svg>"))
    section = page.partition('id="scaling"')[2].partition("</section>")[0]
    assert section.count("<svg>") == 1 and f"For a validation_loss of {verdict['loss']:.4f}" in section


@pytest.mark.parametrize("columns", ["N,D", "C,N", "D,C", "C,N,D", "flops,parameters"])
def test_a_table_has_any_two_of_size_tokens_and_flops_and_may_have_diverged_rows(tmp_path, columns):
    clean = simulated(*grid(5, 3), 0, 0)
    values = {"N": clean.parameters, "D": clean.tokens, "C": clean.flops}
    values |= {"flops": clean.flops, "parameters": clean.parameters}
    rows = [",".join(map(str, row)) for row in zip(*map(values.get, columns.split(",")), clean.losses, strict=True)]
    lost = [f"{rows[0].rpartition(',')[0]},{loss}" for loss in ("NaN", "inf", "")]
    (tmp_path / "runs.csv").write_text("\n".join([f"{columns},loss", *lost, *rows]))
    found = as_json(study(table_points(tmp_path / "runs.csv"), "loss"), Questions())
    assert (found["runs"], found["alpha"], found["B"]) == pytest.approx((15, 0.35, 2100), rel=1e-3)
    assert "Skipped 3 rows that diverged or gave no loss: lines 2; 3; 4." in found["warnings"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("N,loss\n1,2", "two of parameters"), ("N,C,loss\n1e6,300,2", "plain count"), ("N,D,loss\n1,2,nan", "no row")],
)
def test_a_table_that_lacks_something_is_refused(tmp_path, content, message):
    (tmp_path / "runs.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        table_points(tmp_path / "runs.csv")


def test_a_point_far_from_the_law_is_named_and_widens_no_interval():
    clean = simulated(*grid(5, 3), 0.003, 0)
    losses = clean.losses.copy()
    losses[7] = 45
    found = fit(replace(clean, losses=losses))
    assert "(loss 45)" in next(found.warnings()) and len(found.residuals) == 14
    assert found.predict(1e9, 1e10) == pytest.approx(fit(clean).predict(1e9, 1e10), rel=0.02)


def test_too_many_far_points_to_leave_out_are_still_named():
    clean = simulated(*grid(4, 4), 0.003, 0)
    losses = clean.losses.copy()
    losses[[5, 10]] = 45, 31
    found = fit(replace(clean, losses=losses))
    assert re.search(r"still in the fit.*\(loss 45\).*\(loss 31\)", next(found.warnings()))
    assert len(found.residuals) == 16 and "Far from" not in " ".join(fit(clean).warnings())


@pytest.mark.parametrize(("unit", "tokens", "named"), [("", "2e9", "410 parameters"), ("e6", "300", "300 tokens")])
def test_a_table_in_whole_millions_gets_a_warning(tmp_path, unit, tokens, named):
    rows = [f"{size}{unit},{tokens},3" for size in (70, 410, 12000)]
    (tmp_path / "runs.csv").write_text("\n".join(["parameters,tokens,loss", *rows]))
    [[note]] = (it.notes for it in table_points(tmp_path / "runs.csv"))
    assert f"only {named}. If that means millions" in note


def test_a_prediction_far_beyond_the_runs_gets_a_warning():
    found = fit(simulated(*grid(5, 3), 0.003, 0))
    for questions, is_far in [
        (Questions([1e21]), False),
        (Questions([1e23]), True),
        (Questions((), [1e11], [1e12]), True),
    ]:
        assert ("may not hold that far" in " ".join(questions.warnings_for(found))) == is_far


def test_a_tables_alternatives_are_not_averaged_silently(tmp_path):
    rows = [f"{size}e6,1e6,{loss},{name},{loss}" for size in (1, 2, 3) for name, loss in (("a", 2), ("b", 3))]
    (tmp_path / "runs.csv").write_text("\n".join(["parameters,tokens,loss,opt,seed", *rows]))
    [pooled] = table_points(tmp_path / "runs.csv")
    assert "whatever their opt. " in pooled.notes[0]
    assert not any(it.notes for it in table_points(tmp_path / "runs.csv", ["opt"]))


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbfNote,Loss , Tokens,Parameters\r\n\xe9,2.5,"1,000,000",1.5E+03\r\n,,,\r\nb,3,2000,"4,000"\r\n',
        b"sep=;\nparameters;tokens;loss\n4.000;2 000;3\n1,5E+03;1.000.000;2,5\n",
        b"parameters\ttokens\tloss\r\n1500\t1e6\t2.5\r\n4000\t2000\t3\r\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content)
    [it] = table_points(tmp_path / "runs.csv")
    np.testing.assert_allclose([it.parameters, it.tokens, it.losses], [[1500, 4000], [1e6, 2000], [2.5, 3]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,#N/A", "line 3: loss is '#N/A'"),
        ("0,2,3", "line 3: parameters is '0'"),
        ("1,2,3,5", "line 3: it has 4"),
        ("0.0125,2,3", "0.0125e6 for millions, 0.0125e9 for billions"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "runs.csv").write_text(f"parameters,tokens,loss\n1,2,3\n{row}\n")
    with pytest.raises(InputError, match=message):
        table_points(tmp_path / "runs.csv")


def test_budgets_set_the_length_and_each_size_and_budget_is_a_point(tmp_path):
    axes = {
        "grid.training.flops": [2e7, 8e7],
        "grid.model.width": [8, 16],
        "grid.optimizer.learning_rate": [0.01, 1e-6],
    }
    sweep_here(store := str(tmp_path / "store"), "0", recipe="speedrun-2", context=8, **axes)
    for row in table(store).iter_rows(named=True):
        size, settings = run_size(row), json.loads(row["settings"])
        assert size.flops * (1 - 1 / row["steps"]) < settings["training"]["flops"] <= size.flops
        assert row["parameters"] - size.non_embedding_parameters == 2 * 103 * settings["model"]["width"]
        assert run_size(row | {"extra": "{}"}) == size  # As for a run of an earlier release.
    labels = results(store).compare(by="flops", baseline="flops=8e7")
    assert (labels["group"].to_list(), labels["baseline"][0]) == (["flops=2e7", "flops=8e7"], "flops=8e7")
    selection = select(Store(store), [])
    [pooled], _ = sweep_points(selection)
    apart, _ = sweep_points(selection, ["optimizer.learning_rate"])
    assert len(pooled.losses) == 4 and "the best of them is fitted" in pooled.notes[0]
    np.testing.assert_equal(pooled.losses, np.minimum(*(it.losses for it in apart)))


def test_a_sweep_with_a_law_gets_a_section_in_its_report_and_a_fit_from_python(tmp_path, monkeypatch):
    """Runs this short follow no law, so their points are replaced."""
    axes = {"grid.training.steps": [1, 2, 3], "grid.model.width": [4, 8, 12]}
    sweep_here(store := str(tmp_path / "store"), "0", recipe="speedrun-2", context=8, **axes)
    for module in ("analysis.scaling.from_sweeps", "reports.html.scaling_charts"):
        monkeypatch.setattr(f"tinygpt.{module}.sweep_points", lambda *_: ([simulated(*grid(5, 3), 0, 0)], "loss"))
    [predicted] = results(store).scaling(parameters=2e9, tokens=1e11)["predictions"]
    assert predicted["loss"] == pytest.approx(TRUTH.loss(2e9, 1e11)[0], rel=1e-4)
    page = render_report(select(Store(store), []), SimpleNamespace(draw=lambda chart: "<svg></svg>"))
    section = page.partition('id="scaling"')[2].partition("</section>")[0]
    assert section.count("<svg>") == 3 and "Fitted without the largest budget" in section


def test_the_report_draws_the_frontier_the_budgets_and_the_residuals():
    with Renderer() as renderer:
        drawn = [renderer.draw(it) for it in fit_part(fit(simulated(*grid(5, 3), 0.003, 0)), "loss")["charts"]]
    for svg, words in zip(drawn, ["training FLOPs", "1e18 FLOPs", "% above the law"], strict=True):
        assert words in svg
    assert ">1e20<" in drawn[0] and "E<" not in drawn[0]


def test_a_width_d_is_not_the_tokens_nor_a_depth_l_the_loss(tmp_path):
    def read(header):
        (path := tmp_path / "runs.csv").write_text(f"{header}\n128,4,1e6,1e8,2.5")
        [points] = table_points(path)
        return [*points.parameters, *points.tokens, *points.losses]

    assert read("d,L,N,D,loss") == read("width,depth,n,d,loss") == read(",seed,N,D,L") == [1e6, 1e8, 2.5]
    for header in ("d,L,N,D,val_loss", "d,L,N,steps,loss"):
        with pytest.raises(InputError, match="needs the column loss, and two of"):
            read(header)
