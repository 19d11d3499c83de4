"""A Slurm cluster of one node with four cores, on a host of its own."""

import os
import secrets
import shutil
import socket
from contextlib import ExitStack, contextmanager

from tests.rigs.hosts import hosts
from tests.rigs.processes import wait_for

NO_SLURM = "Slurm is not installed. Install Debian's slurmctld, slurmd, slurm-client and munge."
# Nothing binds a job to cores or limits its memory, so it is up to tinygpt to keep to what it was given.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
NodeName={name} NodeAddr={address} CPUs=4 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


def has_slurm():
    return all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch")))


class Slurm:
    def __init__(self, host, folder):
        self.host, self.env = host, {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self, *command, env=None):
        return self.host.start(*command, env=self.env | (env or {}))

    def run(self, *command, env=None, status=0):
        return self.host.run(*command, env=self.env | (env or {}), status=status)

    def jobs(self, states="pending,running,completing"):
        return self.run("squeue", "--noheader", f"--states={states}", "--format=%i").out.split()


@contextmanager
def slurm_cluster(root):
    folder = root / "slurm"
    (folder / "spool").mkdir(parents=True)
    with hosts(1, root) as [host], ExitStack() as daemons:
        slurm, name = Slurm(host, folder), socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(name=name, address=host.address, folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # It uses none, and the host has none to detect.
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        munge = [
            f"--{it}={folder}/munge.{it.partition('-')[0]}" for it in ("key-file", "socket", "pid-file", "seed-file")
        ]
        daemons.enter_context(slurm.start("munged", "--foreground", "--force", *munge)).until(
            (folder / "munge.socket").exists
        )
        controller = daemons.enter_context(slurm.start("slurmctld", "-D"))
        controller.until(lambda: "Running as primary controller" in controller.err)
        daemons.enter_context(slurm.start("slurmd", "-D")).until(
            lambda: "idle" in slurm.run("sinfo", "--noheader", "--format=%t").out.split()
        )
        try:
            yield slurm
        finally:  # A job is no child of the daemons.
            slurm.run("scancel", f"--user={os.getuid()}")
            wait_for(lambda: not slurm.jobs())
