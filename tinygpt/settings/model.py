"""The `[model]` settings. The defaults are GPT-2's architecture at a small size."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from tinygpt.own_code.loading import Factory
from tinygpt.settings.own_code import OwnCodeSection

Index = Annotated[int, Field(ge=0, strict=True)]
Slope = Annotated[float, Field(ge=0, le=1000, strict=True)]

TRUNCATED_STD = 0.87962566103423978
"""The standard deviation of a standard normal that is cut at ±2, which `init = "lecun"` corrects for."""
PAIR_FACTORS = 36313, 27191
"""The hash of a pair is the exclusive or of a token and the one before it, each times its factor."""


class ModelSettings(OwnCodeSection):
    BUILT_IN = ("gpt", "bdh")
    ALSO_APPLY = ("base_width", "base_heads")
    PASSED = ("vocabulary", "context")

    kind: str = "gpt"
    """`gpt`, a pre-normalised transformer; `bdh`, the Dragon Hatchling; or [your own](own-code.md), as `file.py:Name`
    or `package.module:Name`, which takes only `options`, `base_width` and `base_heads`."""
    width: int = Field(128, ge=1, le=2**16)
    """The size of the residual stream."""
    layers: int = Field(2, ge=1, le=1024)
    """The number of blocks. In BDH they all share one set of weights."""
    heads: int = Field(4, ge=1, le=1024)
    """Attention heads per block."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of values dropped while training."""
    norm_epsilon: float = Field(1e-5, gt=0, lt=1)
    """What every norm adds under its square root."""
    rotary_base: float = Field(10_000.0, gt=1)
    """With rotary positions, pair j of n turns by `rotary_base ** (-j / n)` radians per token."""
    init_scale: float = Field(0.02, gt=0, le=100)
    """The size of the initial weights: see `init`. In BDH, their standard deviation."""
    token_std: float | None = Field(None, gt=0, le=100)
    """Draw the token table from a normal with this standard deviation, whatever `init` says."""
    base_width: int | None = Field(None, ge=1, le=2**16)
    """The width at which the rates were tuned. Other widths follow by [muP](scaling.md#rates-that-carry-over). BDH
    refuses it."""
    base_heads: int | None = Field(None, ge=1, le=1024)
    """The number of heads at `base_width`, if you add heads as you widen. Unset: `heads`."""

    positions: Literal["learned", "rotary"] = "learned"
    """GPT: add a learned row per position to the input, or rotate queries and keys by their position."""
    previous_token: bool = False
    """GPT: add a learned share of the token before to each token's embedding, feature by feature. It starts at 0."""
    hashed_pairs: int = Field(0, ge=0, le=4096)
    """GPT: add a row of a second table, chosen by a hash of the last two tokens. It has this many times the
    vocabulary's rows, and starts at 0."""
    convolution: int = Field(0, ge=0, le=16)
    """GPT: after each of a block's norms, add to each feature a weighted sum of its last so many values. The weights
    start at 0."""
    qk_norm: bool = False
    """GPT: scale each head's queries and keys to a root mean square of 1."""
    norm: Literal["layer", "rms"] = "layer"
    """GPT: a layer norm with a learned scale (and bias: see `biases`), or an RMS norm with no parameters."""
    feedforward: Literal["mlp", "linear", "swiglu"] = "mlp"
    """GPT: expand, activate and contract; one square map with no activation; or SwiGLU, which multiplies the
    expansion by SiLU of a second one and takes no `activation`."""
    feedforward_ratio: float = Field(4.0, gt=0, le=1024)
    """GPT: the hidden width of the MLP or SwiGLU, as a multiple of `width`."""
    activation: Literal["gelu-tanh", "gelu", "relu", "relu-squared"] = "gelu-tanh"
    """GPT: the MLP's activation. `gelu-tanh` is GPT-2's approximation, and `gelu` is exact."""
    biases: Literal["all", "except-qkv", "none"] = "all"
    """GPT: which of the blocks' maps and the layer norms have a bias."""
    tied_head: bool = True
    """GPT: use the token table, transposed, as the map to the logits."""
    head_bias: bool = False
    """GPT: add a learned bias to the logits."""
    dropout_on: Literal["all", "attention"] = "all"
    """GPT: drop from the embedding, the attention weights and both branches; or from the attention weights alone."""
    init: Literal["normal", "scaled-normal", "lecun", "xavier"] = "normal"
    """GPT: how matrices start. `normal` has standard deviation `init_scale`, and `scaled-normal` that over √rows.
    `lecun` is a truncated normal of variance 1/inputs, with tables of variance 1/width. `xavier` is uniform within
    ±√(6/(inputs + outputs)), with tables within ±`init_scale`. Biases start at 0 and norm scales at 1."""
    position_std: float | None = Field(None, gt=0, le=100)
    """GPT: draw the position table from a normal with this standard deviation, whatever `init` says."""
    residual_init: Literal["plain", "scaled", "zero"] = "plain"
    """GPT: the two maps per block that write to the residual start as `init` says, √(2 × layers) smaller, or at 0."""
    head_init: Literal["plain", "zero"] = "plain"
    """GPT: an untied head starts as `init` says, or at 0."""

    neuron_ratio: int = Field(128, ge=1, le=2**16)
    """BDH: the neurons of all heads together, as a multiple of `width`."""
    threshold: float = 0.0
    """BDH: both activations are ReLU(z − threshold)."""
    alibi: bool = False
    """BDH: a head's score for a token that lies n back decays by exp(−slope × n)."""
    alibi_slopes: tuple[Slope, ...] | None = None
    """BDH: one slope per head, in place of `2 ** (-head / heads)`."""
    tile: int | None = Field(None, ge=1)
    """BDH: compute attention in square tiles of this many tokens, skipping those in the future."""
    active_tiles: tuple[tuple[Index, Index], ...] | None = Field(None, min_length=1)
    """BDH: the only [row, column] tiles that attention computes; tokens of tile `row` read those of tile `column`."""
    neuron_block: int = Field(64, ge=2, multiple_of=2)
    """BDH: the number of neurons in one block of `active_neuron_blocks`."""
    active_neuron_blocks: tuple[Index, ...] | None = Field(None, min_length=1)
    """BDH: the only blocks of each head's neurons that are computed; the others stay at 0."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def hidden_width(self) -> int:
        """The width inside a GPT's MLP or SwiGLU."""
        return max(1, round(self.feedforward_ratio * self.width))

    @property
    def neurons(self) -> int:
        """BDH's neurons per head."""
        return self.neuron_ratio * self.width // self.heads

    @property
    def factory(self) -> Factory:
        for_mup = self.model_dump(include=set(self.ALSO_APPLY), exclude_none=True)
        return super().factory._replace(options=json.dumps(self.options | for_mup))

    @property
    def base_model(self) -> Self:
        """The model that the rates were tuned on. Without muP, that is this one."""
        sizes = {name: it for name, it in (("width", self.base_width), ("heads", self.base_heads)) if it}
        changes = {"options": self.options | sizes} if self.is_own else sizes
        return self.model_copy(update=changes | dict.fromkeys(self.ALSO_APPLY))

    @property
    def widening(self) -> float:
        """GPT: the width over the base model's, which divides the head's input."""
        return self.width / (self.base_width or self.width)

    @property
    def score_divisor(self) -> float:
        """GPT: the root of a head's width in the base model. From there it grows with that width, not with its root."""
        base_head_width = (self.base_width or self.width) / (self.base_heads or self.heads)
        return math.sqrt(self.head_width * (self.head_width / base_head_width))

    def head_gain(self, vocabulary: int) -> float:
        """GPT: the factor of an untied head's initial weights, which gives them the size of the base model's."""
        if self.head_init == "zero":
            return 0.0
        if self.init == "xavier":
            return math.sqrt((self.width + vocabulary) / (self.base_model.width + vocabulary))
        return math.sqrt(self.widening)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.base_heads and not self.base_width:
            raise ValueError("model.base_heads needs model.base_width, the width at which the rates were tuned")
        if self.is_own:
            return self
        defaults = type(self).model_fields
        for kind, rules in _KINDS.items():
            changed = [f"model.{name}" for name in rules.own_keys if getattr(self, name) != defaults[name].default]
            if changed and kind != self.kind:
                raise ValueError(
                    f"{', '.join(changed)} can be set only where model.kind is {kind!r}, and it is {self.kind!r}. "
                    f"Remove {'them' if changed[1:] else 'it'}, or start from another recipe."
                )
        if conflicts := list(_KINDS[self.kind].conflicts(self)):
            raise ValueError("; ".join(conflicts))
        return self


