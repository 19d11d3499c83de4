"""The output head and its cross-entropy. In the loops over the vocabulary a lane is a vocabulary entry.

A standardized vector sums to zero, so its first three features say everything. Once a step, the final scale and bias,
the head and its bias are folded into one matrix that takes (unit₀, unit₁, unit₂, 1) to the logits in base 2.
While the weights keep those small the softmax needs no maximum; otherwise it is `guarded`.
"""

import math

from tinygpt.engines.fused.leanexe.elementary import LN_2, LOG2_E, SAFE_EXPONENT, exp2, log2
from tinygpt.engines.fused.leanexe.layout import LANES, VOCABULARY, WIDTH
from tinygpt.engines.fused.leanexe.moves import gather, in_rows, load, scatter_add, section, spread, store
from tinygpt.engines.fused.primitives import Reference, Vectors, compiled, inlined, target_has
from tinygpt.engines.fused.vectors import (
    absolute,
    at_least,
    dot,
    filled,
    fma,
    stack,
    sum_each_row,
    sum_lanes,
    sum_rows,
)

ROWS = VOCABULARY // LANES
CHUNK = 4 if target_has("avx512f") else 1  # rows of the vocabulary in flight at once; no sum's order depends on it
LARGEST_UNIT = math.sqrt(WIDTH - 1)  # no standardized feature exceeds this


@compiled
def fold(head: Reference, weights: Reference) -> bool:
    """Fold the final norm and the head into `folded`, and say whether the softmax must subtract its maximum."""
    scale, bias = spread(weights.norm_final_scale), spread(weights.norm_final_bias)
    bound = filled(1, SAFE_EXPONENT)
    for row in range(ROWS):
        matrix = load(in_rows(weights.head).T[row])
        scaled = matrix * scale
        constant = dot(matrix, bias, load(in_rows(weights.head_bias)[row]))
        folded = stack(scaled[0] - scaled[3], scaled[1] - scaled[3], scaled[2] - scaled[3], constant) * LOG2_E
        store(in_rows(head.folded).T[row], folded)
        bound = at_least(bound, sum_rows(absolute(folded)) * LARGEST_UNIT)
    return not sum_lanes(bound) <= LANES * SAFE_EXPONENT


@compiled
def fold_backward(head: Reference, weights: Reference, gradients: Reference) -> None:
    """From `d_folded`, which is by the natural logits, fill the gradients of the four folded tensors, and clear it."""
    scale, bias = spread(weights.norm_final_scale), spread(weights.norm_final_bias)
    d_scale = d_bias = filled(WIDTH, 0.0)
    for row in range(ROWS):
        matrix = load(in_rows(weights.head).T[row])
        d_folded = load(in_rows(head.d_folded).T[row])
        store(in_rows(head.d_folded).T[row], 0.0)
        d_scaled = stack(d_folded[0], d_folded[1], d_folded[2], -(d_folded[0] + d_folded[1] + d_folded[2]))
        d_constant = d_folded[3]
        store(in_rows(gradients.head).T[row], fma(d_scaled, scale, d_constant * bias))
        store(in_rows(gradients.head_bias)[row], d_constant)
        d_scale, d_bias = fma(d_scaled, matrix, d_scale), fma(d_constant, matrix, d_bias)
    # The bias follows the scale in memory.
    store(section(gradients.norm_final_scale, 0, LANES), sum_each_row(stack(d_scale, d_bias)))


@inlined
def _logits(x: Vectors, w0: Vectors, w1: Vectors, w2: Vectors, constant: Vectors) -> Vectors:
    return fma(x[2], w2, fma(x[1], w1, fma(x[0], w0, constant)))


@inlined
def _chunk(matrix: Reference, row: int) -> tuple[Vectors, Vectors, Vectors, Vectors]:
    rows = in_rows(matrix)
    return (
        load(section(rows[0], row, CHUNK)),
        load(section(rows[1], row, CHUNK)),
        load(section(rows[2], row, CHUNK)),
        load(section(rows[3], row, CHUNK)),
    )


@inlined
def _largest_logit(head: Reference, x: Vectors) -> Vectors:
    """Each window's largest logit. Only the guarded path pays for this, so here a lane stays a window."""
    largest = filled(1, -math.inf)
    for entry in range(VOCABULARY):
        w = spread(head.folded.T[entry])
        largest = at_least(largest, _logits(x, w[0], w[1], w[2], w[3]))
    return largest


