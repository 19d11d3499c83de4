"""BDH's linear attention, in three forms that give the same result: tiled, cached and recurrent.

Token t reads the sum over s < t of decay(t − s) × (q[t] · q[s]) × x[s]. Each form is called with the rotated
neurons q [H,B,T,N], the layer's input x [B,T,D] and the first token's position, and gives [H,B,T,D].
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tinygpt.models.sparsity import FADED, computed_tiles, slopes, tile_spans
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


def _read(queries: Tensor, keys: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    scores = queries @ keys.mT
    return (scores * weights.to(scores.dtype)) @ values


class TiledAttention:
    """A whole window at once. Tiles that are left out are never multiplied."""

    def __init__(self, settings: ModelSettings, decay: Decay, length: int) -> None:
        self.spans = tile_spans(settings, length)
        self.rows: list[dict[int, Tensor]] = [{} for _ in self.spans]
        for row, column in computed_tiles(settings, length):
            self.rows[row][column] = decay.between(self.spans[row], self.spans[column])

    def __call__(self, q: Tensor, x: Tensor, start: int) -> Tensor:
        size = len(self.spans[0])
        q_tiles, x_tiles = (torch.split(q, size, 2), torch.split(x, size, 1)) if self.spans[1:] else ((q,), (x,))
        sums = []
        for queries, row in zip(q_tiles, self.rows, strict=True):
            parts = [_read(queries, q_tiles[column], x_tiles[column], weights) for column, weights in row.items()]
            sums.append(sum(parts[1:], parts[0]) if parts else q.new_zeros(*queries.shape[:3], x.shape[-1]))
        return torch.cat(sums, dim=2)

    def scores(self, q: Tensor) -> Tensor:
        """All weighted scores [H,B,T,T], for the audit."""
        scores = q.new_zeros(*q.shape[:3], q.shape[2])
        cuts = [slice(span.start, span.stop) for span in self.spans]
        for rows, row in zip(cuts, self.rows, strict=True):
            for column, weights in row.items():
                scores[:, :, rows, cuts[column]] = q[:, :, rows] @ q[:, :, cuts[column]].mT * weights
        return scores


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
        return _read(q, keys, values, self.decay.between(rows, columns, self.window) * self._active(rows, columns))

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
        read = _read(q, q, x, self.decay.between(span, span)) + self.decay.over(since_start) * (q @ self.state)
        until_next = self.decay.over(length - since_start)
        self.state.mul_(until_next[:, :, :1])
        self.state.flatten(0, 1).baddbmm_(q.flatten(0, 1).mT, (until_next * x).flatten(0, 1))
        return read
