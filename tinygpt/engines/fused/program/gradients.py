"""The backward pass, derived from a graph's instructions in reverse order.

A value's gradient is a value of the same shape. The first instruction to write some of its rows overwrites them, and
later ones add, so little has to be cleared.
"""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.grouping import round_up
from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.program.graph import Graph, Instruction, Kind, Operand, Value, numbers_of, offsets_of
from tinygpt.engines.fused.program.layout import Op

# What a row of a gradient holds so far.
_NOTHING, _ZEROS, _TERMS = range(3)


def differentiate(graph: Graph, objective: Operand) -> list[Value]:
    """Append the instructions that add a number's gradient to the parameters' gradients, and return those."""
    forward, gradients = list(graph.instructions), _Gradients(graph)
    graph.records_gradients = False
    gradients.add(objective, Op.COPY, graph.constant(np.eye(1, objective.columns, dtype=np.float32)))
    first_writers = {it.outputs[0].numbers[0]: it for it in reversed(forward)}
    for instruction in reversed(forward):
        # What was computed under no_grad gets terms too, where it was joined to rows that need them. They stop here.
        if graph.has_gradient(instruction.outputs[0]) and (d_y := gradients.read(instruction.outputs[0])):
            _backward(graph, gradients, instruction, d_y)
        if first_writers[number := instruction.outputs[0].numbers[0]] is instruction:
            gradients.finish(number)
    return [value for value in gradients.of.values() if value.kind is Kind.PARAMETER]


