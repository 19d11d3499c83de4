"""The table of model kinds, and the sizes of any model. Nothing here imports PyTorch."""

from tinygpt.models.bdh.spec import BDHSpec
from tinygpt.models.gpt.spec import GPTSpec
from tinygpt.models.spec import LayerSize, ModelSpec, Shapes
from tinygpt.settings.model import ModelSettings

MODELS: dict[str, ModelSpec] = {"gpt": GPTSpec(), "bdh": BDHSpec()}


def model_spec(settings: ModelSettings) -> ModelSpec:
    return MODELS[settings.kind]


def layers(settings: ModelSettings, vocabulary: int, context: int) -> list[LayerSize]:
    return list(model_spec(settings).layers(settings, vocabulary, context))


def parameter_count(settings: ModelSettings, vocabulary: int, context: int) -> int:
    return sum(layer.parameters for layer in layers(settings, vocabulary, context))


def weight_shapes(settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
    return model_spec(settings).weight_shapes(settings, vocabulary, context)


def activation_values(settings: ModelSettings, vocabulary: int, context: int) -> int:
    """About how many values one window keeps for the backward pass, the loss's log-probabilities included."""
    per_layer = model_spec(settings).layer_activations(settings, context)
    return settings.layers * per_layer + context * (2 * settings.width + vocabulary)
