"""A user's code in sweeps and in the store, and the examples through the installed command."""

import json
import re

import pytest

from tests.conftest import ROOT
from tests.rigs.servers import dask_cluster
from tests.rigs.stores import TINY, handle_request, harm, sweep_here, sweep_in_process, table
from tinygpt.data.datasets import prepare_dataset
from tinygpt.data.reading.corpora import read_corpus
from tinygpt.reports.text.comparison import as_terminal
from tinygpt.store.store import Store
from tinygpt.store.tables.schemas import run_size
from tinygpt.store.upkeep.pruning import prune
from tinygpt.store.upkeep.verification import verify
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.training.description import describe

EXAMPLES = ROOT / "examples"
OWN = {"recipe": "nanogpt-cpu", "context": 8, "model.kind": "idea.py:Net"}
SMALL = ("--steps", 6, "--context", 8, "--set", "evaluation.windows=8", "--set", "audit.windows=2")


def test_options_are_axes_and_an_edit_makes_new_runs(write, tmp_path):
    write()
    store, grid = str(tmp_path / "store"), OWN | {"grid.model.options.width": [4, 5]}
    first = sweep_here(store, **grid)
    assert (first.trained, sweep_here(store, **grid).trained) == (4, 0)
    assert {json.loads(it)["model.options.width"] for it in table(store, "members")["varied"]} == {4, 5}
    write(body="x = 2 * x")
    assert sweep_here(store, **grid).trained == 4

    assert len(list((tmp_path / "store" / "code").iterdir())) == 2
    prune(Store(store), [first.sweep_id])
    assert len(list((tmp_path / "store" / "code").iterdir())) == 1
    key = harm(store, "code/", "alter")
    assert [fault.file for fault in verify(Store(store), repair=False).faults] == [key]
    assert sweep_here(store, "0-2", **grid).trained == 2
    assert not verify(Store(store), repair=False).faults


def test_an_edit_during_a_sweep_changes_nothing_even_in_later_rounds(write, tmp_path, monkeypatch):
    def edit_and_train(*arguments):
        write(text="raise SystemExit")
        return handle_request(*arguments)

    write()
    monkeypatch.setattr("tests.rigs.stores.handle_request", edit_and_train)
    write("rate.py", "def rate(step, steps):\n    return 1 - step / steps")
    tuning = {"tune.trials": 3, "tune.space.optimizer.options.momentum": [0, 0.5, 0.9], "tune.sampler": "grid"}
    tuning["optimizer.schedule"] = "rate.py:rate"
    summary = sweep_here(store := str(tmp_path / "store"), **OWN, **tuning, **{"optimizer.kind": "torch.optim:SGD"})
    assert (summary.trained, summary.failed) == (5, 0)
    assert len({json.loads(it)["model"]["code"] for it in table(store)["settings"]}) == 1


def test_a_stored_runs_flops_are_those_that_describe_gives(write, settings_of, tmp_path):
    write()
    kinds = {"model.width": 16, "model.layers": 1, "grid.model.kind": ["gpt", "idea.py:Net"]}
    sweep_here(store := str(tmp_path / "store"), "0", recipe="nanogpt-cpu", context=8, **kinds)
    for row in table(store).iter_rows(named=True):
        settings = settings_of(
            f"model.kind={json.loads(row['settings'])['model']['kind']} model.width=16 model.layers=1"
        )
        dataset = prepare_dataset(read_corpus("builtin:prose", tmp_path), settings, tmp_path)
        assert run_size(row).flops == describe(settings, dataset)["flops_per_step"] * row["tokens_seen"] / (4 * 8)


