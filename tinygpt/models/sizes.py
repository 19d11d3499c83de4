"""A model's parameters, FLOPs and activations, worked out from its settings without building it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tinygpt.models.sparsity import active_neurons, computed_strips
from tinygpt.settings.model import ModelSettings


class LayerSize(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """A matrix's [in, out], a norm's width, or the scores' [heads, context, context]."""
    parameters: int
    flops: int
    """Of the matrix products in the forward pass of one window, at two per multiply-add."""


def layers(settings: ModelSettings, vocabulary: int, context: int) -> list[LayerSize]:
    """In the order of the forward pass. BDH's shared matrices stand once, with the FLOPs of all their uses."""
    return list((_bdh_layers if settings.kind == "bdh" else _gpt_layers)(settings, vocabulary, context))


def parameter_count(settings: ModelSettings, vocabulary: int, context: int) -> int:
    return sum(layer.parameters for layer in layers(settings, vocabulary, context))


def weight_shapes(settings: ModelSettings, vocabulary: int, context: int) -> dict[str, tuple[int, ...]]:
    """The keys and shapes of the model's `state_dict()`."""
    width = settings.width
    shapes: dict[str, tuple[int, ...]] = {"token": (vocabulary, width)}
    if settings.kind == "bdh":
        neurons = settings.heads * settings.neurons
        shapes |= {"encoder": (neurons, width), "encoder_v": (neurons, width), "decoder": (width, neurons)}
        return shapes | {"head": (vocabulary, width)}
    for name, shape, parameters, _ in _gpt_layers(settings, vocabulary, context):
        if name == "position":
            shapes[name] = shape
        elif name not in ("token", "head") and parameters:
            shapes[f"{name}.weight"] = shape[::-1]
            if parameters > math.prod(shape):
                shapes[f"{name}.bias"] = shape[-1:]
    if not settings.tied_head:
        shapes["head"] = (vocabulary, width)
    if settings.head_bias:
        shapes["head_bias"] = (vocabulary,)
    return shapes


def activation_values(settings: ModelSettings, vocabulary: int, context: int) -> int:
    """About how many values one window keeps for the backward pass, the loss's log-probabilities included."""
    width, heads, dropping = settings.width, settings.heads, settings.dropout > 0
    if settings.kind == "bdh":
        neurons = heads * sum(map(len, active_neurons(settings)))
        rows, pairs = _bdh_attention(settings, context)
        per_token = (5 if dropping else 4) * neurons + (2 * heads + 3) * width
        per_layer = context * per_token + heads * (pairs + rows * width)
    else:
        per_token = (10 if settings.positions == "rotary" or settings.qk_norm else 8) * width
        if settings.feedforward == "mlp":
            per_token += (1 if settings.activation == "relu" else 2) * settings.hidden_width
        if dropping:  # on a CPU, attention with dropout keeps its weights before and after, and their mask
            per_token += 3 * heads * context + (2 * width if settings.dropout_on == "all" else 0)
        per_layer = context * per_token
    return settings.layers * per_layer + context * (2 * width + vocabulary)


def _gpt_layers(settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
    width, hidden, biased = settings.width, settings.hidden_width, settings.biases != "none"

    def linear(name: str, inputs: int, outputs: int, bias: bool) -> LayerSize:
        return LayerSize(name, (inputs, outputs), (inputs + bias) * outputs, 2 * context * inputs * outputs)

    def norm(name: str) -> LayerSize:
        return LayerSize(name, (width,), (1 + biased) * width if settings.norm == "layer" else 0, 0)

    yield LayerSize("token", (vocabulary, width), vocabulary * width, 0)
    if settings.positions == "learned":
        yield LayerSize("position", (context, width), context * width, 0)
    for block in (f"blocks.{i}" for i in range(settings.layers)):
        yield norm(f"{block}.norm1")
        yield linear(f"{block}.qkv", width, 3 * width, settings.biases == "all")
        yield LayerSize(f"{block}.scores", (settings.heads, context, context), 0, 4 * context**2 * width)
        yield linear(f"{block}.attention", width, width, biased)
        yield norm(f"{block}.norm2")
        if settings.feedforward == "mlp":
            yield linear(f"{block}.expand", width, hidden, biased)
        yield linear(f"{block}.contract", hidden if settings.feedforward == "mlp" else width, width, biased)
    yield norm("norm_final")
    head = linear("head", width, vocabulary, settings.head_bias)
    yield head._replace(parameters=head.parameters - settings.tied_head * width * vocabulary)


def _bdh_layers(settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
    width, heads, neurons = settings.width, settings.heads, settings.neurons
    active = sum(map(len, active_neurons(settings)))
    _, pairs = _bdh_attention(settings, context)
    per_head = 2 * settings.layers * heads
    matrix = heads * width * neurons, per_head * context * width * active
    yield LayerSize("token", (vocabulary, width), vocabulary * width, 0)
    yield LayerSize("encoder", (heads, width, neurons), *matrix)
    yield LayerSize("scores", (heads, context, context), 0, per_head * pairs * (active + width))
    yield LayerSize("encoder_v", (heads, width, neurons), *matrix)
    yield LayerSize("decoder", (heads * neurons, width), *matrix)
    yield LayerSize("head", (width, vocabulary), width * vocabulary, 2 * context * width * vocabulary)


def _bdh_attention(settings: ModelSettings, context: int) -> tuple[int, int]:
    """Over the tiles that are computed: the tokens read, and the scores."""
    strips = [(len(rows), len(run)) for rows, runs in computed_strips(settings, context) for run in runs]
    return sum(read for _, read in strips), sum(readers * read for readers, read in strips)