def _backward(graph: Graph, gradients: "_Gradients", it: Instruction, d_y: Operand) -> None:
    """`d_y` is the gradient by the instruction's first output."""
    add, (y, *kept) = gradients.add, it.outputs
    a, b, c, d, *_ = list[Any]([*it.inputs, None, None, None])  # `add` skips those that are None.
    match it.op:
        case op if op.has_slope:
            add(a, Op.MULTIPLY, d_y, kept[0])
        case Op.COPY | Op.NEGATE | Op.DROP:
            add(a, it.op, d_y, detail=it.detail, number=it.number)
        case Op.ADD | Op.SUBTRACT:
            add(a, Op.COPY, d_y)
            add(b, Op.COPY if it.op == Op.ADD else Op.NEGATE, d_y)
        case Op.MULTIPLY | Op.MULTIPLY_ADD | Op.ADD_PRODUCTS | Op.SUBTRACT_PRODUCTS:
            second = Op.MULTIPLY_NEGATED if it.op == Op.SUBTRACT_PRODUCTS else Op.MULTIPLY
            add(b, Op.MULTIPLY, d_y, a)
            add(d, second, d_y, c)
            if d:
                add(c, second, d_y, d)
            else:
                add(c, Op.COPY, d_y)
            add(a, Op.MULTIPLY, d_y, b)  # Last, so that it may take the place of d_y.
        case Op.DIVIDE:
            add(a, Op.COPY, quotient := graph.add(Op.DIVIDE, [graph.like(y)], d_y, b))
            add(b, Op.MULTIPLY_NEGATED, quotient, y)
        case Op.WHERE | Op.MASK:
            # A mask that does not accumulate loads shifted rows, which overlap their neighbours.
            add(b, Op.MASK, a, d_y, is_partial=it.op == Op.MASK and not it.accumulate)
            add(c, Op.UNLESS, a, d_y)
        case Op.SUM:
            add(a, Op.COPY, d_y[np.arange(len(a)) // (len(a) // len(y))])
        case Op.PICK:
            add(a, Op.UNPICK, d_y, b, is_partial=True)
        case Op.SPREAD:
            add(a, Op.COLLECT, d_y, is_partial=True)
        case Op.LINEAR:
            add(c, Op.BIAS_GRADIENT, d_y, is_partial=True)
            tall, narrow = (b, d_y) if it.detail else (d_y, b)
            add(a, Op.WEIGHT_GRADIENT, tall, narrow, is_partial=True, scratch=_by_token(graph, narrow))
            add(b, Op.LINEAR, a, d_y, detail=not it.detail)
        case Op.LOOKUP:
            add(a, Op.TABLE_GRADIENT, d_y, b, is_partial=True, scratch=_by_token(graph, d_y))
        case Op.STANDARDIZE:
            add(a, Op.STANDARDIZE_BACKWARD, d_y, y, kept[0], detail=it.detail)
        case Op.CROSS_ENTROPY:
            factor = graph.add(Op.DIVIDE, [graph.like(y)], d_y, kept[1])
            add(a, Op.MULTIPLY, kept[0], factor[np.zeros(len(a), int)])
        case Op.ATTEND:
            gradients.add_several(it.inputs[:3], Op.ATTEND_BACKWARD, it, graph.like(y), [*it.inputs, *it.outputs, d_y])
        case Op.SCORE | Op.MIX:
            # For the keys' gradient, they and the queries change places.
            scores, other = (d_y, b) if it.op == Op.SCORE else (b, d_y)
            turned: dict[str, Any] = {"detail": it.span[0], "span": (it.detail, it.detail + len(scores))}
            count = it.span[1] - it.span[0]
            flipped = graph.like(scores, round_up(count, LANES))[:count]
            add(a, Op.MIX, other, graph.add(Op.FLIP, [flipped], scores, **turned), **turned)
            add(b, Op.MIX if it.op == Op.SCORE else Op.SCORE, a, d_y, detail=it.detail, span=it.span)


def _by_token(graph: Graph, x: Operand) -> Operand:
    """Room for the transpose of x."""
    return graph.value(Kind.ACTIVATION if x.is_activation else Kind.SHARED, x.columns, len(x)).whole


class _Gradients:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.of: dict[int, Value] = {}
        """By the number of the value."""
        self._holds: dict[int, NDArray[Any]] = {}
        """By the same number, what each row of the gradient holds."""
        self._users: Counter[Value] = Counter()
        """Both terms of a sum start with its gradient, and share that value until one is added to."""

    def finish(self, number: int) -> None:
        """Say that a value's gradient will not be read again."""
        if number in self.of:
            self._users[self.of[number]] -= 1

    def read(self, operand: Operand) -> Operand | None:
        """The finished gradient of an instruction's output. None if nothing depends on it."""
        [(number, rows)] = self._rows(operand)
        if number not in self.of or not (self._holds[number][rows] == _TERMS).any():
            return None
        self._clear(number, rows)
        return self._mirrored(operand)

    def add(
        self,
        operand: Operand | None,
        op: Op,
        *inputs: Operand,
        is_partial: bool = False,
        scratch: Operand | None = None,
        **fields: Any,
    ) -> None:
        """Add an operation's result to an operand's gradient. It `is_partial` if it may skip or leave those rows."""
        if operand is None or not self._graph.has_gradient(operand):
            return
        if op == Op.COPY and self._shares(operand, inputs[0]):
            return
        graph, is_per_group = self._graph, any(it.is_activation for it in inputs)
        if is_per_group and not operand.is_activation and self._has_terms(operand):
            # Groups take turns at each instruction, so two that add to the same rows would do so in no fixed order.
            # The second adds to rows of its own, which are merged when all groups are done.
            distinct, repeats = np.unique(operand.addresses, return_inverse=True)
            own = graph.like(operand, len(distinct))
            graph.add(Op.COPY, [own], graph.filled(0.0, len(own)))
            target = Operand(own.addresses[repeats], operand.columns)
            graph.add(op, [target, scratch], *inputs, accumulate=True, **fields)
            within = graph.constant((np.arange(own.columns) < operand.columns)[None])[np.zeros(len(own), int)]
            self.add(Operand(distinct, own.columns), Op.MASK, within, own, is_partial=True)
            return
        target, accumulate = self._target(operand, is_partial or (is_per_group and not operand.is_activation))
        graph.add(op, [target, scratch], *inputs, accumulate=accumulate, **fields)

    def add_several(
        self, operands: list[Operand], op: Op, of: Instruction, scratch: Operand, inputs: list[Any]
    ) -> None:
        """For an operation that can only overwrite, and has an output for each operand."""
        targets, later = [], []
        for operand in operands:
            if self._has_terms(operand):
                targets.append(self._graph.like(operand))
                later.append((operand, targets[-1]))
            else:
                targets.append(self._target(operand, False)[0])
        self._graph.add(op, [*targets, scratch], *inputs, detail=of.detail, number=of.number)
        for operand, terms in later:
            self.add(operand, Op.COPY, terms)

    def _shares(self, operand: Operand, terms: Operand) -> bool:
        """Take `terms` as an activation's gradient so far, without a copy, if both are whole values."""
        value, gradient = (self._graph.values[it.numbers[0]] for it in (operand, terms))
        are_whole = value.whole.same_as(operand) and gradient.whole.same_as(terms) and value.stride == gradient.stride
        if value.number in self.of or not (are_whole and operand.is_activation and self._users[gradient]):
            return False
        self.of[value.number], self._holds[value.number] = gradient, np.full(value.rows, _TERMS)
        self._users[gradient] += 1
        return True

    def _target(self, operand: Operand, must_add: bool) -> tuple[Operand, bool]:
        """The rows to write, and whether to add to what they hold."""
        for number in operand.numbers:  # A gradient that is still shared is copied first.
            if number in self.of and self._users[shared := self.of[number]] > 1:
                own = self._graph.add(Op.COPY, [self._graph.like(shared.whole)], shared.whole)
                self.of[number] = self._graph.values[own.numbers[0]]
                self._users.update({shared: -1, self.of[number]: 1})
        target = self._mirrored(operand)
        has_repeats = len(set(operand.addresses.tolist())) < len(operand)
        is_parameter = any(self.of[number].kind is Kind.PARAMETER for number in operand.numbers)
        accumulate = must_add or has_repeats or is_parameter or self._has_terms(operand)
        for number, rows in self._rows(operand, whole=must_add and len(operand.numbers) == 1):
            if accumulate:
                self._clear(number, rows)
            self._holds[number][rows] = _TERMS
        return target, accumulate

    def _rows(self, operand: Operand, whole: bool = False) -> list[tuple[int, Any]]:
        """The number of each value in an operand, with the rows that it has of that value, or with all of them."""
        if whole:
            return [(number, np.arange(self._graph.values[number].rows)) for number in operand.numbers]
        numbers, offsets = numbers_of(operand.addresses), offsets_of(operand.addresses)
        values = (self._graph.values[number] for number in operand.numbers)
        return [(it.number, (offsets[numbers == it.number] // it.stride).clip(0, it.rows - 1)) for it in values]

    def _has_terms(self, operand: Operand) -> bool:
        found = self._rows(operand, whole=not operand.is_activation)
        return any(number in self.of and (self._holds[number][rows] == _TERMS).any() for number, rows in found)

    def _clear(self, number: int, rows: NDArray[Any]) -> None:
        """Write zeros to those of the rows that hold nothing yet."""
        holds = self._holds[number]
        if len(empty := np.unique(rows[holds[rows] == _NOTHING])):
            holds[empty] = _ZEROS
            self._graph.add(Op.COPY, [self.of[number].whole[empty]], self._graph.filled(0.0, len(empty)))

    def _mirrored(self, operand: Operand) -> Operand:
        """The same rows of the gradients, which are made at their first use."""
        addresses, numbers = operand.addresses.copy(), numbers_of(operand.addresses)
        for value in (self._graph.values[number] for number in operand.numbers):
            if value.number not in self.of:
                name = value.name and (value.name[0], "gradient")  # The optimizer leaves those cleared.
                kind = Kind.SHARED if value.kind is Kind.CONSTANT else value.kind
                self.of[value.number] = self._graph.value(kind, value.rows, value.columns, value.stride, name=name)
                self._holds[value.number] = np.full(value.rows, _ZEROS if name else _NOTHING)
                self._users[self.of[value.number]] = 1
            addresses[numbers == value.number] += self.of[value.number].addresses[0] - value.addresses[0]
        return Operand(addresses, operand.columns)
