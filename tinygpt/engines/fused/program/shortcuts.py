"""Merging a forward pass's instructions, so that fewer rows pass through memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tinygpt.engines.fused.program.graph import Graph, Instruction, Kind, Operand
from tinygpt.engines.fused.program.layout import Op


def shorten(graph: Graph, results: Sequence[Instruction]) -> None:
    """`results` are further instructions that read the graph's values."""
    readers, writers = defaultdict[int, list[Instruction]](list), defaultdict[int, list[Instruction]](list)
    for it in (*graph.instructions, *results):
        for uses, operands in ((readers, it.inputs), (writers, it.outputs)):
            for number in (number for operand in operands if operand for number in operand.numbers):
                uses[number].append(it)

    def source(number: int, reader: Instruction) -> Instruction | None:
        """The elementwise instruction that makes this value for this one use."""
        if readers[number] != [reader] or len(writers[number]) != 1:
            return None
        [writer], value = writers[number], graph.values[number]
        is_elementwise = writer.op.is_elementwise and value.whole.same_as(writer.outputs[0])
        return writer if is_elementwise and value.kind is Kind.ACTIVATION else None

    def factors(operand: Operand, reader: Instruction) -> list[Operand]:
        """The two factors, if the operand is a product that is made for this one use."""
        writer = source(operand.numbers[0], reader)
        is_product = writer and writer.op == Op.MULTIPLY and operand.same_as(writer.outputs[0])
        # A product under no_grad must not get the gradient of the sum.
        is_detached = writer and graph.has_gradient(operand) != any(map(graph.has_gradient, writer.inputs))
        return writer.inputs if writer and is_product and not is_detached else []

    for it in list(graph.instructions):
        if it.op in (Op.ADD, Op.SUBTRACT):
            first, second = (factors(operand, it) for operand in it.inputs)
            if first and second:
                it.op, it.inputs = Op.ADD_PRODUCTS if it.op == Op.ADD else Op.SUBTRACT_PRODUCTS, [*first, *second]
            elif it.op == Op.ADD and (first or second):
                it.op, it.inputs = Op.MULTIPLY_ADD, [*(first or second), it.inputs[1 if first else 0]]
        elif it.op == Op.COPY and not it.accumulate:  # Those who make its rows can put them in place themselves.
            [y], [x] = it.outputs, it.inputs
            sources = [source(number, it) for number in x.numbers]
            order = np.argsort(x.addresses)
            every_row = np.concatenate([graph.values[number].addresses for number in x.numbers])
            are_alike = len({graph.values[number].has_gradient for number in (*x.numbers, *y.numbers)}) == 1
            if all(sources) and are_alike and np.array_equal(x.addresses[order], every_row):
                for writer in filter(None, sources):
                    writer.outputs[0] = y[order[np.searchsorted(every_row, writer.outputs[0].addresses)]]
                graph.instructions.remove(it)
                writers[y.numbers[0]] = []
