"""Causal attention for a tile of positions. Rows are some of the tile's positions and lanes are windows.

Scores are taken in base 2. While they are known to be small the softmax needs no maximum; otherwise it is `guarded`.
A tile may reach past the context: its queries, keys, values and gradients there are zero.
"""

import math

from tinygpt.engines.fused.leanexe.elementary import LOG2_E, SAFE_EXPONENT, exp2
from tinygpt.engines.fused.leanexe.layout import HEADS, LANES, TILE
from tinygpt.engines.fused.leanexe.moves import load, section, spread, store
from tinygpt.engines.fused.primitives import Reference, Vectors, compiled, inlined, target_has
from tinygpt.engines.fused.vectors import at_least, at_most, dot, filled, fma, stack, sum_lanes

SCORE_SCALE = math.sqrt(0.5)
EXPONENT_SCALE = SCORE_SCALE * LOG2_E
ROWS = TILE if target_has("avx512f") else 1  # positions in flight at once; no sum's order depends on it


@inlined
def needs_guard(largest_query: Vectors, largest_key: Vectors) -> bool:
    """Whether a score may be too large for exp2, given each feature's largest magnitude in each window."""
    products = largest_query * largest_key
    bound = at_least(products[0] + products[1], products[2] + products[3]) * EXPONENT_SCALE
    return not sum_lanes(at_least(bound, SAFE_EXPONENT)) <= LANES * SAFE_EXPONENT


@inlined
def load_heads(array: Reference, position: int) -> Vectors:
    """One position's features from an array that is laid out by head."""
    return stack(load(array[0][position]), load(array[1][position]))


@inlined
def store_heads(array: Reference, position: int, x: Vectors) -> None:
    store(array[0][position], stack(x[0], x[1]))
    store(array[1][position], stack(x[2], x[3]))


@inlined
def _load_pairs(array: Reference, position: int, head: int) -> tuple[Vectors, Vectors]:
    """A head's two features at ROWS positions."""
    features = section(array, position, ROWS).T
    return load(features[2 * head]), load(features[2 * head + 1])


@inlined
def _store_pairs(array: Reference, position: int, head: int, x0: Vectors, x1: Vectors) -> None:
    features = section(array, position, ROWS).T
    store(features[2 * head], x0)
    store(features[2 * head + 1], x1)


@inlined
def _visible(attention: Reference, row: int, offset: int) -> Vectors:
    """1 for the positions that see the key `offset` places into the tile, and 0 for those before it."""
    return spread(section(attention.causal_mask[offset], row, ROWS))


@inlined
def _exponents(attention: Reference, source: int, head: int, q0: Vectors, q1: Vectors) -> Vectors:
    k = load(attention.key[head][source])
    return fma(q1, k[1], q0 * k[0])


@inlined
def _largest_exponents(attention: Reference, first: int, row: int, head: int, q0: Vectors, q1: Vectors) -> Vectors:
    largest = filled(ROWS, -math.inf)
    for source in range(first + TILE):
        # A hidden score becomes 0/0, which at_least ignores.
        visible = _visible(attention, row, max(0, source - first))
        largest = at_least(largest, _exponents(attention, source, head, q0, q1) * visible / visible)
    return largest


@inlined
def _attend_rows(attention: Reference, first: int, row: int, head: int, guarded: bool) -> None:
    q0, q1 = _load_pairs(attention.query, first + row, head)
    q0, q1 = q0 * EXPONENT_SCALE, q1 * EXPONENT_SCALE
    shift = _largest_exponents(attention, first, row, head, q0, q1) if guarded else filled(ROWS, 0.0)
    total = sum0 = sum1 = filled(ROWS, 0.0)
    # The scores run a key ahead, which shortens the chain that the CPU waits on. The last is never used.
    ahead = _exponents(attention, 0, head, q0, q1)
    for source in range(first + TILE):
        exponents, ahead = ahead, _exponents(attention, source + 1, head, q0, q1)
        if guarded:
            exponents = at_most(at_least(exponents - shift, -SAFE_EXPONENT), 0.0)
        powers = exp2(exponents)
        if source > first:
            powers *= _visible(attention, row, source - first)
        store(section(attention.powers[head].T[source], row, ROWS), powers)
        v = load(attention.value[head][source])
        total += powers
        sum0, sum1 = fma(powers, v[0], sum0), fma(powers, v[1], sum1)
    inverse_total = 1.0 / total
    store(section(attention.inverse_total[head], row, ROWS), inverse_total)
    _store_pairs(attention.attended, row, head, sum0 * inverse_total, sum1 * inverse_total)


@inlined
def _attend_rows_backward(attention: Reference, first: int, row: int, head: int) -> None:
    q0, q1 = _load_pairs(attention.query, first + row, head)
    a0, a1 = _load_pairs(attention.attended, row, head)
    d_a0, d_a1 = _load_pairs(attention.d_attended, row, head)
    # Dividing here spares dividing each power.
    inverse_total = load(section(attention.inverse_total[head], row, ROWS))
    d_a0, d_a1 = d_a0 * inverse_total, d_a1 * inverse_total
    d_total = -fma(d_a1, a1, d_a0 * a0)
    d_q0 = d_q1 = filled(ROWS, 0.0)
    for source in range(first + TILE):
        powers = load(section(attention.powers[head].T[source], row, ROWS))
        v, d_v = load(attention.value[head][source]), attention.d_value[head][source]
        store(d_v, stack(dot(powers, d_a0, load(d_v[0])), dot(powers, d_a1, load(d_v[1]))))
        d_scores = powers * fma(d_a1, v[1], fma(d_a0, v[0], d_total))
        k, d_k = load(attention.key[head][source]), attention.d_key[head][source]
        store(d_k, stack(dot(d_scores, q0, load(d_k[0])), dot(d_scores, q1, load(d_k[1]))))
        d_q0, d_q1 = fma(d_scores, k[0], d_q0), fma(d_scores, k[1], d_q1)
    _store_pairs(attention.d_query, first + row, head, d_q0, d_q1)


@compiled
def attend(attention: Reference, first: int, guarded: bool) -> None:
    """Fill `attended`, `powers` and `inverse_total` for the tile that starts at position `first`."""
    for head in range(HEADS):
        for row in range(0, TILE, ROWS):
            _attend_rows(attention, first, row, head, guarded)


@compiled
def attend_backward(attention: Reference, first: int) -> None:
    """From `d_attended`, fill the tile's `d_query` and add to `d_key` and `d_value`.

    `d_query` and `d_key` still lack the factor SCORE_SCALE.
    """
    for head in range(HEADS):
        for row in range(0, TILE, ROWS):
            _attend_rows_backward(attention, first, row, head)
