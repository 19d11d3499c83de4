"""The range audit of a group of eight windows. A range is rows of lows and of highs, which the engine merges."""

from tinygpt.engines.fused.leanexe.attention import SCORE_SCALE, attend, load_heads
from tinygpt.engines.fused.leanexe.layers import center, linear, rescale
from tinygpt.engines.fused.leanexe.layout import TILE, VOCABULARY, WIDTH
from tinygpt.engines.fused.leanexe.model import embed, feed_forward
from tinygpt.engines.fused.leanexe.moves import load, section, store
from tinygpt.engines.fused.primitives import Reference, Vectors, compiled, inlined
from tinygpt.engines.fused.vectors import at_least, at_most, fma, or_nan, stack


@inlined
def _widened(low: Vectors, high: Vectors, x: Vectors) -> tuple[Vectors, Vectors]:
    """The range widened to include `x`. A NaN goes to `high` and stays there."""
    return at_most(low, x), or_nan(at_least(high, x), x)


@inlined
def _widen(extremes: Reference, x: Vectors) -> None:
    low, high = _widened(load(extremes.low), load(extremes.high), x)
    store(extremes.low, low)
    store(extremes.high, high)


@inlined
def _widen_hidden(extremes: Reference, x: Vectors) -> None:
    _widen(extremes, stack(x[0], x[1], x[2], x[3]))
    _widen(extremes, stack(x[4], x[5], x[6], x[7]))


@inlined
def _audit_scores(memory: Reference, t: int) -> None:
    """Audit one query's scores against every key, later ones too."""
    extremes, attention = memory.ranges.scores, memory.attention
    low, high = load(extremes.low), load(extremes.high)
    q, last = load(attention.query[t]) * SCORE_SCALE, memory.context - 1
    q0, q1 = stack(q[0], q[2], q[0], q[2]), stack(q[1], q[3], q[1], q[3])
    for source in range(0, memory.context, 2):
        a, b = load_heads(attention.key, source), load_heads(attention.key, min(source + 1, last))
        low, high = _widened(low, high, fma(q1, stack(a[1], a[3], b[1], b[3]), q0 * stack(a[0], a[2], b[0], b[2])))
    store(extremes.low, low)
    store(extremes.high, high)


@inlined
def _audit_logits(extremes: Reference, w: Reference, norm_final: Vectors) -> None:
    low, high = load(extremes.low), load(extremes.high)
    for entry in range(0, VOCABULARY, WIDTH):
        logits = linear(norm_final, section(w.head.T, entry, WIDTH).T, section(w.head_bias, entry, WIDTH))
        low, high = _widened(low, high, logits)
    store(extremes.low, low)
    store(extremes.high, high)


@inlined
def _audit_position(memory: Reference, t: int, tape: Reference, attended: Vectors) -> None:
    w, ranges = memory.weights, memory.ranges
    embedding, residual1, residual2 = load(memory.embedding[t]), load(tape.residual1), load(tape.residual2)
    norm_final = rescale(load(tape.norm_final.unit), w.norm_final_scale, w.norm_final_bias)
    _widen(ranges.embedding, embedding)
    _widen(ranges.norm1_variance, center(embedding)[1])
    _widen(ranges.norm1, rescale(load(memory.norm1[t].unit), w.norm1_scale, w.norm1_bias))
    _widen(ranges.query, load(memory.attention.query[t]))
    _widen(ranges.key, load_heads(memory.attention.key, t))
    _widen(ranges.value, load_heads(memory.attention.value, t))
    _audit_scores(memory, t)
    _widen(ranges.attended, attended)
    _widen(ranges.residual1, residual1)
    _widen(ranges.norm2_variance, center(residual1)[1])
    _widen(ranges.norm2, rescale(load(tape.norm2.unit), w.norm2_scale, w.norm2_bias))
    _widen_hidden(ranges.gelu_input, load(tape.gelu_input))
    _widen_hidden(ranges.gelu_output, load(tape.gelu_output))
    _widen(ranges.residual2, residual2)
    _widen(ranges.norm_final_variance, center(residual2)[1])
    _widen(ranges.norm_final, norm_final)
    _audit_logits(ranges.logits, w, norm_final)


@compiled
def audit_group(memory: Reference) -> None:
    guarded = embed(memory)
    for first in range(0, memory.context, TILE):
        attend(memory.attention, first, guarded)
        feed_forward(memory, first)
        for t in range(first, min(first + TILE, memory.context)):
            _audit_position(memory, t, memory.tape[t - first], load(memory.attention.attended[t - first]))
