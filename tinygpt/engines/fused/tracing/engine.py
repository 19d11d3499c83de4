"""A traced module behind the `Engine` protocol."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts
from tinygpt.engines.fused.float32.arena import fill
from tinygpt.engines.fused.float32.engine import Job, KernelEngine, Worker
from tinygpt.engines.fused.float32.grouping import Grouping, round_up
from tinygpt.engines.fused.float32.layout import DIFFERENTIATE, EVALUATE, LANES, MEASURE, TRAIN
from tinygpt.engines.fused.float32.parameters import Parameters, Stored
from tinygpt.engines.fused.program import layout
from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.program.memory import Program
from tinygpt.engines.fused.tracing.portable import Portable
from tinygpt.engines.fused.tracing.programs import Tracer
from tinygpt.engines.interface import Tokens
from tinygpt.engines.pytorch.optimizers import muon_matrices
from tinygpt.models.build import build_model
from tinygpt.models.interface import LanguageModel
from tinygpt.models.mup import rate_factors
from tinygpt.own_code.building import loaded, seeded
from tinygpt.own_code.loading import located_errors
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings


def portable_model(settings: Settings, vocabulary: int, seed: int) -> LanguageModel:
    """The model that the torch engine starts from, up to rounding."""
    generator = torch.Generator().manual_seed(stream_seed(seed, "weights"))
    with Portable():  # type: ignore[no-untyped-call]
        model = build_model(settings.model, vocabulary, settings.context, torch.float32, generator)
    model.is_traced = True
    return model


class TracedEngine(KernelEngine):
    """The kernel has the parameters that are trained. The module keeps all else, which is constant in the programs."""

    _kernel = "program"

    def __init__(self, settings: Settings, model: LanguageModel, seed: int) -> None:
        super().__init__(settings, model.vocabulary, seed, lambda: None)
        self.model, training = model, settings.training
        self.batch_size, self.has_unscored = training.batch_size, settings.data.has_examples
        self.own_loss = loaded(training.loss, training.loss_code) if training.loss else None
        self.trained = {name: it for name, it in model.plain.named_parameters() if it.requires_grad and it.numel()}
        self._parameters = Parameters(self._stored())
        self._weights = [torch.from_numpy(self._parameters.tensors("value")[name]) for name in self.trained]
        self.take_module_weights()
        self._grouping = Grouping(
            round_up(settings.context, LANES), training.batch_size, sum(it.numel() for it in self.trained.values())
        )
        self._trace()

        self._model = np.zeros((), layout.MODEL)
        description = {"context": settings.context, "pitch": self._grouping.context, "dropout": 1.0}
        description |= {"group_windows": self._grouping.windows, "dropout_seed": stream_seed(seed, "dropout")}
        optimizer = self._parameters.optimizer(settings.optimizer, self.with_gradients)
        fill(self._model, description | {"query_blocks": self._grouping.query_blocks, "optimizer": optimizer})

    def _stored(self) -> dict[str, Stored]:
        optimizer, hidden, stored = self._settings.optimizer, self.model.block_matrices(), {}
        mup = rate_factors(self.model.settings, self.model.vocabulary, self.model.context)
        saved = set(map(id, self.model.plain.state_dict(keep_vars=True).values()))
        if len({it.untyped_storage().data_ptr() for it in self.trained.values()}) < len(self.trained):
            raise Untraceable("has distinct parameters that share their memory")
        for name, it in self.trained.items():
            if it.dtype != torch.float32 or id(it) not in saved:
                raise Untraceable(f"has the parameter {name}, which is not a float32 entry of its state_dict")
            treatment = None if optimizer.is_own else optimizer.treatment(name, it.ndim, it in hidden, mup)
            matrix, scale = (math.prod(it.shape[:-1]), math.prod(it.shape[-1:])), 0.0
            if treatment and treatment.uses_muon:
                matrix, scale = muon_matrices(it.shape, hidden.get(it))
            # With its shorter side along the rows' length, Muon and the weights' gradient have the least to do.
            is_hidden_matrix = bool(scale) or (it in hidden and it.ndim == 2)
            is_transposed = is_hidden_matrix and matrix[0] < matrix[1] and not optimizer.is_own
            stored[name] = Stored(tuple(it.shape), matrix, is_transposed, treatment, scale)
        return stored

    def _trace(self) -> None:
        self._tracer = Tracer(self.model, self.own_loss, self._parameters, self._grouping, 2, self.has_unscored)
        self.sees_whole_batches = self._tracer.sees_whole_batches
        if self.sees_whole_batches:  # Python may then use the batch's size, as in `total / len(tokens)`.
            if self._settings.training.batches == "sequential" or self.batch_size == 1:
                raise Untraceable("has a penalty, a loss or metrics, and batches that are sequential or of one window")
            self._tracer = replace(self._tracer, windows=self.batch_size)
        self._programs: dict[int, Program] = {}
        self._constants = self._constant_hashes()

    @property
    def with_gradients(self) -> list[str]:
        """As in PyTorch, the other parameters are never updated."""
        reached = {it.name for it in self._tracer.training.graph.values}
        return [name for name in self.trained if (name, "gradient") in reached]

    @property
    def metric_names(self) -> Sequence[str]:
        return self._job(TRAIN).figures

    def _job(self, mode: int) -> Job:
        if mode not in self._programs:
            is_training = mode in (TRAIN, DIFFERENTIATE)
            self._programs[mode] = self._tracer.training if is_training else self._tracer.scoring(mode)
        self._model["phases"] = self._programs[mode].phase_records.ctypes.data
        return self._programs[mode].job

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        if not (names := self._job(MEASURE).figures):
            return {}
        found = []
        for batch in starts.reshape(-1, self.batch_size):
            self.heartbeat()
            found.append(np.zeros(1 + len(names)))
            self._run(MEASURE, self._windows(tokens, batch), losses=found[-1])
        return dict(zip(names, (np.cumsum(found, axis=0)[-1, 1:] / len(found)).tolist(), strict=True))

    def _run(
        self, mode: int, windows: Tokens, batch_sizes: NDArray[np.int64] | None = None, **fields: Any
    ) -> list[Worker]:
        workers = super()._run(mode, windows, batch_sizes, **fields)
        if mode == EVALUATE:
            self._replay(windows[np.isnan(fields["results"]).any(1)], is_training=False)
        elif mode in (TRAIN, DIFFERENTIATE):
            are_nan = np.isnan(fields["losses"][0]).repeat(len(windows) if batch_sizes is None else batch_sizes)
            self._replay(windows[are_nan], is_training=True)
        return workers

    def _replay(self, windows: Tokens, *, is_training: bool) -> None:
        """An index that is out of range gives NaN in the kernel. That is no divergence, so let PyTorch raise it."""
        if not len(windows):
            return
        batch = torch.tensor(windows[: self.batch_size].astype(np.int64))
        with torch.no_grad(), seeded(0), located_errors():
            torch._foreach_copy_(list(self.trained.values()), self._weights)
            self.model.train(is_training).objective(batch[:, 0].clone(), batch[:, 1], self.own_loss)

    @torch.no_grad()
    def take_module_weights(self) -> None:
        torch._foreach_copy_(self._weights, list(self.trained.values()))

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self._model["dropout"] = 0.0
        try:
            yield
        finally:
            self._model["dropout"] = 1.0

    def _weight_views(self) -> Arrays:
        views = self._parameters.tensors("value")
        by_id = {id(it): views[name] for name, it in self.trained.items()}
        entries = self.model.plain.state_dict(keep_vars=True).items()
        return {name: by_id[id(it)] if id(it) in by_id else it.detach().numpy() for name, it in entries}

    def _constant_hashes(self) -> list[int]:
        """Of the saved buffers and frozen parameters. Loading others outdates the trace."""
        entries = self.model.plain.state_dict(keep_vars=True).values()
        return [hash(it.detach().numpy().tobytes()) for it in entries if not it.requires_grad]

    def weights_were_loaded(self) -> None:
        if self._constant_hashes() != self._constants:
            self._trace()
