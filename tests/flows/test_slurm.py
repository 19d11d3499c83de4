"""Sweeps in the jobs of a real Slurm cluster."""

import json
import re
import signal
import sys

import pytest

from tests.conftest import need
from tests.rigs.hosts import NO_NAMESPACES, can_make_hosts
from tests.rigs.processes import COMMAND, wait_for
from tests.rigs.slurm import NO_SLURM, has_slurm, slurm_cluster
from tests.rigs.stores import bits, sweep_in_process
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.training.history import run_of_state, unpack_state

pytestmark = pytest.mark.slow

SWEEP = """
recipe = "speedrun-3"
corpora = ["builtin:prose"]
seeds = "0-5"
training.steps = 40
checkpoint.save_seconds = 1000

[slurm]
cores = 1
interface = "eth0"
"""
# Prints what answers on each listening port of the given processes, to someone without the key.
STRANGER = """
import sys, urllib.request, psutil, ssl, socket
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
for process in psutil.process_iter(["cmdline"]):
    if not any(sys.argv[1] in word for word in process.info["cmdline"] or ()) or process == psutil.Process():
        continue
    for address in (it.laddr for it in process.net_connections() if it.status == "LISTEN"):
        try:
            print(opener.open("http://%s:%d/health" % address).read())
        except urllib.error.HTTPError as error:
            print(error.code)
        except OSError:
            try:
                print(context.wrap_socket(socket.create_connection(address, 10)).recv(1) or "refused")
            except (ssl.SSLError, ConnectionError):
                print("refused")
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    need(has_slurm(), NO_SLURM)
    need(can_make_hosts(), NO_NAMESPACES)
    with slurm_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def command(slurm, tmp_path):
    """That of a sweep. Afterwards no job and no key may be left."""
    (tmp_path / "sweep.toml").write_text(f'{SWEEP}shared_temp_directory = "{tmp_path}/for jobs"\n')
    yield COMMAND, "sweep", tmp_path / "sweep.toml", "--store", tmp_path / "store"
    wait_for(lambda: not slurm.jobs() and not list(tmp_path.glob("for jobs/*")), seconds=40)


def endless_run(folder, then="pass"):
    """The options of a run whose every update in a job leaves a file `began-JOB`, and runs the statement `then`."""
    # Only an update has a batch of 7. The model is also called to measure it, while there is nothing yet to save.
    (folder / "net.py").write_text(
        "import os, time, torch\n"
        "class Net(torch.nn.Embedding):\n"
        "    def __init__(self, vocabulary, context):\n"
        "        super().__init__(vocabulary, vocabulary)\n"
        "    def forward(self, tokens):\n"
        "        if self.training and len(tokens) == 7 and 'SLURM_JOB_ID' in os.environ:\n"
        f"            open('{folder}/began-' + os.environ['SLURM_JOB_ID'], 'w').close()\n"
        f"            {then}\n"
        "        return super().forward(tokens)\n"
    )
    settings = ("--set", "training.batch_size=7", "--set", f"model.kind={folder}/net.py:Net")
    return "--steps", 10**8, "--engine", "torch", *settings


def training_job(slurm, sweep, folder, count):
    """Waits until that many jobs have begun to train an `endless_run`, and returns the one that still does."""
    sweep.until(lambda: len(list(folder.glob("began-*"))) == count)
    [job] = slurm.jobs("running")
    return job


def test_a_sweep_waits_in_the_queue_and_has_a_local_sweeps_bits(slurm, command, tmp_path):
    with slurm.start(*command, "--slurm", 2, "--json", "--set", "slurm.queue=closed") as sweep:
        sweep.until(lambda: "2 jobs waiting in the queue (PartitionDown)" in sweep.err)
        jobs = slurm.jobs()
        for job in jobs:
            slurm.run("scontrol", "update", f"JobId={job}", "Partition=main")
        assert sweep.wait(400) == 0, sweep.err
    assert len(jobs) == 2 and json.loads(sweep.out)["trained"] == 6 and "Traceback" not in sweep.err
    with sweep_in_process(SweepRequest([tmp_path / "sweep.toml"], store=tmp_path / "local")) as local:
        local.work()
    assert bits(tmp_path / "store") == bits(tmp_path / "local")


def test_a_run_outlasts_a_cancelled_job_and_a_time_limit_and_a_killed_sweep_gives_its_job_back(
    slurm, command, tmp_path
):
    def saved_step():
        states = sorted(tmp_path.glob("store/runs/*/resume-*.safetensors"))
        return unpack_state(state := states[-1].read_bytes(), run_of_state(state))[0].step if states else 0

    # As a user's code, it trains in a process of its own, which Slurm's signal reaches too.
    with slurm.start(*command, *endless_run(tmp_path), "--seeds", 0, "--slurm", 3) as sweep:
        first = training_job(slurm, sweep, tmp_path, 1)
        assert slurm.jobs() == [first] and not saved_step()
        answers = [slurm.run(sys.executable, "-c", STRANGER, it).out.split() for it in (str(command[2]), "for jobs/")]
        assert [set(it) for it in answers] == [{"404", "refused"}, {"refused"}]

        slurm.run("scancel", first)
        second, saved = training_job(slurm, sweep, tmp_path, 2), saved_step()
        assert saved and f"job {first} ended as CANCELLED" in sweep.err
        slurm.run("scontrol", "update", f"JobId={second}", "EndTime=now+1")
        training_job(slurm, sweep, tmp_path, 3)
        assert saved_step() > saved and f"job {second} ended as TIMEOUT\n" in sweep.err
        sweep.until(lambda: sweep.err.count("continuing from its last saved state") == 2)
        saved = saved_step()
        sweep.kill()
        wait_for(lambda: saved_step() > saved, seconds=40)


def test_no_more_jobs_are_spent_on_runs_that_get_no_further(slurm, command, tmp_path):
    with slurm.start(*command, *endless_run(tmp_path, "time.sleep(1000)"), "--seeds", 0, "--slurm", 1) as sweep:
        for count in (1, 2, 3):
            job = training_job(slurm, sweep, tmp_path, count)
            slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
        assert sweep.wait(400) == 1, sweep.err
    assert f"error: 3 jobs in a row failed. Slurm job {job} ended as TIMEOUT. No run got further in it" in sweep.err


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_jobs_in_the_queue_are_given_back(slurm, command, ending, status):
    with slurm.start(*command, "--slurm", 3, "--set", "slurm.queue=closed") as sweep:
        sweep.until(lambda: "3 jobs waiting" in sweep.err)
        sweep.send_signal(ending)
        wait_for(lambda: not slurm.jobs(), seconds=40)
        assert sweep.wait(60) == status and "Traceback" not in sweep.err, sweep.err


def test_what_slurm_refuses_or_cannot_start_comes_with_its_reason(slurm, command, tmp_path):
    assert "invalid partition" in slurm.run(*command, "--slurm", 1, "--set", "slurm.queue=absent", status=2).err.lower()
    assert "(gres)" in slurm.run(*command, "--slurm", 1, "--device", "cuda", "--dry-run", status=2).err
    assert not (tmp_path / "store").exists()
    broken = slurm.run(*command, "--slurm", 3, "--set", "slurm.python=/absent/python", status=1).err
    # The first two that fail may be replaced before the third is seen.
    assert re.search(r"error: [345] jobs in a row failed.*/absent/python: No such file", broken)


def test_a_sweep_in_one_allocation_keeps_to_what_it_was_given(slurm, command, tmp_path):
    script = "from tinygpt.system.limits import *; print(usable_cores(), available_memory() // MIB)"
    lines = [f'{sys.executable} -c "{script}"', " ".join(["exec", *map(str, command)])]
    options = ("--wait", "--cpus-per-task=1", "--mem=2G", f"--output={tmp_path}/log")
    slurm.run("sbatch", *options, "--wrap", "\n".join(lines))
    cores, memory, *_ = (log := (tmp_path / "log").read_text()).split()
    assert cores == "1" and 1900 < int(memory) < 2048 and "6 trained" in log
