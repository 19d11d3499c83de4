"""Tracing: running a module on real tensors, and writing down as instructions what it does with them.

The recorder sees each of PyTorch's operations. One on constants is just done. For one on what depends on the tokens or
the weights, `rules.py` gives the symbol of its result. A tensor has a list of symbols, its *parts*: usually one, two if
it is complex, and the digits of an integer that may be too large for float32.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tinygpt.engines.fused.program.graph import Graph, Untraceable
from tinygpt.engines.fused.program.layout import DIGIT_BITS, DIGITS, IntegerOp
from tinygpt.engines.fused.tracing.arithmetic import add, as_float, detach, integer, multiply, subtract
from tinygpt.engines.fused.tracing.portable import portably
from tinygpt.engines.fused.tracing.rules import COMPOSITIONS, LINEAR_RULES, RULES
from tinygpt.engines.fused.tracing.symbols import Symbol, compressed, constant, joined

Parts = Sequence[Symbol]

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_RESHAPES |= {"clone", "contiguous", "alias", "resolve_conj", "resolve_neg"}
_MOVES = {"slice", "select", "narrow", "transpose", "t", "permute", "expand", "unfold", "diagonal", "unbind", "split"}
_MOVES |= {"split_with_sizes", "flip", "roll", "repeat", "replication_pad1d", "reflection_pad1d", "index_put"}
"""Doing one of these to a symbol's arrays says where its numbers go."""
_CONVERSIONS = {"to", "_to_copy", "type_as"}
_OF_THE_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "sym_size", "sym_numel"}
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
_LARGE = 2**20
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool, torch.complex64)
_READS_A_VALUE = "reads a tensor's value in Python, which a trace would freeze"
_VARIABLE_SHAPE = "makes a tensor whose shape depends on the tokens"


