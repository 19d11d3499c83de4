"""The trainers that one sweep has on one machine."""

import json
import os
import queue
import select
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from tinygpt.execution.core_locks import hold_core
from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.execution.placement import place, visible_gpus
from tinygpt.system.child_process import ChildProcess
from tinygpt.system.limits import available_memory, usable_cores

ATTEMPTS = 3

# One thread each: the cores are filled with runs, and a `torch` run's bits do not depend on the worker count.
_ONE_THREAD = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")},
    "TOKENIZERS_PARALLELISM": "false",
}

Listener = Callable[[dict[str, Any]], None]


class _Lost(Exception):
    """A trainer died or hung."""


class _Trainer:
    def __init__(self, gpu: str | None, warm: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        environment = _ONE_THREAD | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        pipe = subprocess.PIPE
        command = ["tinygpt.execution.trainer", *warm]
        self.process = ChildProcess(command, environment, stdin=pipe, stdout=pipe, stderr=self._errors)

    def ask(self, order: RunRequest, on_event: Listener, stall_seconds: float) -> RunResult:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(asdict(order)).encode() + b"\n")
        answers, unread = select.poll(), b""
        answers.register(self.process.stdout)
        while answers.poll(min(1000 * stall_seconds, 2**31 - 1)):
            if not (chunk := os.read(self.process.stdout.fileno(), 2**16)):
                raise _Lost(self._last_words())
            *lines, unread = (unread + chunk).split(b"\n")
            for message in map(json.loads, lines):
                if "receipt" in message:
                    return RunResult(**message["receipt"])
                on_event(message)
        raise _Lost(f"the trainer hung, silent for {stall_seconds:g} s. If it is only slow, raise stall_seconds.")

    def _last_words(self) -> str:
        if (status := self.process.wait()) < 0:
            return f"the trainer was killed by {signal.Signals(-status).name}. If memory ran out, use fewer workers."
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 500))
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the trainer ended with status {status}. {last_line}".strip()

    def close(self) -> None:
        """An idle trainer is given a moment to tidy up."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.3)
        self.process.end()
        self.process.stdout.close()
        self._errors.close()


@dataclass(frozen=True)
class PoolSpec:
    """What a machine must know to provide a sweep's trainers."""

    token: str
    """Names the pool, in each process that has one."""
    workers: int | None
    memory: int
    cuda: bool
    stall_seconds: float


class Pool:
    def __init__(self, needs: PoolSpec) -> None:
        self.needs = needs
        gpus = visible_gpus() if needs.cuda else None
        self.seats = place(needs.workers or usable_cores(), needs.memory, available_memory(), gpus)
        self._trainers: dict[int, _Trainer] = {}
        self._free = queue.LifoQueue[int]()
        for seat in reversed(range(len(self.seats))):
            self._free.put(seat)
        self._stopped, self._changing = threading.Event(), threading.Lock()

    def warm(self, count: int, store_and_settings: Sequence[str]) -> None:
        """Start trainers ahead of their orders, to import and compile what this store and these settings need."""
        for seat in range(min(count, len(self.seats))):
            self._trainer(seat, store_and_settings)

    def _trainer(self, seat: int, warm: Sequence[str] = ()) -> _Trainer:
        with self._changing:
            if self._stopped.is_set():
                raise _Lost("stopped")
            if seat in self._trainers and self._trainers[seat].process.poll() is not None:
                self._trainers.pop(seat).close()
            if seat not in self._trainers:
                self._trainers[seat] = _Trainer(self.seats[seat], warm)
            return self._trainers[seat]

    def train(self, order: RunRequest, on_event: Listener) -> RunResult:
        """Blocks until a trainer and a core are free and the run has ended. Accidents are retried."""
        seat = self._free.get()
        try:
            with hold_core(len(self.seats), self._stopped):
                for attempt in range(1, ATTEMPTS + 1):
                    receipt = self._attempt(seat, order, on_event)
                    # The trainer has already waited for a store that fails.
                    if receipt.status != "failed" or receipt.store_failed or attempt == ATTEMPTS:
                        break
                    on_event({"event": "note", "text": f"trying again: {receipt.detail}"})
                return receipt
        finally:
            self._free.put(seat)
            if self._stopped.is_set():
                self._close(seat)

    def _attempt(self, seat: int, order: RunRequest, on_event: Listener) -> RunResult:
        try:
            return self._trainer(seat).ask(order, on_event, self.needs.stall_seconds)
        except _Lost as loss:
            self._close(seat)
            if self._stopped.is_set():
                return RunResult(order.run_id, "cancelled")
            return RunResult(order.run_id, "failed", str(loss))

    def _close(self, seat: int) -> None:
        with self._changing:
            trainer = self._trainers.pop(seat, None)
        if trainer:
            trainer.close()

    def stop(self) -> None:
        """End every trainer now. Orders in hand, and later ones, come back as cancelled."""
        with self._changing:
            self._stopped.set()
            idle = list(self._free.queue)
            busy = [trainer for seat, trainer in self._trainers.items() if seat not in idle]
        for trainer in busy:
            trainer.process.end()
        with ThreadPoolExecutor(len(self.seats)) as together:  # Each may take a moment.
            list(together.map(self._close, idle))


_pools: dict[str, Pool] = {}
_ended: set[str] = set()
_registering = threading.Lock()


def pool_for(needs: PoolSpec) -> Pool:
    """Tasks carry only `needs`, so that they can be sent to another machine; this finds or makes the pool there."""
    with _registering:
        pool = _pools.get(needs.token) or Pool(needs)
        if needs.token in _ended:
            pool.stop()
        else:
            _pools[needs.token] = pool
        return pool


def stop_pool(needs: PoolSpec) -> None:
    with _registering:
        _ended.add(needs.token)
        pool = _pools.pop(needs.token, None)
    if pool:
        pool.stop()
