"""The feed-forward layer up to its hidden values, forward and backward.

An activation gives its slope along with its value, so its backward pass is one multiplication.
"""

from tinygpt.engines.fused.float32.elementary import gelu, gelu_tanh, sigmoid_of_negated
from tinygpt.engines.fused.float32.matrices import STRIP_TOKENS, Matrix, strip_at
from tinygpt.engines.fused.gpt.audit import probe
from tinygpt.engines.fused.gpt.layout import GELU, GELU_TANH, RELU, SWIGLU
from tinygpt.engines.fused.gpt.linear import read_stream, read_stream_backward
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, fma, where_less


@compiled
def _activate(kind: int, hidden: Matrix, slopes: Matrix) -> None:
    """Replace `hidden` by its activation."""
    for i in range(hidden.rows):
        for t in range(0, hidden.columns, STRIP_TOKENS):
            x = strip_at(hidden, i, t)
            if kind == GELU_TANH:
                value, slope = gelu_tanh(x)
            elif kind == GELU:
                value, slope = gelu(x)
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
            sigmoid = sigmoid_of_negated(-gate)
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
