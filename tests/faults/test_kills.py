"""After a kill, submitting again ends with the bits of an undisturbed sweep, and no finished run is trained twice."""

import json
import os
import signal
import sqlite3
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.rigs.processes import COMMAND, background, frozen, is_alive, wait_for
from tests.rigs.servers import prefect_home
from tests.rigs.stores import bits, fill, table
from tinygpt.store.store import Store

pytestmark = pytest.mark.slow

STEPS = 9_000
UNSEEDED = ("sweep", "--corpus", "builtin:prose", "--steps", STEPS, "--set", "audit.windows=8")
UNSEEDED += ("--set", "checkpoint.save_seconds=0.1", "--workers", 1, "--json")
SWEEP = (*UNSEEDED, "--seeds", "0-2")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    fill(store := tmp_path_factory.mktemp("undisturbed"), "0-2", **{"training.steps": STEPS})
    return bits(store)


def stored(store, part):
    return {key: entry for key, entry in Store(store).files.list_under(["runs"]).items() if part in key}


@contextmanager
def midway(store, *more, env=None):
    """A sweep with one run finished and another that has saved its state."""

    def is_midway():
        finished = {key.split("/")[1] for key in stored(store, "run.json")}
        return finished and {key.split("/")[1] for key in stored(store, "resume-")} - finished

    with background(COMMAND, *SWEEP, "--store", store, *more, env=env) as sweep:
        sweep.until(lambda: sweep.trainers() and is_midway())
        yield sweep


def test_a_killed_trainer_costs_only_its_runs_latest_steps(api, s3_store, undisturbed):
    with midway(s3_store) as sweep:
        sweep.trainers()[0].kill()
        assert sweep.wait(400) == 0, sweep.err
        assert "killed by SIGKILL" in sweep.err and "continuing from its last saved state" in sweep.err
    assert bits(s3_store) == undisturbed
    assert not stored(s3_store, "resume-")


def test_a_hung_trainer_is_replaced(api, tmp_path, undisturbed):
    with midway(tmp_path, "--set", "stall_seconds=30") as sweep:
        [hung] = sweep.trainers()
        hung.suspend()
        assert sweep.wait(400) == 0, sweep.err
        assert "the trainer hung" in sweep.err and not is_alive(hung)
    assert bits(tmp_path) == undisturbed


def test_a_killed_sweep_leaves_no_process_and_loses_no_run(tinygpt, s3_store, undisturbed):
    with midway(s3_store) as sweep:
        sweep.until(lambda: sweep.descendants("uvicorn"))
        children = sweep.descendants()
        sweep.kill()
        assert len(children) == 2  # Its trainer and its Prefect server.
        wait_for(lambda: not any(map(is_alive, children)), seconds=30)
    finished = stored(s3_store, "run.json")

    again = tinygpt(*SWEEP, "--store", s3_store)
    assert json.loads(again.stdout)["trained"] == 3 - len(finished)
    assert stored(s3_store, "run.json").items() >= finished.items()
    assert bits(s3_store) == undisturbed
    assert not list(Path(os.environ["TMPDIR"]).glob("tinygpt-*/scratch-*"))


def test_a_sweep_outlives_its_prefect_server(tmp_path, undisturbed):
    def flow_is_running():
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{home}/prefect.db?mode=ro", uri=True)) as database:
            return database.execute("select 1 from task_run").fetchone()

    store, home = tmp_path / "store", tmp_path / "prefect"
    with midway(store, env={"PREFECT_CLIENT_MAX_RETRIES": "1", "PREFECT_HOME": prefect_home(home)}) as sweep:
        [trainer] = sweep.trainers()
        trainer.suspend()  # Or it would finish before the server has started.
        sweep.until(flow_is_running)
        sweep.descendants("uvicorn")[0].kill()
        trainer.resume()
        assert sweep.wait(400) == 0, sweep.err
        assert "Traceback" not in sweep.err and json.loads(sweep.out)["trained"] == 3
    assert bits(store) == undisturbed


def test_a_sweep_whose_server_never_starts_ends_without_it(tmp_path, undisturbed):
    with background(COMMAND, *SWEEP, "--store", tmp_path) as sweep:
        for _ in ("its server", "one with an empty database"):
            [server] = sweep.until(lambda: sweep.descendants("uvicorn"))
            server.kill()
            wait_for(lambda: not is_alive(server))  # noqa: B023
        assert sweep.wait(400) == 0, sweep.err
        assert "going on without Prefect" in sweep.err and json.loads(sweep.out)["trained"] == 3
    assert bits(tmp_path) == undisturbed and list(tmp_path.rglob("report.html"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_sweep_still_writes_its_tables(api, tmp_path, undisturbed, how):
    def flow_runs():
        return api.call("POST", "/flow_runs/filter", flow_runs={"name": {"like_": f"{how.name}-"}})

    with midway(tmp_path, "--name", how.name) as sweep:
        trainers = sweep.trainers()
        with frozen(trainers):  # However late the flow takes over, runs must be left.
            sweep.until(lambda: any(api.of_flow_run("task_runs", it["id"]) for it in flow_runs()))
        os.killpg(sweep.pid, how)
        assert sweep.wait(120) == 130, sweep.err
        assert "Traceback" not in sweep.err and not any(map(is_alive, trainers))
    assert [it["state_type"] for it in flow_runs()] == ["CANCELLED"]
    statuses = table(tmp_path, "members")["status"].to_list()
    assert set(statuses) == {"completed", "cancelled"} and table(tmp_path).height == statuses.count("completed")

    fill(tmp_path, "0-2", **{"training.steps": STEPS})
    assert bits(tmp_path) == undisturbed


def test_sweeps_at_once_repeat_no_row(api, s3_store, undisturbed, tinygpt):
    command = (COMMAND, *UNSEEDED, "--store", s3_store, "--workers", 3, "--seeds")
    with (
        background(*command, "0-2") as one,
        background(*command, "0-2") as same,
        background(*command, "2,1") as overlap,
    ):
        assert [sweep.wait(400) for sweep in (one, same, overlap)] == [0, 0, 0], one.err + same.err + overlap.err
    assert bits(s3_store) == undisturbed
    assert table(s3_store, "members")["status"].to_list() == ["completed"] * 5
    tinygpt("verify", "--store", s3_store)


def test_a_corpus_edited_meanwhile_changes_nothing_until_the_next_submission(api, tinygpt, tmp_path):
    text = "the rain it raineth every day\n" * 100
    (tmp_path / "text.txt").write_text(text)
    sweep = ("sweep", "--corpus", tmp_path / "text.txt", "--seeds", "0-2", "--steps", 3000, "--workers", 1, "--json")
    with background(COMMAND, *sweep, "--store", tmp_path / "edited") as running:
        running.until(running.trainers)
        (tmp_path / "text.txt").write_text("something else\n" * 100)
        assert running.wait(400) == 0, running.err
    original = bits(tmp_path / "edited")
    assert json.loads(tinygpt(*sweep, "--store", "edited").stdout)["trained"] == 3

    (tmp_path / "text.txt").write_text(text)
    tinygpt(*sweep, "--store", "calm")
    assert bits(tmp_path / "calm") == original
