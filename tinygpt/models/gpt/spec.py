"""A GPT's sizes, worked out from its settings."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tinygpt.models.spec import LayerSize, ModelSpec, Shapes, Weights
from tinygpt.settings.model import ModelSettings

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel


class GPTSpec(ModelSpec):
    has_softmax_attention = True

    def module(self, settings: ModelSettings, vocabulary: int, context: int) -> "LanguageModel":
        from tinygpt.models.gpt.module import GPT

        return GPT(settings, vocabulary, context)

    def layers(self, settings: ModelSettings, vocabulary: int, context: int) -> Iterator[LayerSize]:
        width, hidden, biased = settings.width, settings.hidden_width, settings.biases != "none"

        def linear(name: str, inputs: int, outputs: int, bias: bool) -> LayerSize:
            return LayerSize(name, (inputs, outputs), (inputs + bias) * outputs, 2 * context * inputs * outputs)

        def norm(name: str) -> LayerSize:
            return LayerSize(name, (width,), (1 + biased) * width if settings.norm == "layer" else 0, 0)

        def convolution(name: str) -> list[LayerSize]:
            return [LayerSize(name, (taps,), taps, 0)] if (taps := settings.convolution * width) else []

        yield LayerSize("token", (vocabulary, width), vocabulary * width, 0)
        if settings.previous_token:
            yield LayerSize("previous", (width,), width, 0)
        if rows := settings.hashed_pairs * vocabulary:
            yield LayerSize("pairs", (rows, width), rows * width, 0)
        if settings.positions == "learned":
            yield LayerSize("position", (context, width), context * width, 0)
        for block in (f"blocks.{i}" for i in range(settings.layers)):
            yield norm(f"{block}.norm1")
            yield from convolution(f"{block}.convolution1")
            yield linear(f"{block}.qkv", width, 3 * width, settings.biases == "all")
            yield LayerSize(f"{block}.scores", (settings.heads, context, context), 0, 4 * context**2 * width)
            yield linear(f"{block}.attention", width, width, biased)
            yield norm(f"{block}.norm2")
            yield from convolution(f"{block}.convolution2")
            if settings.feedforward != "linear":
                yield linear(f"{block}.expand", width, hidden, biased)
            if settings.feedforward == "swiglu":
                yield linear(f"{block}.gate", width, hidden, biased)
            yield linear(f"{block}.contract", width if settings.feedforward == "linear" else hidden, width, biased)
        yield norm("norm_final")
        head = linear("head", width, vocabulary, settings.head_bias)
        yield head._replace(parameters=head.parameters - settings.tied_head * width * vocabulary)

    def weight_shapes(self, settings: ModelSettings, vocabulary: int, context: int) -> Shapes:
        shapes: Shapes = {"token": (vocabulary, settings.width)}
        for name, shape, parameters, _ in self.layers(settings, vocabulary, context):
            if name in ("previous", "pairs", "position"):
                shapes[name] = shape
            elif name not in ("token", "head") and parameters:
                shapes[f"{name}.weight"] = shape[::-1]
                if parameters > math.prod(shape):
                    shapes[f"{name}.bias"] = shape[-1:]
        if not settings.tied_head:
            shapes["head"] = (vocabulary, settings.width)
        if settings.head_bias:
            shapes["head_bias"] = (vocabulary,)
        return shapes

    def activations(self, settings: ModelSettings, vocabulary: int, context: int) -> int:
        per_token = (10 if settings.positions == "rotary" or settings.qk_norm else 8) * settings.width
        per_token += 2 * settings.width * bool(settings.convolution)
        if settings.feedforward == "mlp":
            per_token += (1 if settings.activation == "relu" else 2) * settings.hidden_width
        elif settings.feedforward == "swiglu":
            per_token += 4 * settings.hidden_width
        if settings.dropout:  # On a CPU, attention with dropout keeps its weights before and after, and their mask.
            per_token += 3 * settings.heads * context + (2 * settings.width if settings.dropout_on == "all" else 0)
        return context * (settings.layers * per_token + 2 * settings.width + vocabulary)

    def for_context(self, weights: Weights, context: int) -> Weights:
        return {name: array[:context] if name == "position" else array for name, array in weights.items()}

    def gpt2_obstacles(self, settings: ModelSettings) -> list[str]:
        found = {
            "rotary positions (model.positions)": settings.positions == "rotary",
            "a share of the previous token (model.previous_token)": settings.previous_token,
            "a table of pairs (model.hashed_pairs)": bool(settings.hashed_pairs),
            "a convolution (model.convolution)": bool(settings.convolution),
            "normalised queries and keys (model.qk_norm)": settings.qk_norm,
            "an RMS norm (model.norm)": settings.norm == "rms",
            "a gated feed-forward layer (model.feedforward)": settings.feedforward == "swiglu",
        }
        return [obstacle for obstacle, present in found.items() if present]
