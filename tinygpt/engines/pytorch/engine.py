"""The `torch` engine: any model on any device, and the readable definition of an update."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Draw, Starts, next_batches, scored_count, windows_at
from tinygpt.engines.interface import GRADIENT_NORM, Floats, Heartbeat, Ranges, Tokens, Updates
from tinygpt.engines.pytorch.memory import keeps_attention_weights, scoring_rows
from tinygpt.engines.pytorch.optimizers import Optimizer, clip_gradients
from tinygpt.models.build import build_model
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.models.interface import LanguageModel, Objective
from tinygpt.own_code.attributes import Attributes
from tinygpt.own_code.building import loaded, seed_python_and_numpy, seeded
from tinygpt.own_code.loading import located_errors
from tinygpt.own_code.optimizer import Change, WrappedOptimizer
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, TinyGPTError

_TOKENS_PER_TRANSFER = 2**21


class TorchEngine:
    def __init__(
        self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat, model: LanguageModel | None = None
    ) -> None:
        _keep_freed_memory()
        self._settings, self._heartbeat = settings, heartbeat
        self._device = torch.device(settings.device)
        self._rows = scoring_rows(settings, vocabulary)

        single = settings.training.streams == "single"
        initial = torch.Generator().manual_seed(seed if single else stream_seed(seed, "weights"))
        self._batches = initial if single else torch.Generator().manual_seed(stream_seed(seed, "batches"))
        self._dropout = torch.Generator(self._device).manual_seed(stream_seed(seed, "dropout")).get_state()
        self._next_window = self._updates = 0
        self._seed, self._has_own_code = seed, bool(settings.own_code().keys() - {"schedule"})

        dtype = torch.float64 if settings.precision == "float64" else torch.float32
        if model is None:
            model = build_model(settings.model, vocabulary, settings.context, dtype, initial)
        self.model = model.to(self._device)
        if single and settings.model.is_own:  # Its batches are then those of the one recipe with a single stream.
            build_model(LEANEXE_MODEL, vocabulary, settings.context, dtype, initial)
        self._trained = {name: it for name, it in self.model.plain.named_parameters() if it.requires_grad}
        training = settings.training
        self._own_loss = loaded(training.loss, training.loss_code) if training.loss else None
        self._may_have_metrics = True
        """False once a scoring has shown none, which saves a second pass over the windows."""
        self._start_optimizer()
        self._objective: Callable[[Tensor], Objective] = self._batch_objective
        if settings.training.compile:
            torch.compiler.reset()  # It compiles a function for only eight shapes, and earlier runs would count.
            self._objective = torch.compile(self._batch_objective, dynamic=False)

    def own_groups(self) -> dict[str, dict[str, object] | None]:
        """The group of a user's optimizer that each parameter is in, if any."""
        groups = self._optimizer.groups() if isinstance(self._optimizer, WrappedOptimizer) else {}
        return {name: groups.get(parameter) for name, parameter in self._trained.items()}

    def _start_optimizer(self) -> None:
        settings, parts = self._settings, []
        self._optimizer: Optimizer | WrappedOptimizer
        if settings.optimizer.is_own:
            own, seed = settings.optimizer, stream_seed(self._seed, "optimizer")
            groups = {parameter: own.group_of(name) for name, parameter in self._trained.items()}
            changes = {parameter: Change(it.rate, it.weight_decay) for parameter, it in groups.items()}
            self._optimizer = WrappedOptimizer(own.factory, self.model.plain, own.learning_rate, changes, seed)
            parts = self._optimizer.parts
        else:
            self._optimizer = Optimizer(self.model, settings.optimizer, getattr(torch, settings.precision))
        self._attributes = Attributes(self.model.plain, parts) if self._has_own_code else None

    def use_threads(self, count: int) -> None:
        """PyTorch's results depend on its number of threads, so that is left as the process set it."""

    def advance(self, tokens: Tokens, rates: Floats) -> Updates:
        losses, sizes, norms, metrics = [], [], [], []
        self._may_have_metrics = True
        if isinstance(self._optimizer, WrappedOptimizer):
            self._optimizer.use_trained_weights()
        self.model.train()
        others = seeded(0) if self._has_own_code else nullcontext()
        with self._on_device(), others, self._quickest_attention(), torch.enable_grad():
            for rate, windows in zip(rates.tolist(), self._draw(tokens, len(rates)), strict=True):
                if self._has_own_code:
                    self._seed_other_generators()
                with self._own_dropout_stream():
                    loss, its_metrics = self._differentiate(windows)
                    norms.append(clip_gradients(self._trained.values(), self._settings.optimizer).to(self._device))
                    self._optimizer.step(rate)
                losses.append(loss)
                metrics.append(its_metrics)
                sizes.append(len(windows))
        return Updates(_floats(losses), np.array(sizes), {GRADIENT_NORM: _floats(norms)} | _by_name(metrics))

    def _differentiate(self, windows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Give the parameters their gradients, and return the batch's cross-entropy and metrics."""
        objective = self._objective(windows)
        torch.autograd.backward(objective.lowered)
        return objective.cross_entropy.detach(), objective.metrics

    def _seed_other_generators(self) -> None:
        """A user's code may draw from more than the device's generator. Each update seeds the others afresh."""
        self._updates += 1
        seed_python_and_numpy(seed := stream_seed(self._seed, f"update {self._updates}"))
        if self._device.type != "cpu":
            torch.default_generator.manual_seed(seed)

    def _batch_objective(self, windows: Tensor) -> Objective:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16"):
            return self.model.objective(self._inputs(windows), windows[:, 1], self._own_loss)

    def _inputs(self, windows: Tensor) -> Tensor:
        """A user's model gets a copy, which it may reshape with `view`, or change without changing the targets."""
        return windows[:, 0].clone(memory_format=torch.contiguous_format) if self._has_own_code else windows[:, 0]

    def _draw(self, tokens: Tokens, steps: int) -> Iterator[Tensor]:
        """Each step's windows [B, 2, T]. Those of many steps go to the device at once."""
        context, batch_size = self._settings.context, self._settings.training.batch_size
        at_once = max(1, _TOKENS_PER_TRANSFER // (batch_size * context))
        for first in range(0, steps, at_once):
            count, draws = min(at_once, steps - first), map(_drawing_from, (self._batches, self._batches.clone_state()))
            starts, sizes, self._next_window = next_batches(tokens, self._settings, self._next_window, count, *draws)
            yield from torch.split(self._to_device(windows_at(tokens, starts, context)), sizes.tolist())

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """What surrounds all arithmetic: deterministic algorithms, and short errors."""
        with located_errors(), deterministic_algorithms(self._settings):
            try:
                yield
            except torch.OutOfMemoryError:
                raise TinyGPTError(f"{self._device} ran out of memory. Lower training.batch_size.") from None

    @contextmanager
    def _own_dropout_stream(self) -> Iterator[None]:
        """Give the device's global generator, which dropout draws from, this run's state for one update.

        Setting that state also reseeds the dropout inside cuDNN's recurrent layers. If it were set once for many
        updates, their masks would depend on how a run is divided into calls.
        """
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

    def _stop_training(self) -> None:
        """Whatever scores or saves the model calls this first."""
        self.model.eval()
        if isinstance(self._optimizer, WrappedOptimizer):
            self._optimizer.use_scored_weights()

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        sums = [losses.sum() for losses in self._losses(tokens, starts)]
        return float(np.sum(sums)) / scored_count(tokens, starts, self._settings.context)

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        if not self._may_have_metrics:
            return {}
        self._stop_training()
        found = []
        for batch in starts.reshape(-1, self._settings.training.batch_size):
            self._heartbeat()
            with self._on_device(), torch.no_grad():
                windows = self._to_device(windows_at(tokens, batch, self._settings.context))
                found.append(self.model.output(self._inputs(windows)).metrics)
        return {name: float(it[[name in each for each in found]].mean()) for name, it in _by_name(found).items()}

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return np.concatenate(list(self._losses(tokens, starts)))

    def _losses(self, tokens: Tokens, starts: Starts) -> Iterator[Floats]:
        """Token losses, in the weights' own precision so that they describe the checkpoint on any hardware."""
        self._stop_training()
        for first in range(0, len(starts), self._rows):
            self._heartbeat()
            windows = self._to_device(windows_at(tokens, starts[first : first + self._rows], self._settings.context))
            with self._on_device(), torch.no_grad():
                logits, _, metrics = self.model.output(self._inputs(windows))
                self._may_have_metrics = bool(metrics) or (first > 0 and self._may_have_metrics)
                losses = F.cross_entropy(logits.flatten(0, 1), windows[:, 1].flatten(), reduction="none")
            yield losses.view(len(windows), -1).cpu().double().numpy()

    @torch.no_grad()
    def logits(self, inputs: Tokens, first: int = 0) -> Floats:
        self._stop_training()
        with self._on_device():
            logits: Tensor = self.model(self._to_device(inputs))
        return logits[:, first:].cpu().double().numpy()

    def ranges(self, inputs: Tokens) -> Ranges:
        found: dict[str, tuple[Tensor, Tensor]] = {}

        def probe(name: str, activation: Tensor) -> None:
            low, high = activation.amin(), activation.amax()
            found[name] = (low.minimum(found[name][0]), high.maximum(found[name][1])) if name in found else (low, high)

        self._stop_training()
        for first in range(0, len(inputs), self._rows):
            self._heartbeat()
            with self._on_device(), torch.no_grad():
                self.model(self._to_device(inputs[first : first + self._rows]), probe)
        return {name: (low.item(), high.item()) for name, (low, high) in found.items()}

    def weights(self) -> Arrays:
        self._stop_training()
        return _copies(self.model.plain.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.model.plain.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        if self._settings.optimizer.is_own:  # It may have kept a copy of the weights that it was given.
            self._start_optimizer()
        self._weights_were_loaded()

    def _weights_were_loaded(self) -> None:
        """For an engine that has worked anything out from them."""

    def state(self) -> Arrays:
        self._stop_training()
        random = {"batches": self._batches.get_state(), "dropout": self._dropout}
        random["next_window"] = torch.tensor(self._next_window)
        parts = {"weights": self.model.plain.state_dict(), "optimizer": self._optimizer.state(), "random": random}
        if self._attributes:
            random["updates"] = torch.tensor(self._updates)
            parts["attributes"] = self._attributes.state()
        return _copies({f"{part}/{name}": it for part, each in parts.items() for name, it in each.items()})

    def restore(self, state: Arrays) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): torch.tensor(it) for key, it in state.items() if key.startswith(prefix)}

        self._stop_training()
        self.model.plain.load_state_dict(part("weights/"))
        self._optimizer.restore(part("optimizer/"))
        if self._attributes and (attributes := part("attributes/")):
            self._attributes.restore(attributes)
        self._weights_were_loaded()
        self._next_window, self._updates = int(state["random/next_window"]), int(state.get("random/updates", 0))
        try:
            self._batches.set_state(torch.tensor(state["random/batches"]))
            self._dropout = torch.Generator(self._device).set_state(torch.tensor(state["random/dropout"])).get_state()
        except (RuntimeError, TypeError):
            raise InputError("the saved state of the random streams is damaged") from None

    def _to_device(self, tokens: Tokens) -> Tensor:
        return torch.from_numpy(tokens.astype(np.int64)).to(self._device)


def _drawing_from(generator: torch.Generator) -> Draw:
    return lambda below, count: torch.randint(below, (count,), generator=generator).numpy()


def _floats(numbers: list[Tensor]) -> Floats:
    return torch.stack(numbers).cpu().double().numpy()


def _by_name(batches: list[dict[str, Tensor]]) -> dict[str, Floats]:
    """Each metric's values, with NaN for a batch that lacks it."""
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: np.array([float(batch.get(name, np.nan)) for batch in batches]) for name in names}


def _copies(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


@cache
def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 2**30)


@contextmanager
def deterministic_algorithms(settings: Settings) -> Iterator[None]:
    """PyTorch's switches are global, so they are put back afterwards for a program that calls `tinygpt.train`."""
    if settings.device != "cuda" or not settings.training.deterministic:
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first product.
    outer = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    # With a mere warning, attention would keep the backward pass that adds in no fixed order.
    torch.use_deterministic_algorithms(True, warn_only=False)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise TinyGPTError(
            f"{operation} is not deterministic on CUDA. Set training.deterministic=false, which gives up exact resume."
        ) from None
    finally:
        torch.use_deterministic_algorithms(outer[0] > 0, warn_only=outer[0] == 1)
        torch.backends.cudnn.benchmark = outer[1]