@pytest.mark.slow
def test_code_reaches_dask_workers_through_the_store_and_readers_never_run_it(write, tinygpt, tmp_path, s3_store):
    write("helper.py", f"open({str(ran := tmp_path / 'ran')!r}, 'w').close()")
    write(init="import helper")
    sweep = ("sweep", "--recipe", "nanogpt-cpu", "--set", "model.kind=idea.py:Net", "--seeds", "0-1", *SMALL)
    write("loss.py", "def loss(logits, targets):\n    return -logits.gather(-1, targets[..., None]).mean()")
    write("rate.py", "def rate(step, steps):\n    return 1 - step / steps")
    sweep += ("--set", "training.loss=loss.py:loss", "--set", "optimizer.schedule=rate.py:rate")
    with dask_cluster(1) as (address, _):
        assert json.loads(tinygpt(*sweep, "--store", s3_store, "--dask", address, "--json").stdout)["trained"] == 2
    write(init="import helper", body="x = 2 * x")
    sweep_here(s3_store, **OWN, **{"training.steps": 6, "training.batch_size": 12})
    ran.unlink(), (tmp_path / "idea.py").unlink()

    assert re.search("code.* changed", tinygpt("compare", "sweep", "--store", s3_store).stdout)
    run_id = json.loads(tinygpt("runs", "--store", s3_store, "--json").stdout)[0]["run_id"]
    tinygpt("report", "--store", s3_store, "--output", "report.html"), tinygpt("verify", "--store", s3_store)
    assert "--trust-code" in tinygpt("sample", run_id, "--store", s3_store, status=2).stderr
    assert not ran.exists()
    tinygpt("sample", run_id, "--store", s3_store, "--trust-code", "--tokens", 3)
    assert ran.exists()


def swept(files, store, seeds, **settings):
    with sweep_in_process(SweepRequest(files, {"seeds": seeds}, TINY | {"context": 8} | settings, store, 1)) as sweep:
        sweep.work()
    return sweep


def test_an_edit_is_judged_against_the_first_version_of_its_length_though_the_file_has_a_loss_too(write, tmp_path):
    source = write().read_text() + "def loss(logits, targets):\n    return F.cross_entropy(logits.mT, targets)\n"
    own = OWN | {"corpora": "builtin:prose", "training.loss": "idea.py:loss"}
    write(text=source)
    swept([], store := tmp_path / "store", "0", **own, **{"training.steps": 1})
    [first] = swept([], store, "0", **own).comparison.table["mean"]
    write(text=source.replace("head(x)", "head(2 * x)"))
    found = (sweep := swept([], store, "0", **own)).comparison.table
    assert found["mean"][0] == first != found["mean"][1]
    assert found["baseline"].to_list() == [found["group"][0]] * 2
    assert f"{tmp_path}/idea.py:loss" in sweep.state.plan.command


@pytest.mark.slow
def test_the_tutorial_ends_in_a_verdict(tinygpt_here, tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    [new, first, second] = [line.split() for line in re.findall("^tinygpt (.*)$", page, re.MULTILINE)]
    [(old_line, new_line)] = re.findall(r"^```diff\n-(.*)\n\+(.*)$", page, re.MULTILINE)
    file = json.loads(tinygpt_here(*new, "--json").stdout)["sweep"]
    assert first == second == ["sweep", file]
    swept([file], store := tmp_path / "store", "0-1")
    model = tmp_path / "study" / "model.py"
    model.write_text(model.read_text().replace(old_line, new_line))
    verdict = r"Against code=\w+ .*\n.*\n\w+ +undecided .* \d of 2"
    assert re.search(verdict, as_terminal(swept([file], store, "0-1").comparison))

    [arms] = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    (tmp_path / "arms.toml").write_text(arms)
    assert "baseline" in tinygpt_here(*second, "arms.toml", *SMALL, "--dry-run").stdout

    model.write_text(model.read_text().replace("(2, -2)", "(-1, 1)"))
    [message] = re.findall(r"^error: (model\.py, line \d+: the model can see the future)", page, re.MULTILINE)
    assert message in tinygpt_here(*second, *SMALL, "--dry-run", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "runs"), [("shift", 15), ("experts", 8)])
def test_the_example_sweeps_pass_their_checks(tinygpt_here, name, runs):
    done = tinygpt_here("sweep", EXAMPLES / f"{name}.toml", *SMALL, "--dry-run", "--json")
    assert json.loads(done.stdout)["planned"] == runs


@pytest.mark.slow
def test_a_llama_from_a_transformers_config_learns(tinygpt):
    own = ("--set", f"model.kind={EXAMPLES}/llama.py:Llama", "--set", "model.options={width=16,layers=1}")
    done = tinygpt("train", "--recipe", "speedrun-2", "--corpus", "builtin:prose", "--output", "m", *own, *SMALL)
    first, *_, last = map(json.loads, done.stdout.splitlines())
    assert last["loss_after"]["validation"] < first["loss"]["validation"] - 0.5
    assert "warning" not in done.stderr
