import json

import pytest

import tinygpt as package
from tests.rigs.stores import bits, fill, sweep_here, table
from tinygpt.store.leases import lease
from tinygpt.store.store import Store
from tinygpt.store.upkeep.pruning import preview, prune
from tinygpt.store.upkeep.verification import verify
from tinygpt.system.errors import InputError


def test_a_pruned_sweep_leaves_the_runs_that_a_kept_one_uses(store):
    old, new, opened = fill(store, "0-2", "old"), fill(store, "2-3", "new"), Store(store)
    everything, before = bits(store), opened.files.list_under([""])

    assert preview(opened, [old.sweep_id]).sweeps == [old.sweep_id]
    assert opened.files.list_under([""]) == before

    prune(opened, [old.sweep_id])
    assert sorted(table(store)["seed"]) == [2, 3]
    assert bits(store).items() <= everything.items()
    assert set(table(store, "members")["sweep"]) == {"new"}
    assert package.results(store).compare("new")["completed"].to_list() == [2]
    assert not verify(opened, repair=False).faults

    assert fill(store, "0-2", "old").trained == 2
    assert bits(store) == everything and table(store, "members").height == 5

    prune(opened, [old.sweep_id, new.sweep_id])
    assert list(opened.files.list_under([""])) == ["store.json"]


def test_leftovers_go_but_not_what_an_unfinished_or_running_sweep_needs(store):
    sweep, opened = fill(store, "0-1", stop_after=1), Store(store)
    finished, unfinished = table(store, "members")["run_id"]
    state = f"resume-1-{'a' * 16}.safetensors"
    leftovers = {f"runs/{finished}/{state}", f"runs/{finished}/checkpoint-{'b' * 16}.json"}
    leftovers.add(f"tables/runs/.{'c' * 16}.partial")
    for key in [*leftovers, f"runs/{unfinished}/{state}"]:
        opened.files.write(key, b"x")
    before = opened.files.list_under([""]).keys()

    with lease(opened, sweep.sweep_id):
        assert not prune(opened, []).files
        with pytest.raises(InputError, match="is running"):
            prune(opened, [sweep.sweep_id])
    prune(opened, [])
    assert before - opened.files.list_under([""]).keys() == leftovers


def test_files_of_the_users_own_in_the_same_place_are_left_alone(store):
    own = ["corpora/book.txt", "damaged/car.jpg", "runs/exp1/run.json", "sweeps/a/plan.json", "tables/runs/a.parquet"]
    for key in own:
        Store(store).files.write(key, b"mine")
    sweep, opened = fill(store, "0"), Store(store)
    assert not verify(opened, repair=True).faults and package.results(store).runs().collect().height == 1
    prune(opened, [sweep.sweep_id])
    assert set(opened.files.list_under([""])) == {*own, "store.json"}

    opened.files.write("store.json", b'{"shop": "mine"}')
    with pytest.raises(InputError, match="is not tinygpt's"):
        fill(store, "0")


def test_the_command_previews_before_it_deletes(tinygpt_here, tmp_path):
    store = tmp_path / "tinygpt-store"
    sweep = fill(store, "0")
    assert "nothing to prune" in tinygpt_here("prune", "--older-than", 1, "--yes", input="").stdout
    assert "Nothing was deleted" in tinygpt_here("prune", "sweep", input="").stdout
    assert table(store).height == 1
    assert json.loads(tinygpt_here("prune", "sweep", "--yes", "--json").stdout)["sweeps"] == [sweep.sweep_id]
    assert not list(store.glob("runs/*"))


def test_runs_that_lost_every_trace_of_their_sweep_keep_their_corpus(tmp_path):
    sweep_here(tmp_path)
    store = Store(tmp_path)
    store.files.delete(list(store.list_own(["sweeps", "tables"])))
    prune(store, [])
    verify(store, repair=True)
    assert not verify(store, repair=False).faults and table(tmp_path).height == 2
