"""One run's weights, optimizer and random stream, and checked calls into the `leanexe` kernel."""

import ctypes
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.fit import check_fit
from tinygpt.engines.fused.leanexe.layout import ACTIVATIONS, LANES, MAX_CONTEXT, MEMORY, TILE, WIDTH, weight_shapes
from tinygpt.engines.fused.loading import load_kernel
from tinygpt.engines.fused.records import ALIGNMENT
from tinygpt.engines.fused.twister import Twister
from tinygpt.system.errors import InputError

Tokens = NDArray[np.uint8]
Starts = NDArray[np.int64]
Floats = NDArray[np.float64]

EMBEDDING_BOUND = 0.02
# Python sees signals only between calls into the kernel, so a call trains on about this many tokens.
TOKENS_PER_CALL = 2**19

_STATE_PREFIXES = {
    "weights": "weights/",
    "first_moment": "optimizer/first_moment/",
    "second_moment": "optimizer/second_moment/",
}


@cache
def entry_points() -> dict[str, Any]:
    """The functions of kernel.py, compiled first if they are not in the cache. They take arrays by their addresses."""
    address, count, number = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
    windows = (address, address, address, count)
    signatures = {
        "train": (count, *windows, address, count, address, address, address),
        "differentiate": (number, *windows, address),
        "evaluate": (number, *windows, count, address),
        "audit": (count, *windows),
        "final_norm": (count, *windows, address),
    }
    return {name: load_kernel("leanexe").function(name, *signature) for name, signature in signatures.items()}


