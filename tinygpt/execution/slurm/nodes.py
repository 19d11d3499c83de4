"""The nodes that a sweep will ask Slurm for, as a login node can know them: by the script of its jobs."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from tinygpt.data.datasets import Dataset
from tinygpt.execution.cluster import Machines
from tinygpt.execution.placement import memory_need, place
from tinygpt.execution.pool import PoolSpec
from tinygpt.execution.slurm.options import SlurmOptions
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.limits import MIB, readable_bytes
from tinygpt.system.paths import starting_folder
from tinygpt.training.checks import resolve_auto

_DEFAULT_CORES = 4
_DEFAULT_BYTES_PER_CORE = 2**30
_WORKER_BYTES = 150 * MIB
_COMMAND_SECONDS = 60
_MISLEADING = ("SQUEUE_", "SCANCEL_", "SLURM_MEM_PER_")
"""These variables hide jobs from Slurm's commands, or describe an allocation that the sweep itself runs in."""


def slurm_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_MISLEADING)}


def run_command(*command: str, script: str = "", holding: Sequence[int] = ()) -> str:
    """What one of Slurm's commands prints. It is `holding` those descriptors open until it ends."""
    try:
        done = subprocess.run(
            command,
            input=script,
            env=slurm_environment(),
            pass_fds=holding,
            capture_output=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TinyGPTError(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s") from None
    if done.returncode:
        lines = (line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines())
        raise TinyGPTError(f"{command[0]} says: {'; '.join(filter(None, lines)).rstrip('.')}")
    return done.stdout


def _import_jobqueue() -> None:
    """That adds its defaults to Dask's configuration. It would also make Ctrl-C exit with status 0."""
    from unittest import mock

    with mock.patch("signal.signal"):
        import_module("dask_jobqueue")


def _listening(given: Mapping[str, Any], interface: str | None) -> dict[str, Any]:
    """Where the scheduler listens."""
    place = {key: given[key] for key in ("host", "interface") if key in given}
    place = place or ({"interface": interface} if interface else {"host": socket.gethostname()})
    if (name := place.get("interface")) and name not in (known := psutil.net_if_addrs()):
        raise InputError(
            f"this machine has no network interface {name!r}. Set slurm.interface to one of {', '.join(known)}."
        )
    if (port := given.get("port", 0)) not in range(2**16):
        raise InputError(f"slurm.scheduler_options.port is {port!r}, but should be a number up to 65535")
    return place | {"port": port}


class SlurmNodes(Machines):
    is_remote = True

    def __init__(self, most_jobs: int, options: SlurmOptions) -> None:
        try:
            _import_jobqueue()
            from dask import config
            from dask.utils import parse_bytes
        except ImportError:
            raise InputError('--slurm needs the extra: pip install ".[slurm]" in the checkout.') from None
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs the command sbatch, which is not on the PATH. Run it on a login node.")
        site = {key: config.get(f"jobqueue.slurm.{key}", None) for key in SlurmOptions.model_fields}
        self.most_jobs, self.options = most_jobs, site | options.model_dump(exclude_unset=True, exclude_none=True)
        self._cores: int = self.options["cores"] or _DEFAULT_CORES
        try:
            self._bytes = parse_bytes(self.options["memory"] or self._cores * _DEFAULT_BYTES_PER_CORE)
        except ValueError:
            raise InputError(f'slurm.memory is {self.options["memory"]!r}, but should be such as "8GB"') from None
        self._directives = list(self.options["job_extra_directives"] or ())
        if any(re.search(r"--array|(^| )-a", it) for it in self._directives):
            raise InputError("--slurm gives the number of jobs. Remove --array from slurm.job_extra_directives.")
        self.listening = _listening(self.options["scheduler_options"] or {}, self.options["interface"])
        self._asks_for_gpu = any(re.search(r"--gres[= ]\S*gpu|--gpus|(^| )-G", it) for it in self._directives)

    def resolve_auto(self, settings: Settings) -> Settings:
        """What the login node has says nothing of the others, so `auto` takes what every node of that kind has."""
        device = "cuda" if self._asks_for_gpu and settings.engine != "fused" else "cpu"
        chosen = {"device": device, "precision": "float32"}
        return resolve_auto(
            settings.model_copy(update={k: v for k, v in chosen.items() if vars(settings)[k] == "auto"})
        )

    def check_device(self, settings: Settings) -> None:
        if settings.device == "mps":
            raise InputError("Slurm's nodes have no device mps. Use --device cuda or --device cpu.")

    def check_memory(self, settings: Settings, dataset: Dataset) -> None:
        if (needed := memory_need(settings, dataset.tokenizer.vocabulary).host + _WORKER_BYTES) > self._bytes:
            raise InputError(
                f"a job needs about {readable_bytes(needed)} of memory, and asks for {readable_bytes(self._bytes)}. "
                'Raise slurm.memory, which is such as "8GB".'
            )

    def check_runs(self, settings: Sequence[Settings]) -> None:
        script = self.script("tls://unknown", Path(os.devnull), 1, cuda=any(it.device == "cuda" for it in settings))
        try:
            run_command("sbatch", "--test-only", script=script)
        except TinyGPTError as error:
            raise InputError(f"Slurm would refuse the jobs. {error}. Check the sweep file's [slurm] table.") from None

    def runs_per_job(self, pool_spec: PoolSpec) -> int:
        workers = min(self._cores, pool_spec.workers or self._cores)
        return len(place(workers, pool_spec.memory, self._bytes - _WORKER_BYTES))

    def folder(self, key: str, default: Path) -> Path:
        return starting_folder() / Path(os.path.expandvars(self.options[key] or default)).expanduser()

    def script(self, scheduler: str, key_file: Path, runs: int, *, cuda: bool) -> str:
        """That of a job with one Dask worker, which is named by the job's id and takes that many `runs` at once."""
        from dask_jobqueue.slurm import SLURMJob

        arguments = [f"--tls-{part}={shlex.quote(str(key_file))}" for part in ("ca-file", "cert", "key")]
        arguments += ["--preload=tinygpt.execution.slurm.worker", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        arguments += [f"--nthreads={runs}"]
        ours: dict[str, Any] = {
            "cores": self._cores,
            "memory": self._bytes,
            "job_extra_directives": self._directives + ["--gres=gpu:1"] * (cuda and not self._asks_for_gpu),
            # The profiler would slow the runs.
            "job_script_prologue": [
                "export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=false",
                *(self.options["job_script_prologue"] or ()),
            ],
            # Without `exec`, Slurm's SIGTERM would end the shell, and with it the job, before the runs are saved.
            "python": f"exec {self.options['python'] or shlex.quote(sys.executable)} -P",
            "worker_extra_args": [*(self.options["worker_extra_args"] or ()), *arguments],
            "log_directory": None,
        }
        given = {k: v for k, v in self.options.items() if k not in ("shared_temp_directory", "scheduler_options")}
        job = SLURMJob(scheduler, "$SLURM_JOB_ID", processes=1, nanny=False, protocol="tls", **given | ours)
        return str(job.job_script())
