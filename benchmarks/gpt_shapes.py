"""The models on which the GPT kernel and its peers are timed: GELU, biases, learned positions, and AdamW."""

from typing import NamedTuple

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    batch_size: int
    vocabulary: int

    @property
    def flops(self) -> int:
        """Of one step's matrix products, without the masked half of attention."""
        per_layer = 12 * self.width**2 + self.width * (self.context + 1)
        return 6 * self.batch_size * self.context * (self.layers * per_layer + self.vocabulary * self.width)


SHAPES = {
    "1x16": Shape(1, 16, 2, 32, 32, 256),
    "2x32": Shape(2, 32, 2, 64, 16, 256),
    "2x64": Shape(2, 64, 2, 64, 12, 65),
    "4x128": Shape(4, 128, 4, 64, 12, 65),
    "6x384": Shape(6, 384, 6, 256, 4, 65),
}
