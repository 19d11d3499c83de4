"""The one GPT: a pre-normalised transformer whose variants are all settings.

Shapes: B batch, T tokens, D width, H heads, d = D/H, V vocabulary. Matrices are stored [out, in].
Initial values are drawn in float64, so that a seed gives the same start at every precision, and matrices as [in, out],
as the `leanexe` trainer draws them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from tinygpt.models.gpt.leanexe import has_leanexe_shape
from tinygpt.models.interface import LanguageModel, Probe, Reader, prefixed, show
from tinygpt.models.rotary import Rotary, rotate
from tinygpt.settings.model import PAIR_FACTORS, TRUNCATED_STD, ModelSettings

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu-squared": lambda x: (positive := F.relu(x)) * positive,
}


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Leave the global random generator alone: `GPT.initialise` draws the weights."""


class Norm(nn.Module):
    def __init__(self, settings: ModelSettings, name: str) -> None:
        super().__init__()
        self.name = name
        self.epsilon = settings.norm_epsilon
        self.centred = settings.norm == "layer"
        self.weight = nn.Parameter(torch.ones(settings.width)) if self.centred else None
        self.bias = nn.Parameter(torch.zeros(settings.width)) if self.centred and settings.biases != "none" else None

    def forward(self, x: Tensor, probe: Probe | None) -> Tensor:
        if self.centred:
            normed = F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)
        else:
            normed = F.rms_norm(x, x.shape[-1:], eps=self.epsilon)
        if probe is not None:
            if self.centred:
                probe(f"{self.name}_variance", x.var(-1, correction=0))
            else:
                probe(f"{self.name}_mean_square", x.square().mean(-1))
            probe(self.name, normed)
        return normed


class KeyValueCache:
    """One block's keys and values [B,H,T,d] of the tokens read so far, and its convolutions' last inputs."""

    def __init__(self) -> None:
        self.past: tuple[Tensor, Tensor] | None = None
        self.recent: dict[str, Tensor] = {}

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.past is not None:
            key, value = torch.cat([self.past[0], key], dim=2), torch.cat([self.past[1], value], dim=2)
        self.past = key, value
        return self.past


class Convolution(nn.Module):
    """Its weight is [distance, feature] as one vector, so that no optimizer takes it for a matrix."""

    def __init__(self, settings: ModelSettings, name: str) -> None:
        super().__init__()
        self.name, self.taps = name, settings.convolution
        self.weight = nn.Parameter(torch.zeros(self.taps * settings.width)) if self.taps else None

    def forward(self, x: Tensor, cache: KeyValueCache | None, probe: Probe | None) -> Tensor:
        if self.weight is None:
            return x
        length, recent = x.shape[1], cache.recent.get(self.name) if cache else None
        past = F.pad(x, (0, 0, self.taps - 1, 0)) if recent is None else torch.cat([recent, x], 1)
        if cache:
            cache.recent[self.name] = past[:, length:]
        for distance, tap in enumerate(self.weight.chunk(self.taps)):
            x = x + tap * past.narrow(1, self.taps - 1 - distance, length)
        show(probe, **{self.name: x})
        return x


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        width, bias, expands = settings.width, settings.biases != "none", settings.feedforward != "linear"
        self.norm1 = Norm(settings, "norm1")
        self.convolution1 = Convolution(settings, "convolution1")
        self.qkv = Linear(width, 3 * width, settings.biases == "all")
        self.attention = Linear(width, width, bias)
        self.norm2 = Norm(settings, "norm2")
        self.convolution2 = Convolution(settings, "convolution2")
        self.expand = Linear(width, settings.hidden_width, bias) if expands else None
        self.gate = Linear(width, settings.hidden_width, bias) if settings.feedforward == "swiglu" else None
        self.contract = Linear(settings.hidden_width if expands else width, width, bias)
        self.drop = _residual_dropout(settings)

    def forward(self, x: Tensor, turns: Tensor | None, cache: KeyValueCache | None, probe: Probe | None) -> Tensor:
        attended = self._attend(self.convolution1(self.norm1(x, probe), cache, probe), turns, cache, probe)
        x = x + self.drop(self.attention(attended))
        show(probe, attended=attended, residual1=x)
        hidden = self.convolution2(self.norm2(x, probe), cache, probe)
        if self.expand is not None and self.gate is not None:
            expanded, gate = self.expand(hidden), self.gate(hidden)
            hidden = expanded * F.silu(gate)
            show(probe, swiglu_input=expanded, swiglu_gate=gate, swiglu_output=hidden)
        elif self.expand is not None:
            expanded = self.expand(hidden)
            hidden = ACTIVATIONS[self.settings.activation](expanded)
            if probe is not None:
                family = self.settings.activation.partition("-")[0]
                probe(f"{family}_input", expanded)
                probe(f"{family}_output", hidden)
        output: Tensor = x + self.drop(self.contract(hidden))
        show(probe, residual2=output)
        return output

    def _attend(self, x: Tensor, turns: Tensor | None, cache: KeyValueCache | None, probe: Probe | None) -> Tensor:
        settings = self.settings
        query, key, value = torch.unflatten(self.qkv(x), -1, (3, settings.heads, -1)).unbind(2)  # each [B,T,H,d]
        if settings.qk_norm:
            query, key = (F.rms_norm(part, part.shape[-1:], eps=settings.norm_epsilon) for part in (query, key))
        if turns is not None:
            query, key = rotate(query, turns), rotate(key, turns)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if cache is not None:
            key, value = cache.extend(key, value)
        dropout, scale = settings.dropout if self.training else 0.0, 1 / settings.score_divisor
        if probe is not None:
            scores = query @ key.mT / settings.score_divisor
            show(probe, query=query, key=key, value=value, scores=scores)
            weights = scores.masked_fill(~_visible(query, key), -math.inf).softmax(-1)
            attended = F.dropout(weights, dropout) @ value
        elif query.shape[2] == key.shape[2]:
            attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=scale)
        else:
            attended = F.scaled_dot_product_attention(query, key, value, _visible(query, key), dropout, scale=scale)
        return attended.transpose(1, 2).flatten(2)


