"""Giving a program's values their memory, and writing its instructions as the records that the kernel reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.arena import Arena, bytes_needed, fill
from tinygpt.engines.fused.float32.engine import Job
from tinygpt.engines.fused.float32.layout import LANES, LEAST_WEIGHT_BLOCK
from tinygpt.engines.fused.float32.parameters import Parameters, Places, lay_out_muon
from tinygpt.engines.fused.program import layout
from tinygpt.engines.fused.program.graph import NARROW, Addresses, Graph, Kind, numbers_of, offsets_of
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.program.schedule import Phase


class Program:
    """A schedule, with the memory that all threads share. `figures` names what it reports after the loss."""

    def __init__(self, graph: Graph, phases: list[Phase], parameters: Parameters, figures: Sequence[str] = ()) -> None:
        self.graph, self.phases, self.parameters, self.figures = graph, phases, parameters, figures
        self.instructions = [it for phase in phases for it in phase.instructions]
        numbers = dict.fromkeys(number for it in self.instructions for its in it.operands for number in its.numbers)
        values = [graph.values[number] for number in numbers]
        own = [it for it in values if it.kind in (Kind.SHARED, Kind.CONSTANT)]
        self.shared_bytes = bytes_needed(lambda arena: [arena.matrix(1, it.rows * it.stride) for it in own])
        self._arena, self.starts = Arena(self.shared_bytes), np.zeros(len(graph.values), np.int64)
        """The address of each shared value."""
        for value in own:
            place = self._arena.matrix(1, value.rows * value.stride)
            self.starts[value.number] = place.address
            if value.data is not None:
                self._arena.view(place).reshape(value.rows, -1)[:, : value.columns] = value.data
        for value in values:
            if value.name:
                self.starts[value.number] = parameters.places[value.name[1]][value.name[0]].address

        ends = np.cumsum([len(phase.instructions) for phase in phases]).tolist()
        bounds = [(end - len(it.instructions), end, it.is_per_group) for it, end in zip(phases, ends, strict=True)]
        self.phase_records = np.array(bounds, layout.PHASE)
        # An upper bound: a weight's gradient takes a turn for each block of its rows.
        turns = sum(2 + len(it.operands[0]) // LEAST_WEIGHT_BLOCK for it in self.instructions)
        size = bytes_needed(self.lay_out_worker)
        self.job = Job([it.is_per_group for it in phases], turns, [], lambda: WorkerMemory(self), size, figures)

    def lay_out_worker(self, arena: Arena) -> dict[str, Any]:
        tokens, score_rows = self.graph.tokens, self.graph.grouping.score_rows
        biases = max((len(it.inputs[0]) for it in self.instructions if it.op == Op.BIAS_GRADIENT), default=0)
        activations = arena.matrix(1, max(phase.floats for phase in self.phases))
        places: Places = {
            "inputs": activations._replace(
                stride=self.graph.inputs.stride, rows=self.graph.inputs.rows, columns=tokens
            ),
            "variance": arena.matrix(1, tokens),
            "lane_sums": arena.matrix(biases + LANES, LANES),
        }
        places |= {name: arena.matrix(tokens, LANES) for name in ("d_scores", "dropped")}
        places |= {name: arena.matrix(score_rows, LANES) for name in ("powers_by_query", "d_scores_by_query")}
        places |= {name: arena.matrix(len(self.figures), LANES) for name in ("lows", "highs")}
        return places | {"muon": lay_out_muon(self.parameters.stored, arena)}


class WorkerMemory:
    """One thread's activations, and its copy of the instructions, with their addresses."""

    def __init__(self, program: Program) -> None:
        self._arena = Arena(program.job.worker_bytes)
        places = program.lay_out_worker(self._arena)
        self._tables: list[Addresses] = []
        phases = []
        for phase in program.phases:
            starts = program.starts.copy()
            starts[list(phase.places)] = places["inputs"].address + 4 * np.array(list(phase.places.values()))
            phases.append(self._records(program.graph, phase, starts))
        self._instructions = np.concatenate(phases)
        self.record: NDArray[Any] = np.zeros((), layout.WORKER)
        fill(self.record, places | {"instructions": self._instructions})
        self.lows, self.highs = self._arena.view(places["lows"]), self._arena.view(places["highs"])

    def _records(self, graph: Graph, phase: Phase, starts: Addresses) -> NDArray[Any]:
        """A phase's instructions as `layout.INSTRUCTION`. `starts` has each value's address, by its number."""
        operands = [operand for it in phase.instructions for operand in it.operands]
        virtual = np.concatenate([np.zeros(0, np.int64), *(it.addresses for it in operands)])
        self._tables.append(table := starts[numbers_of(virtual)] + 4 * offsets_of(virtual))
        described, first = {}, 0
        for operand in operands:
            count, address = len(operand), int(table[first])
            stride = int(table[first + 1] - address) // 4 if count > 1 else graph.values[operand.numbers[0]].stride
            mask = NARROW - 1 if operand.columns == NARROW else -1
            described[operand] = (table.ctypes.data + 8 * first, count, mask, (address, stride, count, operand.columns))
            first += count

        records, absent = [], (0, 0, 0, (0, 0, 0, 0))
        for it in phase.instructions:
            # An elementwise instruction loads all four inputs, so those that it lacks repeat the first.
            lacking = described[it.inputs[0]] if it.op.is_elementwise else absent
            inputs = [described.get(operand, lacking) for operand in it.inputs]
            outputs = [described.get(operand, absent) for operand in it.outputs]
            inputs += [lacking] * (layout.MOST_INPUTS - len(inputs))
            outputs += [absent] * (layout.MOST_OUTPUTS - len(outputs))
            # The routines for matrices take their own turns.
            takes_turn = it.op < Op.RESULT and it.is_per_group and not it.outputs[0].is_activation
            columns = max(operand.columns for operand in it.operands)
            records.append((it.op, columns, it.accumulate, takes_turn, it.detail, it.number, it.span, outputs, inputs))
        return np.array(records, layout.INSTRUCTION)
