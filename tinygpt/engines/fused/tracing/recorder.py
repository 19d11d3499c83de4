"""Tracing: running a module on real tensors, and writing down as instructions what it does with them.

The recorder sees each of PyTorch's operations. One on constants is just done. One on what depends on the tokens or the
weights is split into others until `lowering.py` knows it, which gives the symbols of its results by the `rules`.
`tensors.py` remembers those. The real results serve only for their shapes, types and shared memory.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.arithmetic import detach
from tinygpt.engines.fused.tracing.lowering import KNOWN, lower
from tinygpt.engines.fused.tracing.portable import portably
from tinygpt.engines.fused.tracing.rules import RULES
from tinygpt.engines.fused.tracing.rules.compositions import COMPOSITIONS
from tinygpt.engines.fused.tracing.rules.indexing import VARIABLE_SHAPE
from tinygpt.engines.fused.tracing.tensors import Tensors, storage_of, tensors_in

_OF_THE_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "sym_size", "sym_numel"}
"""These ignore the numbers of their operand."""
_LARGE = 2**20
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool, torch.complex64)
_READS_A_VALUE = "reads a tensor's value in Python, which a trace would freeze"


class _Lacking(Untraceable):
    def __init__(self, name: str) -> None:
        super().__init__(f"uses `{name}`, which the kernel lacks")


class Recorder(TorchDispatchMode):
    """While it handles an operation it is switched off. `with self` records the operations that it calls in turn."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors = tensors
        self._writable: dict[int, Tensor] = {}
        """By storage, the tokens and what was allocated during the trace."""
        self._decomposing: list[Any] = []
        self._refusal: Exception | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Without autograd, composite operations such as attention arrive whole."""
        with torch._C._AutoDispatchBelowAutograd(), _PythonReads(self), self:
            yield
        if self._refusal:  # The model has caught it.
            raise self._refusal

    def allow_writes(self, tensor: Tensor) -> None:
        self._writable[storage_of(tensor)] = tensor

    def refuse(self, error: Exception) -> Exception:
        """Keep the first reason, in case the model catches it."""
        self._refusal = self._refusal or error
        return error

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        try:
            result = self._dispatch(operation, name, arguments, keywords or {})
        except Untraceable as error:
            raise self.refuse(error) from None
        except (TypeError, ValueError, LookupError) as error:
            raise self.refuse(Untraceable(f"uses `{name}` in an unusual way")) from error
        # `torch.tensor` allocates unseen, and then passes its result through `lift_fresh`.
        old = set() if name == "lift_fresh" else set(map(storage_of, tensors_in(arguments)))
        for it in tensors_in([result]):
            if storage_of(it) not in old:
                self.allow_writes(it)
        return result

    def _dispatch(self, operation: Any, name: str, arguments: Any, keywords: Mapping[str, Any]) -> Any:
        is_constant = self.tensors.are_constant([*arguments, *keywords.values()])
        if name == "dropout" and not (arguments[1] and arguments[2]):  # its share, and whether it is training
            return arguments[0]
        if torch.Tag.nondeterministic_seeded in operation.tags and (is_constant or name not in RULES):
            # A draw would be frozen. But some, such as attention, only may draw, which their definition shows.
            if name.endswith("dropout"):
                raise _Lacking(name)
            return self._decomposed(operation, name, arguments, keywords, only_composite=True)
        if "empty" in name:  # Its leftover numbers would become constants.
            return operation(*arguments, **keywords).zero_()
        if is_constant:
            return portably(operation, arguments, keywords)
        if name in _OF_THE_SHAPE or (name == "type_as" and self.tensors.is_constant(arguments[0])):
            return operation(*arguments, **keywords)

        if name in ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"):
            raise Untraceable(_READS_A_VALUE)
        if not torch.is_grad_enabled() and (custom := _custom_function()) and self.tensors.has_gradient(arguments):
            if custom is CheckpointFunction:
                raise Untraceable("runs within a `checkpoint` that lacks use_reentrant=False")
            raise Untraceable("has an autograd.Function with a backward pass of its own")
        if operation._schema.is_mutable and "out" not in keywords and torch.Tag.inplace_view not in operation.tags:
            return self._in_place(name, arguments, keywords)
        with self:
            if name in COMPOSITIONS and (result := COMPOSITIONS[name](*arguments, **keywords)) is not NotImplemented:
                return result
        if self._has_variable_shape(name, arguments):
            raise Untraceable(VARIABLE_SHAPE)
        if name not in KNOWN or operation._schema.is_mutable or operation.namespace != "aten":
            return self._decomposed(operation, name, arguments, keywords)
        return self._recorded(operation, arguments, keywords)

    def _has_variable_shape(self, name: str, arguments: Any) -> bool:
        if name in ("index", "index_put"):
            return not self.tensors.are_constant([it for it in tensors_in([arguments[1]]) if it.dtype == torch.bool])
        return name in ("nonzero", "masked_select") or (name == "where" and len(arguments) == 1)

    def _recorded(self, operation: Any, arguments: Any, keywords: Any) -> Any:
        """Append an operation's instructions to the graph, and name its results."""
        result = _stand_in(operation, arguments, keywords)
        outputs = tensors_in([result])
        self.tensors.graph.records_gradients = torch.is_grad_enabled()
        if wrong := next((it.dtype for it in outputs if it.dtype not in _TYPES), None):
            raise Untraceable(f"computes in {str(wrong).removeprefix('torch.')}")
        if result is arguments[0] or not any(it.numel() for it in outputs):
            return result
        for output, parts in zip(outputs, lower(self.tensors, operation, arguments, keywords, outputs), strict=True):
            if output.numel():
                parts = parts if torch.is_grad_enabled() else list(map(detach, parts))
                self.tensors.name(output, [it.reshape(output.shape) for it in parts])
        return result

    def _decomposed(
        self, operation: Any, name: str, arguments: Any, keywords: Any, only_composite: bool = False
    ) -> Any:
        """Record PyTorch's definition of an operation in terms of others: its composite one, or else its compiler's."""
        if operation in self._decomposing:  # The definition calls the operation itself.
            raise _Lacking(name)
        self._decomposing.append(operation)
        try:
            with self:
                if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
            from torch._decomp import decomposition_table

            function = getattr(operation, "impl_aten", None) or decomposition_table.get(operation)
            if function and not only_composite:
                with self:
                    return function(*arguments, **keywords)
        except Untraceable as error:
            if len(self._decomposing) > 1 or not str(error).startswith("uses `"):
                raise
            self._refusal = None  # Name the operation that the model called, and not one within it.
        finally:
            self._decomposing.pop()
        raise _Lacking(name)

    def _in_place(self, name: str, arguments: Any, keywords: Any) -> Tensor:
        """Record the operation's plain form, and write its result to the target."""
        target: Tensor = arguments[0]
        if storage_of(target) not in self._writable:
            raise Untraceable("changes a weight or a buffer in place")
        if not torch.is_grad_enabled() and self.tensors.has_gradient([target]):
            raise Untraceable("changes a tensor in place under no_grad")
        with self:
            value = arguments[1] if name == "copy_" else _out_of_place(name, arguments, keywords)
            value = value.to(target.dtype)
            value = value.reshape(value.shape[max(0, value.ndim - target.ndim) :]).expand(target.shape)
        if target.numel():
            self.tensors.write(target, self.tensors.parts(value))
        return target if target.numel() > _LARGE else target.copy_(value.clone())


