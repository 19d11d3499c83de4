"""Dask as in docs/operating.md, with the sweep, the scheduler, two workers and MinIO each on a host of its own."""

import json
import os
import pty
import re
import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing

import pytest

from tests.conftest import need
from tests.rigs.hosts import NO_NAMESPACES, can_make_hosts, hosts
from tests.rigs.processes import BIN, COMMAND, frozen, wait_for
from tests.rigs.servers import NO_MINIO, find_minio
from tests.rigs.stores import bits, fill, table

pytestmark = pytest.mark.slow

STEPS = 9_000
SWEEP = (COMMAND, "sweep", "--corpus", "builtin:prose", "--set", "audit.windows=8", "--json")
SWEEP += ("--set", "checkpoint.save_seconds=0.2")
RUNS = ("--seeds", "0-3", "--steps", STEPS)


class Cluster:
    def __init__(self, stack, root):
        self.laptop, scheduler, self.storage, *self.hosts = stack.enter_context(hosts(5, root))
        self.address, self._stack = f"tcp://{scheduler.address}:8786", stack
        self.env = {"AWS_ENDPOINT_URL": f"http://{self.storage.address}:9000", "AWS_REGION": "us-east-1"}
        self.env |= {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "secret-of-the-tests"}
        self.env |= {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "false", "TERM": "xterm"}

        minio = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        minio |= {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"]}
        options = ("--address", f"{self.storage.address}:9000", "--certs-dir", "certs")
        server = stack.enter_context(self.storage.start(find_minio(), "server", "data", *options, env=minio))
        self.scheduler = self._start_dask(scheduler, "scheduler")
        self.workers = [self._start_worker(host) for host in self.hosts]
        server.until(lambda: "API:" in server.out + server.err)
        self._s3("mkdir('lab')")
        for worker in self.workers:
            worker.until(lambda: "Registered to" in worker.err)  # noqa: B023

    def _start_dask(self, host, *arguments):
        options = ("--host", host.address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        return self._stack.enter_context(host.start(BIN / "dask", *arguments, *options, env=self.env))

    def _start_worker(self, host):
        return self._start_dask(host, "worker", self.address, "--nworkers", 1, "--nthreads", 1)

    def _s3(self, call):
        self.laptop.run(sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().{call}", env=self.env)

    def sweep(self, name, *arguments, terminal=None):
        place = ("--dask", self.address, "--store", f"s3://lab/{name}")
        return self.laptop.start(*SWEEP, *arguments, *place, env=self.env, terminal=terminal)

    def copy_of(self, name):
        self._s3(f"get('lab/{name}', '{name}', recursive=True)")
        return self.laptop.folder / name

    def runs_with_states(self, name):
        """MinIO keeps each object as a folder."""
        return {it.parent.name for it in self.storage.folder.glob(f"data/lab/{name}/runs/*/resume-*")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(find_minio(), NO_MINIO)
    need(can_make_hosts(), NO_NAMESPACES)
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("hosts"))


@pytest.fixture(scope="module")
def local_bits(tmp_path_factory):
    fill(store := tmp_path_factory.mktemp("local"), "0-3", **{"training.steps": STEPS})
    return bits(store)


def test_a_whole_sweep_shows_in_a_server_that_no_worker_can_reach(cluster, local_bits):
    with cluster.sweep("whole", *RUNS) as sweep:
        sweep.until(lambda: all(worker.trainers() for worker in cluster.workers))
        assert not sweep.trainers()
        assert sweep.wait(400) == 0, sweep.err
    assert json.loads(sweep.out)["trained"] == 4
    assert re.findall(r"^\[(\d)/4] prose", sweep.err, re.MULTILINE) == list("1234")
    assert bits(cluster.copy_of("whole")) == local_bits
    with closing(sqlite3.connect(cluster.laptop.folder / "prefect" / "prefect.db")) as database:
        shown = set(database.execute("select name, state_type from task_run"))
    assert shown >= {(f"prose context=4 seed={seed}", "COMPLETED") for seed in range(4)}


def test_a_folder_that_the_workers_lack_is_refused(cluster):
    refusal = cluster.laptop.run(*SWEEP, "--dask", cluster.address, "--store", "folder", status=2).err
    assert refusal.count("cannot see the store") == 2


def test_progress_reaches_the_terminal_and_ctrl_c_the_workers(cluster):
    ours, theirs = pty.openpty()
    with cluster.sweep("endless", "--seeds", "0-3", "--steps", 10**7, terminal=theirs) as sweep:
        os.close(theirs)
        shown = b""
        while not re.search(rb"0/4 runs +\d.* left", shown):  # Only a run's own progress gives a time so early.
            shown += os.read(ours, 2**16)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(120) == 130
    os.close(ours)
    wait_for(lambda: not any(worker.trainers() for worker in cluster.workers), seconds=30)
    assert set(table(cluster.copy_of("endless"), "members")["status"]) == {"cancelled"}


def test_a_link_that_is_cut_and_restored_costs_no_bit(cluster, local_bits):
    with cluster.sweep("cut", *RUNS) as sweep:
        sweep.until(lambda: len(cluster.runs_with_states("cut")) == 2)
        cluster.hosts[0].cut_off()
        try:
            time.sleep(10)  # Longer than a request to the store may be silent.
            assert "[4/4]" not in sweep.err
        finally:
            cluster.hosts[0].plug_in()
        assert sweep.wait(400) == 0, sweep.err
    assert bits(cluster.copy_of("cut")) == local_bits


# The last two tests each leave the cluster with less.


def test_a_killed_worker_costs_no_bit(cluster, local_bits):
    with cluster.sweep("killed", *RUNS) as sweep:
        with frozen(sweep.until(cluster.workers[1].trainers)):  # So the state is the other worker's.
            sweep.until(lambda: cluster.runs_with_states("killed"))
            cluster.workers[0].kill_all()
        assert sweep.wait(400) == 0, sweep.err
    assert json.loads(sweep.out)["trained"] == 4 and "continuing from its last saved state" in sweep.err
    assert bits(cluster.copy_of("killed")) == local_bits


def test_a_sweep_ends_when_its_scheduler_goes(cluster):
    with cluster.sweep("orphan", "--seeds", "0-1", "--steps", 10**7) as sweep:
        sweep.until(lambda: cluster.runs_with_states("orphan"))
        cluster.scheduler.kill_all()
        assert sweep.wait(400) == 1
    assert "the Dask scheduler is gone" in sweep.err.splitlines()[-1] and "Traceback" not in sweep.err, sweep.err
