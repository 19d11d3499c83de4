"""The table of model kinds, and the sizes of any model. Nothing here imports PyTorch."""

from tinygpt.models.bdh.spec import BDHSpec
from tinygpt.models.gpt.spec import GPTSpec
from tinygpt.models.own.spec import OwnSpec
from tinygpt.models.spec import LayerSize, ModelSpec, Shapes
from tinygpt.settings.model import ModelSettings

MODELS: dict[str, ModelSpec] = {"gpt": GPTSpec(), "bdh": BDHSpec(), "own": OwnSpec()}
"""`own` is any user's model. Its sizes are measured by running it, which needs its code to be allowed."""

PASSES = 3
"""The cost of a training step in forward passes: the backward pass costs about two."""


def model_spec(settings: ModelSettings) -> ModelSpec:
    return MODELS["own" if settings.is_own else settings.kind]


def layers(settings: ModelSettings, vocabulary: int, context: int) -> list[LayerSize]:
    return list(model_spec(settings).layers(settings, vocabulary, context))


def parameter_count(settings: ModelSettings, vocabulary: int, context: int) -> int:
    return sum(layer.parameters for layer in layers(settings, vocabulary, context))


def non_embedding_parameters(settings: ModelSettings, vocabulary: int, context: int) -> int:
    """Those outside the token table, the position table and the head."""
    embeddings = model_spec(settings).embedding_parameters(settings, vocabulary, context)
    return parameter_count(settings, vocabulary, context) - embeddings


def flops_per_token(settings: ModelSettings, vocabulary: int, context: int) -> float:
    """Of the matrix products of training, forward and backward."""
    return PASSES * sum(layer.flops for layer in layers(settings, vocabulary, context)) / context


def weight_shapes(settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
    return model_spec(settings).weight_shapes(settings, vocabulary, context)


def trained_parameters(settings: ModelSettings, vocabulary: int, context: int) -> dict[str, tuple[str, int]]:
    """Each one's role (see `ModelSpec.roles`) and number of axes, by name."""
    shapes = weight_shapes(settings, vocabulary, context)
    roles = model_spec(settings).roles(settings, vocabulary, context)
    return {name: (role, len(shapes.get(name, ()))) for name, role in roles.items()}


def activation_values(settings: ModelSettings, vocabulary: int, context: int) -> int:
    return model_spec(settings).activations(settings, vocabulary, context)
