"""A run's weights, their gradients and the optimizer's moments, as the kernel's matrices."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.arena import Arena, MatrixPlace, bytes_needed, fill
from tinygpt.engines.fused.float32.layout import LANES, SHARD
from tinygpt.settings.optimizer import OptimizerSettings, Treatment

Places = dict[str, MatrixPlace]

_SHARD_VALUES = 2**14
_MOST_SHARDS_PER_TENSOR = 64


class Stored(NamedTuple):
    """How a parameter is kept and updated. It is seen as a stack of matrices, which lie one below the other."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    """The rows and columns of each, as PyTorch has them."""
    is_transposed: bool
    treatment: Treatment | None
    """None for a user's optimizer, which needs each parameter without padding."""
    muon_scale: float
    """Muon's step size over its learning rate; 0 if it does not get Muon."""
    is_tied: bool = False
    """Whether it has a second gradient, which is added to the first before the update."""

    @property
    def kept(self) -> tuple[int, int]:
        """The rows and columns of each matrix in memory."""
        return self.matrix[::-1] if self.is_transposed else self.matrix

    def place(self, arena: Arena) -> MatrixPlace:
        columns = self.kept[1]
        return arena.matrix(math.prod(self.shape) // columns, columns, 0 if self.treatment else columns)


def lay_out_parameters(stored: Mapping[str, Stored], arena: Arena) -> dict[str, Places]:
    # The kernel prefetches past a matrix's end, so weights and gradients each lie in the order of their use.
    matrices_first = sorted(stored, key=lambda name: len(stored[name].shape) < 2)
    names = {
        "value": matrices_first,
        "tied_gradient": [name for name, it in stored.items() if it.is_tied],
        "gradient": matrices_first[::-1],
        "first_moment": [name for name, it in stored.items() if it.treatment],
        "second_moment": [name for name, it in stored.items() if it.treatment and not it.muon_scale],
    }
    return {part: {name: stored[name].place(arena) for name in its} for part, its in names.items()}


def lay_out_muon(stored: Mapping[str, Stored], arena: Arena) -> Places:
    """A thread's `layout.MUON_SCRATCH`."""
    rows, columns = np.max([(0, 0), *(it.kept for it in stored.values() if it.muon_scale)], axis=0).tolist()
    heights = {"update": rows, "spare": rows} | dict.fromkeys(("gram", "factor", "product", "temporary"), columns)
    return {name: arena.matrix(max(height, LANES), columns) for name, height in heights.items()}


class Parameters:
    def __init__(self, stored: Mapping[str, Stored]) -> None:
        self.stored, self._arena = stored, Arena(bytes_needed(lambda arena: lay_out_parameters(stored, arena)))
        self.places = lay_out_parameters(stored, self._arena)
        self._tensors = {part: dict(self._views(places)) for part, places in self.places.items()}
        gradients = (*self.places["gradient"].values(), *self.places["tied_gradient"].values())
        self._padded_gradients = [self._arena.view(place._replace(columns=place.stride)) for place in gradients]

    def tensors(self, part: str) -> dict[str, NDArray[np.float32]]:
        """Writable views of one field of `layout.SHARD` for each tensor that has it, in PyTorch's shapes."""
        return self._tensors[part]

    def _views(self, places: Places) -> Iterator[tuple[str, NDArray[np.float32]]]:
        for name, it in self.stored.items():
            if name in places:
                stack = self._arena.view(places[name]).reshape(-1, *it.kept)
                yield name, (stack.swapaxes(1, 2) if it.is_transposed else stack).reshape(it.shape)

    def clear_gradients(self) -> None:
        """Their padding too, where an overflow can leave NaN."""
        for gradient in self._padded_gradients:
            gradient.fill(0)

    def optimizer(self, settings: OptimizerSettings, names: list[str]) -> dict[str, Any]:
        """The fields of `layout.OPTIMIZER` for updating these parameters."""
        # Threads claim shards in order, so the slow ones go first.
        shards = [shard for name in names for shard in self._cut_into_shards(name)]
        shards.sort(key=lambda it: (not it["muon_scale"], -it["value"].rows))
        self._shards = np.zeros(len(shards), SHARD)
        for record, shard in zip(self._shards, shards, strict=True):
            fill(record, shard)
        return {
            "shards": self._shards,
            "shard_count": len(shards),
            "beta1": settings.beta1,
            "beta2": settings.beta2,
            # Any less could be zero in float32, and a weight with no gradient would then get 0 / 0.
            "epsilon": max(settings.epsilon, float(np.finfo(np.float32).tiny)),
            "decoupled": settings.kind != "adam",
            "clip": settings.clip or 0.0,
            "muon_momentum": settings.muon_momentum,
        }

    def _cut_into_shards(self, name: str) -> Iterator[dict[str, Any]]:
        it, parts = self.stored[name], {part: places[name] for part, places in self.places.items() if name in places}
        if it.treatment:
            rule = {"rate": it.treatment.rate, "decay": it.treatment.weight_decay, "muon_scale": it.muon_scale}
            whole = parts["value"]
            rows = max(_SHARD_VALUES // whole.columns, 1 + whole.rows // _MOST_SHARDS_PER_TENSOR)
            rows = it.kept[0] if it.muon_scale else rows
            for first in range(0, whole.rows, rows):
                yield {part: place.part(first, rows) for part, place in parts.items()} | rule
