"""The `torch` engine: any model on any device, and the readable definition of an update."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts, adjacent_windows, gather, overlapping_windows
from tinygpt.engines.interface import Floats, Heartbeat, Ranges, Tokens
from tinygpt.engines.pytorch.determinism import deterministic_algorithms
from tinygpt.engines.pytorch.memory import keeps_attention_weights, scoring_rows
from tinygpt.engines.pytorch.optimizers import Optimizer
from tinygpt.models.build import build_model
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, TinyGPTError

_TOKENS_PER_TRANSFER = 2**21


class TorchEngine:
    def __init__(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> None:
        _keep_freed_memory()
        self._settings, self._heartbeat = settings, heartbeat
        self._device = torch.device(settings.device)
        self._rows = scoring_rows(settings, vocabulary)

        single = settings.training.streams == "single"
        initial = torch.Generator().manual_seed(seed if single else stream_seed(seed, "weights"))
        self._batches = initial if single else torch.Generator().manual_seed(stream_seed(seed, "batches"))
        self._dropout = torch.Generator(self._device).manual_seed(stream_seed(seed, "dropout")).get_state()
        self._next_window = 0

        dtype = torch.float64 if settings.precision == "float64" else torch.float32
        self.model = build_model(settings.model, vocabulary, settings.context, dtype, initial).to(self._device)
        self._optimizer = Optimizer(self.model, settings.optimizer, getattr(torch, settings.precision))
        self._loss: Callable[[Tensor], Tensor] = self._batch_loss
        if settings.training.compile:
            self._loss = torch.compile(self._batch_loss, dynamic=False)

    def use_threads(self, count: int) -> None:
        """PyTorch's results depend on its number of threads, so that is left as the process set it."""

    def advance(self, tokens: Tokens, rates: Floats) -> tuple[Floats, NDArray[np.int64]]:
        losses, sizes = [], []
        self.model.train()
        with self._on_device(), self._own_dropout_stream(), self._quickest_attention(), torch.enable_grad():
            for rate, windows in zip(rates.tolist(), self._draw(tokens, len(rates)), strict=True):
                loss = self._loss(windows)
                torch.autograd.backward(loss)
                self._optimizer.step(rate)
                losses.append(loss.detach())
                sizes.append(len(windows))
        return torch.stack(losses).cpu().double().numpy(), np.array(sizes)

    def _batch_loss(self, windows: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16"):
            return F.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def _draw(self, tokens: Tokens, steps: int) -> Iterator[Tensor]:
        """Each step's windows [B, T + 1]. Those of many steps go to the device at once."""
        context, batch_size = self._settings.context, self._settings.training.batch_size
        at_once = max(1, _TOKENS_PER_TRANSFER // (batch_size * context))
        for first in range(0, steps, at_once):
            starts = [self._next_starts(len(tokens)) for _ in range(min(at_once, steps - first))]
            windows = self._to_device(gather(tokens, np.concatenate(starts), context + 1))
            yield from torch.split(windows, [len(batch) for batch in starts])

    def _next_starts(self, tokens: int) -> Starts:
        context, training = self._settings.context, self._settings.training
        if training.batches == "random":
            count = overlapping_windows(tokens, context)
            return torch.randint(count, (training.batch_size,), generator=self._batches).numpy()
        count = adjacent_windows(tokens, context)
        first = self._next_window % count
        self._next_window = min(count, first + training.batch_size)
        return np.arange(first, self._next_window) * context

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """What surrounds all arithmetic: deterministic algorithms, and a short error if memory runs out."""
        try:
            with deterministic_algorithms(self._settings):
                yield
        except torch.OutOfMemoryError:
            raise TinyGPTError(f"{self._device} ran out of memory. Lower training.batch_size.") from None

    @contextmanager
    def _own_dropout_stream(self) -> Iterator[None]:
        """Give the device's global generator, which dropout draws from, this run's state while it trains."""
        module = torch if self._device.type == "cpu" else torch.get_device_module(self._device)
        outer = module.get_rng_state()
        module.set_rng_state(self._dropout)
        try:
            yield
            self._dropout = module.get_rng_state()
        finally:
            module.set_rng_state(outer)

    @contextmanager
    def _quickest_attention(self) -> Iterator[None]:
        """Use plain attention for bfloat16 on a CPU, where PyTorch's fused attention is several times slower."""
        if not keeps_attention_weights(self._settings):
            yield
            return
        # Despite its place, this switch governs the CPU too.
        outer = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # type: ignore[no-untyped-call]
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(outer)

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        sums = [losses.sum() for losses in self._losses(tokens, starts)]
        return float(np.sum(sums)) / (len(starts) * self._settings.context)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return np.concatenate(list(self._losses(tokens, starts)))

    def _losses(self, tokens: Tokens, starts: Starts) -> Iterator[Floats]:
        """Token losses, in the weights' own precision so that they describe the checkpoint on any hardware."""
        self.model.eval()
        for first in range(0, len(starts), self._rows):
            self._heartbeat()
            windows = self._to_device(gather(tokens, starts[first : first + self._rows], self._settings.context + 1))
            with self._on_device(), torch.no_grad():
                logits = self.model(windows[:, :-1])
                losses = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
            yield losses.view(len(windows), -1).cpu().double().numpy()

    @torch.no_grad()
    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        self.model.eval()
        with self._on_device():
            logits: Tensor = self.model(self._to_device(inputs))
        return logits[:, first:].cpu().double().numpy()

    def ranges(self, inputs: Tokens) -> Ranges:
        found: dict[str, tuple[Tensor, Tensor]] = {}

        def probe(name: str, activation: Tensor) -> None:
            low, high = activation.amin(), activation.amax()
            found[name] = (low.minimum(found[name][0]), high.maximum(found[name][1])) if name in found else (low, high)

        self.model.eval()
        for first in range(0, len(inputs), self._rows):
            self._heartbeat()
            with self._on_device(), torch.no_grad():
                self.model(self._to_device(inputs[first : first + self._rows]), probe)
        return {name: (low.item(), high.item()) for name, (low, high) in found.items()}

    def weights(self) -> Arrays:
        return _copies(self.model.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def state(self) -> Arrays:
        random = {
            "random/batches": self._batches.get_state(),
            "random/dropout": self._dropout,
            "random/next_window": torch.tensor(self._next_window),
        }
        return _copies(self._tensors() | random)

    def restore(self, state: Arrays) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.tensor(state[name]))
        self._next_window = int(state["random/next_window"])
        try:
            self._batches.set_state(torch.tensor(state["random/batches"]))
            self._dropout = torch.Generator(self._device).set_state(torch.tensor(state["random/dropout"])).get_state()
        except (RuntimeError, TypeError):
            raise InputError("the saved state of the random streams is damaged") from None

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"weights": self.model.state_dict(), "optimizer": self._optimizer.state()}
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def _to_device(self, tokens: Tokens) -> Tensor:
        return torch.from_numpy(tokens.astype(np.int64)).to(self._device)


def _copies(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


@cache
def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 2**30)
