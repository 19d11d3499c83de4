"""Rotary positions: each pair of neighbouring values is turned by an angle that grows with the token's position."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Rotary(nn.Module):
    """The turns for vectors of `size` values, or for only the pairs in `pairs`."""

    table: Tensor

    def __init__(self, size: int, base: float, context: int, pairs: Sequence[int] | None = None) -> None:
        super().__init__()
        numbers = torch.tensor(range(size // 2) if pairs is None else pairs, dtype=torch.float64)
        # Not a buffer, so that it stays in float64 on the CPU: far positions need the digits.
        self.speeds = base ** (-2 * numbers / size)
        self.register_buffer("table", self._compute(0, context), persistent=False)

    def turns(self, start: int, length: int) -> Tensor:
        """Cosines and sines [length, pairs, 2] of the positions from `start` on."""
        if start + length <= len(self.table):
            return self.table[start : start + length]
        return self._compute(start, length).to(self.table.dtype).to(self.table.device)

    def _compute(self, start: int, length: int) -> Tensor:
        angles = torch.outer(torch.arange(start, start + length, dtype=torch.float64), self.speeds)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(values: Tensor, turns: Tensor) -> Tensor:
    """Turn `values` [..., 2n] by `turns` [..., n, 2]."""
    pairs = torch.unflatten(values.to(turns.dtype), -1, (-1, 2))
    if torch.compiler.is_compiling() or pairs.element_size() < 4:
        (x, y), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=-1)
    else:  # the same in one pass over memory, but complex numbers neither compile nor come in 16 bits
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(values.dtype)
