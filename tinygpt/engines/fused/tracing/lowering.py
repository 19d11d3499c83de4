"""From one of PyTorch's operations on tensors to the parts of its results.

Moves, conversions, complex numbers and large integers are dealt with here, so that the rules need know only floats.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.program.layout import IntegerOp
from tinygpt.engines.fused.tracing.arithmetic import add, as_float, integer, multiply, subtract
from tinygpt.engines.fused.tracing.rules import LINEAR_RULES, RULES
from tinygpt.engines.fused.tracing.rules.elementwise import is_nonzero, truncate
from tinygpt.engines.fused.tracing.symbols import constant, joined
from tinygpt.engines.fused.tracing.tensors import Parts, Tensors, symbol_from, tensors_in, widened

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_RESHAPES |= {"clone", "contiguous", "alias", "resolve_conj", "resolve_neg"}
_MOVES = {"slice", "select", "narrow", "transpose", "t", "permute", "expand", "unfold", "diagonal", "unbind", "split"}
_MOVES |= {"split_with_sizes", "flip", "roll", "repeat", "replication_pad1d", "reflection_pad1d", "index_put"}
"""Doing one of these to a symbol's arrays says where its numbers go."""
_CONVERSIONS = {"to", "_to_copy", "type_as"}
_COMPARISONS = {"lt", "gt", "le", "ge", "eq", "ne"}
_INTEGER = {
    "add": IntegerOp.ADD,
    "sub": IntegerOp.SUBTRACT,
    "mul": IntegerOp.MULTIPLY,
    "floor_divide": IntegerOp.FLOOR_DIVIDE,
    "remainder": IntegerOp.REMAINDER,
    "bitwise_and": IntegerOp.AND,
    "bitwise_or": IntegerOp.OR,
    "bitwise_xor": IntegerOp.XOR,
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), IntegerOp.SHIFT_LEFT),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), IntegerOp.SHIFT_RIGHT),
}
_OF_SMALL_INTEGERS = {"one_hot", "clamp", "clamp_min", "clamp_max", "abs", "neg", "rsub", "bincount"}
"""These take an integer's digits as one float, since they are used on indices."""

KNOWN = {*RULES, *LINEAR_RULES, *_INTEGER, *_RESHAPES, *_MOVES, *_CONVERSIONS, "view_as_complex", "view_as_real"}


def lower(tensors: Tensors, operation: Any, arguments: Any, keywords: Any, outputs: list[Tensor]) -> list[Parts]:
    """The parts of each output of an operation that is `KNOWN`."""
    name, x, kind = operation.overloadpacket.__name__, arguments[0], outputs[0].dtype
    if name in _RESHAPES and kind == x.dtype:
        return [tensors.parts(x)]
    if name in _CONVERSIONS:
        return [_converted(tensors, x, kind)]
    if name in _MOVES:
        return _moved(tensors, operation, arguments, keywords)
    if name in LINEAR_RULES:
        return [_part_by_part(tensors, name, arguments, keywords, kind)]
    if parts := _complex(tensors, name, arguments, kind) or _integer(tensors, name, arguments, keywords, kind):
        return [parts]

    found = RULES[name](*_operand(tensors, arguments), **{key: _operand(tensors, it) for key, it in keywords.items()})
    if kind == torch.bool and name in ("add", "mul"):
        found = is_nonzero(found)
    results = found if isinstance(found, tuple) else [found]
    # A result that the kernel lacks is NaN, so a model that uses it fails the comparison with PyTorch.
    return [[it or constant(tensors.graph, np.nan).expand(outputs[0].shape)] for it in results]


def _operand(tensors: Tensors, value: Any) -> Any:
    """An argument as a rule takes it: with a symbol for each tensor, or None for an empty one."""
    if isinstance(value, list | tuple):
        return [_operand(tensors, it) for it in value]
    if not isinstance(value, Tensor):
        return value
    if not value.ndim and value.dtype == torch.float64 and tensors.is_constant(value):
        return value.item()  # It was a Python number.
    return tensors.symbol(value) if value.numel() else None


def _complex(tensors: Tensors, name: str, arguments: Any, kind: torch.dtype) -> Parts | None:
    """The result, if the operation makes, multiplies or takes apart complex numbers."""
    if name == "view_as_complex":
        return [tensors.symbol(arguments[0]).take(-1, [it]) for it in range(2)]
    if name == "view_as_real":
        return [joined([it.unsqueeze(-1) for it in tensors.parts(arguments[0])], -1)]
    if name == "mul" and kind.is_complex:
        (a, b), (c, d) = widened([tensors.parts(it) for it in arguments])
        return [subtract(multiply(a, c), multiply(b, d)), add(multiply(b, c), multiply(a, d))]
    return None