@dataclass
class _Storage:
    """Memory that holds more than constants. `whole` is a tensor that covers it."""

    whole: Tensor
    parts: Parts
    writes: int = 0


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self._storages: dict[int, _Storage] = {}
        self._tensors: dict[int, tuple[Tensor, Parts, int]] = {}
        """By id: the tensor, its parts, and how often its storage had been written then."""
        self._made: dict[int, Tensor] = {}
        """By storage, what was allocated during the trace."""
        self._decomposing: list[Any] = []
        self._refusal: Exception | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Without autograd, composite operations such as attention arrive whole."""
        with torch._C._AutoDispatchBelowAutograd(), _PythonReads(self), self:
            yield
        if self._refusal:  # The model has caught it.
            raise self._refusal

    def name(self, tensor: Tensor, parts: Parts, *, is_writable: bool = False) -> Tensor:
        """Say what a tensor stands for."""
        storage = self._storages.setdefault(_storage_of(tensor), _Storage(tensor, parts))
        self._tensors[id(tensor)] = tensor, parts, storage.writes
        if is_writable:
            self._made[_storage_of(tensor)] = tensor
        return tensor

    def is_constant(self, value: object) -> bool:
        return not isinstance(value, Tensor) or not value.numel() or _storage_of(value) not in self._storages

    def parts(self, value: Any) -> Parts:
        """Of a tensor or a number."""
        if self.is_constant(value):
            return _constant_parts(self.graph, value)
        storage, (_, parts, writes) = self._storages[_storage_of(value)], self._tensors.get(id(value), (0, [], -1))
        if writes != storage.writes:  # It was written through another view, or it is the `data` of another tensor.
            parts = [_symbol(self.graph, *(_seen_as(value, it) for it in flat)) for flat in self._flat(value)]
            self.name(value, parts if writes >= 0 else list(map(detach, parts)))
        return self._tensors[id(value)][1]

    def symbol(self, tensor: Tensor) -> Symbol:
        if tensor.is_complex():
            raise Untraceable("does more with complex numbers than multiplying and moving them")
        return as_float(self.parts(tensor))

    def refuse(self, error: Exception) -> Exception:
        self._refusal = self._refusal or error
        return error

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        try:
            result = self._dispatch(operation, operation.overloadpacket.__name__, arguments, keywords or {})
        except Untraceable as error:
            raise self.refuse(error) from None
        except (TypeError, ValueError, LookupError) as error:
            raise self.refuse(Untraceable(f"uses `{operation.overloadpacket.__name__}` in an unusual way")) from error
        given = {_storage_of(it) for it in _tensors(arguments) if operation is not torch.ops.aten.lift_fresh.default}
        self._made |= {_storage_of(it): it for it in _tensors([result]) if _storage_of(it) not in given}
        return result

    def _dispatch(self, operation: Any, name: str, arguments: Any, keywords: Mapping[str, Any]) -> Any:
        is_constant = all(map(self.is_constant, _tensors([*arguments, *keywords.values()])))
        if name == "dropout" and not (arguments[1] and arguments[2]):
            return arguments[0]
        if torch.Tag.nondeterministic_seeded in operation.tags and (is_constant or name not in RULES):
            if name.endswith("dropout") or not (
                found := self._decomposed(operation, arguments, keywords, only_own=True)
            ):
                raise Untraceable(f"uses `{name}`, which the kernel lacks")
            return found[0]
        if "empty" in name:
            return operation(*arguments, **keywords).zero_()
        if is_constant or name in _OF_THE_SHAPE or (name == "type_as" and self.is_constant(arguments[0])):
            return portably(operation, arguments, keywords) if is_constant else operation(*arguments, **keywords)
        if name in ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"):
            raise Untraceable(_READS_A_VALUE)
        if not torch.is_grad_enabled() and _is_in_custom_function() and self._has_gradient(arguments):
            raise Untraceable("has an autograd.Function with a backward pass of its own")
        if operation._schema.is_mutable and "out" not in keywords and torch.Tag.inplace_view not in operation.tags:
            return self._in_place(operation, name, arguments, keywords)
        with self:
            if name in COMPOSITIONS and (result := COMPOSITIONS[name](*arguments, **keywords)) is not NotImplemented:
                return result
        if name in ("nonzero", "masked_select") or (name == "where" and len(arguments) == 1):
            raise Untraceable(_VARIABLE_SHAPE)
        if name in ("index", "index_put") and any(
            it.dtype == torch.bool and not self.is_constant(it) for it in _tensors([arguments[1]])
        ):
            raise Untraceable(_VARIABLE_SHAPE)
        if name not in _KNOWN or operation._schema.is_mutable or operation.namespace != "aten":
            if found := self._decomposed(operation, arguments, keywords):
                return found[0]
            raise Untraceable(f"uses `{name}`, which the kernel lacks")

        result = _stand_in(operation, arguments, keywords)
        outputs, self.graph.records_gradients = _tensors([result]), torch.is_grad_enabled()
        if wrong := next((it.dtype for it in outputs if it.dtype not in _TYPES), None):
            raise Untraceable(f"computes in {str(wrong).removeprefix('torch.')}")
        if any(it.numel() for it in outputs) and result is not arguments[0]:
            for output, parts in zip(outputs, self._lower(operation, name, arguments, keywords, outputs), strict=True):
                if output.numel():
                    parts = parts if torch.is_grad_enabled() else list(map(detach, parts))
                    self.name(output, [it.reshape(output.shape) for it in parts])
        return result

    def _decomposed(self, operation: Any, arguments: Any, keywords: Any, only_own: bool = False) -> list[Any]:
        """The result of PyTorch's own definition of the operation in terms of others, if it has one."""
        if operation in self._decomposing:
            return []
        self._decomposing.append(operation)
        try:
            with self:
                if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                    return [result]
            from torch._decomp import decomposition_table

            function = getattr(operation, "impl_aten", None) or decomposition_table.get(operation)
            with self:
                return [function(*arguments, **keywords)] if function and not only_own else []
        except Untraceable as error:
            if len(self._decomposing) > 1 or not str(error).startswith("uses `"):
                raise
            self._refusal = None  # Name the operation that the model called, and not one within it.
            return []
        finally:
            self._decomposing.pop()

    def _lower(self, operation: Any, name: str, arguments: Any, keywords: Any, outputs: list[Tensor]) -> list[Parts]:
        """The parts of each output."""
        x, kind = arguments[0], outputs[0].dtype
        if name in _RESHAPES and kind == x.dtype:
            return [self.parts(x)]
        if name in _CONVERSIONS:
            return [self._converted(x, kind)]
        if name in _MOVES:
            return self._moved(operation, arguments, keywords, outputs)
        if name == "view_as_complex":
            return [[self.symbol(x).take(-1, [it]) for it in range(2)]]
        if name == "view_as_real":
            return [[joined([it.unsqueeze(-1) for it in self.parts(x)], -1)]]
        if name == "mul" and kind.is_complex:
            (a, b), (c, d) = _widened([self.parts(it) for it in arguments])
            return [[subtract(multiply(a, c), multiply(b, d)), add(multiply(b, c), multiply(a, d))]]
        if name in LINEAR_RULES:
            return [self._part_by_part(*LINEAR_RULES[name], arguments, keywords, kind)]

        are_whole = not any(isinstance(it, float) or _is_float(it) for it in arguments[:2])
        if name in _COMPARISONS and are_whole and max(len(self.parts(it)) for it in arguments) > 1:
            return [
                [RULES[name](as_float(integer(IntegerOp.SUBTRACT, self.parts(x), self.parts(arguments[1]), 64)), 0.0)]
            ]
        if kind in (torch.int32, torch.int64):
            if name == "div" and keywords.get("rounding_mode") == "floor":
                name, keywords = "floor_divide", {}
            if name in _INTEGER and len(arguments) == 2 and not keywords:
                return [integer(_INTEGER[name], self.parts(x), self.parts(arguments[1]), 8 * kind.itemsize)]
            is_large = len(self.parts(x)) > 1 and name not in _OF_SMALL_INTEGERS
            if is_large or name.startswith("bitwise") or name in ("pow", "square", "cumprod"):
                raise Untraceable(f"uses `{name}` on integers that may be large")
        found = RULES[name](
            *self._symbols(arguments), **dict(zip(keywords, self._symbols(keywords.values()), strict=True))
        )
        if kind == torch.bool and name in ("add", "mul"):
            found = RULES["ne"](found, 0.0)
        return [[it or _undefined(self.graph, outputs[0])] for it in (found if isinstance(found, tuple) else [found])]

    def _symbols(self, values: Any) -> list[Any]:
        def convert(it: Any) -> Any:
            if isinstance(it, list | tuple):
                return self._symbols(it)
            if isinstance(it, Tensor) and not it.ndim and self.is_constant(it) and it.dtype == torch.float64:
                return it.item()  # It was a Python number.
            return (self.symbol(it) if it.numel() else None) if isinstance(it, Tensor) else it

        return list(map(convert, values))

    def _part_by_part(
        self, places: tuple[int, ...], rule: Any, arguments: Any, keywords: Any, kind: torch.dtype
    ) -> Parts:
        linear = tree_leaves([arguments[place] for place in places])
        kept = [it for it in linear if not isinstance(it, Tensor) or it.numel()]
        parts = [
            self._converted(it, kind) if _is_whole(it) and kind.is_floating_point else self.parts(it) for it in kept
        ]
        by_id, found = dict(zip(map(id, kept), _widened(parts), strict=True)), []
        rest = [
            None if place in places else self._symbols([self._as_numbers(it)])[0] for place, it in enumerate(arguments)
        ]
        for part in range(max(map(len, parts))):
            own = tree_map(lambda it, part=part: by_id[id(it)][part] if id(it) in by_id else None, list(arguments))
            found.append(rule(*(own[i] if i in places else it for i, it in enumerate(rest)), **keywords))
        return found

    def _as_numbers(self, value: Any) -> Any:
        """A list of indices, with each mask among them as the indices that it selects."""
        if not isinstance(value, list):
            return value
        masks = (isinstance(it, Tensor) and it.dtype == torch.bool for it in value)
        return [
            each
            for it, is_mask in zip(value, masks, strict=True)
            for each in (it.nonzero().unbind(1) if is_mask else [it])
        ]

    def _converted(self, x: Any, kind: torch.dtype) -> Parts:
        if not isinstance(x, Tensor) or x.dtype == kind or (x.dtype, kind) == (torch.int32, torch.int64):
            return self.parts(x) if not kind.is_floating_point else [as_float(self.parts(x))]
        if (x.dtype, kind) == (torch.int64, torch.int32) and len(self.parts(x)) > 1:
            return integer(IntegerOp.ADD, self.parts(x), self.parts(0), 32)
        if kind == torch.bool:
            return [RULES["ne"](self.symbol(x), 0.0)]
        return [
            RULES["trunc"](self.symbol(x)) if x.is_floating_point() and not kind.is_floating_point else self.symbol(x)
        ]

    def _moved(self, operation: Any, arguments: Any, keywords: Any, outputs: list[Tensor]) -> list[Parts]:
        places = (0, 2) if operation.overloadpacket.__name__ == "index_put" else (0,)
        others = [it for place, it in enumerate(arguments) if place not in places]
        if not all(map(self.is_constant, _tensors(others))) or (len(places) > 1 and any(arguments[3:])):
            raise Untraceable("writes to places that depend on the tokens, or adds to them")

        def move(arrays: Sequence[Any], symbols: Parts) -> list[Tensor]:
            given = list(arguments)
            for place, array, symbol in zip(places, arrays, symbols, strict=True):
                given[place] = torch.from_numpy(np.array(array)).expand(symbol.shape)
            return _tensors([operation(*given, **keywords)])

        by_part = []
        for symbols in zip(*_widened([self.parts(arguments[place]) for place in places]), strict=True):
            rows, columns = move([it.rows for it in symbols], symbols), move([it.columns for it in symbols], symbols)
            by_part.append([_symbol(self.graph, *it) for it in zip(rows, columns, strict=True)])
        return list(zip(*by_part, strict=True))

    # Writing in place

    def _in_place(self, operation: Any, name: str, arguments: Any, keywords: Any) -> Tensor:
        target: Tensor = arguments[0]
        if _storage_of(target) not in self._made:
            raise Untraceable("changes a weight or a buffer in place")
        if not torch.is_grad_enabled() and self._has_gradient([target]):
            raise Untraceable("changes a tensor in place under no_grad")
        if name == "copy_":
            value = arguments[1]
        else:
            plain = f"__{name[3:]}" if name.startswith("__i") else name.strip("_").removesuffix("_impl")
            with self:
                value = getattr(torch.ops.aten, plain)(*arguments[: 4 if "index_put" in name else None], **keywords)
        with self:
            value = value.to(target.dtype)
            value = value.reshape(value.shape[max(0, value.ndim - target.ndim) :]).expand(target.shape)
        if target.numel():
            self._write(target, self.parts(value))
        return target if target.numel() > _LARGE else target.copy_(value.clone())

    def _write(self, target: Tensor, parts: Parts) -> None:
        old, whole, whole_parts = self._storages.get(_storage_of(target)), target, parts
        if target.nbytes != target.untyped_storage().nbytes():
            whole = _all_of(target)
            flats = self._flat(target, len(parts))
            for flat, part in zip(flats, _widened([parts], len(flats))[0], strict=True):
                for it, array in zip(flat, (part.rows, part.columns), strict=True):
                    _seen_as(target, it).copy_(torch.from_numpy(np.array(array)))
            whole_parts = [Symbol(self.graph, whole.shape, rows.numpy(), columns.numpy()) for rows, columns in flats]
        self._storages[_storage_of(target)] = _Storage(whole, whole_parts, old.writes + 1 if old else 1)
        self.name(target, parts)

    def _flat(self, tensor: Tensor, least: int = 1) -> list[list[Tensor]]:
        """For each part, the rows and the columns of all that is in a tensor's storage."""
        storage = self._storages.get(_storage_of(tensor)) or _Storage(whole := _all_of(tensor), self.parts(whole))
        if storage.whole.dtype != tensor.dtype:
            raise Untraceable("sees one tensor's memory as two types")
        flats = []
        for part in _widened([storage.parts], least)[0]:
            flats.append([torch.zeros(_all_of(tensor).shape, dtype=torch.int64) for _ in range(2)])
            for flat, array in zip(flats[-1], (part.rows, part.columns), strict=True):
                _seen_as(storage.whole, flat).copy_(torch.from_numpy(np.array(array)))
        return flats

    def _has_gradient(self, values: Any) -> bool:
        return any(part.has_gradient for it in _tensors(values) if not self.is_constant(it) for part in self.parts(it))


