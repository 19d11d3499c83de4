"""The GPT kernel behind the `Engine` protocol: a run's state, and checked calls into the kernel."""

import ctypes
import math
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts, adjacent_windows, gather, overlapping_windows
from tinygpt.engines.fused.fit import check_fit
from tinygpt.engines.fused.gpt import layout
from tinygpt.engines.fused.gpt.arena import fill
from tinygpt.engines.fused.gpt.initial import initial_weights
from tinygpt.engines.fused.gpt.memory import Plan, SharedMemory, WorkerMemory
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
def entry_point() -> Any:
    """kernel.py's `work`, compiled first if it is not in the cache."""
    return load_kernel("gpt").function("work", ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@cache
def _waiting_functions() -> dict[str, int | None]:
    library = ctypes.CDLL(None)
    functions = {"yield_core": library.sched_yield, "sleep": library.usleep}
    return {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}


class GPTEngine:
    """Engines share nothing, but each takes calls from one thread at a time."""

    def __init__(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat = lambda: None) -> None:
        self._settings, self._heartbeat, self._plan = settings, heartbeat, Plan(settings, vocabulary)
        self._shared, self._workers = SharedMemory(self._plan), [WorkerMemory(self._plan)]
        self._threads = 1
        self._counters = np.zeros(2 + self._plan.most_turns(), layout.COUNTER)
        flops = sum(layer.flops for layer in layers(settings.model, vocabulary, settings.context))
        self._windows_per_call = min(FLOPS_PER_CALL // flops, MOST_TOKENS_PER_CALL // settings.context)

        single = settings.training.streams == "single"
        initial = Twister(seed if single else stream_seed(seed, "weights"))
        self._batches = initial if single else Twister(stream_seed(seed, "batches"))
        self._next_window = 0
        self._model, self._optimizer = self._shared.record, self._shared.record["optimizer"]
        self._model["dropout_seed"] = stream_seed(seed, "dropout")
        weights = self._shared.tensors("value")
        for name, values in initial_weights(settings.model, vocabulary, settings.context, initial):
            weights[name][:] = values

    def use_threads(self, count: int) -> None:
        """Each further thread has buffers of its own, so no more are used than half the free memory holds."""
        if count > len(self._workers):
            count = min(count, len(self._workers) + available_memory() // (2 * self._plan.worker_bytes()))
        self._threads = max(1, count)
        del self._workers[self._threads :]

    def advance(self, tokens: Tokens, rates: Floats) -> Updates:
        """A non-finite loss is the last one returned, and its step changes no weight."""
        self._check_length(tokens)
        rates = np.ascontiguousarray(rates, np.float64)
        losses, norms, sizes = np.zeros(len(rates)), np.zeros(len(rates)), np.zeros(len(rates), np.int64)
        # A backward pass costs twice the forward pass.
        steps_per_call = max(1, self._windows_per_call // (3 * self._settings.training.batch_size))
        for first in range(0, len(rates), steps_per_call):
            call = slice(first, first + steps_per_call)
            before = self._batches.state(), self._next_window
            starts, sizes[call] = self._draw(len(tokens), len(rates[call]))
            squares = np.full((len(rates[call]), int(self._optimizer["shard_count"])), math.nan)
            arrays = {"rates": rates[call], "losses": losses[call], "squares": squares}
            self._run(layout.TRAIN, self._windows(tokens, starts), sizes[call], **arrays)
            norms[call] = np.sqrt(np.cumsum(squares, axis=1)[:, -1])  # A running sum has one order on every CPU.
            finite = np.isfinite(losses[call])
            updates = len(finite) if finite.all() else int(finite.argmin())
            self._optimizer["steps"] += updates
            self._model["dropout_steps"] += updates
            if updates < len(finite):
                # Leave the stream where it would be had no later step been asked for.
                self._batches.restore(before[0])
                self._next_window = before[1]
                self._draw(len(tokens), updates + 1)
                self._shared.clear_gradients()
                losses, norms, sizes = (it[: first + updates + 1] for it in (losses, norms, sizes))
                break
        return Updates(losses, sizes, {GRADIENT_NORM: norms})

    def _draw(self, tokens: int, steps: int) -> tuple[Starts, NDArray[np.int64]]:
        """The starts of the next steps' windows, and how many each step has."""
        context, training = self._settings.context, self._settings.training
        if training.batches == "random":
            starts = self._batches.randint(overlapping_windows(tokens, context), steps * training.batch_size)
            return starts, np.full(steps, training.batch_size)
        count, batches = adjacent_windows(tokens, context), []
        for _ in range(steps):
            first = self._next_window % count
            self._next_window = min(count, first + training.batch_size)
            batches.append(np.arange(first, self._next_window) * context)
        return np.concatenate(batches), np.array([len(batch) for batch in batches])

    def gradients(self, tokens: Tokens, starts: Starts) -> tuple[float, Arrays]:
        """The windows' mean loss and its gradient, under the next step's dropout masks. Nothing is updated."""
        loss = np.zeros(1)
        self._run(layout.DIFFERENTIATE, self._windows(tokens, starts), losses=loss)
        own, tied = self._shared.tensors("gradient"), self._shared.tensors("tied_gradient")
        gradients = {name: np.ascontiguousarray(gradient + tied.get(name, 0)) for name, gradient in own.items()}
        self._shared.clear_gradients()
        return float(loss[0]), gradients

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        # A running sum has one order, whatever the CPU and however the windows are divided among calls.
        total = 0.0
        for losses in self._losses(tokens, starts):
            total = float(np.cumsum(np.append(total, losses))[-1])
        return total / (len(starts) * self._settings.context)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return np.concatenate(list(self._losses(tokens, starts)))

    def _losses(self, tokens: Tokens, starts: Starts) -> Iterator[Floats]:
        if not len(starts):
            raise ValueError("starts must be one or more numbers")
        for call in self._scoring_calls(len(starts)):
            losses = np.empty((len(starts[call]), self._settings.context), np.float32)
            self._run(layout.EVALUATE, self._windows(tokens, starts[call]), results=losses)
            yield losses.astype(np.float64)

    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        count, positions = len(inputs), inputs.shape[1] - first
        if not 0 <= first < inputs.shape[1]:
            raise ValueError(f"inputs of {inputs.shape[1]} tokens have no position {first}")
        logits = np.empty((count * positions, self._plan.vocabulary), np.float32)
        wanted = {"results": logits, "first_position": first, "positions": positions}
        self._run(layout.PREDICT, self._without_targets(inputs), **wanted)
        return logits.reshape(count, positions, -1).astype(np.float64)

    def ranges(self, inputs: Tokens) -> Ranges:
        """Both ends are NaN if any value is."""
        if inputs.shape[1:] != (self._settings.context,):
            raise ValueError(f"inputs must be [n, {self._settings.context}], not {list(inputs.shape)}")
        names = self._plan.activations
        lows, highs = np.full(len(names), math.inf), np.full(len(names), -math.inf)
        for call in self._scoring_calls(len(inputs)):
            for worker in self._run(layout.AUDIT, self._without_targets(inputs[call])):
                lows, highs = np.minimum(lows, worker.lows.min(1)), np.maximum(highs, worker.highs.max(1))
        # The choice between 0.0 and −0.0 depends on the CPU; adding zero settles it.
        lows, highs = np.where(np.isnan(highs), math.nan, lows) + 0.0, highs + 0.0
        return {name: (float(low), float(high)) for name, low, high in zip(names, lows, highs, strict=True)}

    def _scoring_calls(self, windows: int) -> Iterator[slice]:
        """Divide windows among calls, in whole groups for every thread."""
        for_all_threads = self._plan.grouping.windows * self._threads
        count = max(1, self._windows_per_call // for_all_threads) * for_all_threads
        for first in range(0, windows, count):
            self._heartbeat()
            yield slice(first, first + count)

    def weights(self) -> Arrays:
        return {name: tensor.copy() for name, tensor in self._shared.tensors("value").items()}

    def load_weights(self, weights: Arrays) -> None:
        _copy_into(self._shared.tensors("value"), weights)

    def state(self) -> Arrays:
        return {name: array.copy() for name, array in self._state_views().items()}

    def restore(self, state: Arrays) -> None:
        views = self._state_views()
        _copy_into(views, state)
        steps, (seed, dropout_steps) = views["optimizer/steps/token"], views["random/dropout"]
        try:
            self._batches.restore(state["random/twister"])
        except ValueError:
            raise InputError("the saved state of the random streams is damaged") from None
        if not 0 <= steps < 2**62:
            raise InputError("the saved state of the optimizer is damaged")
        self._optimizer["steps"], self._next_window = int(steps), int(state["random/next_window"])
        self._model["dropout_seed"], self._model["dropout_steps"] = seed, dropout_steps

    def _state_views(self) -> Arrays:
        """The optimizer's arrays have the torch engine's names and shapes, so either engine continues the other's."""
        views: Arrays = {f"weights/{name}": tensor for name, tensor in self._shared.tensors("value").items()}
        seconds = self._shared.tensors("second_moment")
        for name, first in self._shared.tensors("first_moment").items():
            if self._plan.uses_muon(name):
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
        if len(tokens) <= (context := self._settings.context):
            raise InputError(f"context {context} needs {context + 1} tokens; the text has {len(tokens)}")

    def _windows(self, tokens: Tokens, starts: Starts) -> Tokens:
        self._check_length(tokens)
        count = overlapping_windows(len(tokens), self._settings.context)
        if not len(starts) or not 0 <= starts.min() <= starts.max() < count:
            raise ValueError(f"starts must be one or more numbers from 0 to {count - 1}")
        return gather(tokens, starts, self._settings.context + 1)

    def _without_targets(self, inputs: Tokens) -> Tokens:
        """Inputs padded to whole windows. No position sees the padding, which comes after it."""
        if inputs.shape[1] > self._settings.context:
            raise ValueError(f"inputs of {inputs.shape[1]} tokens exceed the context of {self._settings.context}")
        windows = np.zeros((len(inputs), self._settings.context + 1), inputs.dtype)
        windows[:, : inputs.shape[1]] = inputs
        return windows

    def _run(
        self, mode: int, windows: Tokens, batch_sizes: NDArray[np.int64] | None = None, **fields: Any
    ) -> list[WorkerMemory]:
        """One call of the kernel, with further fields of `layout.CALL`. Returns the workers that took part."""
        if not 0 <= windows.min() <= windows.max() < self._plan.vocabulary:  # the kernel checks no bounds
            raise InputError(f"token ids must be from 0 to {self._plan.vocabulary - 1}. Use the model's tokenizer.")
        batch_starts = np.cumsum([0, *([len(windows)] if batch_sizes is None else batch_sizes)], dtype=np.int64)
        groups = -(-int(np.diff(batch_starts).max()) // self._plan.grouping.windows)
        threads = min(self._threads, groups)
        self._workers += [WorkerMemory(self._plan) for _ in range(threads - len(self._workers))]
        workers = self._workers[:threads]
        if mode == layout.AUDIT:
            for worker in workers:
                worker.lows[:], worker.highs[:] = math.inf, -math.inf

        self._counters["value"] = 0
        fields |= {"mode": mode, "windows": np.ascontiguousarray(windows, np.int32), "batch_starts": batch_starts}
        fields |= {"steps": len(batch_starts) - 1, "groups": groups, "threads": threads, "diverged": 0}
        fields |= {"claimed": self._counters, "finished": self._counters[1:], "turns": self._counters[2:]}
        fill(self._model["call"], fields | (_waiting_functions() if threads > 1 else {}))
        work = entry_point()

        # Each thread holds on to the call's arrays, in case Ctrl-C ends this function while it still reads them.
        def run(worker: WorkerMemory, _arrays: object = fields) -> None:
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
