"""Rules for functions of single numbers. A truth value is 1 or 0."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.tracing.arithmetic import (
    Number,
    absolute,
    add,
    apply,
    detach,
    divide,
    equal,
    exp,
    less,
    log,
    log1p,
    maximum,
    multiply,
    negate,
    square,
    subtract,
    where,
)
from tinygpt.engines.fused.tracing.symbols import Symbol, constant


def _scaled(x: Number, factor: float) -> Number:
    return multiply(x, factor) if isinstance(x, Symbol) else x * factor


def logical_not(x: Symbol) -> Symbol:
    return equal(x, 0.0)


def is_nonzero(x: Symbol) -> Symbol:
    return logical_not(equal(x, 0.0))


def _either(a: Number, b: Number) -> Symbol:
    return less(0.0, add(*(absolute(it) if isinstance(it, Symbol) else abs(it) for it in (a, b))))


def _floor(x: Symbol) -> Symbol:
    nearest = apply(Op.ROUND, x)
    return subtract(nearest, less(x, nearest))


def _sign(x: Symbol) -> Symbol:
    return subtract(less(0.0, x), less(x, 0.0))


def truncate(x: Symbol) -> Symbol:
    return multiply(_floor(absolute(x)), _sign(x))


def _divide(a: Number, b: Number, rounding_mode: str | None = None) -> Symbol:
    quotient = divide(a, b)
    if rounding_mode is None:
        return quotient
    return _floor(quotient) if rounding_mode == "floor" else truncate(quotient)


def minimum(a: Symbol, b: Symbol) -> Symbol:
    return negate(maximum(negate(a), negate(b)))


def _clamp(x: Symbol, min: Number | None = None, max: Number | None = None) -> Symbol:
    x = x if min is None else where(less(x, min), min, x)
    return x if max is None else where(less(max, x), max, x)


def _hardtanh(x: Symbol, low: float = -1, high: float = 1) -> Symbol:
    """Unlike a clamp, it has no slope at its bounds."""
    return where(less(low, x), where(less(x, high), x, high), detach(_clamp(x, low)))


def power(x: Number, exponent: Number) -> Symbol:
    if not isinstance(x, Symbol):
        return exp(multiply(exponent, math.log(x)))
    if not isinstance(exponent, Symbol):
        if exponent in (simple := {2: Op.SQUARE, 0.5: Op.SQRT, -0.5: Op.RSQRT}):
            return apply(simple[exponent], x)
        if exponent < 0:
            return divide(1.0, power(x, -exponent))
        if exponent == int(exponent):  # By repeated squaring, which also serves a negative x.
            half = power(square(x), exponent // 2) if exponent > 1 else constant(x.graph, 1.0)
            return multiply(x, half) if exponent % 2 else half.expand(x.shape)
    is_zero = equal(x, 0.0)  # The logarithm must not see a 0, whose slope would make the gradient NaN.
    at_zero = equal(exponent, 0.0) if isinstance(exponent, Symbol) else 0.0
    return where(is_zero, at_zero, exp(multiply(log(where(is_zero, 1.0, x)), exponent)))


def log_add_exp(a: Number, b: Number) -> Symbol:
    gap = where(equal(a, b), 0.0, absolute(subtract(a, b)))  # Both may be −∞.
    return add(maximum(a, b), log1p(exp(negate(gap))))


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    is_linear = less(threshold, scaled := multiply(x, beta))
    return where(is_linear, x, multiply(log1p(exp(where(is_linear, 0.0, scaled))), 1 / beta))


def _elu(x: Symbol, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbol:
    is_positive = less(0.0, x)
    below = multiply(apply(Op.EXPM1, multiply(where(is_positive, 0.0, x), input_scale)), alpha)
    return multiply(where(is_positive, x, below), scale)


_ONE_INSTRUCTION = "exp expm1 log log1p sqrt rsqrt square abs round sin cos tanh erf sigmoid silu relu"

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, Op[name.upper()]) for name in _ONE_INSTRUCTION.split()},
    "gelu": lambda x, approximate="none": apply(Op.GELU_TANH if approximate == "tanh" else Op.GELU, x),
    "neg": negate,
    "reciprocal": lambda x: divide(1.0, x),
    "exp2": lambda x: power(2.0, x),
    "log2": lambda x: multiply(log(x), 1 / math.log(2)),
    "log10": lambda x: multiply(log(x), 1 / math.log(10)),
    "tan": lambda x: divide(apply(Op.SIN, x), apply(Op.COS, x)),
    "sinh": lambda x: multiply(subtract(apply(Op.EXPM1, x), apply(Op.EXPM1, negate(x))), 0.5),
    "cosh": lambda x: multiply(add(exp(x), exp(negate(x))), 0.5),
    "floor": _floor,
    "ceil": lambda x: negate(_floor(negate(x))),
    "trunc": truncate,
    "sign": _sign,
    "sgn": _sign,
    "softplus": _softplus,
    "log_sigmoid": lambda x: negate(log_add_exp(negate(x), 0.0)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: divide(_hardtanh(add(x, 3.0), 0, 6), 6.0),
    "hardswish": lambda x: divide(multiply(x, _hardtanh(add(x, 3.0), 0, 6)), 6.0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, bound: _clamp(x, max=bound),
    "add": lambda a, b, alpha=1: add(a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: subtract(a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: subtract(b, _scaled(a, alpha)),
    "mul": multiply,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda a, b: subtract(a, multiply(_divide(a, b, "floor"), b)),
    "pow": power,
    "logaddexp": log_add_exp,
    "maximum": maximum,
    "minimum": minimum,
    "detach": detach,
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: add(less(a, b), equal(a, b)),
    "ge": lambda a, b: add(less(b, a), equal(a, b)),
    "eq": equal,
    "ne": lambda a, b: logical_not(equal(a, b)),
    "isnan": lambda x: logical_not(equal(x, x)),
    "isinf": lambda x: equal(absolute(x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), logical_not),
    **dict.fromkeys(("logical_or", "bitwise_or"), _either),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: less(0.0, absolute(multiply(a, b)))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: logical_not(equal(logical_not(a), equal(b, 0.0)))),
}