def _out_of_place(name: str, arguments: Any, keywords: Any) -> Any:
    if name == "_index_put_impl_":  # It has a fifth argument, which turns off checks.
        name, arguments = "index_put_", arguments[:4]
    plain = name.replace("__i", "__", 1) if name.startswith("__i") else name.strip("_")  # as `__ior__` and `add_`
    return getattr(torch.ops.aten, plain)(*arguments, **keywords)


class _PythonReads(TorchFunctionMode):
    """These ways out of PyTorch are no operations, so the recorder would miss them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        reads, hooks = name in ("tolist", "numpy", "__array__", "__dlpack__"), name in ("register_hook", "retain_grad")
        if (reads or hooks) and not self._recorder.tensors.is_constant(arguments[0]):
            raise self._recorder.refuse(Untraceable(_READS_A_VALUE if reads else "hooks a gradient"))
        if function == Tensor.data.__set__ and not self._recorder.tensors.are_constant(arguments):  # type: ignore[attr-defined]
            raise self._recorder.refuse(Untraceable("assigns to a tensor's `data`"))
        return function(*arguments, **(keywords or {}))


def _stand_in(operation: Any, arguments: Any, keywords: Any) -> Any:
    """The operation's result. Its numbers are never read, so from large operands only its layout is worked out."""
    is_small = all(it.numel() <= _LARGE for it in tensors_in(arguments))
    if is_small or operation.is_view or "attention" in operation.name():  # Its layout depends on the device.
        return operation(*arguments, **keywords)

    def hollow(it: Tensor, device: str) -> Tensor:
        made = torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=device)
        return made if it.is_floating_point() or device == "meta" else made.zero_()  # It may become an index.

    given = tree_map_only(Tensor, partial(hollow, device="meta"), (arguments, keywords))
    return tree_map_only(Tensor, partial(hollow, device="cpu"), operation(*given[0], **given[1]))


def _custom_function() -> type | None:
    """The autograd.Function that is being applied, if any."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return frame.f_locals["cls"] if frame else None
