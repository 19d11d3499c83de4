"""From a module to its programs: one trace for training, and one for all kinds of scoring."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tinygpt.engines.fused.float32.grouping import Grouping
from tinygpt.engines.fused.float32.layout import AUDIT, EVALUATE, MEASURE, PREDICT
from tinygpt.engines.fused.float32.parameters import Parameters
from tinygpt.engines.fused.program.gradients import differentiate
from tinygpt.engines.fused.program.graph import Graph, Instruction, Kind, Operand, Untraceable
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.program.memory import Program
from tinygpt.engines.fused.program.schedule import schedule
from tinygpt.engines.fused.program.shortcuts import shorten
from tinygpt.engines.fused.tracing.frames import MIXES_WINDOWS, Frame, align, along, frame_of
from tinygpt.engines.fused.tracing.recorder import Recorder
from tinygpt.engines.fused.tracing.symbols import Symbol, matrix_symbol
from tinygpt.engines.fused.tracing.tensors import Tensors
from tinygpt.models.interface import LanguageModel, Loss, Objective
from tinygpt.own_code.building import seeded


class _Scoring(NamedTuple):
    graph: Graph
    results: dict[int, list[Instruction]]
    """By mode, the instructions that hand its results to the caller."""
    names: dict[int, list[str]]
    """By mode, its metrics or audited activations."""


@dataclass
class Tracer:
    model: LanguageModel
    loss: Loss | None
    parameters: Parameters
    grouping: Grouping
    windows: int
    """How many to trace with."""
    has_unscored: bool

    @property
    def sees_whole_batches(self) -> bool:
        """Whether there are metrics, or anything but the cross-entropy is reduced over the batch."""
        tensors, objective = self._training
        totals = sum(it.accumulate for it in tensors.graph.instructions)  # Forward, only those accumulate.
        return bool(totals > 1 or objective.metrics or self._scoring.names[MEASURE])

    @cached_property
    def _training(self) -> tuple[Tensors, Objective]:
        with self._tracing(is_training=True) as (tensors, inputs, targets):
            objective = self.model.objective(inputs, targets, self.loss)
        return tensors, objective

    @cached_property
    def training(self) -> Program:
        tensors, objective = self._training
        del self._training  # It holds every tensor of the trace.
        graph = tensors.graph
        reports = _reports([tensors.symbol(it) for it in (objective.cross_entropy, *objective.metrics.values())])
        aligned = align([_number(tensors.symbol(objective.lowered))])
        lowered = frame_of(aligned).place(aligned.symbols[0]).flat()
        shorten(graph, [*reports, Instruction(Op.REPORT, [], [lowered])])
        gradients = differentiate(graph, lowered)
        return Program(graph, schedule(graph, reports, gradients), self.parameters, list(objective.metrics))

    def scoring(self, mode: int) -> Program:
        graph, results, names = self._scoring
        return Program(graph, schedule(graph, results[mode]), self.parameters, names.get(mode, []))

    @cached_property
    def _scoring(self) -> _Scoring:
        shown: list[tuple[str, Symbol]] = []

        def probe(name: str, activation: Tensor) -> None:
            with torch.utils._python_dispatch._disable_current_modes():
                shown.append((name, tensors.symbol(activation)))

        with self._tracing(is_training=False) as (tensors, inputs, targets):
            logits, _, metrics = self.model.audited_output(inputs, probe)
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)
        names = list(dict.fromkeys(name for name, _ in shown))
        results = {
            EVALUATE: [_result(tensors.symbol(losses))],
            PREDICT: [_result(tensors.symbol(logits))],
            MEASURE: _reports([tensors.symbol(it) for it in metrics.values()], first=1),
            AUDIT: [_range(it, names.index(name), self.model.settings.is_own) for name, it in shown],
        }
        shorten(tensors.graph, [it for its in results.values() for it in its])
        return _Scoring(tensors.graph, results, {MEASURE: list(metrics), AUDIT: names})

    @contextmanager
    def _tracing(self, *, is_training: bool) -> Iterator[tuple[Tensors, Tensor, Tensor]]:
        """Record what the block does with the inputs and the targets that it is given."""
        model, context = self.model, self.model.context
        graph = Graph(context, self.grouping, self.windows, self.has_unscored)
        recorder = Recorder(tensors := Tensors(graph))
        for name in self.parameters.stored:
            tensors.name(model.plain.get_parameter(name), [self._parameter(graph, name, is_training)])
        columns = np.arange(self.windows * context).reshape(-1, context)
        inputs, targets = (
            torch.randint(model.vocabulary, columns.shape, generator=torch.Generator()) for _ in range(2)
        )
        for tensor, row in zip((inputs, targets), graph.inputs.addresses[:2], strict=True):
            tensors.name(tensor, [Symbol(graph, columns.shape, row.reshape(1, 1), columns)])
            recorder.allow_writes(tensor)
        model.train(is_training)
        with seeded(0), torch.set_grad_enabled(is_training), recorder.recording():
            yield tensors, inputs, targets
        graph.records_gradients = is_training

    def _parameter(self, graph: Graph, name: str, has_gradient: bool) -> Symbol:
        """The kernel keeps a parameter as a stack of matrices, which may be transposed."""
        stored, place = self.parameters.stored[name], self.parameters.places["value"][name]
        value = graph.value(
            Kind.PARAMETER, place.rows, place.columns, place.stride, has_gradient=has_gradient, name=(name, "value")
        )
        count = math.prod(stored.shape) // math.prod(stored.kept)
        stack = matrix_symbol(graph, value.addresses, (count, *stored.kept))
        return (stack.permute([0, 2, 1]) if stored.is_transposed else stack).reshape(stored.shape)


def _number(x: Symbol) -> Symbol:
    """A loss or a metric must be of the whole batch, and not one token's."""
    if x.is_activation:
        raise Untraceable(MIXES_WINDOWS)
    return x


def _reports(figures: list[Symbol], first: int = 0) -> list[Instruction]:
    places = (Operand((it.rows + it.columns).ravel(), 1) for it in map(_number, figures))
    return [Instruction(Op.REPORT, [], [it], detail=index) for index, it in enumerate(places, first)]


def _result(x: Symbol) -> Instruction:
    """For a symbol [window, position, …]."""
    frame = Frame(x, 0, along(1, x.shape))
    rows = frame.place(x).flat((1, 1, *x.shape[2:]))
    return Instruction(Op.RESULT, [], [rows if rows.is_activation else frame.matrix(rows)])


def _range(x: Symbol, index: int, skips_masks: bool) -> Instruction:
    aligned = align([x])
    frame = frame_of(aligned)
    rows = frame.place(aligned.symbols[0]).flat()
    in_use = [frame.in_use(1), x.graph.shares if frame.is_per_group else frame.in_use(1)]
    return Instruction(Op.RANGE, [], [rows, *in_use], detail=index, number=skips_masks)
