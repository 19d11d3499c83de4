"""What the engine calls: whole training steps, evaluation and the audit, over any number of windows."""

import math

from numba.core import types

from tinygpt.engines.fused.leanexe.attention import attend
from tinygpt.engines.fused.leanexe.audit import audit_group
from tinygpt.engines.fused.leanexe.head import fold, fold_backward
from tinygpt.engines.fused.leanexe.layout import (
    LANE_GRADIENTS,
    LANES,
    MEMORY,
    PARAMETERS_BESIDE_POSITION,
    TILE,
    VOCABULARY,
    WIDTH,
)
from tinygpt.engines.fused.leanexe.model import embed, feed_forward, forward, forward_backward, read_windows
from tinygpt.engines.fused.leanexe.moves import advanced, in_rows, load, section, store
from tinygpt.engines.fused.primitives import Pointer, Reference, Vectors, compiled, inlined
from tinygpt.engines.fused.references import ReferenceType
from tinygpt.engines.fused.vectors import at_least, at_most, filled, fma, sqrt, sum_each_row, sum_lanes

BLOCK_ROWS = LANE_GRADIENTS.itemsize // (8 * LANES * LANES)


@inlined
def _parameter_rows(memory: Reference) -> int:
    return (PARAMETERS_BESIDE_POSITION + WIDTH * int(memory.context) + LANES - 1) // LANES


@inlined
def _lanes_in_use(memory: Reference, windows_left: int) -> Vectors:
    """1 in each lane that holds a window of its own, and 0 in the rest."""
    return at_most(at_least(float(windows_left) - load(memory.lane_numbers), 0.0), 1.0)


@inlined
def _group_loss(memory: Reference, in_use: Vectors) -> float:
    total = filled(1, 0.0)
    for t in range(memory.context):
        total += load(memory.losses[t])
    return float(sum_lanes(total * in_use))


@compiled
def _sort(places: Reference, tokens: Pointer, position: int, starts: Pointer, ordered: Pointer, count: int) -> None:
    """A stable counting sort of windows by their token at one position."""
    for token in range(VOCABULARY):
        places[token] = 0
    for i in range(count):
        places[tokens[starts[i] + position]] += 1
    place = 0
    for token in range(VOCABULARY):
        places[token], place = place, place + places[token]
    for i in range(count):
        token = tokens[starts[i] + position]
        ordered[places[token]] = starts[i]
        places[token] += 1


@compiled
def _differentiate(memory: Reference, tokens: Pointer, starts: Pointer, count: int, spare: Pointer) -> float:
    """Fill `gradients`, and return the windows' mean loss. This sorts `starts`, with `spare` as scratch space."""
    # Neighbours that begin alike share the head's work at their first positions.
    _sort(memory.token_counts, tokens, 1, starts, spare, count)
    _sort(memory.token_counts, tokens, 0, spare, starts, count)
    gradients, lane_gradients = in_rows(memory.gradients), in_rows(memory.lane_gradients)
    for row in range(_parameter_rows(memory)):
        store(gradients[row], 0.0)
    guard_head = fold(memory.head, memory.weights)
    total, predictions = 0.0, int(memory.context) * count
    for window in range(0, count, LANES):
        in_use = _lanes_in_use(memory, count - window)
        read_windows(memory, tokens, starts, window, count, memory.context + 1)
        forward_backward(memory, guard_head, in_use * (1 / predictions))
        total += _group_loss(memory, in_use)
    fold_backward(memory.head, memory.weights, memory.gradients)
    for row in range(BLOCK_ROWS):
        by_lane = section(lane_gradients, row * LANES, LANES)
        store(gradients[row], sum_each_row(load(by_lane)))
        store(by_lane, 0.0)
    return total / predictions


@inlined
def _gradient_norm(memory: Reference) -> float:
    gradients, squares = in_rows(memory.gradients), filled(1, 0.0)
    for row in range(_parameter_rows(memory)):
        squares = fma(load(gradients[row]), load(gradients[row]), squares)
    return float(sqrt(sum_lanes(squares)))


@inlined
def _clip(memory: Reference, norm: float) -> None:
    """Scale the gradient down to a norm of `clip`, if it is longer."""
    gradients, factor = in_rows(memory.gradients), at_most(memory.adam.clip / (filled(1, norm) + 1e-6), 1.0)
    for row in range(_parameter_rows(memory)):
        store(gradients[row], load(gradients[row]) * factor)