@inlined
def _chunk_logits(head: Reference, window: int, row: int, guarded: bool) -> Vectors:
    w0, w1, w2, constant = _chunk(head.folded, row)
    logits = _logits(spread(head.inputs.T[window]), w0, w1, w2, constant)
    return at_least(logits - head.shift[window], -SAFE_EXPONENT) if guarded else logits


@inlined
def _sum_powers(head: Reference, window: int, guarded: bool) -> None:
    """Fill one window's `powers`, and its `partial_sums` of them times each row of `folded` but the last, and alone."""
    sum0 = sum1 = sum2 = total = filled(1, 0.0)
    # The logits run a chunk ahead: from weights to sums is a longer chain than the CPU can look along.
    ahead = _chunk_logits(head, window, 0, guarded)
    for row in range(0, ROWS, CHUNK):
        logits = ahead
        if row + CHUNK < ROWS:
            ahead = _chunk_logits(head, window, row + CHUNK, guarded)
        powers = exp2(logits)
        store(section(in_rows(head.powers[window]), row, CHUNK), powers)
        total = sum_rows(stack(total, powers))
        w0, w1, w2, _ = _chunk(head.folded, row)
        sum0, sum1, sum2 = dot(powers, w0, sum0), dot(powers, w1, sum1), dot(powers, w2, sum2)
    store(head.partial_sums[window], stack(sum0, sum1, sum2, total))


@inlined
def _repeats(inputs: Reference, window: int) -> bool:
    """Whether a window has the input of the one before it, as it does while they begin with the same tokens."""
    x, before = inputs.T[window], inputs.T[window - 1]
    return bool(window > 0 and x[0] == before[0] and x[1] == before[1] and x[2] == before[2])


@compiled
def cross_entropy(head: Reference, unit: Vectors, targets: Reference, guarded: bool) -> Vectors:
    """Each window's loss at one position."""
    store(head.inputs, unit)
    shift = _largest_logit(head, unit) if guarded else filled(1, 0.0)
    store(head.shift, shift)
    for window in range(LANES):
        if _repeats(head.inputs, window):
            head.original[window] = head.original[window - 1]
            store(head.partial_sums[window], load(head.partial_sums[window - 1]))
        else:
            head.original[window] = window
            _sum_powers(head, window, guarded)
    w = gather(head.folded.T, targets)
    total = sum_each_row(load(head.partial_sums.T[3]))
    return (log2(total) - (_logits(unit, w[0], w[1], w[2], w[3]) - shift)) * LN_2


@inlined
def _merge_repeats(head: Reference) -> int:
    """Add each repeat's `factors` to its original's. List the originals in `distinct`, and return their count."""
    count = 0
    for window in range(LANES):
        original = head.original[window]
        if original == window:
            head.distinct[count] = window
            count += 1
        else:
            for feature in range(WIDTH):
                head.factors[feature][original] += head.factors[feature][window]
    return count


@inlined
def _add_powers(head: Reference) -> None:
    """Add each window's `factors` times its `powers` to `d_folded`."""
    count, d_folded = _merge_repeats(head), in_rows(head.d_folded)
    for row in range(0, ROWS, CHUNK):
        d0, d1, d2, d3 = _chunk(head.d_folded, row)
        for i in range(count):
            window = head.distinct[i]
            powers, y = load(section(in_rows(head.powers[window]), row, CHUNK)), spread(head.factors.T[window])
            d0, d1, d2, d3 = fma(powers, y[0], d0), fma(powers, y[1], d1), fma(powers, y[2], d2), fma(powers, y[3], d3)
        store(section(d_folded[0], row, CHUNK), d0)
        store(section(d_folded[1], row, CHUNK), d1)
        store(section(d_folded[2], row, CHUNK), d2)
        store(section(d_folded[3], row, CHUNK), d3)


@compiled
def cross_entropy_backward(head: Reference, unit: Vectors, targets: Reference, d_loss: Vectors) -> Vectors:
    """Add to `d_folded` for the position just scored, and return the gradient by `unit`."""
    sums = head.partial_sums.T
    d_total = d_loss / sum_each_row(load(sums[3]))
    x = stack(unit[0], unit[1], unit[2], 1.0)
    store(head.factors, x * d_total)
    _add_powers(head)
    scatter_add(head.d_folded.T, targets, x * -d_loss)
    w = gather(head.folded.T, targets)
    expected = stack(sum_each_row(load(sums[0])), sum_each_row(load(sums[1])), sum_each_row(load(sums[2])))
    return stack(fma(expected, d_total, stack(w[0], w[1], w[2]) * -d_loss) * LN_2, 0.0)
