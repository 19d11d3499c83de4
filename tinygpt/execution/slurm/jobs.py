"""One sweep's Slurm jobs: asking for them as runs wait, replacing those that end, and giving them back."""

import logging
import math
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from tinygpt.execution.pool import PoolSpec
from tinygpt.execution.slurm.nodes import SlurmNodes, run_command, slurm_environment
from tinygpt.system.errors import InputError, TinyGPTError, counted
from tinygpt.system.paths import cache_folder, starting_folder
from tinygpt.system.store_paths import slug

_SPARE_SECONDS = 60
"""A job that has nothing to do is kept for this long, since the next round would have to queue again."""
_REMINDER_SECONDS = 300
_MOST_FAILURES = 3
"""After this many in a row, with no run finished and no job ended well between them, no more jobs are asked for."""
_FAULTS = ("FAILED", "OUT_OF_MEMORY")
_ENDS = (*_FAULTS, "COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE")
# Its input closes when the sweep's process ends, even by `kill -9`.
_GIVING_BACK = 'trap "" HUP INT TERM; read _; scancel --user="$(id -u)" --name="$1"; rm -rf -- "$2"'


class SlurmJobs(ExitStack):
    """A Dask scheduler in this process, which admits only those who have its temporary key, and the jobs that do."""

    def __init__(self, nodes: SlurmNodes, pool_spec: PoolSpec) -> None:
        super().__init__()
        self._nodes, self._name = nodes, f"{slug(nodes.options['job_name'] or 'tinygpt')}-{secrets.token_hex(6)}"
        self._folder = nodes.folder("shared_temp_directory", cache_folder() / "slurm") / self._name
        self._logs = nodes.folder("log_directory", self._folder)
        self._live: dict[str, str] = {}
        """By id, the jobs that have not ended, each with what it is doing as long as it has no worker."""
        self._connected: set[str] = set()
        self._saw_progress: set[str] = set()
        """The jobs during which some run got further than it had ever been."""
        self.runs_per_job, self.working = nodes.runs_per_job(pool_spec), 0
        """The runs that a job trains at once, and the number of jobs that have their worker."""
        self._failures: list[str] = []
        self._changed_at = self._needed_at = time.monotonic()
        self._looked_at, self._said = -math.inf, dict[str, float]()
        with ExitStack() as opening:
            try:
                self._open(opening, pool_spec.cuda)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"cannot prepare for Slurm's jobs: {error.__cause__ or error}. Check the [slurm] table's interface "
                    "and directories."
                ) from None
            self.push(opening.pop_all())

    def _open(self, stack: ExitStack, cuda: bool) -> None:
        from dask import config
        from distributed import Client, Scheduler, Security, SpecCluster

        self._folder.mkdir(0o700, parents=True)
        command = ["sh", "-c", _GIVING_BACK, "sh", self._name, str(self._folder)]
        keeper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=slurm_environment(), start_new_session=True
        )
        assert keeper.stdin
        stack.callback(keeper.wait)
        stack.callback(keeper.stdin.close)
        self._lifeline = keeper.stdin.fileno()
        self._logs.mkdir(parents=True, exist_ok=True)

        security: Any = Security.temporary()
        (key_file := self._folder / "key.pem").touch(0o600)
        key_file.write_text(security.tls_worker_key + security.tls_worker_cert)
        options = self._nodes.listening | {"protocol": "tls", "security": security, "dashboard_address": "127.0.0.1:0"}
        options["allowed_failures"] = 10**6  # A long run outlasts any number of jobs.
        with config.set({"distributed.scheduler.http.routes": []}):  # These pages would ask for no key.
            cluster = SpecCluster(
                scheduler={"cls": Scheduler, "options": options}, security=security, silence_logs=logging.ERROR
            )
        self._scheduler: Any = stack.enter_context(cluster).scheduler
        self.client = stack.enter_context(closing(Client(cluster, set_as_default=False)))
        self._script = self._nodes.script(cluster.scheduler_address, key_file, self.runs_per_job, cuda=cuda)

    def note_finished_run(self) -> None:
        self._failures.clear()
        self.note_progress()

    def note_progress(self) -> None:
        self._saw_progress |= self._connected

    def keep(self, wanted: int) -> Iterator[str]:
        """Call it often, with the number of jobs that the unfinished runs could fill. Yields lines for the user."""
        now, wanted = time.monotonic(), min(wanted, self._nodes.most_jobs)
        present = list(dict.values(self._scheduler.workers))  # In one step, since the scheduler's thread changes them.
        workers = {str(it.name): bool(it.processing) for it in present}
        self._connected |= workers.keys()
        self.working = len(workers)
        if len(self._live) <= wanted:
            self._needed_at = now
        # Slurm is asked only while a job lacks its worker, and ever more rarely.
        is_settled = self._live.keys() <= workers.keys() and len(self._live) >= wanted
        if is_settled:
            self._changed_at = now
        elif now - self._looked_at > min(30, 2 + (now - self._changed_at) / 10):
            self._looked_at = now
            try:
                yield from self._look()
            except TinyGPTError as error:  # Slurm's controller may be restarting, which its jobs outlast.
                yield from self._remind(str(error))
                return
            yield from self._ask(wanted)
            waiting = [it for job, it in self._live.items() if job not in workers]
            if waiting:
                yield from self._remind(f"Slurm: {counted(len(waiting), 'job')} {', '.join(sorted(set(waiting)))}")
        if now - self._needed_at > _SPARE_SECONDS:
            self._needed_at = now
            idle = sorted((job for job in self._live if not workers.get(job)), key=workers.__contains__)
            self.give_back(idle[: max(0, len(self._live) - wanted)])

    def give_back(self, jobs: Sequence[str] | None = None) -> None:
        """By default, all."""
        if spare := list(self._live) if jobs is None else jobs:
            with suppress(TinyGPTError):
                run_command("scancel", *spare)
                self._live = {job: it for job, it in self._live.items() if job not in spare}

    def _look(self) -> Iterator[str]:
        listing = run_command(
            "squeue", "--all", "--states=all", "--noheader", f"--name={self._name}", "--format=%i|%T|%r"
        )
        found = {job: (state, reason) for job, state, reason in (it.split("|", 2) for it in listing.splitlines())}
        # An `sbatch` that gave no answer may still have queued its job.
        for job in self._live.keys() | {job for job, (state, _) in found.items() if state in ("PENDING", "RUNNING")}:
            state, reason = found.get(job, ("COMPLETED", ""))
            if state == "PENDING":
                self._live[job] = "waiting in the queue" + (f" ({reason})" if reason != "None" else "")
            elif state not in _ENDS:
                self._live[job] = f"{state.lower()} with no worker" if job in self._connected else "starting"
            else:
                del self._live[job]
                self._changed_at, line = time.monotonic(), f"Slurm job {job} ended as {state}"
                is_stuck = state == "TIMEOUT" and job not in self._saw_progress
                if state in _FAULTS or is_stuck or job not in self._connected:
                    self._failures.append(line := f"{line}. {self._diagnosis(job, state)}")
                else:
                    self._failures.clear()
                yield line

    def _diagnosis(self, job: str, state: str) -> str:
        if state == "OUT_OF_MEMORY":
            return "Raise slurm.memory."
        if state == "TIMEOUT" and job in self._connected:
            return "No run got further in it. A run that cannot be saved must fit in one job: raise slurm.walltime."
        try:
            log = self._log_of(job).read_text(errors="replace")
        except OSError:
            if state != "FAILED":
                return "It never started."
            return f"It left no log in {self._logs}. Set slurm.shared_temp_directory to a folder that the nodes share."
        if job not in self._connected and "Waiting to connect to" in log:
            return (
                f"It could not reach {self._scheduler.address}. Set slurm.interface to a network that the nodes share."
            )
        last = log.strip().rpartition("\n")[2][:300]
        return f"Its log{', which slurm.log_directory would keep,' * (self._logs == self._folder)} ends: {last}"

    def _log_of(self, job: str) -> Path:
        return self._logs / f"{self._name}-{job}.log"

    def _ask(self, wanted: int) -> Iterator[str]:
        options = [f"--job-name={self._name}", f"--output={self._log_of('%j')}", f"--chdir={starting_folder()}"]
        options += ["--parsable", "--no-requeue"]
        while len(self._live) < wanted and len(self._failures) < _MOST_FAILURES:
            try:
                answer = run_command("sbatch", *options, script=self._script, holding=[self._lifeline])
            except TinyGPTError as error:
                for line in self._remind(f"Slurm refused a job. {error}."):
                    if not self._live:  # With others, it is most likely a limit on their number.
                        self._failures.append(line)
                    yield line
                break
            self._live[answer.split()[-1].partition(";")[0]] = "waiting in the queue"
        if not self._live and len(self._failures) >= _MOST_FAILURES:
            raise TinyGPTError(f"{len(self._failures)} jobs in a row failed. {self._failures[-1]}")

    def _remind(self, line: str) -> Iterator[str]:
        """Yields a line unless it was said in the last few minutes."""
        if time.monotonic() - self._said.get(line, -math.inf) >= _REMINDER_SECONDS:
            self._said[line] = time.monotonic()
            yield line
