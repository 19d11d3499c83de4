"""What `--slurm` asks for, with an `sbatch` that only keeps its script. `flows/test_slurm.py` has a real cluster."""

import os
from dataclasses import replace

import psutil
import pytest

from tinygpt.execution.placement import MemoryNeed
from tinygpt.execution.pool import Pool, PoolSpec
from tinygpt.execution.slurm.nodes import SlurmNodes
from tinygpt.execution.slurm.options import SlurmOptions
from tinygpt.sweeps.preparing import prepare
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.system.errors import InputError


@pytest.fixture
def planned(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\ncat > {tmp_path}/script")
    (tmp_path / "sbatch").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def plan(*overrides, slurm=2, dask=None):
        request = SweepRequest([], {"recipe": "speedrun-3"}, overrides, tmp_path / "store", dask=dask, slurm=slurm)
        with prepare(request) as submission:
            return submission.plan

    return plan


def test_the_table_reaches_the_script_and_no_id(planned, tmp_path):
    plan = planned("slurm.account=1234", "slurm.walltime=01:30:00", "slurm.cores=8", "slurm.memory=6GiB")
    lines = {f"#SBATCH {it}" for it in ("-A 1234", "-t 01:30:00", "--cpus-per-task=8", "--mem=6G")}
    assert lines <= set((tmp_path / "script").read_text().splitlines())
    assert plan.sweep_id == planned(slurm=None).sweep_id


@pytest.mark.usefixtures("planned")
def test_a_job_takes_as_many_runs_as_its_cores_and_its_memory_hold():
    nodes = SlurmNodes(8, SlurmOptions(cores=16, memory="8GiB"))
    specs = [
        PoolSpec("", workers, MemoryNeed(need), False, 1) for workers, need in [(None, 1), (3, 1), (None, 3 << 30)]
    ]
    assert list(map(nodes.runs_per_job, specs)) == [16, 3, 2]


@pytest.mark.parametrize(
    ("overrides", "device", "gpus"),
    [
        (["device=auto"], "cpu", []),
        (["device=cuda"], "cuda", ["#SBATCH --gres=gpu:1"]),
        (["device=auto", 'slurm.job_extra_directives=["--gpus=2"]'], "cuda", ["#SBATCH --gpus=2"]),
    ],
)
def test_the_jobs_and_the_runs_agree_on_the_device(planned, tmp_path, overrides, device, gpus):
    [settings] = [it.settings for it in planned("precision=auto", *overrides).configurations]
    assert (settings["device"], settings["precision"]) == (device, "float32")
    assert [it for it in (tmp_path / "script").read_text().splitlines() if "#SBATCH --g" in it] == gpus


@pytest.mark.parametrize(
    ("override", "options", "message"),
    [
        ("slurm.partition=short", {}, "Did you mean 'queue'"),
        ("slurm.security=false", {}, "behind TLS"),
        ("slurm.memory=8", {}, 'such as "8GB"'),
        ("slurm.memory=lots", {}, 'such as "8GB"'),
        ("slurm.memory=100MB", {}, "Raise slurm.memory"),
        ("slurm.queue=a b", {}, "no spaces"),
        ("slurm.interface=absent0", {}, "no network interface 'absent0'"),
        ("slurm.scheduler_options.port=99999", {}, "up to 65535"),
        ('slurm.job_extra_directives=["--array=0-2"]', {}, "Remove --array"),
        ("slurm=4", {}, "--slurm gives the number of jobs"),
        ("", {"slurm": 0}, "should be 1 to"),
        ("", {"dask": "tcp://127.0.0.1:1"}, "Leave out --dask"),
    ],
)
def test_mistakes_are_named(planned, override, options, message):
    with pytest.raises(InputError, match=message):
        planned(override, **options)


@pytest.mark.parametrize(("megabytes", "trainers"), [(1000, 1), (5000, 4)])
def test_trainers_in_an_allocation_leave_memory_for_the_server(tmp_path, monkeypatch, megabytes, trainers):
    held = psutil.Process().memory_info().rss // 2**20
    monkeypatch.setenv("SLURM_JOB_ID", "1"), monkeypatch.setenv("SLURM_MEM_PER_NODE", str(held + 400 + megabytes))
    with prepare(SweepRequest([], {"recipe": "speedrun-3"}, None, tmp_path / "store", 4)) as submission:
        assert Pool(replace(submission.pool_spec, memory=MemoryNeed(600 * 2**20))).size == trainers
