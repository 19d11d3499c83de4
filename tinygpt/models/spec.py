"""What is known about a kind of model without building it, and so without importing PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from tinygpt.settings.model import ModelSettings

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel

_OUTER = {"token": "table", "pairs": "table", "position": "table", "head": "head"}


class LayerSize(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """A matrix's [in, out], a norm's width, or the scores' [heads, context, context]."""
    parameters: int
    flops: int
    """Of the matrix products in the forward pass of one window, at two per multiply-add."""


Shapes = dict[str, tuple[int, ...]]
Weights = Mapping[str, NDArray[Any]]


class ModelSpec(ABC):
    """One kind of model. `registry.py` lists them."""

    has_softmax_attention: bool

    @abstractmethod
    def module(self, settings: ModelSettings, vocabulary: int, context: int) -> "LanguageModel":
        """The PyTorch module, whose weights are still to be drawn or loaded."""

    @abstractmethod
    def layers(self, settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
        """Each layer's size, in forward order. A shared matrix appears once, with the FLOPs of all its uses."""

    @abstractmethod
    def weight_shapes(self, settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
        """The keys and shapes of the module's `state_dict()`."""

    @abstractmethod
    def activations(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        """About how many values one window keeps for the backward pass, the loss's log-probabilities included."""

    def embedding_parameters(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        layers = self.layers(settings, vocabulary, context)
        return sum(layer.parameters for layer in layers if layer.name in _OUTER)

    def roles(self, settings: ModelSettings, vocabulary: int, context: int) -> dict[str, str]:
        """What each trained parameter is, by name: a `table`, a `head`, a hidden `matrix`, or `other`."""
        shapes = self.weight_shapes(settings, vocabulary, context)
        return {name: _OUTER.get(name, "matrix" if len(shape) > 1 else "other") for name, shape in shapes.items()}

    def matrix_inputs(self, settings: ModelSettings, vocabulary: int, context: int) -> dict[str, int]:
        """For each hidden matrix, how many values an output sums over."""
        shapes, roles = self.weight_shapes(settings, vocabulary, context), self.roles(settings, vocabulary, context)
        return {name: shapes[name][1] for name, role in roles.items() if role == "matrix"}

    def parameters_among(self, weights: Weights, settings: ModelSettings, vocabulary: int, context: int) -> Weights:
        """The weights that are trained. Others, such as a mask, may be infinite in a healthy model."""
        return weights

    def for_context(self, weights: Weights, context: int) -> Weights:
        """The weights of the same model with a shorter context."""
        return weights

    @abstractmethod
    def gpt2_obstacles(self, settings: ModelSettings) -> list[str]:
        """What the model has that GPT-2 cannot express, and that therefore prevents an export."""