_KNOWN = {*RULES, *LINEAR_RULES, *_INTEGER, *_RESHAPES, *_MOVES, *_CONVERSIONS, "view_as_complex", "view_as_real"}


class _PythonReads(TorchFunctionMode):
    """These ways out of PyTorch are no operations, so the recorder would miss them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        reads, hooks = name in ("tolist", "numpy", "__array__", "__dlpack__"), name in ("register_hook", "retain_grad")
        if (reads or hooks) and not self._recorder.is_constant(arguments[0]):
            raise self._recorder.refuse(Untraceable(_READS_A_VALUE if reads else "hooks a gradient"))
        return function(*arguments, **(keywords or {}))


def _stand_in(operation: Any, arguments: Any, keywords: Any) -> Any:
    """The operation's result. Its numbers are never read, so from large operands only its layout is worked out."""
    is_small = all(it.numel() <= _LARGE for it in _tensors(arguments))
    if is_small or operation.is_view or "attention" in operation.name():  # Its layout depends on the device.
        return operation(*arguments, **keywords)

    def hollow(it: Tensor, device: str) -> Tensor:
        made = torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=device)
        return made if it.is_floating_point() or device == "meta" else made.zero_()  # It may become an index.

    given = tree_map_only(Tensor, partial(hollow, device="meta"), (arguments, keywords))
    return tree_map_only(Tensor, partial(hollow, device="cpu"), operation(*given[0], **given[1]))


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = (it if isinstance(it, list | tuple) else [it] for it in values)
    return [it for each in nested for it in each if isinstance(it, Tensor)]


