"""Linear layers, forward and backward.

Every weight is stored [rows, width], where `width` is the residual stream's. A layer that *reads* the stream (qkv,
expand, gate, head) multiplies by it, and one that *writes* to the stream (attention, contract) by its transpose.
Either way, only the operand that is `width` tall must be transposed for the weight's gradient.
"""

from tinygpt.engines.fused.float32.linear import (
    add_token_sums,
    add_weight_gradient,
    multiply_by_transpose,
    multiply_by_weight,
)
from tinygpt.engines.fused.float32.matrices import Matrix, rows_of, transpose
from tinygpt.engines.fused.primitives import Reference, compiled


@compiled
def read_stream(layer: Reference, x: Matrix, y: Matrix) -> None:
    multiply_by_weight(y, layer.weight.value, x, layer.bias.value, False)


@compiled
def read_stream_backward(
    model: Reference, worker: Reference, layer: Reference, x: Matrix, d_y: Matrix, d_x: Matrix, accumulate: bool
) -> None:
    nothing = rows_of(x, 0, 0)
    add_token_sums(model, worker, layer.bias.gradient, d_y, nothing)
    transpose(worker.by_token, x)
    add_weight_gradient(model, worker, layer.weight.gradient, d_y, worker.by_token)
    multiply_by_transpose(d_x, layer.weight.value, d_y, nothing, accumulate)


@compiled
def write_stream(layer: Reference, x: Matrix, y: Matrix, accumulate: bool) -> None:
    multiply_by_transpose(y, layer.weight.value, x, layer.bias.value, accumulate)


@compiled
def write_stream_backward(
    model: Reference, worker: Reference, layer: Reference, x: Matrix, d_y: Matrix, d_x: Matrix
) -> None:
    nothing = rows_of(x, 0, 0)
    add_token_sums(model, worker, layer.bias.gradient, d_y, nothing)
    transpose(worker.by_token, d_y)
    add_weight_gradient(model, worker, layer.weight.gradient, x, worker.by_token)
    multiply_by_weight(d_x, layer.weight.value, d_y, nothing, False)