def _visible(query: Tensor, key: Tensor) -> Tensor:
    """The causal mask, where the queries belong to the last of the keys' tokens."""
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)


def _residual_dropout(settings: ModelSettings) -> nn.Module:
    return nn.Dropout(settings.dropout) if settings.dropout and settings.dropout_on == "all" else nn.Identity()


class GPT(LanguageModel):
    def __init__(self, settings: ModelSettings, vocabulary: int, context: int) -> None:
        super().__init__(settings, vocabulary, context)
        learned = settings.positions == "learned"
        self.token = nn.Parameter(torch.empty(vocabulary, settings.width))
        self.previous = nn.Parameter(torch.zeros(settings.width)) if settings.previous_token else None
        rows = settings.hashed_pairs * vocabulary
        self.pairs = nn.Parameter(torch.zeros(rows, settings.width)) if rows else None
        self.position = nn.Parameter(torch.empty(context, settings.width)) if learned else None
        self.rotary = None if learned else Rotary(settings.head_width, settings.rotary_base, context)
        self.drop = _residual_dropout(settings)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm_final = Norm(settings, "norm_final")
        self.head = None if settings.tied_head else nn.Parameter(torch.empty(vocabulary, settings.width))
        self.head_bias = nn.Parameter(torch.zeros(vocabulary)) if settings.head_bias else None
        self._prefixes = [""] if has_leanexe_shape(settings) else [f"layer{i}." for i in range(settings.layers)]

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        """Draw the initial weights in the order of the forward pass, as the `leanexe` trainer does."""
        settings = self.settings
        self.token.copy_(draw_table(settings, self.vocabulary, settings.token_std, generator))
        if self.position is not None:
            self.position.copy_(draw_table(settings, self.context, settings.position_std, generator))

        def fill(weight: Tensor, factor: float = 1.0) -> None:
            outputs, inputs = weight.shape
            drawn = draw_matrix(settings, inputs, outputs, generator)
            weight.copy_(drawn.T * factor if factor else torch.zeros(()))

        residual = {"plain": 1.0, "scaled": 1 / math.sqrt(2 * settings.layers), "zero": 0.0}[settings.residual_init]
        for block in self.blocks:
            assert isinstance(block, Block)
            for weight in block.qkv.weight.chunk(3):
                fill(weight)
            fill(block.attention.weight, residual)
            for layer in (block.expand, block.gate):
                if layer is not None:
                    fill(layer.weight)
            fill(block.contract.weight, residual)
        if self.head is not None:
            fill(self.head, settings.head_gain(self.vocabulary))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()

    def forward(self, tokens: Tensor, probe: Probe | None = None) -> Tensor:
        return self._logits(self._residual(tokens, 0, [None] * len(self.blocks), probe), probe)

    def block_matrices(self) -> dict[nn.Parameter, int]:
        return {parameter: parameter.shape[1] for parameter in self.blocks.parameters() if parameter.ndim == 2}

    def reader(self, window: int | None = None) -> tuple[Reader, int]:
        caches = [KeyValueCache() for _ in self.blocks]
        position, last = 0, None

        def read(tokens: Tensor) -> Tensor:
            nonlocal position, last
            x = self._residual(tokens if last is None else torch.cat([last, tokens], 1), position, caches, None)
            position, last = position + tokens.shape[1], tokens[:, -1:]
            return self._logits(x[:, -1], None)

        return read, min(window or self.context, self.context)

    def _residual(
        self, tokens: Tensor, start: int, caches: Sequence[KeyValueCache | None], probe: Probe | None
    ) -> Tensor:
        """Unless `start` is 0, the first token was read before, and is here only as the second one's previous token."""
        embedding = self._embedding(tokens)[:, min(1, start) :]
        length = embedding.shape[1]
        assert start + length <= self.context, "more tokens than the context holds"
        if self.position is not None:
            embedding = embedding + self.position[start : start + length]
        x: Tensor = self.drop(embedding)
        show(probe, embedding=x)
        turns = None if self.rotary is None else self.rotary.turns(start, length)[:, None]
        for block, cache, prefix in zip(self.blocks, caches, self._prefixes, strict=True):
            x = block(x, turns, cache, prefixed(probe, prefix))
        return x

    def _embedding(self, tokens: Tensor) -> Tensor:
        """Before a window's first token stand an embedding of zeros and, for the hash, token 0."""
        x = F.embedding(tokens, self.token)
        if self.previous is not None:
            x = x + self.previous * F.pad(x, (0, 0, 1, -1))
        if self.pairs is not None:
            hashed = PAIR_FACTORS[0] * tokens ^ PAIR_FACTORS[1] * F.pad(tokens, (1, -1))
            x = x + F.embedding(hashed % len(self.pairs), self.pairs)
        return x

    def _logits(self, x: Tensor, probe: Probe | None) -> Tensor:
        x = self.norm_final(x, probe)
        if self.settings.widening != 1:
            x = x / self.settings.widening
        logits = F.linear(x, self.token if self.head is None else self.head, self.head_bias)
        show(probe, logits=logits)
        return logits


def draw_table(settings: ModelSettings, rows: int, std: float | None, generator: Generator) -> Tensor:
    table, scale = _blank(rows, settings.width), settings.init_scale
    if std is None:
        if settings.init == "xavier":
            return table.uniform_(-scale, scale, generator=generator)
        stds = {"normal": scale, "scaled-normal": scale / rows**0.5, "lecun": settings.base_model.width**-0.5}
        std = stds[settings.init]
    return table.normal_(0, std, generator=generator)


def draw_matrix(settings: ModelSettings, inputs: int, outputs: int, generator: Generator) -> Tensor:
    matrix = _blank(inputs, outputs)
    match settings.init:
        case "normal":
            return matrix.normal_(0, settings.init_scale / math.sqrt(settings.widening), generator=generator)
        case "scaled-normal":
            return matrix.normal_(0, settings.init_scale / math.sqrt(inputs), generator=generator)
        case "lecun":
            std = 1 / math.sqrt(inputs) / TRUNCATED_STD
            return nn.init.trunc_normal_(matrix, 0, std, -2 * std, 2 * std, generator=generator)
        case "xavier":
            bound = math.sqrt(6 / (inputs + outputs))
            return matrix.uniform_(-bound, bound, generator=generator)


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64)
