"""PyTorch's operations with the same float32 bits on every CPU, for initial weights and constant tables.

PyTorch picks its code for `pow`, sums, random numbers and the like by the processor's vector unit, and the last bit
differs. Here they are done in float64 and rounded, which hides that except about once in a hundred million numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tinygpt.engines.fused.gpt.initial import Normal

_EXACT = {"clone", "copy_", "_to_copy", "fill_", "zero_", "cat", "stack", "where", "mul", "mul_", "div", "div_", "tril"}
_EXACT |= {"triu", "to", "type_as", "set_", "resize_", "index", "index_put_", "masked_fill", "masked_fill_"}
_EXACT |= {"nextafter", "nan_to_num", "nan_to_num_"}  # In float64 these would give other numbers.
"""These need no float64, since they round at most once."""
_FEW = 16
"""PyTorch draws fewer normal numbers than this in float64 already."""


class Portable(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return portably(operation, arguments, keywords or {})


def portably(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = operation.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return _drawn(operation, arguments, keywords)
    if operation.is_view or name in _EXACT or "empty" in name or "out" in keywords:
        return operation(*arguments, **keywords)
    if name in ("arange", "linspace", "logspace"):
        kind = operation(*arguments, **keywords).dtype
        exact = torch.float64 if kind.is_floating_point else kind
        return operation(*arguments, **{**keywords, "dtype": exact}).to(kind)
    if not any(isinstance(it, Tensor) and it.dtype == torch.float32 for it in tree_leaves(arguments)):
        return operation(*arguments, **keywords)

    def widened(it: Tensor) -> Tensor:
        """Always a copy, or an operation in place would be applied to the same tensor twice."""
        return it.double() if it.dtype == torch.float32 else it.clone()

    wide = tree_map_only(Tensor, widened, (arguments, keywords))
    exact = operation(*wide[0], **wide[1])
    result = operation(*arguments, **keywords)  # It has the right types and aliases.
    for it, better in zip(tree_leaves(result), tree_leaves(exact), strict=True):
        if isinstance(it, Tensor) and it.is_floating_point():
            it.copy_(better)
    return result


def _drawn(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Up to rounding, the numbers that PyTorch draws. Its plain `rand` is the same everywhere."""
    name, generator = operation.overloadpacket.__name__, keywords.get("generator") or torch.default_generator
    before = generator.get_state()
    result = operation(*arguments, **keywords)
    if name not in ("uniform_", "normal_", "normal", "randn", "randn_like") or result.dtype != torch.float32:
        return result
    # These are the bounds, or the mean and the deviation.
    given = {"uniform_": arguments[1:3], "normal_": arguments[1:3], "normal": arguments[:2]}.get(name, ())
    first, second = given[0] if given else 0.0, given[1] if given[1:] else 1.0

    def unit(size: int) -> Any:
        return torch.rand(size, generator=generator, dtype=torch.float32).double().numpy()

    if name == "uniform_":
        generator.set_state(before)
        result.copy_(result.uniform_(generator=generator).double() * (second - first) + first)
    elif result.numel() >= _FEW and result.is_contiguous():
        generator.set_state(before)
        result.copy_(torch.from_numpy(Normal(unit).draw(result.numel())).view(result.shape) * second + first)
    return result
