"""A short outage of the store is ridden out, and a long one ends the sweep with a clear message."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from itertools import count

import pytest

from tests.rigs.invariants import violations
from tests.rigs.processes import COMMAND, background
from tests.rigs.proxy import FAULTS, proxy_to
from tests.rigs.stores import bits, fill, sweep_here, table
from tinygpt.store.store import Store
from tinygpt.store.upkeep.verification import verify

pytestmark = pytest.mark.slow

SEEDS, STEPS = "0-11", 3000
SWEEP = ("sweep", "--corpus", "builtin:prose", "--seeds", SEEDS, "--steps", STEPS, "--set", "audit.windows=8")
SWEEP += ("--workers", 1)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    fill(store := tmp_path_factory.mktemp("undisturbed"), SEEDS, **{"training.steps": STEPS})
    return bits(store)


@pytest.fixture
def proxy(minio):
    with proxy_to(minio["AWS_ENDPOINT_URL"]) as started:
        yield started


def test_short_outages_of_every_kind_are_ridden_out(api, s3_store, proxy, undisturbed):
    with background(COMMAND, *SWEEP, "--store", s3_store, env={"AWS_ENDPOINT_URL": proxy.url}) as sweep:
        for done, fault in enumerate(FAULTS, 1):
            sweep.until(lambda: f"[{done}/12]" in sweep.err)  # noqa: B023
            proxy.hits, proxy.fault = 0, fault
            sweep.until(lambda: proxy.hits)
            time.sleep(0.5)
            proxy.fault = None
        assert sweep.wait(400) == 0, sweep.err
        assert "failed:" not in sweep.err and "trying again" not in sweep.err
    assert bits(s3_store) == undisturbed


@pytest.mark.parametrize(("fault", "words"), [("503", "answered 503"), ("hang", "does not answer")])
def test_a_long_outage_ends_the_sweep(api, s3_store, proxy, undisturbed, fault, words):
    impatient = {"AWS_ENDPOINT_URL": proxy.url, "TINYGPT_STORE_PATIENCE": "2"}
    with background(COMMAND, *SWEEP, "--store", s3_store, "--json", env=impatient) as sweep:
        sweep.until(lambda: "[2/12]" in sweep.err)
        proxy.fault = fault
        assert sweep.wait(400) == 1
        assert words in sweep.err.splitlines()[-1] and "Traceback" not in sweep.err
        assert json.loads(sweep.out)["trained"] >= 2
    finished = {key: entry for key, entry in Store(s3_store).files.list_under(["runs"]).items() if "run.json" in key}

    assert fill(s3_store, SEEDS, **{"training.steps": STEPS}).trained == 12 - len(finished)
    assert bits(s3_store) == undisturbed


@pytest.fixture
def mount(tmp_path):
    """A small file system of the test's own, which can be resized or made read-only."""
    (folder := tmp_path / "disk").mkdir()

    def run(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode

    if not shutil.which("mount") or os.geteuid() != 0 or run("size=900k"):
        pytest.skip("mounting a small disk needs root on Linux")
    yield folder, lambda options: run(f"remount,{options}")
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_and_a_read_only_store(tinygpt, mount, undisturbed):
    disk, remount = mount
    assert "No space left on device. Free some space" in tinygpt(*SWEEP, "--store", disk, status=1).stderr
    assert 0 < len(list(disk.glob("runs/*/run.json"))) < 12 and not list(disk.rglob("*.partial"))

    remount("size=20m")
    fill(disk, SEEDS, **{"training.steps": STEPS})
    assert bits(disk) == undisturbed

    remount("ro")
    assert "read-only" in tinygpt(*SWEEP, "--store", disk, "--seeds", 99, status=2).stderr
    assert "12/12" in tinygpt("compare", "--store", disk).stdout


@pytest.mark.parametrize("limit", ["size=2m", "size=20m,nr_inodes=200"])
def test_prune_makes_room_on_a_full_disk(tinygpt, mount, limit):
    disk, remount = mount
    assert remount(limit) == 0
    store, names = disk / "store", count()
    sweep_here(store, "0-3", "old"), sweep_here(store, "3-4", "new")
    for sweep, runs_left in (("old", 2), ("new", 0)):  # The first shares a run with the second.
        with suppress(OSError):
            while True:
                (disk / f"filler-{next(names)}").write_bytes(bytes(4096))
        tinygpt("prune", sweep, "--yes", "--store", store)
        found = verify(Store(store), repair=False)
        assert (found.runs, found.faults, violations(store)) == (runs_left, [], [])


def test_a_sweep_whose_every_run_fails_stops_early(tinygpt, tmp_path):
    (tmp_path / "runs").write_text("a file where the runs' folder should be")
    stopped = tinygpt("sweep", "--seeds", "0-199", "--steps", 5, "--workers", 1, "--store", tmp_path, status=1)
    assert "the first 6 runs all failed, so the sweep stopped: cannot write" in stopped.stderr
    assert dict(table(tmp_path, "members")["status"].value_counts().rows()) == {"failed": 6, "cancelled": 194}
