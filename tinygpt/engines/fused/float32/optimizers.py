"""Adam, AdamW and Muon on one shard of the weights, and clipping. They follow `engines/pytorch/optimizers.py`.

An update also clears its shard's gradient for the next step.
"""

import numpy as np

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import Matrix, corner, vector_at
from tinygpt.engines.fused.float32.newton_schulz import orthogonalize
from tinygpt.engines.fused.primitives import Reference, Vectors, compiled, inlined
from tinygpt.engines.fused.vectors import absolute, filled, fma, sqrt, sum_lanes, where_less

# The moments of a weight that stops getting gradients decay into subnormal numbers, on which many CPUs are slow. So
# values under these bounds become zero. A processor flag could do that too, but not alike on every CPU.
_LEAST_GRADIENT = 2.0**-56
_LEAST_SQUARE = 2.0**-124


@inlined
def _flushed(x: Vectors, least: float) -> Vectors:
    return where_less(absolute(x), least, 0.0, x)


@compiled
def _power(base: float, exponent: int) -> float:
    """By repeated squaring, since the system's `pow` differs between machines."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


@compiled
def sum_of_squares(x: Matrix) -> float:
    total = filled(1, np.float32(0))
    for i in range(x.rows):
        of_row = filled(1, np.float32(0))
        for j in range(0, x.columns, LANES):
            value = _flushed(vector_at(x, i, j), _LEAST_GRADIENT)
            of_row = fma(value, value, of_row)
        total += of_row
    return float(sum_lanes(total))


@compiled
def merge_tied_gradient(shard: Reference) -> None:
    """Move a tied head's gradient into the token table's. Kept apart until now, they need not share their turns."""
    gradient, tied = shard.gradient, shard.tied_gradient
    for i in range(tied.rows):
        for j in range(0, tied.columns, LANES):
            gradient[i, j] = vector_at(gradient, i, j) + vector_at(tied, i, j)
            tied[i, j] = filled(1, np.float32(0))


@compiled
def clipping_factor(optimizer: Reference, call: Reference, step: int) -> float:
    """What scales the whole gradient down to a norm of `clip`, once the step has each shard's `squares`."""
    total = 0.0
    for index in range(optimizer.shard_count):
        total += call.squares[step * optimizer.shard_count + index]
    factor: float = optimizer.clip / (sqrt(total) + 1e-6)
    return 1.0 if factor > 1 else factor


@compiled
def adam(optimizer: Reference, shard: Reference, clipping: float, rate: float, step: int) -> None:
    """Take the `step`-th update, counting from 1."""
    weights, gradients, firsts, seconds = shard.value, shard.gradient, shard.first_moment, shard.second_moment
    beta1, beta2, epsilon = optimizer.beta1, optimizer.beta2, optimizer.epsilon
    step_size, correction = rate / (1 - _power(beta1, step)), 1 / sqrt(1 - _power(beta2, step))
    shrinkage, penalty = (1 - rate * shard.decay, 0.0) if optimizer.decoupled else (1.0, shard.decay)
    for i in range(weights.rows):
        for j in range(0, weights.columns, LANES):
            weight, first = vector_at(weights, i, j), vector_at(firsts, i, j)
            gradient = _flushed(fma(weight, penalty, vector_at(gradients, i, j) * clipping), _LEAST_GRADIENT)
            first = _flushed(fma(gradient - first, 1 - beta1, first), _LEAST_GRADIENT)
            second = fma(gradient * (1 - beta2), gradient, vector_at(seconds, i, j) * beta2)
            second = where_less(second, _LEAST_SQUARE, 0.0, second)
            weight = fma(first / fma(sqrt(second), correction, epsilon), -step_size, weight * shrinkage)
            weights[i, j], firsts[i, j], seconds[i, j] = _flushed(weight, _LEAST_GRADIENT), first, second
            gradients[i, j] = filled(1, np.float32(0))


@compiled
def muon(optimizer: Reference, shard: Reference, scratch: Reference, clipping: float, rate: float) -> None:
    weights, gradients, momenta = shard.value, shard.gradient, shard.first_moment
    update, beta = corner(scratch.update, weights.rows, weights.columns), optimizer.muon_momentum
    for i in range(weights.rows):
        for j in range(0, weights.columns, LANES):
            gradient, momentum = vector_at(gradients, i, j) * clipping, vector_at(momenta, i, j)
            momentum = _flushed(fma(gradient - momentum, 1 - beta, momentum), _LEAST_GRADIENT)
            momenta[i, j], update[i, j] = momentum, fma(momentum - gradient, beta, gradient)  # Nesterov's look ahead
            gradients[i, j] = filled(1, np.float32(0))

    # No singular value exceeds the Frobenius norm.
    inverse_norm = 1 / max(sqrt(sum_of_squares(update)), 1e-7)
    for i in range(weights.rows):
        for j in range(0, weights.columns, LANES):
            update[i, j] = _flushed(vector_at(update, i, j) * inverse_norm, _LEAST_GRADIENT)
    update = orthogonalize(scratch, update)

    shrinkage, step_size = 1 - rate * shard.decay, rate * shard.muon_scale
    for i in range(weights.rows):
        for j in range(0, weights.columns, LANES):
            weights[i, j] = fma(vector_at(update, i, j), -step_size, vector_at(weights, i, j) * shrinkage)
