"""BDH, the Dragon Hatchling (arXiv 2509.26507): sparse, positive neurons with linear attention, shared by all layers.

Shapes: B batch, T tokens, D width, H heads, N neurons per head, V vocabulary. Matrices are stored [out, in].
Heads come first in activations, so that each map is one batched product and no large tensor is transposed.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tinygpt.models.bdh.attention import Attention, CachedAttention, Decay, RecurrentAttention, TiledAttention
from tinygpt.models.bdh.sparsity import active_neurons
from tinygpt.models.interface import LanguageModel, Probe, Reader, prefixed, show
from tinygpt.models.rotary import Rotary, rotate
from tinygpt.settings.model import ModelSettings


class BDH(LanguageModel):
    active: Tensor | None

    def __init__(self, settings: ModelSettings, vocabulary: int, context: int) -> None:
        super().__init__(settings, vocabulary, context)
        width, neurons = settings.width, settings.heads * settings.neurons
        self.token = nn.Parameter(torch.empty(vocabulary, width))
        self.encoder = nn.Parameter(torch.empty(neurons, width))
        self.encoder_v = nn.Parameter(torch.empty(neurons, width))
        self.decoder = nn.Parameter(torch.empty(width, neurons))
        self.head = nn.Parameter(torch.empty(vocabulary, width))
        active = [neuron for run in active_neurons(settings) for neuron in run]
        self.register_buffer("active", torch.tensor(active) if settings.active_neuron_blocks else None, False)
        self.rotary = Rotary(settings.neurons, settings.rotary_base, context, [neuron // 2 for neuron in active[::2]])
        self.decay = Decay(settings)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        for parameter in self.parameters():
            std = (self.settings.token_std if parameter is self.token else None) or self.settings.init_scale
            # Drawn in float64, so that a seed gives the same start at every precision.
            parameter.copy_(torch.empty(parameter.shape, dtype=torch.float64).normal_(0, std, generator=generator))

    def forward(self, tokens: Tensor, probe: Probe | None = None) -> Tensor:
        attention = TiledAttention(self.settings, self.decay, tokens.shape[1], as_one_strip=self.is_traced)
        logits = F.linear(self._residual(tokens, 0, [attention] * self.settings.layers, probe), self.head)
        show(probe, logits=logits)
        return logits

    def block_matrices(self) -> dict[nn.Parameter, int]:
        return {matrix: matrix.shape[1] for matrix in (self.encoder, self.encoder_v, self.decoder)}

    def reader(self, window: int | None = None) -> tuple[Reader, int | None]:
        limit = None
        if self.settings.active_tiles:  # the pattern says nothing of positions past the context
            limit = window = min(window or self.context, self.context)
        memories: list[Attention] = [
            CachedAttention(self.settings, self.decay, window) if window else RecurrentAttention(self.decay)
            for _ in range(self.settings.layers)
        ]
        position = 0

        def read(tokens: Tensor) -> Tensor:
            nonlocal position
            for piece in torch.split(tokens, self.context, 1):  # so that a long prompt takes no more memory
                x = self._residual(piece, position, memories, None)
                position += piece.shape[1]
            return F.linear(x[:, -1], self.head)

        return read, limit

    def _residual(self, tokens: Tensor, start: int, attentions: Sequence[Attention], probe: Probe | None) -> Tensor:
        settings = self.settings
        encoder, encoder_v, decoder = (self._by_head(m) for m in (self.encoder, self.encoder_v, self.decoder.T))
        turns = self.rotary.turns(start, tokens.shape[1])
        x = self._norm(F.embedding(tokens, self.token))
        show(probe, embedding=x)
        for layer, attend in enumerate(attentions):
            neurons = self._fire(x.expand(settings.heads, *x.shape), encoder)
            q = rotate(neurons, turns)
            attended = self._norm(attend(q, x, start))
            gated = F.dropout(neurons * self._fire(attended, encoder_v), settings.dropout, self.training)
            decoded = (gated.flatten(1, 2) @ decoder).sum(0).view_as(x)
            x = self._norm(x + self._norm(decoded))
            if probe is not None:
                assert isinstance(attend, TiledAttention)
                scores = attend.weighted_scores(q)
                by_head = {"neurons": neurons, "scores": scores, "attended": attended, "gated": gated}
                show(
                    prefixed(probe, f"layer{layer}."),
                    **{name: values.transpose(0, 1) for name, values in by_head.items()},
                    decoded=decoded,
                    residual=x,
                    active_share=self._share(neurons),
                    gated_share=self._share(gated),
                )
        return x

    def _by_head(self, matrix: Tensor) -> Tensor:
        """The rows [H,N,D] of the active neurons, from a matrix [HN,D]."""
        rows = torch.unflatten(matrix, 0, (self.settings.heads, -1))
        return rows if self.active is None else rows.index_select(1, self.active)

    def _fire(self, inputs: Tensor, encoder: Tensor) -> Tensor:
        """The neurons' activations [H,B,T,N] from inputs [H,B,T,D]."""
        drive = inputs.flatten(1, 2) @ encoder.mT
        if self.settings.threshold:
            drive = drive - self.settings.threshold
        return torch.unflatten(drive.relu_(), 1, inputs.shape[1:3])

    def _norm(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self.settings.norm_epsilon)

    def _share(self, neurons: Tensor) -> Tensor:
        """The share [B] of all neurons that are active, averaged over each window's tokens."""
        heads, _, length, _ = neurons.shape
        return (neurons > 0).sum((0, 2, 3)).to(self.token.dtype) / (heads * length * self.settings.neurons)
