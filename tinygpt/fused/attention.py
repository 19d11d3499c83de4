"""Causal attention for one head and a tile of positions. Rows are the tile's positions and lanes are windows.

Scores are taken in base 2. While they are known to be small the softmax needs no maximum; otherwise it is `guarded`.
A tile may reach past the context: its queries, keys, values and gradients there are zero.
"""

import math

from tinygpt.fused.elementary import LOG2_E, SAFE_EXPONENT, exp2
from tinygpt.fused.layout import LANES, TILE
from tinygpt.fused.primitives import Reference, Vectors, compiled, inlined
from tinygpt.fused.references import load, section, store
from tinygpt.fused.vectors import at_least, at_most, dot, filled, fma, stack, sum_lanes

SCORE_SCALE = math.sqrt(0.5)
EXPONENT_SCALE = SCORE_SCALE * LOG2_E


@inlined
def needs_guard(largest_query: Vectors, largest_key: Vectors) -> bool:
    """Whether a score may be too large for exp2, given each feature's largest magnitude in each window."""
    products = largest_query * largest_key
    bound = at_least(products[0] + products[1], products[2] + products[3]) * EXPONENT_SCALE
    return not sum_lanes(at_least(bound, SAFE_EXPONENT)) <= LANES * SAFE_EXPONENT


@inlined
def _tile_pair(array: Reference, first: int, head: int) -> tuple[Vectors, Vectors]:
    """A head's two features at the tile's positions."""
    features = section(array, first, TILE).T
    return load(features[2 * head]), load(features[2 * head + 1])


@inlined
def _store_tile_pair(array: Reference, first: int, head: int, x0: Vectors, x1: Vectors) -> None:
    features = section(array, first, TILE).T
    store(features[2 * head], x0)
    store(features[2 * head + 1], x1)


@inlined
def _visible(offset: int) -> Vectors:
    """1 for the rows that see the key `offset` places into the tile, and 0 for those before it."""
    return at_most(at_least(stack(1.0, 2.0, 3.0, 4.0) - float(offset), 0.0), 1.0)


@inlined
def _largest_exponent(attention: Reference, first: int, head: int, q0: Vectors, q1: Vectors) -> Vectors:
    largest = filled(TILE, -math.inf)
    for source in range(first + TILE):
        k = load(section(attention.key[source], 2 * head, 2))
        visible = _visible(source - first)
        # A hidden score becomes 0/0, which at_least ignores.
        largest = at_least(largest, fma(q1, k[1], q0 * k[0]) * visible / visible)
    return largest


@compiled
def attend(attention: Reference, first: int, head: int, guarded: bool) -> None:
    """Fill the head's part of `attended`, `powers` and `inverse_total` for the tile that starts at `first`."""
    q0, q1 = _tile_pair(attention.query, first, head)
    q0, q1 = q0 * EXPONENT_SCALE, q1 * EXPONENT_SCALE
    shift = _largest_exponent(attention, first, head, q0, q1) if guarded else filled(TILE, 0.0)
    total = sum0 = sum1 = filled(TILE, 0.0)
    for source in range(first + TILE):
        k = load(section(attention.key[source], 2 * head, 2))
        exponent = fma(q1, k[1], q0 * k[0])
        if guarded:
            exponent = at_most(at_least(exponent - shift, -SAFE_EXPONENT), 0.0)
        power = exp2(exponent)
        if source > first:
            power *= _visible(source - first)
        store(attention.powers[head][source], power)
        v = load(section(attention.value[source], 2 * head, 2))
        total += power
        sum0, sum1 = fma(power, v[0], sum0), fma(power, v[1], sum1)
    inverse_total = 1.0 / total
    store(attention.inverse_total[head], inverse_total)
    _store_tile_pair(attention.attended, 0, head, sum0 * inverse_total, sum1 * inverse_total)


@compiled
def attend_backward(attention: Reference, first: int, head: int) -> None:
    """From `d_attended`, fill the tile's `d_query` and add to `d_key` and `d_value`.

    `d_query` and `d_key` still lack the factor SCORE_SCALE.
    """
    q0, q1 = _tile_pair(attention.query, first, head)
    a0, a1 = _tile_pair(attention.attended, 0, head)
    d_a0, d_a1 = _tile_pair(attention.d_attended, 0, head)
    # Dividing here spares dividing each power.
    inverse_total = load(attention.inverse_total[head])
    d_a0, d_a1 = d_a0 * inverse_total, d_a1 * inverse_total
    d_total = -fma(d_a1, a1, d_a0 * a0)
    d_q0 = d_q1 = filled(TILE, 0.0)
    for source in range(first + TILE):
        power = load(attention.powers[head][source])
        v = load(section(attention.value[source], 2 * head, 2))
        d_v = section(attention.d_value[source], 2 * head, 2)
        store(d_v, stack(dot(power, d_a0, load(d_v[0])), dot(power, d_a1, load(d_v[1]))))
        d_score = power * fma(d_a1, v[1], fma(d_a0, v[0], d_total))
        k = load(section(attention.key[source], 2 * head, 2))
        d_k = section(attention.d_key[source], 2 * head, 2)
        store(d_k, stack(dot(d_score, q0, load(d_k[0])), dot(d_score, q1, load(d_k[1]))))
        d_q0, d_q1 = fma(d_score, k[0], d_q0), fma(d_score, k[1], d_q1)
    _store_tile_pair(attention.d_query, first, head, d_q0, d_q1)
