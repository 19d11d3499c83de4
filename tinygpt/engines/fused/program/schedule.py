"""From a graph to a program: the instructions that some results need, in phases, and a place for each activation.

A step usually has three phases: what depends on the weights alone; each group's forward and backward pass; and the
rest of the weights' gradient. A penalty such as a product of two means over the batch has a gradient that is known
only once all groups have been seen. Then a forward pass that finds those means goes first.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygpt.engines.fused.program.graph import Graph, Instruction, Kind, Value
from tinygpt.engines.fused.program.layout import Op


class Phase(NamedTuple):
    instructions: list[Instruction]
    is_per_group: bool
    places: dict[int, int]
    """By an activation's number, where it starts in a thread's memory, in floats."""
    floats: int


def schedule(graph: Graph, results: Sequence[Instruction], gradients: Sequence[Value] = ()) -> list[Phase]:
    """The phases that run the `results` and complete the `gradients`."""
    needed = _needed([*graph.instructions, *results], results, {value.number for value in gradients})
    # These take a group's results out, to a shared value or to the caller.
    leaving = {it for it in needed if it.is_per_group and not (it.outputs and it.outputs[0].is_activation)}
    read_by_groups = {number for it in needed if it.is_per_group for number in _read(it, activations=False)}
    # What no group waits for is left to the last pass, so that there is only one backward pass.
    unhurried = leaving - set(_needed(needed, [], read_by_groups))
    last = max((count for it, count in _passes_before(needed, leaving, {}).items() if it in leaving), default=0)
    before = _passes_before(needed, leaving, dict.fromkeys(unhurried, last))

    phases = []
    for count in range(last + 2):
        phases.append(Phase([it for it in needed if not it.is_per_group and before[it] == count], False, {}, 0))
        if count <= last:
            roots = {it for it in leaving if before[it] == count}
            own = [it for it in needed if it.is_per_group and (it in roots or it not in leaving)]
            phases.append(_placed(graph, _needed(own, roots, set())))
    return phases


def _passes_before(
    instructions: list[Instruction], leaving: set[Instruction], fixed: dict[Instruction, int]
) -> dict[Instruction, int]:
    """How many passes over the groups each instruction waits for."""
    before, ready = {}, defaultdict[int, int](int)
    for it in instructions:
        waits_for = _read(it) | (_written(it) if it.accumulate and not it.is_per_group else set())
        before[it] = fixed.get(it, max(ready[number] for number in waits_for))
        for number in _written(it):
            ready[number] = max(ready[number], before[it] + (it in leaving))
    return before


def _read(it: Instruction, activations: bool = True) -> set[int]:
    inputs = (operand for operand in it.inputs if operand is not None and (activations or not operand.is_activation))
    return {number for operand in inputs for number in operand.numbers}


def _written(it: Instruction) -> set[int]:
    return {number for operand in it.outputs if operand is not None for number in operand.numbers}


def _needed(instructions: Sequence[Instruction], roots: Iterable[Instruction], values: set[int]) -> list[Instruction]:
    """The roots, the instructions that write these values, and all that those depend on, in order."""
    found, wanted, kept = [], set(values), set(roots)
    for it in reversed(instructions):
        if it in kept or not wanted.isdisjoint(_written(it)):
            found.append(it)
            wanted |= _read(it)
    return found[::-1]


def _placed(graph: Graph, instructions: list[Instruction]) -> Phase:
    """Give each activation the place that was freed last, which is still in the cache."""
    read = {number for it in instructions for number in _read(it)}
    instructions = [  # A slope that no backward pass reads is not stored.
        replace(it, outputs=it.outputs[:1]) if it.op.has_slope and it.outputs[1].numbers[0] not in read else it
        for it in instructions
    ]
    last_use = {number: it for it in instructions for operand in it.operands for number in operand.numbers}
    last_use.pop(graph.inputs.number, None)
    places, free = {graph.inputs.number: 0}, defaultdict[int, list[int]](list)
    end = _floats(graph.inputs)
    for it in instructions:
        used = [graph.values[n] for n in sorted(_read(it) | _written(it)) if graph.values[n].kind is Kind.ACTIVATION]
        dying = [value for value in used if last_use.get(value.number) is it]
        for value in (value for value in used if value.number not in places):
            if over := next((old for old in dying if _can_overwrite(it, value, old)), None):
                dying.remove(over)
                places[value.number] = places[over.number]
            elif free[_floats(value)]:
                places[value.number] = free[_floats(value)].pop()
            else:
                places[value.number], end = end, end + _floats(value)
        for value in dying:
            free[_floats(value)].append(places[value.number])
    return Phase(instructions, True, places, end)


def _floats(value: Value) -> int:
    return value.rows * value.stride


def _can_overwrite(it: Instruction, new: Value, old: Value) -> bool:
    """Whether each number of `old` is read only for the one that would take its place."""
    if not it.op.is_elementwise and it.op not in (Op.CROSS_ENTROPY, Op.STANDARDIZE, Op.STANDARDIZE_BACKWARD):
        return False
    uses = [operand for operand in it.inputs if operand is not None and old.number in operand.numbers]
    fits = (new.rows, new.stride) == (old.rows, old.stride) and any(map(new.whole.same_as, it.outputs))
    return fits and bool(uses) and all(map(old.whole.same_as, uses)) and (it.op.is_elementwise or new.rows > 1)