@inlined
def _decay(memory: Reference, rate: float) -> None:
    """AdamW shrinks the weights, and Adam adds them to the gradient."""
    weights, gradients = in_rows(memory.weights), in_rows(memory.gradients)
    for row in range(_parameter_rows(memory)):
        weight, decay = load(weights[row]), load(in_rows(memory.decay)[row])
        if memory.adam.decoupled:
            store(weights[row], weight * (1.0 - decay * rate))
        else:
            store(gradients[row], fma(weight, decay, load(gradients[row])))


@inlined
def _adam(memory: Reference, rate: float) -> None:
    adam, powers = memory.adam, memory.beta_powers
    beta1, beta2, epsilon = adam.beta1, adam.beta2, adam.epsilon
    powers[0] *= beta1
    powers[1] *= beta2
    step_size, correction = rate / (1 - powers[0]), 1.0 / sqrt(filled(1, 1 - powers[1]))
    weights, firsts, seconds = in_rows(memory.weights), in_rows(memory.first_moment), in_rows(memory.second_moment)
    for row in range(_parameter_rows(memory)):
        gradient, first = load(in_rows(memory.gradients)[row]), load(firsts[row])
        first = fma(gradient - first, 1 - beta1, first)
        second = fma(gradient * (1 - beta2), gradient, load(seconds[row]) * beta2)
        store(firsts[row], first)
        store(seconds[row], second)
        store(weights[row], fma(first / fma(sqrt(second), correction, epsilon), -step_size, load(weights[row])))


def train(
    memory: Reference,
    tokens: Pointer,
    starts: Pointer,
    batch_size: int,
    spare: Pointer,
    steps: int,
    rates: Pointer,
    losses: Pointer,
    norms: Pointer,
) -> int:
    """Take a step for each rate, and return how many losses were written. A non-finite one ends it, with no update."""
    for step in range(steps):
        losses[step] = _differentiate(memory, tokens, advanced(starts, step * batch_size), batch_size, spare)
        norms[step] = _gradient_norm(memory)
        if not math.isfinite(losses[step]):
            return step + 1
        if memory.adam.clip:
            _clip(memory, norms[step])
        if memory.adam.decays:
            _decay(memory, rates[step])
        _adam(memory, rates[step])
    return steps


def differentiate(memory: Reference, tokens: Pointer, starts: Pointer, count: int, spare: Pointer) -> float:
    return _differentiate(memory, tokens, starts, count, spare)


def evaluate(memory: Reference, tokens: Pointer, starts: Pointer, count: int, keep: int, losses: Pointer) -> float:
    """The windows' mean loss. If `keep`, also write each prediction's to `losses`, as [count, context]."""
    context, total = int(memory.context), 0.0
    guard_head = fold(memory.head, memory.weights)
    for window in range(0, count, LANES):
        read_windows(memory, tokens, starts, window, count, context + 1)
        forward(memory, guard_head)
        total += _group_loss(memory, _lanes_in_use(memory, count - window))
        if keep:
            for lane in range(min(LANES, count - window)):
                for t in range(context):
                    losses[(window + lane) * context + t] = memory.losses[t][lane]
    return total / (count * context)


def audit(memory: Reference, tokens: Pointer, starts: Pointer, count: int) -> int:
    """Widen `ranges` by the inputs at `starts`, and return their count."""
    for window in range(0, count, LANES):
        read_windows(memory, tokens, starts, window, count, memory.context)
        audit_group(memory)
    return count


def final_norm(memory: Reference, tokens: Pointer, starts: Pointer, count: int, units: Pointer) -> int:
    """Write the final norm's output before its scale and bias to `units`, as [count, context, width]."""
    context = int(memory.context)
    for window in range(0, count, LANES):
        read_windows(memory, tokens, starts, window, count, context)
        guard_attention = embed(memory)
        for first in range(0, context, TILE):
            attend(memory.attention, first, guard_attention)
            feed_forward(memory, first)
            for t in range(first, min(first + TILE, context)):
                unit = memory.tape[t - first].norm_final.unit
                for lane in range(min(LANES, count - window)):
                    for i in range(WIDTH):
                        units[((window + lane) * context + t) * WIDTH + i] = unit[i][lane]
    return count


_TOKENS, _STARTS, _FLOATS = map(types.CPointer, (types.uint8, types.int64, types.float64))
_WINDOWS = (ReferenceType(MEMORY), _TOKENS, _STARTS, types.int64)

# The C signatures. engine.py declares the same to ctypes.
ENTRY_POINTS = {
    train: types.int64(*_WINDOWS, _STARTS, types.int64, _FLOATS, _FLOATS, _FLOATS),
    differentiate: types.float64(*_WINDOWS, _STARTS),
    evaluate: types.float64(*_WINDOWS, types.int64, _FLOATS),
    audit: types.int64(*_WINDOWS),
    final_norm: types.int64(*_WINDOWS, _FLOATS),
}
