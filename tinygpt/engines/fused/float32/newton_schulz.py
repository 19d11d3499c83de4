"""Muon's orthogonalization: five quintic Newton–Schulz iterations, X ← X · (a + b·G + c·G²) with G = Xᵀ · X.

For a tall X, several iterations run on the small Gram matrix alone: if X ← X · F, then G ← F · G · F. Their factors
are multiplied together and applied to X once. Rounding errors in G grow by up to a² in each such iteration, so G is
computed afresh from X after at most three.
"""

import numpy as np

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import Matrix, columns_of, corner, rows_of, transpose, vector_at
from tinygpt.engines.fused.float32.products import WEIGHT_BLOCK, multiply
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import fma

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


@compiled
def _symmetric_product(c: Matrix, a: Matrix, b: Matrix) -> None:
    """c = aᵀ · b, where that is known to be symmetric: the blocks below the diagonal are copied from those above."""
    size, nothing = c.rows, rows_of(c, 0, 0)
    block = 2 * LANES if size <= 128 else 4 * LANES
    for index in range((size + block - 1) // block):
        first = index * block
        count = min(block, size - first)
        upper = rows_of(columns_of(c, first, count), 0, first + count)
        multiply(upper, columns_of(a, 0, first + count).T, columns_of(b, first, count), nothing, False, nothing)
        transpose(rows_of(c, first, count), rows_of(upper, 0, first))


@compiled
def _polynomial(factor: Matrix, gram: Matrix) -> None:
    """factor = a + b · gram + c · gram²."""
    _symmetric_product(factor, gram, gram)
    for i in range(gram.rows):
        for j in range(0, gram.columns, LANES):
            factor[i, j] = fma(vector_at(factor, i, j), _C, vector_at(gram, i, j) * _B)
    for i in range(gram.rows):
        factor[i, i] += np.float32(_A)


@compiled
def orthogonalize(scratch: Reference, x: Matrix) -> Matrix:
    """Bring the singular values of x, which are at most 1, near 1. The result is x or a part of `scratch`."""
    rows, size = x.rows, x.columns
    spare, temporary = corner(scratch.spare, rows, size), corner(scratch.temporary, size, size)
    gram, factor = corner(scratch.gram, size, size), corner(scratch.factor, size, size)
    product = corner(scratch.product, size, size)
    nothing = rows_of(x, 0, 0)
    # `product` is that of the factors so far, and `latest` the last of them. The transposes are of symmetric matrices.
    at_once = 3 if rows >= 2 * x.columns else 1
    for round_ in range((_ITERATIONS + at_once - 1) // at_once):
        _symmetric_product(gram, x, x)
        _polynomial(product, gram)
        latest = product
        for _ in range(1, min(at_once, _ITERATIONS - round_ * at_once)):
            _symmetric_product(temporary, latest, gram)
            _symmetric_product(gram, temporary, latest)
            _polynomial(factor, gram)
            _symmetric_product(temporary, product, factor)
            product, temporary, latest = temporary, product, factor
        for row in range(0, rows, WEIGHT_BLOCK):
            count = min(WEIGHT_BLOCK, rows - row)
            multiply(rows_of(spare, row, count), rows_of(x, row, count), product, nothing, False, nothing)
        x, spare = spare, x
    return x
