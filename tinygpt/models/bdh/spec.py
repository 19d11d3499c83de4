"""BDH's sizes, worked out from its settings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tinygpt.models.bdh.sparsity import active_neurons, computed_strips
from tinygpt.models.spec import LayerSize, ModelSpec, Shapes
from tinygpt.settings.model import ModelSettings

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel


class BDHSpec(ModelSpec):
    has_softmax_attention = False

    def module(self, settings: ModelSettings, vocabulary: int, context: int) -> "LanguageModel":
        from tinygpt.models.bdh.module import BDH

        return BDH(settings, vocabulary, context)

    def layers(self, settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
        width, heads, neurons = settings.width, settings.heads, settings.neurons
        active = sum(map(len, active_neurons(settings)))
        _, pairs = _attention_work(settings, context)
        per_head = 2 * settings.layers * heads
        matrix = heads * width * neurons, per_head * context * width * active
        yield LayerSize("token", (vocabulary, width), vocabulary * width, 0)
        yield LayerSize("encoder", (heads, width, neurons), *matrix)
        yield LayerSize("scores", (heads, context, context), 0, per_head * pairs * (active + width))
        yield LayerSize("encoder_v", (heads, width, neurons), *matrix)
        yield LayerSize("decoder", (heads * neurons, width), *matrix)
        yield LayerSize("head", (width, vocabulary), width * vocabulary, 2 * context * width * vocabulary)

    def weight_shapes(self, settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
        width, neurons = settings.width, settings.heads * settings.neurons
        return {
            "token": (vocabulary, width),
            "encoder": (neurons, width),
            "encoder_v": (neurons, width),
            "decoder": (width, neurons),
            "head": (vocabulary, width),
        }

    def activations(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        width, heads = settings.width, settings.heads
        neurons = heads * sum(map(len, active_neurons(settings)))
        rows, pairs = _attention_work(settings, context)
        per_token = (5 if settings.dropout else 4) * neurons + (2 * heads + 3) * width
        per_layer = context * per_token + heads * (pairs + rows * width)
        return settings.layers * per_layer + context * (2 * width + vocabulary)

    def gpt2_obstacles(self, settings: ModelSettings) -> list[str]:
        return ["BDH's linear attention and shared layers (model.kind)"]


def _attention_work(settings: ModelSettings, context: int) -> tuple[int, int]:
    """Over the tiles that are computed: the tokens read, and the scores."""
    strips = [(len(rows), len(run)) for rows, runs in computed_strips(settings, context) for run in runs]
    return sum(read for _, read in strips), sum(readers * read for readers, read in strips)
