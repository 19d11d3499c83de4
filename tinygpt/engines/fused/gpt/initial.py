"""A GPT's initial weights without PyTorch: up to rounding, those that `models/gpt/module.py` draws from a seed."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.portable_math import cos_and_sin, log
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import Floats
from tinygpt.models.registry import weight_shapes
from tinygpt.settings.model import TRUNCATED_STD, ModelSettings

_BLOCK = 16  # PyTorch turns uniform numbers into normal ones in blocks of this many
_AT_ONCE = 2**14  # numbers, so that the temporary arrays stay in the cache


def initial_weights(
    model: ModelSettings, vocabulary: int, context: int, random: Twister
) -> Iterator[tuple[str, Floats]]:
    """Each tensor with its name, in the order in which they are drawn."""
    normal, shapes = Normal(random.unit), weight_shapes(model, vocabulary, context)

    def table(rows: int, std: float | None) -> Floats:
        size, scale = rows * model.width, model.init_scale
        if std is None and model.init == "xavier":
            return random.uniform(scale, size).reshape(rows, -1)
        lecun = 1 / math.sqrt(model.base_model.width)
        stds = {"normal": scale, "scaled-normal": scale / math.sqrt(rows), "lecun": lecun}
        return normal.draw(size).reshape(rows, -1) * (std or stds[model.init])

    def matrix(outputs: int, inputs: int, factor: float = 1.0) -> Floats:
        size = inputs * outputs
        if model.init == "xavier":
            drawn = random.uniform(math.sqrt(6 / (inputs + outputs)), size)
        elif model.init == "lecun":
            drawn = normal.truncated(size) * (1 / math.sqrt(inputs) / TRUNCATED_STD)
        else:
            drawn = normal.draw(size) * (
                model.init_scale / math.sqrt(model.widening if model.init == "normal" else inputs)
            )
        return drawn.reshape(inputs, outputs).T * factor + 0.0  # adding zero turns −0.0 into 0.0

    yield "token", table(vocabulary, model.token_std)
    if "position" in shapes:
        yield "position", table(context, model.position_std)
    residual = {"plain": 1.0, "scaled": 1 / math.sqrt(2 * model.layers), "zero": 0.0}[model.residual_init]
    for block in (f"blocks.{index}" for index in range(model.layers)):
        yield f"{block}.qkv.weight", np.concatenate([matrix(model.width, model.width) for _ in range(3)])
        for part, factor in {"attention": residual, "expand": 1.0, "gate": 1.0, "contract": residual}.items():
            if (name := f"{block}.{part}.weight") in shapes:
                yield name, matrix(shapes[name][0], shapes[name][1], factor)
    if "head" in shapes:
        yield "head", matrix(vocabulary, model.width, model.head_gain(vocabulary))
    for name, shape in shapes.items():
        if len(shape) == 1 or name == "pairs":
            yield name, np.full(shape, 1.0 if "norm" in name and name.endswith("weight") else 0.0)


class Normal:
    """Standard normal numbers as `Tensor.normal_` draws them, by the Box–Muller transform."""

    def __init__(self, unit: Callable[[int], Floats]) -> None:
        """`unit` draws so many uniform numbers."""
        self._unit = unit
        self._spare: list[float] = []

    def draw(self, size: int, wanted: NDArray[np.int64] | None = None) -> Floats:
        """`size` numbers. With `wanted`, only those at these indices need be right; the stream moves on the same."""
        if size < _BLOCK:
            return np.array([self._single() for _ in range(size)])
        values = self._unit(size)
        # In a block, number j and number j + 8 make a pair.
        pairs = values[: size - size % _BLOCK].reshape(-1, 2, _BLOCK // 2)
        if wanted is None:
            for first in range(0, len(pairs), _AT_ONCE // _BLOCK):
                part = pairs[first : first + _AT_ONCE // _BLOCK]
                part[:, 0], part[:, 1] = _box_muller(part[:, 0], part[:, 1])
        else:
            block, lane = wanted[wanted < pairs.size] // _BLOCK, wanted[wanted < pairs.size] % (_BLOCK // 2)
            pairs[block, 0, lane], pairs[block, 1, lane] = _box_muller(pairs[block, 0, lane], pairs[block, 1, lane])
        if size % _BLOCK:  # the last sixteen are drawn afresh
            values[-_BLOCK:] = self.draw(_BLOCK)
        return values

    def truncated(self, size: int) -> Floats:
        """Within ±2, as `trunc_normal_` does it: a whole new draw for as long as any number lies outside."""
        values = self.draw(size)
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            values[outside] = self.draw(size, outside)[outside]
            outside = outside[np.abs(values[outside]) > 2]
        return values

    def _single(self) -> float:
        """For small tensors PyTorch makes one pair at a time, and keeps its second number for the next request."""
        if not self._spare:
            for_angle, for_radius = self._unit(1), self._unit(1)
            self._spare = [float(value[0]) for value in _box_muller(for_radius, for_angle)]
        return self._spare.pop(0)


def _box_muller(for_radius: Floats, for_angle: Floats) -> tuple[Floats, Floats]:
    radius = np.sqrt(-2 * log(1 - for_radius))
    cos, sin = cos_and_sin(for_angle)
    return radius * cos, radius * sin
