"""What the engines of both float32 kernels do alike: a run's batches and state, and checked calls into the kernel."""

import copy
import ctypes
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import UNSCORED, Starts, every_start, next_batches, scored_count, windows_at
from tinygpt.engines.fused.fit import check_fit
from tinygpt.engines.fused.float32 import layout
from tinygpt.engines.fused.float32.arena import fill
from tinygpt.engines.fused.float32.grouping import Grouping
from tinygpt.engines.fused.float32.parameters import Parameters
from tinygpt.engines.fused.loading import load_kernel
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import GRADIENT_NORM, Floats, Heartbeat, Ranges, Tokens, Updates
from tinygpt.models.registry import layers
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError
from tinygpt.system.limits import available_memory

# Python sees signals only between calls into the kernel, so a call does about this much: a fraction of a second.
FLOPS_PER_CALL = 2 * 10**10
MOST_TOKENS_PER_CALL = 2**19


@cache
def entry_point(kernel: str) -> Any:
    """A kernel's `work`, compiled first if it is not in the cache."""
    return load_kernel(kernel).function("work", ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@cache
def _waiting_functions() -> dict[str, int | None]:
    library = ctypes.CDLL(None)
    functions = {"yield_core": library.sched_yield, "sleep": library.usleep}
    return {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}


class Worker(Protocol):
    """One thread's buffers."""

    record: NDArray[Any]
    lows: NDArray[np.float32]
    """With `highs`, each audited activation's range in each lane."""
    highs: NDArray[np.float32]


class Job(NamedTuple):
    """What a kernel needs for one kind of call."""

    phases: Sequence[bool]
    """For each of a step's phases before the update, whether it has a task for each group or just one."""
    most_turns: int
    workers: list[Worker]
    """Those that have been made so far."""
    new_worker: Callable[[], Worker]
    worker_bytes: int
    figures: Sequence[str] = ()
    """What it reports for each step after the loss, or the activations that it audits."""


class KernelEngine(ABC):
    """Engines share nothing, but each takes calls from one thread at a time."""

    _kernel: str
    _model: NDArray[Any]
    """The kernel's record."""
    _parameters: Parameters
    _grouping: Grouping

    def __init__(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> None:
        self._settings, self._vocabulary, self.heartbeat = settings, vocabulary, heartbeat
        self.window_flops = flops = sum(layer.flops for layer in layers(settings.model, vocabulary, settings.context))
        self._windows_per_call = min(FLOPS_PER_CALL // max(flops, 1), MOST_TOKENS_PER_CALL // settings.context)
        self._batches = Twister(seed if settings.training.streams == "single" else stream_seed(seed, "batches"))
        self._next_window, self._threads = 0, 1

    @abstractmethod
    def _job(self, mode: int) -> Job:
        """Point the kernel's record at what this mode needs."""

    @property
    def _optimizer(self) -> Any:
        return self._model["optimizer"]

    def use_threads(self, count: int) -> None:
        self._threads = max(1, count)

    def advance(self, tokens: Tokens, rates: Floats) -> Updates:
        """A non-finite loss is the last one returned, and its step changes no weight."""
        self._check_length(tokens)
        rates = np.ascontiguousarray(rates, np.float64)
        names, sizes = [*self._job(layout.TRAIN).figures, GRADIENT_NORM], np.zeros(len(rates), np.int64)
        figures = np.zeros((1 + len(names), len(rates)))
        # A backward pass costs twice the forward pass.
        steps_per_call = max(1, self._windows_per_call // (3 * self._settings.training.batch_size))
        for first in range(0, len(rates), steps_per_call):
            call = slice(first, first + steps_per_call)
            before = self._batches.state(), self._next_window
            starts, sizes[call] = self._draw(tokens, len(rates[call]))
            squares = np.full((len(rates[call]), int(self._optimizer["shard_count"])), math.nan)
            found = np.zeros((len(names), len(squares)))
            arrays = {"rates": rates[call], "losses": found, "squares": squares}
            self._run(layout.TRAIN, self._windows(tokens, starts), sizes[call], **arrays)
            norms = np.sqrt(np.cumsum(squares, axis=1)[:, -1])  # A running sum has one order on every CPU.
            figures[:, call], finite = [*found, norms], np.isfinite(found[0])
            updates = len(finite) if finite.all() else int(finite.argmin())
            self._optimizer["steps"] += updates
            self._model["dropout_steps"] += updates
            if updates < len(finite):
                # Leave the stream where it would be had no later step been asked for.
                self._batches.restore(before[0])
                self._next_window = before[1]
                self._draw(tokens, updates + 1)
                self._parameters.clear_gradients()
                figures, sizes = figures[:, : first + updates + 1], sizes[: first + updates + 1]
                break
        return Updates(figures[0], sizes, dict(zip(names, figures[1:], strict=True)))

    def _draw(self, tokens: Tokens, steps: int) -> tuple[Starts, NDArray[np.int64]]:
        """The starts of the next steps' windows, and how many each step has."""
        draws = self._batches.randint, lambda *asked: copy.deepcopy(self._batches).randint(*asked)
        starts, sizes, self._next_window = next_batches(tokens, self._settings, self._next_window, steps, *draws)
        return starts, sizes

    def gradients(self, tokens: Tokens, starts: Starts, step: int | None = None) -> tuple[Floats, Arrays]:
        """The windows' mean loss and further figures, and the gradient, under a step's dropout. Nothing is updated."""
        loss = np.zeros(1 + len(self._job(layout.DIFFERENTIATE).figures))
        if step is not None:
            self._model["dropout_steps"] = step
        self._run(layout.DIFFERENTIATE, self._windows(tokens, starts), losses=loss)
        own, tied = self._parameters.tensors("gradient"), self._parameters.tensors("tied_gradient")
        gradients = {
            name: np.array(gradient + tied[name] if name in tied else gradient, order="C")
            for name, gradient in own.items()
        }
        self._parameters.clear_gradients()
        return loss, gradients

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        # A running sum has one order, whatever the CPU and however the windows are divided among calls.
        total = 0.0
        for losses in self._losses(tokens, starts):
            total = float(np.cumsum(np.append(total, losses))[-1])
        return total / scored_count(tokens, starts, self._settings.context)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return np.concatenate(list(self._losses(tokens, starts)))

    def _losses(self, tokens: Tokens, starts: Starts) -> Iterator[Floats]:
        if not len(starts):
            raise ValueError("starts must be one or more numbers")
        for call in self._scoring_calls(len(starts)):
            losses = np.empty((len(starts[call]), self._settings.context), np.float32)
            wanted: dict[str, Any] = {"results": losses, "first_position": 0, "positions": self._settings.context}
            self._run(layout.EVALUATE, self._windows(tokens, starts[call]), **wanted)
            yield losses.astype(np.float64)

    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        count, positions = len(inputs), inputs.shape[1] - first
        if not 0 <= first < inputs.shape[1]:
            raise ValueError(f"inputs of {inputs.shape[1]} tokens have no position {first}")
        logits = np.empty((count * positions, self._vocabulary), np.float32)
        wanted = {"results": logits, "first_position": first, "positions": positions}
        self._run(layout.PREDICT, self._without_targets(inputs), **wanted)
        return logits.reshape(count, positions, -1).astype(np.float64)

    def ranges(self, inputs: Tokens) -> Ranges:
        """Both ends are NaN if any value is."""
        if inputs.shape[1:] != (self._settings.context,):
            raise ValueError(f"inputs must be [n, {self._settings.context}], not {list(inputs.shape)}")
        names = self._job(layout.AUDIT).figures
        lows, highs = np.full(len(names), math.inf), np.full(len(names), -math.inf)
        for call in self._scoring_calls(len(inputs)):
            for worker in self._run(layout.AUDIT, self._without_targets(inputs[call])):
                lows, highs = np.minimum(lows, worker.lows.min(1)), np.maximum(highs, worker.highs.max(1))
        # The choice between 0.0 and −0.0 depends on the CPU; adding zero settles it.
        lows, highs = np.where(np.isnan(highs), math.nan, lows) + 0.0, highs + 0.0
        return {
            name: (float(low), float(high))
            for name, low, high in zip(names, lows, highs, strict=True)
            if not low > high
        }

    def _scoring_calls(self, windows: int) -> Iterator[slice]:
        """Divide windows among calls, in whole groups for every thread."""
        for_all_threads = self._grouping.windows * self._threads
        count = max(1, self._windows_per_call // for_all_threads) * for_all_threads
        for first in range(0, windows, count):
            self.heartbeat()
            yield slice(first, first + count)

    def weights(self) -> Arrays:
        return {name: tensor.copy() for name, tensor in self._weight_views().items()}

    def load_weights(self, weights: Arrays) -> None:
        _copy_into(self._weight_views(), weights)
        self.weights_were_loaded()

    def _weight_views(self) -> Arrays:
        return self._parameters.tensors("value")

    def weights_were_loaded(self) -> None:  # noqa: B027
        """For an engine that has worked anything out from them."""

    def state(self) -> Arrays:
        return {name: array.copy() for name, array in self._state_views().items()}

    def restore(self, state: Arrays) -> None:
        views = self._state_views()
        _copy_into(views, state)
        self.weights_were_loaded()
        seed, dropout_steps = views["random/dropout"]
        steps = np.array([0, *(it for name, it in views.items() if name.startswith("optimizer/steps/"))])
        try:
            self._batches.restore(state["random/twister"])
        except ValueError:
            raise InputError("the saved state of the random streams is damaged") from None
        if not 0 <= steps.min() <= steps.max() < 2**62:
            raise InputError("the saved state of the optimizer is damaged")
        self._optimizer["steps"], self._next_window = int(steps.max()), int(state["random/next_window"])
        self._model["dropout_seed"], self._model["dropout_steps"] = seed, dropout_steps

    def _state_views(self) -> Arrays:
        """The optimizer's arrays have the torch engine's names and shapes, so either engine continues the other's."""
        views: Arrays = {f"weights/{name}": tensor for name, tensor in self._weight_views().items()}
        seconds = self._parameters.tensors("second_moment")
        for name, first in self._parameters.tensors("first_moment").items():
            if name not in seconds:
                views[f"optimizer/momentum/{name}"] = first
            else:
                views[f"optimizer/first_moment/{name}"] = first
                views[f"optimizer/second_moment/{name}"] = seconds[name]
                views[f"optimizer/steps/{name}"] = np.array(self._optimizer["steps"], np.float64)
        return views | {
            "random/twister": self._batches.state(),
            "random/dropout": np.array([self._model["dropout_seed"], self._model["dropout_steps"]]),
            "random/next_window": np.array(self._next_window),
        }

    def _check_length(self, tokens: Tokens) -> None:
        if not every_start(tokens, context := self._settings.context):
            raise InputError(f"context {context} needs {context + 1} tokens; the text has {len(tokens)}")

    def _windows(self, tokens: Tokens, starts: Starts) -> Tokens:
        self._check_length(tokens)
        count = len(every_start(tokens, self._settings.context))
        if not len(starts) or not 0 <= starts.min() <= starts.max() < count:
            raise ValueError(f"starts must be one or more numbers from 0 to {count - 1}")
        return windows_at(tokens, starts, self._settings.context)

    def _without_targets(self, inputs: Tokens) -> Tokens:
        """Inputs padded to whole windows. No position sees the padding, which comes after it."""
        if inputs.shape[1] > self._settings.context:
            raise ValueError(f"inputs of {inputs.shape[1]} tokens exceed the context of {self._settings.context}")
        windows = np.zeros((len(inputs), 2, self._settings.context), inputs.dtype)
        windows[:, 0, : inputs.shape[1]] = inputs
        return windows

    def _run(
        self, mode: int, windows: Tokens, batch_sizes: NDArray[np.int64] | None = None, **fields: Any
    ) -> list[Worker]:
        """One call of the kernel, with further fields of `layout.CALL`. Returns the workers that took part."""
        is_scored = (targets := windows[:, 1]) != UNSCORED
        least = min(windows[:, 0].min(), targets.min(where=is_scored, initial=0))
        if not 0 <= least <= windows.max() < self._vocabulary:  # the kernel checks no bounds
            raise InputError(f"token ids must be from 0 to {self._vocabulary - 1}. Use the model's tokenizer.")
        batch_starts = np.cumsum([0, *([len(windows)] if batch_sizes is None else batch_sizes)], dtype=np.int64)
        groups = -(-int(np.diff(batch_starts).max()) // self._grouping.windows)
        job, threads = self._job(mode), min(self._threads, groups)
        if threads > len(
            job.workers
        ):  # Each has buffers of its own, so no more are used than half the free memory holds.
            affordable = available_memory() // (2 * job.worker_bytes) if threads > 1 else 0
            threads = min(threads, max(1, len(job.workers) + affordable))
        job.workers[:] = job.workers[: self._threads] + [job.new_worker() for _ in range(threads - len(job.workers))]
        workers, counters = job.workers[:threads], np.zeros(2 + job.most_turns, layout.COUNTER)
        for worker in workers if mode == layout.AUDIT else ():
            worker.lows[:], worker.highs[:] = math.inf, -math.inf

        tasks = np.where(job.phases, groups, 1)
        fields |= {"mode": mode, "windows": np.ascontiguousarray(windows, np.int32), "batch_starts": batch_starts}
        fields |= {
            "scored": np.add.reduceat(is_scored.sum(1), batch_starts[:-1]),
            "phases": np.arange(len(tasks)).repeat(tasks),
            "phase_starts": (tasks.cumsum() - tasks).repeat(tasks),
        }
        fields |= {"steps": len(batch_starts) - 1, "tasks": tasks.sum(), "threads": threads, "diverged": 0}
        fields |= {"claimed": counters, "finished": counters[1:], "turns": counters[2:]}
        fill(self._model["call"], fields | (_waiting_functions() if threads > 1 else {}))
        work = entry_point(self._kernel)

        # Each thread holds on to the call's arrays, in case Ctrl-C ends this function while it still reads them.
        def run(worker: Worker, _arrays: object = fields) -> None:
            work(self._model.ctypes.data, worker.record.ctypes.data)

        others = [threading.Thread(target=run, args=(worker,)) for worker in workers[1:]]
        started = []
        try:
            for thread in others:
                thread.start()
                started.append(thread)
            run(workers[0])
        finally:
            for thread in started:
                thread.join()
        return workers


def _copy_into(views: Arrays, arrays: Arrays) -> None:
    check_fit(arrays, views)
    with np.errstate(over="ignore"):  # float64 beyond float32's range becomes infinite, and the run diverges
        for name, view in views.items():
            view[...] = arrays[name]
