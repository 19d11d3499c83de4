"""How many windows the kernel takes at once, and which keys each block of their queries reads.

The grouping fixes the order of the gradient's sums. So it depends on the settings alone, never on the machine.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.layout import LANES, QUERY_BLOCK, TOKEN_MULTIPLE

_MOST_PACKED_TOKENS = 512
_CACHED_PARAMETERS = 2**20


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Grouping:
    """`windows` windows lie side by side on a token axis that is padded to `tokens`."""

    def __init__(self, context: int, batch_size: int, parameters: int) -> None:
        def cost(windows: int) -> float:
            # Padding is wasted work. Beyond that, each group reads all the weights, which is slow once they outgrow
            # the cache; and a wide group's activations outgrow it too.
            tokens = round_up(windows * context, TOKEN_MULTIPLE)
            reading_weights = 16 if parameters > _CACHED_PARAMETERS else 1
            return -(-batch_size // windows) * (tokens + reading_weights + tokens * tokens / 4096)

        self.context = context
        # Of equal costs take the most windows, since evaluation has no batch size to stop at.
        self.windows = min(range(max(1, _MOST_PACKED_TOKENS // context), 0, -1), key=cost)
        self.tokens = round_up(self.windows * context, TOKEN_MULTIPLE)

        # The first key that each token sees: its window's first token. A token of padding sees itself alone.
        column = np.arange(self.tokens)
        self._first_keys = np.where(column < self.windows * context, column - column % context, column)

        starts = column[::LANES]
        self.query_blocks: NDArray[Any] = np.zeros(len(starts), QUERY_BLOCK)
        self.query_blocks["first_key"] = first_keys = self._first_keys[starts] // LANES * LANES
        self.query_blocks["keys"] = keys = starts + LANES - first_keys
        self.query_blocks["offset"] = np.cumsum(keys) - keys
        self.query_blocks["queries"] = queries = np.searchsorted(first_keys, starts, side="right") * LANES - starts
        self.query_blocks["query_offset"] = np.cumsum(queries) - queries
        self.score_rows = int(keys.sum())

    def mask(self, bias: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """[score_rows, LANES]: −∞ where a query cannot see a key, and elsewhere 0, or `bias[query, key]`."""
        mask = np.empty((self.score_rows, LANES), np.float32)
        for index, (first_key, keys, offset, *_) in enumerate(self.query_blocks.tolist()):
            key, query = first_key + np.arange(keys)[:, None], index * LANES + np.arange(LANES)
            first = self._first_keys[query]
            seen = 0 if bias is None else bias[query - first, (key - first).clip(0, self.context - 1)]
            mask[offset : offset + keys] = np.where((first <= key) & (key <= query), seen, -np.inf)
        return mask