def _gpt_conflicts(model: ModelSettings) -> Iterator[str]:
    if model.width % model.heads:
        yield f"model.width ({model.width}) must be a multiple of model.heads ({model.heads})"
    elif model.positions == "rotary" and model.head_width % 2:
        yield f"rotary positions need model.width / model.heads to be even, and it is {model.head_width}"
    if model.head_init == "zero" and model.tied_head:
        yield "model.head_init = 'zero' needs model.tied_head = false"


def _bdh_conflicts(model: ModelSettings) -> Iterator[str]:
    if model.neuron_ratio * model.width % (2 * model.heads):
        yield (
            "a head's neurons, model.neuron_ratio × model.width / model.heads "
            f"({model.neuron_ratio} × {model.width} / {model.heads}), must be a whole, even number"
        )
    if model.alibi_slopes is not None and not model.alibi:
        yield "model.alibi_slopes needs model.alibi = true"
    if model.alibi_slopes is not None and len(model.alibi_slopes) != model.heads:
        yield f"model.alibi_slopes needs one slope for each of {model.heads} heads, not {len(model.alibi_slopes)}"
    if model.active_tiles and model.tile is None:
        yield "model.active_tiles needs model.tile, the size of a tile"
    if future := [list(tile) for tile in model.active_tiles or () if tile[1] > tile[0]]:
        yield f"model.active_tiles has {future[0]}, which would read the future: a column cannot exceed its row"
    if model.active_neuron_blocks and max(model.active_neuron_blocks) * model.neuron_block >= model.neurons:
        yield (
            f"model.active_neuron_blocks has {max(model.active_neuron_blocks)}, but a head's {model.neurons} "
            f"neurons make blocks 0 to {(model.neurons - 1) // model.neuron_block} of size {model.neuron_block}"
        )


class _Rules(NamedTuple):
    own_keys: list[str]
    """The settings that no other kind of model takes."""
    conflicts: Callable[[ModelSettings], Iterator[str]]


_KINDS = {
    "gpt": _Rules(
        [
            *("positions", "qk_norm", "norm", "feedforward", "feedforward_ratio", "activation", "biases", "tied_head"),
            *("head_bias", "dropout_on", "init", "position_std", "residual_init", "head_init", "base_width"),
            *("previous_token", "hashed_pairs", "convolution"),
        ],
        _gpt_conflicts,
    ),
    "bdh": _Rules(
        [
            *("neuron_ratio", "threshold", "alibi", "alibi_slopes", "tile", "active_tiles", "neuron_block"),
            "active_neuron_blocks",
        ],
        _bdh_conflicts,
    ),
}
