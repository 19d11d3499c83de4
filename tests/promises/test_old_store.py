"""What a release stored opens whole in every later one. Never regenerate a `store-*`; a new format gets a new one.

| Store | Written by |
|---|---|
| `store-v1` | The work up to 0.1.0 (commit 4d1605b), which was released with it |
| `store-v1b`, `store-v1c` | The work between that and 0.2.0 (commit a9ecdc2), which was released with both |
| `store-0.3.0` | 0.3.0, before it stored metrics |
| `store-0.3.0-metrics`, `store-0.3.0-ideas`, `store-0.3.0-bpe`, `store-0.3.0-examples` | 0.3.0 |
| `checkpoints` | 0.2.0 and 0.3.0, as its `scaled.py` says |

The sweep files beside each say how. The first three call their release 0.1.0.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import tinygpt as package
from tests.rigs.stores import bits, sweep_here, sweep_in_process, table, try_here
from tinygpt.store.inputs import code_hashes, fetch_code
from tinygpt.store.plans import read_plans
from tinygpt.store.store import Store
from tinygpt.store.tables.schemas import SCHEMAS
from tinygpt.sweeps.run_requests import run_request
from tinygpt.sweeps.spec.request import SweepRequest

HERE = Path(__file__).parent


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(HERE / "store-v1", tmp_path / "tinygpt-store")


def test_it_is_intact_and_the_same_sweep_reuses_every_run(old, tinygpt_here):
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 4, "sweeps": 1, "faults": []}
    summary = json.loads(tinygpt_here("sweep", HERE / "store-v1.toml", "--dry-run", "--json").stdout)
    assert (summary["planned"], summary["reused"]) == (4, 4) and (old / "sweeps" / summary["sweep_id"]).is_dir()


def test_its_tables_and_checkpoints_open(old):
    results = package.results(old)
    assert {name: getattr(results, name)().collect().schema for name in SCHEMAS} == SCHEMAS
    assert results.compare()["completed"].to_list() == [2, 2]
    for run_id in results.runs().collect()["run_id"]:
        assert package.load(run_id, store=str(old)).generate("the", tokens=4, temperature=0)


def test_its_records_rebuild_its_tables(old, tinygpt_here):
    before = bits(old)
    shutil.rmtree(old / "tables")
    tinygpt_here("verify", "--repair")
    assert bits(old) == before


@pytest.fixture
def second(store):
    """`store-v1b`, which has fused GPTs, copies of plans, packs and a pooled report."""
    for path in (HERE / "store-v1b").rglob("*"):
        if path.is_file():
            Store(store).files.write(str(path.relative_to(HERE / "store-v1b")), path.read_bytes())
    return store


def test_the_second_is_intact_and_reused_and_keeps_its_rule(second, tinygpt_here):
    assert json.loads(tinygpt_here("verify", "--store", second, "--json").stdout) == {
        "runs": 6,
        "sweeps": 5,
        "faults": [],
    }
    again = ("sweep", HERE / "store-v1b.toml", "--seeds", "0-2", "--store", second, "--dry-run", "--json")
    summary = json.loads(tinygpt_here(*again, "--set", "data.format=bytes").stdout)  # Its corpus was stored with CRLF.
    assert (summary["planned"], summary["reused"]) == (6, 6)

    # The bits per byte of its three models of bytes include a byte that they trained on.
    results = package.results(second)
    assert results.compare("fused").select("metric", "completed").rows() == [("bits_per_byte", 3)] * 2
    assert results.compare("fused")["mean"].is_null().to_list() == [False, True]
    assert results.runs().collect()["bits_per_byte"].count() == 6
    for run_id in results.runs().collect()["run_id"]:
        assert package.load(run_id, store=second).generate("the", tokens=4, temperature=0)


def test_the_second_is_whole_again_once_it_is_submitted_again(tmp_path):
    store = shutil.copytree(HERE / "store-v1b", tmp_path / "store")
    with mock.patch("tests.rigs.stores.TINY", {}):
        corpora = [{"name": "text", "path": str(store / "corpora")}]
        again = sweep_here(store, "0-2", "fused", files=[HERE / "store-v1b.toml"], corpora=corpora)
    found = package.results(store).compare(again.sweep_id)
    assert again.trained == 6 and found["completed"].to_list() == [3, 3] and found["verdict"][1]


def test_the_third_keeps_its_search_its_parents_its_code_and_its_scores(tmp_path, tinygpt_here):
    store = shutil.copytree(HERE / "store-v1c", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 10, "sweeps": 3, "faults": []}
    continued = ("--from", "tuned", "--where", "arm=muon", "--seeds", "0", "--name", "more")
    for arguments, runs in {(HERE / "store-v1c.toml",): 8, continued: 1}.items():
        summary = json.loads(tinygpt_here("sweep", *arguments, "--dry-run", "--json").stdout)
        assert summary["planned"] == summary["reused"] == runs and (store / "sweeps" / summary["sweep_id"]).is_dir()

    results = package.results(store)
    assert (results.trials("tuned").collect().height, results.evaluations().collect().height) == (4, 4)
    [own] = results.runs("own").collect()["run_id"]
    assert package.load(own, store=str(store), trust_code=True).generate("the", tokens=4, temperature=0)


def test_the_store_of_0_3_0_names_its_release_and_keeps_its_groups_and_the_data_of_its_code(tmp_path, tinygpt_here):
    shutil.copytree(HERE / "store-0.3.0-sources", tmp_path, dirs_exist_ok=True)
    store = shutil.copytree(HERE / "store-0.3.0", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 9, "sweeps": 2, "faults": []}
    for arguments, runs in {"tuned.toml": 8, "own.toml --engine torch": 1}.items():
        summary = json.loads(tinygpt_here("sweep", *arguments.split(), "--dry-run", "--json").stdout)
        assert summary["planned"] == summary["reused"] == runs and (store / "sweeps" / summary["sweep_id"]).is_dir()

    tuned, own = read_plans(Store(store))
    assert tuned.release == own.release == "0.3.0"
    assert {it.release for it in read_plans(Store(HERE / "store-v1c"))} == {None}
    assert {(it.scored_on.part, bool(it.group_id)) for it in tuned.configurations} == {("last 10%", True)}
    [code] = code_hashes(own.configurations)
    assert list(fetch_code(Store(store), code).inputs.values()) == ["width.txt"]

    results = package.results(store)
    assert results.compare("tuned")["mean"].to_list() == pytest.approx([2.8177, 2.8297], abs=1e-4)
    assert results.trials("tuned").collect().height == 4
    for run_id in results.runs().collect()["run_id"]:
        assert package.load(run_id, store=str(store), trust_code=True).generate("the", tokens=4, temperature=0)


def test_the_store_with_metrics_keeps_them_and_its_direction(tmp_path, tinygpt_here):
    shutil.copy(HERE / "store-0.3.0-sources/text.txt", tmp_path)
    file = shutil.copy(HERE / "store-0.3.0-metrics.toml", tmp_path)
    store = shutil.copytree(HERE / "store-0.3.0-metrics", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 3, "sweeps": 1, "faults": []}
    summary = json.loads(tinygpt_here("sweep", file, "--dry-run", "--json").stdout)
    assert summary["reused"] == 3 and (store / "sweeps" / summary["sweep_id"]).is_dir()
    assert "gradient_norm on text (higher is better)" in tinygpt_here("compare").stdout

    results, stored = package.results(store), table(store, "metrics")
    assert results.compare()["mean", "tuning_score"].row(0) == pytest.approx((1.4071, 0.8032), abs=1e-4)
    shutil.rmtree(store / "tables/metrics")
    assert stored.height == 12 and results.metrics().collect()["value"].last() == results.compare()["mean"].item()
    tinygpt_here("verify", "--repair")
    assert table(store, "metrics").equals(stored)


def test_a_study_keeps_its_record_and_its_files_and_goes_on_from_its_champion(tmp_path, tinygpt_here):
    shutil.copy(HERE / "store-0.3.0-sources/text.txt", tmp_path)
    store = shutil.copytree(HERE / "store-0.3.0-ideas", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 27, "sweeps": 2, "faults": []}
    rows = package.results(store).ideas().collect()
    assert rows.select("note", "decision").rows() == [("baseline", "first"), ("a higher rate", "kept")]
    assert rows["difference"][1] == pytest.approx(-0.4127, abs=1e-4)
    tinygpt_here("ideas", "--restore", "0", "--to", tmp_path)
    file = tmp_path / "store-0.3.0-ideas.toml"
    assert file.read_bytes() == (HERE / file.name).read_bytes()
    found = try_here(file, store)
    assert (found["idea"], found["champion"], found["decision"], found["trained"]) == (2, 1, "discarded", 3)


def test_the_store_with_bpe_keeps_its_tokens_and_its_shuffled_order(tmp_path, tinygpt_here):
    shutil.copy(HERE / "store-0.3.0-sources/text.txt", tmp_path)
    file = shutil.copy(HERE / "store-0.3.0-bpe.toml", tmp_path)
    store = shutil.copytree(HERE / "store-0.3.0-bpe", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 1, "sweeps": 1, "faults": []}
    [run_id] = package.results(store).runs().collect()["run_id"]
    assert package.load(run_id, store=str(store)).tokenizer.encode(" the é") == [220, 257, 220, 127, 102]

    shutil.rmtree(store / "tokens")  # So that it is fitted again.
    with sweep_in_process(SweepRequest([file], {}, None, store, 1)) as sweep:
        sweep.work()
        request = run_request(sweep.submission, sweep.state.plan.configurations[0], 0)
        *_, finished = sweep.train([replace(request, replay=True)])
    assert (sweep.state.summary().reused, finished.result.status) == (1, "reproduced")


def test_old_runs_have_no_metrics_and_have_not_drifted(old, tinygpt_here):
    results = package.results(old)
    assert results.metrics().collect().is_empty()
    assert "before metrics were stored" in tinygpt_here("compare", "--metric", "gradient_norm").stdout

    with sweep_in_process(SweepRequest([HERE / "store-v1.toml"], {"seeds": "0-2"}, None, old, 1)) as sweep:
        sweep.work()
        request = run_request(sweep.submission, sweep.state.plan.configurations[0], 0)
        *_, finished = sweep.train([replace(request, replay=True)])
    assert finished.result.status == "reproduced"
    assert results.metrics().collect()["run_id"].n_unique() == sweep.state.summary().trained == 2
    assert json.loads(tinygpt_here("verify", "--json").stdout)["faults"] == []


def test_the_store_with_examples_keeps_a_task_a_table_and_their_accuracies(tmp_path, tinygpt_here):
    shutil.copy(HERE / "store-0.3.0-sources/sums.csv", tmp_path)
    file = shutil.copy(HERE / "store-0.3.0-examples.toml", tmp_path)
    store = shutil.copytree(HERE / "store-0.3.0-examples", tmp_path / "tinygpt-store")
    assert json.loads(tinygpt_here("verify", "--json").stdout) == {"runs": 2, "sweeps": 1, "faults": []}
    found = package.results(store).compare(metric="accuracy")
    assert found["chance"].count() == found["mean"].count() == 2

    with sweep_in_process(SweepRequest([file], {}, None, store, 1)) as sweep:
        sweep.work()
        for configuration in sweep.state.plan.configurations:
            *_, finished = sweep.train([replace(run_request(sweep.submission, configuration, 0), replay=True)])
            assert finished.result.status == "reproduced"
    assert sweep.state.summary().reused == 2


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_checkpoint_whose_model_reads_a_file_and_a_variable_scores_as_it_did(
    release, tmp_path, tinygpt_here, monkeypatch
):
    shutil.copytree(HERE / "checkpoints", tmp_path, dirs_exist_ok=True)
    (tmp_path / "text.txt").write_text("the quick brown fox " * 20)
    monkeypatch.setenv("SCALE", "3")
    command = "evaluate", f"{release}.safetensors", "--corpus", "text.txt", "--trust-code", "--json"
    assert json.loads(tinygpt_here(*command).stdout)[0]["loss"] == pytest.approx(4.456115, abs=1e-5)
    monkeypatch.setenv("SCALE", "2")
    tinygpt_here(*command, status=2 if release == "0.3.0" else 0)  # The earlier one recorded no responses to check.
