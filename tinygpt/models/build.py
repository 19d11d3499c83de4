"""From settings to a model on the CPU, with fresh weights or with given ones."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from tinygpt.models.bdh import BDH
from tinygpt.models.gpt import GPT
from tinygpt.models.initial import initialise_bdh, initialise_gpt
from tinygpt.models.interface import LanguageModel
from tinygpt.settings.model import ModelSettings


def build_model(
    settings: ModelSettings, vocabulary: int, context: int, dtype: torch.dtype, generator: torch.Generator
) -> LanguageModel:
    """A model in training mode. Its weights come from `generator`, and no other random stream is touched."""
    model = _blank_model(settings, vocabulary, context).to(dtype)
    if isinstance(model, BDH):
        initialise_bdh(model, generator)
    else:
        initialise_gpt(model, generator)
    return model


def restore_model(
    settings: ModelSettings, vocabulary: int, context: int, weights: Mapping[str, NDArray[Any]]
) -> LanguageModel:
    """A model in evaluation mode, in float64 if its weights are, and otherwise in float32."""
    dtype = torch.float64 if weights["token"].itemsize == 8 else torch.float32
    model = _blank_model(settings, vocabulary, context).to(dtype)
    model.load_state_dict({name: torch.tensor(array, dtype=dtype) for name, array in weights.items()}, assign=True)
    return model.eval()


def _blank_model(settings: ModelSettings, vocabulary: int, context: int) -> GPT | BDH:
    return (BDH if settings.kind == "bdh" else GPT)(settings, vocabulary, context)
