"""The feed-forward layer up to its hidden values, forward and backward.

An activation gives its slope along with its value, so its backward pass is one multiplication.
"""

from tinygpt.engines.fused.gpt.audit import probe
from tinygpt.engines.fused.gpt.elementary import LOG2_E, exp2
from tinygpt.engines.fused.gpt.layout import GELU, GELU_TANH, RELU, SWIGLU
from tinygpt.engines.fused.gpt.linear import read_stream, read_stream_backward
from tinygpt.engines.fused.gpt.matrices import STRIP_TOKENS, Matrix, strip_at
from tinygpt.engines.fused.primitives import Reference, Vectors, compiled, inlined
from tinygpt.engines.fused.vectors import absolute, at_least, fma, where_less

# GELU's tanh approximation is x · sigmoid(_LINEAR · x + _CUBIC · x³).
_LINEAR = 1.5957691216057308  # 2 √(2/π)
_CUBIC = _LINEAR * 0.044715

# The normal distribution's tail is its density times a polynomial in 1 / (1 + _TAIL_SCALE · x), within 7.5e-8:
# formula 26.2.17 of Abramowitz and Stegun.
_TAIL_SCALE = 0.2316419
_TAIL = (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_DENSITY_AT_ZERO = 0.3989422804014327


@inlined
def _sigmoid_of_negated(x: Vectors) -> Vectors:
    """1 / (1 + eˣ). Where that is under about 1e-12 it is zero, like the powers that `exp2` drops."""
    return where_less(28.0, x, 0.0, 1.0 / (exp2(x, LOG2_E) + 1.0))


@inlined
def _gelu_tanh(x: Vectors) -> tuple[Vectors, Vectors]:
    square = x * x
    sigmoid = _sigmoid_of_negated(x * fma(square, -_CUBIC, -_LINEAR))
    value = x * sigmoid
    return value, fma(fma(-value, sigmoid, value), fma(square, 3 * _CUBIC, _LINEAR), sigmoid)


@inlined
def _gelu(x: Vectors) -> tuple[Vectors, Vectors]:
    density = exp2(-x * x, LOG2_E / 2) * _DENSITY_AT_ZERO
    t = 1.0 / fma(absolute(x), _TAIL_SCALE, 1.0)
    tail = density * t * fma(fma(fma(fma(t, _TAIL[4], _TAIL[3]), t, _TAIL[2]), t, _TAIL[1]), t, _TAIL[0])
    below = where_less(x, 0.0, tail, 1.0 - tail)
    return x * below, fma(x, density, below)


@compiled
def _activate(kind: int, hidden: Matrix, slopes: Matrix) -> None:
    """Replace `hidden` by its activation."""
    for i in range(hidden.rows):
        for t in range(0, hidden.columns, STRIP_TOKENS):
            x = strip_at(hidden, i, t)
            if kind == GELU_TANH:
                value, slope = _gelu_tanh(x)
            elif kind == GELU:
                value, slope = _gelu(x)
            elif kind == RELU:
                value, slope = at_least(x, 0.0), where_less(0.0, x, 1.0, 0.0)
            else:
                positive = at_least(x, 0.0)
                value, slope = positive * positive, positive + positive
            hidden[i, t], slopes[i, t] = value, slope


@compiled
def _swiglu(hidden: Matrix, gates: Matrix, slopes: Matrix) -> None:
    """Multiply `hidden` by SiLU of `gates`, and replace those by the result's slope by them."""
    for i in range(hidden.rows):
        for t in range(0, hidden.columns, STRIP_TOKENS):
            x, gate = strip_at(hidden, i, t), strip_at(gates, i, t)
            sigmoid = _sigmoid_of_negated(-gate)
            silu = gate * sigmoid
            hidden[i, t], slopes[i, t] = x * silu, silu
            gates[i, t] = x * (fma(-silu, sigmoid, silu) + sigmoid)


@compiled
def _times_slopes(result: Matrix, d_hidden: Matrix, slopes: Matrix) -> None:
    for i in range(result.rows):
        for t in range(0, result.columns, STRIP_TOKENS):
            result[i, t] = strip_at(d_hidden, i, t) * strip_at(slopes, i, t)


@compiled
def expand(model: Reference, worker: Reference, layer: Reference, tape: Reference, x: Matrix) -> None:
    """From the normalized stream to `tape.hidden`."""
    read_stream(layer.expand, x, tape.hidden)
    probe(model, worker, tape.hidden)
    if model.feedforward == SWIGLU:
        read_stream(layer.gate, x, tape.gate_slope)
        probe(model, worker, tape.gate_slope)
        _swiglu(tape.hidden, tape.gate_slope, tape.slope)
    else:
        _activate(model.feedforward, tape.hidden, tape.slope)
    probe(model, worker, tape.hidden)


@compiled
def expand_backward(
    model: Reference, worker: Reference, layer: Reference, tape: Reference, x: Matrix, d_hidden: Matrix, d_x: Matrix
) -> None:
    """Fill `d_x`. This overwrites `d_hidden` and the gate's slopes."""
    is_gated = model.feedforward == SWIGLU
    if is_gated:
        _times_slopes(tape.gate_slope, d_hidden, tape.gate_slope)
        read_stream_backward(model, worker, layer.gate, x, tape.gate_slope, d_x, False)
    _times_slopes(d_hidden, d_hidden, tape.slope)
    read_stream_backward(model, worker, layer.expand, x, d_hidden, d_x, is_gated)
