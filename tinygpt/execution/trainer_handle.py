"""The parent's side of one trainer process: starting it, giving it a run, and noticing when it dies or hangs."""

import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from tinygpt.execution.messages import Listener, RunAdvanced, RunRequest, RunResult, RunWarned
from tinygpt.outcomes import RunStatus
from tinygpt.system.child_process import ChildProcess

# The libraries get one thread each, so that a `torch` run's bits do not depend on the worker count.
_ONE_THREAD = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")},
    "TOKENIZERS_PARALLELISM": "false",
}


class TrainerLost(Exception):
    """A trainer died or hung."""


@dataclass(frozen=True)
class WarmUp:
    """What a trainer imports and compiles before its first request: this store's client, and these runs' engines."""

    store: str
    settings: Sequence[str]
    """Each as JSON."""


class TrainerHandle:
    def __init__(self, gpu: str | None, warm_up: WarmUp | None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        environment = _ONE_THREAD | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        pipe = subprocess.PIPE
        command = ["tinygpt.execution.trainer", *([warm_up.store, *warm_up.settings] if warm_up else [])]
        self.process = ChildProcess(command, environment, stdin=pipe, stdout=pipe, stderr=self._errors)

    def train(
        self, request: RunRequest, listener: Listener, stall_seconds: float, threads: Callable[[], int]
    ) -> RunResult:
        """Raises TrainerLost if the trainer dies, or is silent for `stall_seconds`.

        Whenever the run reports its progress, it is told how many `threads` it may use from then on.
        """
        assert self.process.stdout
        self._send({"threads": 1})
        self._send({"request": asdict(request)})
        answers, unread = select.poll(), b""
        answers.register(self.process.stdout)
        while answers.poll(min(1000 * stall_seconds, 2**31 - 1)):
            if not (chunk := os.read(self.process.stdout.fileno(), 2**16)):
                raise TrainerLost(self._cause_of_death())
            *lines, unread = (unread + chunk).split(b"\n")
            for message in map(json.loads, lines):
                match message:
                    case {"result": result}:
                        return RunResult(**result | {"status": RunStatus(result["status"])})
                    case {"event": "progress", "step": step, "steps": steps}:
                        listener(RunAdvanced(request, step, steps))
                        self._send({"threads": threads()})
                    case {"event": "warning", "text": text}:
                        listener(RunWarned(request, text))
        raise TrainerLost(f"the trainer hung, silent for {stall_seconds:g} s. If it is only slow, raise stall_seconds.")

    def _send(self, message: dict[str, Any]) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # A dead trainer is noticed by the end of its output.
            os.write(self.process.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def _cause_of_death(self) -> str:
        if (status := self.process.wait()) < 0:
            return f"the trainer was killed by {signal.Signals(-status).name}. If memory ran out, use fewer workers."
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 500))
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the trainer ended with status {status}. {last_line}".strip()

    def close(self) -> None:
        """End the process. An idle trainer is first given a moment to delete its scratch folder."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.3)
        self.process.end()
        self.process.stdout.close()
        self._errors.close()
