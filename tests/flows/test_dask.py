"""A real scheduler and two worker processes, sharing only MinIO."""

import json
import signal
import socket
import sys

import pytest

from tests.rigs.processes import COMMAND, background, free_port, wait_for
from tests.rigs.servers import dask_cluster
from tests.rigs.stores import bits, fill, table
from tinygpt.store.store import Store

pytestmark = pytest.mark.slow

LONG = ("--corpus", "builtin:prose", "--set", "audit.windows=8", "--set", "checkpoint.save_seconds=0.2", "--json")


def saved_states(store):
    return [key for key in Store(store).files.list_under(["runs"]) if "resume-" in key]


def test_cancelling_stops_the_trainers_and_a_killed_worker_costs_no_bit(api, s3_store, tmp_path):
    with dask_cluster() as (address, workers):
        sweep = (COMMAND, "sweep", *LONG, "--dask", address, "--store", s3_store)
        with background(*sweep, "--seeds", "0-3", "--steps", 10**7, "--name", "endless") as endless:
            endless.until(lambda: all(worker.trainers() for worker in workers))
            assert not endless.trainers()
            endless.send_signal(signal.SIGINT)
            assert endless.wait(120) == 130, endless.err
        wait_for(lambda: not any(worker.trainers() for worker in workers), seconds=30)
        assert set(table(s3_store, "members")["status"]) == {"cancelled"}

        earlier = set(saved_states(s3_store))
        with background(*sweep, "--seeds", "0-2", "--steps", 20_000) as finite:
            finite.until(lambda: workers[0].trainers() and set(saved_states(s3_store)) - earlier)
            workers[0].kill()
            assert finite.wait(400) == 0, finite.err
            assert json.loads(finite.out)["trained"] == 3

    fill(tmp_path / "local", "0-2", **{"training.steps": 20_000})
    assert bits(s3_store) == bits(tmp_path / "local")


def test_an_unfit_cluster_is_refused_before_training(tinygpt, tmp_path):
    absent = f"tcp://127.0.0.1:{free_port()}"
    assert f"cannot use the Dask cluster at {absent}" in tinygpt("sweep", "--dask", absent, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as silent:
        other = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert f"cannot use the Dask cluster at {other}" in tinygpt("sweep", "--dask", other, status=2).stderr

    newer = "import dask.cli, tinygpt.engines.registry as r; r.ENGINES['fused'].numerics_version = lambda _: 99"
    newer += "; dask.cli.run_cli()"
    with dask_cluster(1, worker_command=(sys.executable, "-c", newer)) as (address, _):
        assert "has numerics version 99" in tinygpt("sweep", "--dask", address, status=2).stderr

        # This path is another folder in each process, as a local path is on each machine.
        if sys.platform == "linux":
            hidden = ("--store", "/proc/self/cwd/store", "--engine", "torch")
            assert "cannot see the store" in tinygpt("sweep", "--dask", address, *hidden, status=2).stderr
    assert not list(tmp_path.rglob("*.parquet"))