def _integer(tensors: Tensors, name: str, arguments: Any, keywords: Any, kind: torch.dtype) -> Parts | None:
    """The result, if it takes exact arithmetic on digits. None if a rule on floats will do."""
    if name in _COMPARISONS and not any(map(_is_float, arguments)):
        a, b = map(tensors.parts, arguments)
        if len(a) > 1 or len(b) > 1:
            return [RULES[name](as_float(integer(IntegerOp.SUBTRACT, a, b, 64)), 0.0)]
    if kind not in (torch.int32, torch.int64):
        return None
    if name == "div" and keywords.get("rounding_mode") == "floor":
        name, keywords = "floor_divide", {}
    if name in _INTEGER and len(arguments) == 2 and not keywords:
        a, b = map(tensors.parts, arguments)
        return integer(_INTEGER[name], a, b, 8 * kind.itemsize)
    is_large = len(tensors.parts(arguments[0])) > 1 and name not in _OF_SMALL_INTEGERS
    if is_large or name.startswith("bitwise") or name in ("pow", "square", "cumprod"):
        raise Untraceable(f"uses `{name}` on integers that may be large")
    return None


def _part_by_part(tensors: Tensors, name: str, arguments: Any, keywords: Any, kind: torch.dtype) -> Parts:
    """Apply a linear rule to the first parts of the arguments in which it is linear, then to the second, and so on."""
    places, rule = LINEAR_RULES[name]
    leaves = tree_leaves([arguments[place] for place in places])
    terms = [it for it in leaves if not isinstance(it, Tensor) or it.numel()]
    parts = [_converted(tensors, it, kind) if kind.is_floating_point else tensors.parts(it) for it in terms]
    by_term = widened(parts)
    others = {place: _operand(tensors, _without_masks(it)) for place, it in enumerate(arguments) if place not in places}
    found = []
    for symbols in zip(*by_term, strict=True):
        by_id = dict(zip(map(id, terms), symbols, strict=True))
        linear = tree_map(by_id.get, tree_map(id, list(arguments)))  # An empty tensor becomes None.
        found.append(rule(*(others.get(place, it) for place, it in enumerate(linear)), **keywords))
    return found


def _without_masks(value: Any) -> Any:
    """In a list of indices, each mask becomes the indices that it selects."""
    if not isinstance(value, list):
        return value
    found: list[Any] = []
    for it in value:
        found += it.nonzero().unbind(1) if isinstance(it, Tensor) and it.dtype == torch.bool else [it]
    return found


def _converted(tensors: Tensors, x: Any, kind: torch.dtype) -> Parts:
    """The parts of a tensor or a number in another type."""
    if not isinstance(x, Tensor) or x.dtype == kind or (x.dtype, kind) == (torch.int32, torch.int64):
        return [as_float(tensors.parts(x))] if kind.is_floating_point else tensors.parts(x)
    if (x.dtype, kind) == (torch.int64, torch.int32) and len(tensors.parts(x)) > 1:
        return integer(IntegerOp.ADD, tensors.parts(x), tensors.parts(0), 32)  # That drops the upper bits.
    if kind == torch.bool:
        return [is_nonzero(tensors.symbol(x))]
    if x.is_floating_point() and not kind.is_floating_point:
        return [truncate(tensors.symbol(x))]
    return [tensors.symbol(x)]


def _moved(tensors: Tensors, operation: Any, arguments: Any, keywords: Any) -> list[Parts]:
    is_assignment = operation.overloadpacket.__name__ == "index_put"  # of x, indices, values and whether to add
    places = (0, 2) if is_assignment else (0,)
    others = [it for place, it in enumerate(arguments) if place not in places]
    if not tensors.are_constant(others) or (is_assignment and any(arguments[3:])):
        raise Untraceable("writes to places that depend on the tokens, or adds to them")

    def move(arrays: Sequence[Any], symbols: Parts) -> list[Tensor]:
        given = list(arguments)
        for place, array, symbol in zip(places, arrays, symbols, strict=True):
            given[place] = torch.from_numpy(np.array(array)).expand(symbol.shape)
        return tensors_in([operation(*given, **keywords)])

    by_part = []
    for symbols in zip(*widened([tensors.parts(arguments[place]) for place in places]), strict=True):
        rows, columns = move([it.rows for it in symbols], symbols), move([it.columns for it in symbols], symbols)
        by_part.append([symbol_from(tensors.graph, *it) for it in zip(rows, columns, strict=True)])
    return list(zip(*by_part, strict=True))


def _is_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())
