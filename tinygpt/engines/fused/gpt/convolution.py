"""The short convolution after each of a block's norms, forward and backward. Its taps are one row: [distance, feature].

A shifted row reaches into another window, or beyond the matrix. `model.neighbours` says which lanes those are.
"""

from tinygpt.engines.fused.float32.layout import LANES, TOKEN_MULTIPLE
from tinygpt.engines.fused.float32.linear import add_lane_sums
from tinygpt.engines.fused.float32.matrices import STRIP_TOKENS, Matrix, load_across, strip_at, vector_at
from tinygpt.engines.fused.gpt.audit import probe
from tinygpt.engines.fused.gpt.norm import norm_output
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import dot, fma, where_less

_VECTORS = TOKEN_MULTIPLE // LANES


@compiled
def convolve(model: Reference, worker: Reference, layer: Reference, tape: Reference, x: Matrix) -> Matrix:
    """x plus a weighted sum of its last few values. Without taps, it is x itself."""
    taps, y = layer.weight.value, tape.convolved
    if not taps.rows:
        return x
    length = taps.columns // x.rows
    for t in range(0, x.columns, STRIP_TOKENS):
        before = strip_at(model.neighbours, 0, t)
        for i in range(x.rows):
            total = strip_at(x, i, t)
            for distance in range(length):
                earlier = where_less(before, float(distance), 0.0, strip_at(x, i, t - distance))
                total = fma(earlier, taps[0, distance * x.rows + i], total)
            y[i, t] = total
    probe(model, worker, y)
    return y


@compiled
def branch_input(worker: Reference, norm: Reference, tape: Reference) -> Matrix:
    """For the backward pass, what the layers after this norm read."""
    return tape.convolved if tape.convolved.rows else norm_output(worker, norm, tape)


@compiled
def convolve_backward(
    model: Reference, worker: Reference, layer: Reference, norm: Reference, tape: Reference, d_y: Matrix
) -> None:
    """Replace `d_y` by the gradient of the norm's output. Each token reads only later ones, so that works in place."""
    taps, sums = layer.weight.value, worker.lane_sums
    if not taps.rows:
        return
    x = norm_output(worker, norm, tape)
    length = taps.columns // x.rows
    for t in range(0, x.columns, TOKEN_MULTIPLE):
        after = load_across(model.neighbours, 1, t, _VECTORS)
        for i in range(x.rows):
            values, d_x = load_across(x, i, t, _VECTORS), load_across(d_y, i, t, _VECTORS)
            for distance in range(length):
                tap = distance * x.rows + i
                later = where_less(after, float(distance), 0.0, load_across(d_y, i, t + distance, _VECTORS))
                d_x, total = fma(later, taps[0, tap], d_x), dot(later, values, 0.0)
                sums[tap, 0] = vector_at(sums, tap, 0) + total if t else total
            d_y[i, t] = d_x
    add_lane_sums(model, worker, layer.weight.gradient, taps.columns)
