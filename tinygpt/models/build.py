"""From settings to a model on the CPU, with fresh weights or with given ones."""

import torch

from tinygpt.models.interface import LanguageModel
from tinygpt.models.registry import model_spec
from tinygpt.models.spec import Weights
from tinygpt.settings.model import ModelSettings


def build_model(
    settings: ModelSettings, vocabulary: int, context: int, dtype: torch.dtype, generator: torch.Generator
) -> LanguageModel:
    """A model in training mode. Its weights come from `generator`, and no other random stream is touched."""
    model = model_spec(settings).module(settings, vocabulary, context)
    model.draw(dtype, generator)
    return model


def restore_model(settings: ModelSettings, vocabulary: int, context: int, weights: Weights) -> LanguageModel:
    """A model in evaluation mode, in float64 if its weights are, and otherwise in float32."""
    is_double = all(array.itemsize == 8 for array in weights.values() if array.dtype.kind == "f")
    model = model_spec(settings).module(settings, vocabulary, context)
    model.load(torch.float64 if is_double else torch.float32, weights)
    return model.eval()
