"""BDH's linear attention, in three forms that give the same result: tiled, cached and recurrent.

Token t reads the sum over s < t of decay(t − s) × (q[t] · q[s]) × x[s]. Each form is called with the rotated
neurons q [H,B,T,N], the layer's input x [B,T,D] and the first token's position, and gives [H,B,T,D].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tinygpt.models.bdh.sparsity import FADED, computed_strips, slopes
from tinygpt.settings.model import ModelSettings

Attention = Callable[[Tensor, Tensor, int], Tensor]


class Decay(nn.Module):
    """The weight of each score: 0 for a token itself and its future, and otherwise 1 or ALiBi's decay."""

    slopes: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        per_head = torch.tensor(slopes(settings), dtype=torch.float64).view(-1, 1, 1, 1)
        self.register_buffer("slopes", per_head, persistent=False)

    def over(self, distances: Tensor) -> Tensor:
        """The decay [H,1,R,C] over distances [R,C] of 0 or more."""
        exponents = self.slopes * distances
        return torch.exp(-exponents).masked_fill(exponents > FADED, 0)

    def between(self, rows: range, columns: range, window: int | None = None) -> Tensor:
        """The weights [H,1,R,C] with which the tokens at `rows` read those at `columns`."""
        distances = self.positions(rows)[:, None] - self.positions(columns)
        visible = distances > 0 if window is None else (distances > 0) & (distances < window)
        return self.over(distances.clamp(min=0)) * visible

    def positions(self, span: range) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.slopes.device)


def _read(scores: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    return (scores * weights.to(scores.dtype)) @ values


class _StripScores(torch.autograd.Function):
    """q[rows] · q[columns] for each strip.

    Autograd would give each slice a gradient of its own as large as q, which costs more than tiles save.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, strips: list[tuple[slice, slice]]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(q)
        ctx.strips = strips
        return tuple(q[:, :, rows] @ q[:, :, columns].mT for rows, columns in strips)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (by_head,) = ctx.saved_tensors
        q = by_head.flatten(0, 1)
        total = torch.zeros_like(q)
        for (rows, columns), gradient in zip(ctx.strips, gradients, strict=True):
            total[:, rows].baddbmm_(gradient.flatten(0, 1), q[:, columns])
            total[:, columns].baddbmm_(gradient.flatten(0, 1).mT, q[:, rows])
        return total.view_as(by_head), None


class TiledAttention:
    """Attention over a whole window. Neighbouring tiles of a row make one strip; tiles left out are skipped."""

    def __init__(self, settings: ModelSettings, decay: Decay, length: int, *, as_one_strip: bool = False) -> None:
        """`as_one_strip` computes every tile, and gives those that are left out a weight of 0."""
        self.rows = computed_strips(settings, length)
        spans = [(rows, run) for rows, runs in self.rows for run in runs]
        self.strips = [(slice(rows.start, rows.stop), slice(run.start, run.stop)) for rows, run in spans]
        self.weights = [decay.between(rows, run) for rows, run in spans]
        if as_one_strip:
            whole = decay.slopes.new_zeros(settings.heads, 1, length, length)
            for weights, (rows, columns) in zip(self.weights, self.strips, strict=True):
                whole[:, :, rows, columns] = weights
            self.rows, self.strips, self.weights = [(range(length), [range(length)])], [(slice(None),) * 2], [whole]

    def __call__(self, q: Tensor, x: Tensor, start: int) -> Tensor:
        reads = [
            _read(scores, weights, x[:, columns])
            for scores, weights, (_, columns) in zip(self._scores(q), self.weights, self.strips, strict=True)
        ]
        sums = []
        for rows, runs in self.rows:
            parts, reads = reads[: len(runs)], reads[len(runs) :]
            sums.append(sum(parts[1:], parts[0]) if parts else q.new_zeros(*q.shape[:2], len(rows), x.shape[-1]))
        return torch.cat(sums, dim=2)

    def weighted_scores(self, q: Tensor) -> Tensor:
        """All attention scores [H,B,T,T] times their decay, for the audit."""
        whole = q.new_zeros(*q.shape[:3], q.shape[2])
        for scores, weights, (rows, columns) in zip(self._scores(q), self.weights, self.strips, strict=True):
            whole[:, :, rows, columns] = scores * weights
        return whole

    def _scores(self, q: Tensor) -> tuple[Tensor, ...]:
        if len(self.strips) <= 1:
            return tuple(q[:, :, rows] @ q[:, :, columns].mT for rows, columns in self.strips)
        return _StripScores.apply(q, self.strips)  # type: ignore[no-any-return, no-untyped-call]


class CachedAttention:
    """Keeps one layer's last q and x. A token reads the `window` − 1 before it, and positions go on advancing."""

    def __init__(self, settings: ModelSettings, decay: Decay, window: int) -> None:
        self.settings, self.decay, self.window = settings, decay, window
        self.past: tuple[Tensor, Tensor] | None = None

    def __call__(self, q: Tensor, x: Tensor, start: int) -> Tensor:
        keys, values = q, x
        if self.past is not None:
            keys, values = torch.cat([self.past[0], q], dim=2), torch.cat([self.past[1], x], dim=1)
        self.past = keys[:, :, -self.window :], values[:, -self.window :]
        stop = start + x.shape[1]
        rows, columns = range(start, stop), range(stop - values.shape[1], stop)
        return _read(q @ keys.mT, self.decay.between(rows, columns, self.window) * self._active(rows, columns), values)

    def _active(self, rows: range, columns: range) -> Tensor | bool:
        if self.settings.active_tiles is None or self.settings.tile is None:
            return True
        size, count = self.settings.tile, (rows.stop - 1) // self.settings.tile + 1
        active = set(self.settings.active_tiles)
        grid = torch.tensor([[(row, column) in active for column in range(count)] for row in range(count)])
        row_tiles, column_tiles = self.decay.positions(rows) // size, self.decay.positions(columns) // size
        return grid.to(row_tiles.device)[row_tiles[:, None], column_tiles]


class RecurrentAttention:
    """Keeps one layer's whole past in a state [H,B,N,D] of constant size: the decayed sum of q[s]ᵀ x[s]."""

    def __init__(self, decay: Decay) -> None:
        self.decay = decay
        self.state: Tensor | None = None

    def __call__(self, q: Tensor, x: Tensor, start: int) -> Tensor:
        heads, batch, length, neurons = q.shape
        if self.state is None:
            self.state = x.new_zeros(heads, batch, neurons, x.shape[-1])
        span = range(length)
        since_start = self.decay.positions(span)[:, None]
        read = _read(q @ q.mT, self.decay.between(span, span), x) + self.decay.over(since_start) * (q @ self.state)
        until_next = self.decay.over(length - since_start)
        self.state.mul_(until_next[:, :, :1])
        self.state.flatten(0, 1).baddbmm_(q.flatten(0, 1).mT, (until_next * x).flatten(0, 1))
        return read
