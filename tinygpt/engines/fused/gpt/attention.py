"""A layer's self-attention, forward and backward, from its queries, keys and values."""

import numpy as np

from tinygpt.engines.fused.float32.attention import attend_head, attend_head_backward
from tinygpt.engines.fused.float32.dropout import subkey
from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import (
    STRIP_TOKENS,
    Matrix,
    columns_of,
    rows_of,
    store_down,
    strip_at,
)
from tinygpt.engines.fused.float32.narrow_products import KEY_TILE, add_product
from tinygpt.engines.fused.float32.norm import standardize, standardize_backward
from tinygpt.engines.fused.gpt.audit import probe, widen
from tinygpt.engines.fused.primitives import Reference, compiled, inlined
from tinygpt.engines.fused.vectors import filled, fma

QUERY, KEY, VALUE = range(3)


@compiled
def _head(model: Reference, qkv: Matrix, part: int, head: int) -> Matrix:
    """One head's queries, keys or values, as [feature, token]."""
    size = qkv.rows // (3 * model.heads)
    return rows_of(qkv, (part * model.heads + head) * size, size)


@inlined
def _parts(model: Reference, qkv: Matrix, head: int) -> tuple[Matrix, Matrix, Matrix]:
    return _head(model, qkv, QUERY, head), _head(model, qkv, KEY, head), _head(model, qkv, VALUE, head)


@inlined
def _results(model: Reference, tape: Reference, head: int) -> tuple[Matrix, Matrix, Matrix]:
    size, scores = tape.attended.rows // model.heads, model.mask.rows
    attended, powers = rows_of(tape.attended, head * size, size), rows_of(tape.powers, head * scores, scores)
    return attended, powers, rows_of(tape.inverse_total, head, 1)


@compiled
def _rotate(model: Reference, x: Matrix, direction: float) -> None:
    """Rotary positions: turn each pair of features of the queries and keys by its angle; back if `direction` is −1."""
    cosines, sines = model.cosines, model.sines
    for pair in range(cosines.rows):
        for t in range(0, x.columns, STRIP_TOKENS):
            cosine, sine = strip_at(cosines, pair, t), strip_at(sines, pair, t) * direction
            for head in range(2 * model.heads):
                i = 2 * (head * cosines.rows + pair)
                first, second = strip_at(x, i, t), strip_at(x, i + 1, t)
                x[i, t], x[i + 1, t] = fma(-second, sine, first * cosine), fma(first, sine, second * cosine)


@compiled
def _audit(model: Reference, worker: Reference, qkv: Matrix) -> None:
    """Show the queries, keys and values, and then all scores within each window, masked or not."""
    width, context = qkv.rows // 3, model.context
    for part in range(3):
        probe(model, worker, rows_of(qkv, part * width, width))
    scores = worker.d_scores
    for head in range(model.heads):
        queries, keys = _head(model, qkv, QUERY, head), _head(model, qkv, KEY, head)
        for window in range(worker.used // context):
            first = window * context
            for t in range(first & -LANES, first + context, LANES):
                for k in range(first & -LANES, first + context, KEY_TILE):
                    tile_keys, zeros = columns_of(keys, k, KEY_TILE).T, filled(KEY_TILE, np.float32(0))
                    store_down(scores, k, 0, add_product(zeros, tile_keys, columns_of(queries, t, LANES)))
                own, factor = rows_of(scores, first, context), 1 / model.score_divisor
                widen(model, worker, own, max(first - t, 0), min(first + context - t, LANES), factor)
    worker.probe += 1


@compiled
def attend(model: Reference, worker: Reference, tape: Reference, dropout_key: int) -> None:
    """From `tape.qkv` to `tape.attended`."""
    if model.qk_norm:
        for head in range(2 * model.heads):  # the keys' heads follow the queries'
            x, kept = _head(model, tape.qkv, QUERY, head), rows_of(tape.qk_inverse_deviation, head, 1)
            standardize(x, x, worker.variance, kept, 0, model.norm_epsilon)
    _rotate(model, tape.qkv, 1.0)
    if worker.auditing:
        _audit(model, worker, tape.qkv)
    for head in range(model.heads):
        dropout = subkey(dropout_key, head), model.attention_dropout if worker.training else 0.0
        parts = _parts(model, tape.qkv, head)
        attend_head(model, worker, parts, _results(model, tape, head), model.mask, model.score_divisor, dropout)


@compiled
def attend_backward(
    model: Reference, worker: Reference, tape: Reference, dropout_key: int, d_attended: Matrix, d_qkv: Matrix
) -> None:
    """Fill `d_qkv`. This overwrites `d_attended`."""
    size = d_attended.rows // model.heads
    for head in range(model.heads):
        parts, results, d_parts = _parts(model, tape.qkv, head), _results(model, tape, head), _parts(model, d_qkv, head)
        dropout, d_own = (subkey(dropout_key, head), model.attention_dropout), rows_of(d_attended, head * size, size)
        attend_head_backward(model, worker, parts, results, model.score_divisor, dropout, d_own, d_own, d_parts)
    # A rotation keeps lengths and so commutes with the norm, whose backward pass can therefore use the rotated values.
    if model.qk_norm:
        for head in range(2 * model.heads):
            unit, d_x = _head(model, tape.qkv, QUERY, head), _head(model, d_qkv, QUERY, head)
            kept = rows_of(tape.qk_inverse_deviation, head, 1)
            standardize_backward(d_x, rows_of(d_x, 0, 0), unit, kept, 0, d_x, False)
    _rotate(model, d_qkv, -1.0)
