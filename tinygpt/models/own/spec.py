"""What planning needs to know of a user's model, from its measured sizes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tinygpt.models.spec import LayerSize, ModelSpec, Shapes, Weights
from tinygpt.own_code.sizes import sizes_of
from tinygpt.settings.model import ModelSettings

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel


class OwnSpec(ModelSpec):
    has_softmax_attention = True  # It may have.

    def module(self, settings: ModelSettings, vocabulary: int, context: int) -> "LanguageModel":
        from tinygpt.models.own.module import OwnModel

        return OwnModel(settings, vocabulary, context)

    def layers(self, settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
        return map(LayerSize._make, sizes_of(settings.factory, vocabulary, context).layers)

    def weight_shapes(self, settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
        return sizes_of(settings.factory, vocabulary, context).shapes

    def activations(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        return sizes_of(settings.factory, vocabulary, context).activations + context * vocabulary

    def embedding_parameters(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        return sizes_of(settings.factory, vocabulary, context).embeddings

    def roles(self, settings: ModelSettings, vocabulary: int, context: int) -> dict[str, str]:
        return sizes_of(settings.factory, vocabulary, context).roles

    def matrix_inputs(self, settings: ModelSettings, vocabulary: int, context: int) -> dict[str, int]:
        return sizes_of(settings.factory, vocabulary, context).matrix_inputs

    def parameters_among(self, weights: Weights, settings: ModelSettings, vocabulary: int, context: int) -> Weights:
        return {
            name: weights[name] for name in sizes_of(settings.factory, vocabulary, context).roles if name in weights
        }

    def gpt2_obstacles(self, settings: ModelSettings) -> list[str]:
        return ["your own code (model.kind)"]
