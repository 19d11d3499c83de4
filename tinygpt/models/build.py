"""From settings to a model on the CPU, with fresh weights or with given ones."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from tinygpt.models.interface import LanguageModel
from tinygpt.models.registry import model_spec
from tinygpt.settings.model import ModelSettings


def build_model(
    settings: ModelSettings, vocabulary: int, context: int, dtype: torch.dtype, generator: torch.Generator
) -> LanguageModel:
    """A model in training mode. Its weights come from `generator`, and no other random stream is touched."""
    model = model_spec(settings).module(settings, vocabulary, context).to(dtype)
    model.initialise(generator)
    return model


def restore_model(
    settings: ModelSettings, vocabulary: int, context: int, weights: Mapping[str, NDArray[Any]]
) -> LanguageModel:
    """A model in evaluation mode, in float64 if its weights are, and otherwise in float32."""
    dtype = torch.float64 if weights["token"].itemsize == 8 else torch.float32
    model = model_spec(settings).module(settings, vocabulary, context).to(dtype)
    model.load_state_dict({name: torch.tensor(array, dtype=dtype) for name, array in weights.items()}, assign=True)
    return model.eval()
