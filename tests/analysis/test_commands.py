"""`compare`, `report`, `audit` and the documented queries, on one real sweep."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import polars as pl
import pytest
from typer.main import get_command

from tests.rigs.stores import sweep_here
from tinygpt.analysis.verdicts.comparison import DecisionRule
from tinygpt.cli.main import app
from tinygpt.store.plans import read_plans, write_plan
from tinygpt.store.store import Store

QUERIES = (Path(__file__).parents[2] / "docs/queries.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The store that the page of queries says to make."""
    _, _, *arguments = shlex.split(re.search(r"```sh\n(.*?)```", QUERIES, re.DOTALL)[1])
    given = get_command(app).commands["sweep"].make_context("sweep", arguments).params
    settings = {"grid.context": list(given["context"]), "training.steps": given["steps"]}
    folder = tmp_path_factory.mktemp("sweep") / "tinygpt-store"
    with mock.patch("tests.rigs.stores.TINY", {"audit.windows": 8}):
        sweep_here(folder, list(given["seeds"]), given["name"], corpora=list(given["corpus"]), **settings)
    return folder


@pytest.fixture
def runs(store):
    return pl.read_parquet(store / "tables/runs/*.parquet")


def test_the_documented_queries(store, runs, monkeypatch):
    monkeypatch.chdir(store.parent)
    found = {}
    for block in re.findall(r"```python\n(.*?)```", QUERIES, re.DOTALL):
        exec(block, found)
    assert found["stored"] == 8
    assert found["verdicts"]["difference"].is_null().to_list() == [False, True]
    assert found["best"]["bits_per_byte"][0] == runs["bits_per_byte"].min()
    assert all(Path(path).is_file() for path in found["best"]["checkpoint"])
    assert found["by_seed"].shape == (4, 3)
    assert found["weights"].filter(pl.col("largest_weight") > 0, width=4).height == 8
    assert found["curves"]["mean"][-1] == pytest.approx(runs.filter(context=8)["validation_loss"].mean())
    assert (found["costs"]["tokens_per_second"] > 0).to_list() == [True, True]
    assert found["widest"]["peak"].is_not_null().sum() == 3
    assert found["progress"].rows() == [("contexts", None, "completed", False, 8)]


def test_the_documented_queries_leave_out_tuning_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    search = {"tune.trials": 3, "tune.space.optimizer.learning_rate": [0.001, 0.01, 0.1]}
    sweep_here(tmp_path / "tinygpt-store", "0-2", "contexts", **search, **{"grid.context": [4, 8]})
    readme, found, printed = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8"), {}, []
    for block in re.findall(r"```python\n(.*?)```", QUERIES + readme, re.DOTALL):
        found["print"] = printed.append
        exec(block, found)
    bits, loss, training = (
        found["results"].compare("contexts", metric=it) for it in ("bits_per_byte", "validation_loss", "training_loss")
    )
    assert found["stored"] == 12 and found["weights"].height == 6
    assert printed[0]["mean"].to_list() == pytest.approx(bits["mean"].to_list())
    assert found["best"].sort("context")["bits_per_byte"].to_list() == bits["best"].to_list()
    assert found["by_seed"]["seed"].to_list() == [0, 1, 2]
    ends = found["curves"].filter(step=pl.col("step").max())
    assert ends["mean"].to_list() == pytest.approx(loss["mean"].to_list())
    assert found["costs"].sort("context")["gap"].to_list() == pytest.approx((loss["mean"] - training["mean"]).to_list())
    assert set(found["results"].audits("contexts").collect()["run_id"]) == set(found["weights"]["run_id"])
    assert sorted(found["progress"].select("tuning", "len").rows()) == [(False, 6), (True, 6)]


def test_compare(tinygpt_here, store, runs):
    done = tinygpt_here("compare", "--store", store, "--json")
    means = [runs.filter(context=context)["bits_per_byte"].mean() for context in (4, 8)]
    first, second = json.loads(done.stdout)
    assert [first["mean"], second["mean"]] == pytest.approx(means)
    assert (second["baseline"], second["paired"]) == ("context=4", False)
    assert "different numbers of tokens" in done.stderr

    options = ["--baseline", "context=8", "--metric", "training_loss", "--where", "seed<3", "--margin", "100"]
    rows = csv.DictReader(
        tinygpt_here("compare", "contexts", "--store", store, "--format", "csv", *options).stdout.split("\n")
    )
    assert [(row["completed"], row["verdict"]) for row in rows] == [("3", "equivalent"), ("3", "")]
    assert f"{means[0]:.4f}" in tinygpt_here("compare", "--store", store).stdout


def test_report(tinygpt_here, store, tmp_path):
    tinygpt_here("report", "--store", store, "--baseline", "context=8", "--output", "new/page.html")
    page = (tmp_path / "new/page.html").read_text(encoding="utf-8")
    assert re.search(r"<strong>context=4 .* context=8", page)
    assert all(
        words in page for words in ("tinygpt sweep", "report --baseline=context=8", "50 steps", "tinygpt bundle")
    )
    assert page.count("from its best run") == 2

    # Only a report is replaced. The sweep's name is looked up after that check.
    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    for output, message in (("index.html", "is not a report"), ("new/page.html", "no sweep")):
        assert message in tinygpt_here("report", "absent", "--store", store, "--output", output, status=2).stderr


def test_audit_of_a_sweep_and_of_one_of_its_runs(tinygpt_here, store):
    found = json.loads(tinygpt_here("audit", "contexts", "--store", store, "--json").stdout)
    logits = found["activations"][-1]
    assert (found["runs"], len(found["activations"]), logits["activation"]) == (8, 17, "logits")
    run = json.loads(tinygpt_here("audit", logits["peak_run_id"], "--store", store, "--json").stdout)
    assert run["matches"] is True
    assert max(abs(row["recomputed"]) for row in run["figures"][-2:]) == pytest.approx(logits["peak"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--format", "xml"], "table, markdown, latex, csv, json"),
        (["report", "--output", "."], "is a folder"),
        (["audit", "context"], "Did you mean 'contexts'"),
        (["audit", "contexts", "--corpus", "builtin:prose"], "is for a checkpoint"),
    ],
)
def test_bad_input(tinygpt_here, store, arguments, message):
    assert message in tinygpt_here(*arguments, "--store", store, status=2).stderr


def test_a_sweep_that_trained_until_decided_is_judged_by_its_rule(tinygpt_here, store, tmp_path):
    copy = Store(shutil.copytree(store, tmp_path / "tinygpt-store"))
    rule = DecisionRule(max_seeds=4, margin=100, metric="training_loss", baseline=["context=8"])
    write_plan(copy, read_plans(copy)[0].model_copy(update={"rule": asdict(rule)}))
    row = json.loads(tinygpt_here("compare", "--json").stdout)[0]
    assert (row["metric"], row["baseline"], row["verdict"]) == ("training_loss", "context=8", "equivalent")