def _all_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _seen_as(view: Tensor, flat: Tensor) -> Tensor:
    return flat.as_strided(view.shape, view.stride(), view.storage_offset())


def _symbol(graph: Graph, rows: Tensor, columns: Tensor) -> Symbol:
    return Symbol(graph, tuple(rows.shape), compressed(rows.numpy()).copy(), compressed(columns.numpy()).copy())


def _undefined(graph: Graph, like: Tensor) -> Symbol:
    return constant(graph, np.nan).expand(like.shape)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_whole(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, Tensor) and not value.is_floating_point())


def _widened(numbers: Sequence[Parts], least: int = 1) -> list[Parts]:
    """With zeros added, so that all have equally many parts."""
    count = max(least, *map(len, numbers))
    return [[*it, *(constant(it[0].graph, 0.0).expand(it[0].shape) for _ in range(count - len(it)))] for it in numbers]


def _constant_parts(graph: Graph, value: Any) -> Parts:
    if isinstance(value, Tensor):
        value = value.detach().resolve_conj()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return [constant(graph, array.real), constant(graph, array.imag)]
    if array.dtype.kind == "i" and np.abs(compressed(array)).max() >= 2**24:
        sizes = np.abs(array.astype(np.int64))
        return [
            constant(graph, np.sign(array) * (sizes >> DIGIT_BITS * it & 2**DIGIT_BITS - 1)) for it in range(DIGITS)
        ]
    return [constant(graph, array)]


def _is_in_custom_function() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return frame is not None