class LeanexeKernel:
    """The `leanexe` model under Adam or AdamW. Instances share nothing, but each serves one thread at a time."""

    def __init__(
        self,
        *,
        context: int,
        batch_size: int,
        seed: int,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        decay_vectors: bool = True,
        decoupled: bool = False,
        clip: float | None = None,
    ) -> None:
        if not 1 <= context <= MAX_CONTEXT:
            raise InputError(f"the fused engine takes a context from 1 to {MAX_CONTEXT}, not {context}")
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        self._context, self._batch_size = context, batch_size
        self._shapes = weight_shapes(context)
        self._random = Twister(seed)

        buffer = np.zeros(MEMORY.itemsize + ALIGNMENT, np.uint8)
        start = -buffer.ctypes.data % ALIGNMENT
        self._memory: NDArray[Any] = buffer[start : start + MEMORY.itemsize].view(MEMORY).reshape(())
        self._memory["context"] = context
        self._memory["lane_numbers"] = range(LANES)
        self._memory["attention"]["causal_mask"] = np.tri(TILE).T
        self._memory["adam"] = (beta1, beta2, epsilon, clip or 0.0, weight_decay > 0, decoupled)
        for tensor in self._tensors("decay").values():
            tensor[:] = weight_decay if decay_vectors or tensor.ndim == 2 else 0.0
        self._memory["beta_powers"] = 1.0

        for name, tensor in self._tensors("weights").items():
            if tensor.ndim == 2:
                bound = EMBEDDING_BOUND if name in ("token", "position") else math.sqrt(6 / sum(tensor.shape))
                tensor[:] = self._random.uniform(bound, tensor.size).reshape(tensor.shape)
            elif name.endswith("_scale"):
                tensor[:] = 1.0

    def advance(self, tokens: Tokens, rates: Floats, norms: Floats | None = None) -> Floats:
        """Take one Adam step per rate on random windows, and return each step's loss before its update.

        A non-finite loss is the last one returned, and its step changes no weight. Each step's gradient norm is
        written to `norms`.
        """
        tokens, windows = self._text(tokens)
        rates = np.ascontiguousarray(rates, np.float64)
        if rates.ndim != 1:
            raise ValueError(f"rates must have one axis, not shape {list(rates.shape)}")
        losses, spare = np.empty(len(rates)), np.empty(self._batch_size, np.int64)
        found = np.empty(len(rates)) if norms is None else norms
        steps_per_call = max(1, TOKENS_PER_CALL // (self._batch_size * self._context))
        for first in range(0, len(rates), steps_per_call):
            steps = min(steps_per_call, len(rates) - first)
            before = self._random.state()
            starts = self._random.randint(windows, steps * self._batch_size)
            batches = (tokens, starts, self._batch_size, spare)
            taken = self._call("train", *batches, steps, rates[first:], losses[first:], found[first:])
            if not math.isfinite(losses[first + taken - 1]):
                # Leave the stream where it would be had no later step been asked for.
                self._random.restore(before)
                self._random.randint(windows, taken * self._batch_size)
                return losses[: first + taken]
        return losses

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        """The mean cross-entropy over the windows of context + 1 tokens at `starts`."""
        return float(self._call("evaluate", *self._windows(tokens, starts), False, None))

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        """Each prediction's cross-entropy, as [len(starts), context]."""
        losses = np.empty((len(starts), self._context))
        self._call("evaluate", *self._windows(tokens, starts), True, losses)
        return losses

    def logits(self, inputs: Tokens) -> Floats:
        """As [n, length, 256], from inputs [n, length] that are no longer than the context."""
        padded = np.zeros((len(inputs), self._context), np.uint8)
        padded[:, : inputs.shape[1]] = inputs
        starts, units = np.arange(len(inputs), dtype=np.int64) * self._context, np.empty((*padded.shape, WIDTH))
        self._call("final_norm", padded, starts, len(starts), units)
        weights = self._tensors("weights")
        with np.errstate(all="ignore"):
            normed = units[:, : inputs.shape[1]] * weights["norm_final_scale"] + weights["norm_final_bias"]
            # Feature by feature, since the order of a matrix product's sums depends on the CPU.
            return sum((normed[..., i, None] * weights["head"][i] for i in range(WIDTH)), weights["head_bias"])

    def gradients(self, tokens: Tokens, starts: Starts) -> tuple[float, dict[str, Floats]]:
        """The windows' mean loss and its gradient by each tensor. Nothing is updated."""
        tokens, starts, count = self._windows(tokens, starts)
        loss = self._call("differentiate", tokens, starts.copy(), count, np.empty_like(starts))
        return loss, {name: tensor.copy() for name, tensor in self._tensors("gradients").items()}

    def ranges(self, inputs: Tokens) -> dict[str, tuple[float, float]]:
        """Each activation's minimum and maximum over inputs of shape [n, context]; both NaN if any value is."""
        if inputs.dtype != np.uint8 or inputs.shape[1:] != (self._context,):
            raise ValueError(f"inputs must be uint8 [n, {self._context}], not {inputs.dtype} {list(inputs.shape)}")
        ranges = self._memory["ranges"]
        for name in ACTIVATIONS:
            ranges[name] = (math.inf, -math.inf)
        starts = np.arange(len(inputs), dtype=np.int64) * self._context
        self._call("audit", np.ascontiguousarray(inputs), starts, len(starts))
        # NumPy's choice between 0.0 and −0.0 depends on the CPU; adding zero settles it.
        found = {n: (float(ranges[n]["low"].min()) + 0.0, float(ranges[n]["high"].max()) + 0.0) for n in ACTIVATIONS}
        return {name: (math.nan if math.isnan(high) else low, high) for name, (low, high) in found.items()}

    def weights(self) -> dict[str, Floats]:
        return {name: tensor.copy() for name, tensor in self._tensors("weights").items()}

    def load_weights(self, weights: Mapping[str, Floats]) -> None:
        """Replace the weights, and leave the optimizer and the random stream as they are."""
        check_fit(weights, self._tensors("weights"))
        for name, tensor in self._tensors("weights").items():
            tensor[:] = weights[name]

    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of all that `restore` needs to go on with the same bits."""
        return {name: array.copy() for name, array in self._state_views().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        views = self._state_views()
        check_fit(state, views)
        self._random.restore(state["random/twister"])
        for name, view in views.items():
            view[:] = state[name]

    def _state_views(self) -> dict[str, NDArray[Any]]:
        views = {
            prefix + name: tensor
            for part, prefix in _STATE_PREFIXES.items()
            for name, tensor in self._tensors(part).items()
        }
        return views | {"optimizer/beta_powers": self._memory["beta_powers"], "random/twister": self._random.state()}

    def _tensors(self, part: str) -> dict[str, Floats]:
        return {name: self._memory[part][name][: shape[0]] for name, shape in self._shapes.items()}

    def _text(self, tokens: Tokens) -> tuple[Tokens, int]:
        """The tokens, copied only if they have gaps in memory, and their number of windows."""
        if tokens.dtype != np.uint8 or tokens.ndim != 1:
            raise ValueError(f"tokens must be one axis of uint8, not {tokens.dtype} {list(tokens.shape)}")
        if len(tokens) <= self._context:
            raise InputError(f"context {self._context} needs {self._context + 1} tokens; the text has {len(tokens)}")
        return np.ascontiguousarray(tokens), len(tokens) - self._context

    def _windows(self, tokens: Tokens, starts: Starts) -> tuple[Tokens, Starts, int]:
        """The kernel checks no bounds, so every window is checked here."""
        tokens, windows = self._text(tokens)
        starts = np.ascontiguousarray(starts, np.int64)
        if starts.ndim != 1 or not starts.size or not 0 <= starts.min() <= starts.max() < windows:
            raise ValueError(f"starts must be one or more numbers from 0 to {windows - 1}")
        return tokens, starts, len(starts)

    def _call(self, name: str, *arguments: Any) -> Any:
        function = entry_points()[name]
        return function(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in (self._memory, *arguments)))
