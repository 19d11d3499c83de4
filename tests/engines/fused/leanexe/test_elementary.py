"""The accuracy of the kernel's exp2 and log2, against 40-digit decimals."""

import math
from decimal import Decimal, localcontext

import numba
import numpy as np
import pytest

from tinygpt.engines.fused.leanexe.elementary import exp2, log2
from tinygpt.engines.fused.primitives import primitive
from tinygpt.engines.fused.vectors import INDEX, filled, unpack


@primitive
def lane(x):
    return numba.float64, lambda builder, value: builder.extract_element(unpack(builder, value)[0], INDEX(0))


@numba.njit
def scalar_exp2(x):
    return lane(exp2(filled(1, x)))


@numba.njit
def scalar_log2(x):
    return lane(log2(filled(1, x)))


def worst_relative_error(function, exact, points):
    with localcontext(prec=40):
        pairs = [(function(x), exact(Decimal(x))) for x in points.tolist()]
        return max(abs(Decimal(found) / true - 1) for found, true in pairs)


def test_exp2_is_as_accurate_as_it_says():
    random = np.random.default_rng(0)
    table_edges = np.arange(-64, 65) / 16
    points = np.concatenate([random.uniform(-1000, 1000, 2000), random.uniform(-2, 2, 4000), table_edges])
    assert worst_relative_error(scalar_exp2, lambda x: (x * Decimal(2).ln()).exp(), points) < 1.3e-15


def test_log2_is_as_accurate_as_it_says():
    random = np.random.default_rng(0)
    near_one = 1 + random.normal(0, 1e-9, 100)
    points = np.concatenate([2 ** random.uniform(-1000, 1000, 2000), random.uniform(0.5, 2, 4000), near_one])
    assert worst_relative_error(scalar_log2, lambda x: x.ln() / Decimal(2).ln(), points) < 5e-16
    assert [scalar_log2(x) for x in (0.25, 1.0, 1024.0)] == [-2, 0, 10]


@pytest.mark.parametrize(("function", "x"), [(scalar_exp2, math.nan), (scalar_log2, math.nan), (scalar_log2, math.inf)])
def test_nan_survives(function, x):
    assert math.isnan(function(x))
