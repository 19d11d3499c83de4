"""From a module to its programs: one trace for training, and one for all kinds of scoring."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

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
from tinygpt.engines.fused.tracing.symbols import UNDEFINED, Symbol, matrix_symbol
from tinygpt.models.interface import LanguageModel, Loss, Objective
from tinygpt.own_code.building import seeded


@dataclass
class Tracer:
    model: LanguageModel
    loss: Loss | None
    parameters: Parameters
    grouping: Grouping
    windows: int
    """How many to trace with."""

    @property
    def sees_whole_batches(self) -> bool:
        """Whether there are metrics, or anything but the cross-entropy is reduced over the batch."""
        recorder, objective = self._training
        totals = sum(it.accumulate for it in recorder.graph.instructions)
        return bool(totals > 1 or objective.metrics or self._scoring[2][MEASURE])

    @cached_property
    def _training(self) -> tuple[Recorder, Objective]:
        with self._tracing(is_training=True) as (recorder, inputs, targets):
            objective = self.model.objective(inputs, targets, self.loss)
        return recorder, objective

    @cached_property
    def training(self) -> Program:
        recorder, objective = self._training
        del self._training  # It holds every tensor of the trace.
        graph, figures = recorder.graph, [objective.cross_entropy, *objective.metrics.values()]
        reports, aligned = (
            _reports([recorder.symbol(it) for it in figures]),
            align([_number(recorder.symbol(objective.lowered))]),
        )
        lowered = frame_of(aligned).place(aligned.symbols[0]).flat()
        shorten(graph, [*reports, Instruction(Op.REPORT, [], [lowered])])
        gradients = differentiate(graph, lowered)
        return Program(graph, schedule(graph, reports, gradients), self.parameters, list(objective.metrics))

    def scoring(self, mode: int) -> Program:
        graph, results, names = self._scoring
        return Program(graph, schedule(graph, results[mode]), self.parameters, names.get(mode, []))

    @cached_property
    def _scoring(self) -> tuple[Graph, dict[int, list[Instruction]], dict[int, list[str]]]:
        shown: list[tuple[str, Symbol]] = []

        def probe(name: str, activation: Tensor) -> None:
            with torch.utils._python_dispatch._disable_current_modes():
                shown.append((name, recorder.symbol(activation)))

        with self._tracing(is_training=False) as (recorder, inputs, targets):
            logits, _, metrics = self.model.audited_output(inputs, probe)
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)
        names = list(dict.fromkeys(name for name, _ in shown))
        results = {
            EVALUATE: [_result(recorder.symbol(losses))],
            PREDICT: [_result(recorder.symbol(logits))],
            MEASURE: _reports([recorder.symbol(it) for it in metrics.values()], first=1),
            AUDIT: [_range(it, names.index(name), self.model.settings.is_own) for name, it in shown],
        }
        shorten(recorder.graph, [it for its in results.values() for it in its])
        return recorder.graph, results, {MEASURE: list(metrics), AUDIT: names}

    @contextmanager
    def _tracing(self, *, is_training: bool) -> Iterator[tuple[Recorder, Tensor, Tensor]]:
        """Record what the block does with the inputs and the targets that it is given."""
        model, context = self.model, self.model.context
        recorder = Recorder(graph := Graph(context, self.grouping, self.windows))
        for name, stored in self.parameters.stored.items():
            place = self.parameters.places["value"][name]
            value = graph.value(
                Kind.PARAMETER, *place[2:], place.stride, has_gradient=is_training, name=(name, "value")
            )
            count = math.prod(stored.shape) // math.prod(stored.kept)
            stack = matrix_symbol(graph, value.addresses, (count, *stored.kept))
            stack = stack.permute([0, 2, 1]) if stored.is_transposed else stack
            recorder.name(model.plain.get_parameter(name), [stack.reshape(stored.shape)])
        columns = np.arange(self.windows * context).reshape(-1, context)
        inputs, targets = (
            recorder.name(
                torch.randint(model.vocabulary, columns.shape, generator=torch.Generator()),
                [Symbol(graph, columns.shape, row.reshape(1, 1), columns)],
                is_writable=True,
            )
            for row in graph.inputs.addresses[:2]
        )
        model.train(is_training)
        with seeded(0), torch.set_grad_enabled(is_training), recorder.recording():
            yield recorder, inputs, targets
        graph.records_gradients = is_training


def _number(x: Symbol) -> Symbol:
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
    if (x.rows == UNDEFINED).any() and not frame.is_cut:
        raise Untraceable("has more positions along time than there are tokens")
    rows = frame.place(aligned.symbols[0]).flat()
    in_use = [frame.in_use(1), x.graph.inputs.whole[[2]] if frame.is_per_group else frame.in_use(1)]
    return Instruction(Op.RANGE, [], [rows, *in_use], detail=index, number=skips_masks)
