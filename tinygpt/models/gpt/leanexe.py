"""The `leanexe` model as settings of the one GPT, and its tensors under the original's names and layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.settings.model import ModelSettings

LEANEXE_MODEL = ModelSettings(
    width=4, layers=1, heads=2, feedforward_ratio=2, biases="except-qkv", tied_head=False, head_bias=True, init="xavier"
)

_TRAINING_ONLY = {
    *("dropout", "dropout_on", "init", "init_scale", "token_std", "position_std", "residual_init", "head_init")
}

_QKV = "blocks.0.qkv.weight"
_TABLES = ("token", "position")
_THIRDS = ("query", "key", "value")
_OTHERS = {  # transposed: the original's matrices are [in, out]
    "attention": "blocks.0.attention.weight",
    "expand": "blocks.0.expand.weight",
    "contract": "blocks.0.contract.weight",
    "head": "head",
    "attention_bias": "blocks.0.attention.bias",
    "expand_bias": "blocks.0.expand.bias",
    "contract_bias": "blocks.0.contract.bias",
    "head_bias": "head_bias",
    "norm1_scale": "blocks.0.norm1.weight",
    "norm1_bias": "blocks.0.norm1.bias",
    "norm2_scale": "blocks.0.norm2.weight",
    "norm2_bias": "blocks.0.norm2.bias",
    "norm_final_scale": "norm_final.weight",
    "norm_final_bias": "norm_final.bias",
}


def has_leanexe_shape(settings: ModelSettings) -> bool:
    """Whether a trained model computes what the original does, however it was initialised or regularised."""
    return _is_leanexe(settings, apart_from=_TRAINING_ONLY)


def is_leanexe_model(settings: ModelSettings) -> bool:
    """Whether it also starts and trains as the original does."""
    return _is_leanexe(settings, apart_from=set())


def _is_leanexe(settings: ModelSettings, apart_from: set[str]) -> bool:
    """muP changes nothing where the model is its own base."""
    ignored = {*apart_from, "base_width", "base_heads"}
    original = LEANEXE_MODEL.model_dump(exclude=ignored)
    return all(it.model_dump(exclude=ignored) == original for it in (settings, settings.base_model))


def to_leanexe(state: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Copies of the 19 tensors, in the order of the original's checkpoint, from arrays keyed like `state_dict()`."""
    tensors = {name: state[name] for name in _TABLES}
    tensors |= zip(_THIRDS, np.split(state[_QKV].T, 3, axis=1), strict=True)
    tensors |= {name: state[key].T for name, key in _OTHERS.items()}
    return {name: tensor.copy(order="C") for name, tensor in tensors.items()}


def from_leanexe(tensors: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The inverse of `to_leanexe`."""
    state = {name: tensors[name] for name in _TABLES}
    state[_QKV] = np.concatenate([tensors[name].T for name in _THIRDS])
    state |= {key: tensors[name].T for name, key in _OTHERS.items()}
    return {key: tensor.copy(order="C") for key, tensor in state.items()}
