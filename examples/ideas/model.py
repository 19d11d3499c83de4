"""What `tinygpt new --recipe speedrun-2` writes, with six ideas as options of `Net`. Without them it is that model.

It leaves out muP. Shapes: B batch, T tokens, D width, H heads.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Rotary(nn.Module):
    """Turns each pair of neighbouring values by an angle that grows with the token's position."""

    def __init__(self, size, context, base=100):
        super().__init__()
        angles = torch.outer(torch.arange(context), base ** (-torch.arange(0, size, 2) / size))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x):  # [B, H, T, size]
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def earlier(x, distance=1):
    """What stood so many tokens before, or zeros. Time is the second axis."""
    return F.pad(x, [0, 0] * (x.ndim - 2) + [distance, 0])[:, : x.shape[1]]


class Convolution(nn.Module):
    """Adds to each feature a weighted sum of its last few values, the present one among them."""

    def __init__(self, width, taps):
        super().__init__()
        self.taps = nn.Parameter(torch.zeros(taps * width))  # flat, so that Muon does not take it for a matrix

    def forward(self, x):
        return x + sum(tap * earlier(x, distance) for distance, tap in enumerate(self.taps.split(x.shape[-1])))


class Attention(nn.Module):
    def __init__(self, width, heads, context):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.rotary = Rotary(width // heads, context)
        self.out = nn.Linear(width, width)

    def forward(self, x, values):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each [B, H, T, D / H]
        if values is not None:
            v = v + values.transpose(1, 2)
        q, k = self.rotary(q), self.rotary(k)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        hidden = 3 * width
        self.expand = nn.Linear(width, hidden)
        self.gate = nn.Linear(width, hidden)
        self.out = nn.Linear(hidden, width)

    def forward(self, x):
        return self.out(self.expand(x) * F.silu(self.gate(x)))


class Block(nn.Module):
    def __init__(self, vocabulary, width, heads, context, value_embeddings, shortcut, taps):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads, context)
        self.norm2 = nn.LayerNorm(width)
        self.feedforward = FeedForward(width)
        self.values = nn.Embedding(vocabulary, width) if value_embeddings else None
        self.value_gate = nn.Linear(width, heads, bias=False) if value_embeddings else None
        self.shortcut = nn.Parameter(torch.tensor([1.0, 0.1])) if shortcut else None
        self.mix1, self.mix2 = (Convolution(width, taps) if taps else nn.Identity() for _ in range(2))

    def forward(self, x, tokens, embedded):  # [B, T, D]
        if self.shortcut is not None:
            x = self.shortcut[0] * x + self.shortcut[1] * embedded
        normed, values = self.mix1(self.norm1(x)), None
        if self.values:
            gate = 2 * self.value_gate(normed).sigmoid()  # [B, T, H]
            values = gate[..., None] * self.values(tokens).unflatten(-1, (gate.shape[-1], -1))
        x = x + self.attention(normed, values)
        return x + self.feedforward(self.mix2(self.norm2(x)))


class Net(nn.Module):
    def __init__(
        self,
        vocabulary,
        context,
        width=32,
        layers=2,
        heads=2,
        previous_token=False,  # add a gated share of the embedding before
        pairs=0,  # the rows of a table for hashed pairs of tokens, as a multiple of the vocabulary
        value_embeddings=False,  # a gated second table of tokens, added to attention's values
        shortcut=False,  # before each block, mix in the embedding by two learned numbers
        taps=0,  # the length of a causal convolution after each block's norms
        logit_cap=0.0,
    ):
        super().__init__()
        self.token = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            Block(vocabulary, width, heads, context, value_embeddings, shortcut, taps) for _ in range(layers)
        )
        self.norm_final = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.initialise()
        self.previous = nn.Parameter(torch.zeros(width)) if previous_token else None
        self.pairs = nn.Embedding.from_pretrained(torch.zeros(pairs * vocabulary, width), False) if pairs else None
        self.logit_cap = logit_cap

    @torch.no_grad()
    def initialise(self):
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                std = layer.in_features**-0.5 / 0.8796  # makes up for the tails that are cut off
                nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        nn.init.normal_(self.token.weight, std=0.3)
        nn.init.zeros_(self.head.weight)
        for block in self.blocks:
            nn.init.zeros_(block.attention.out.weight)
            nn.init.zeros_(block.feedforward.out.weight)
            if block.values:
                nn.init.normal_(block.values.weight, std=0.3)
                nn.init.zeros_(block.value_gate.weight)

    def forward(self, tokens):  # [B, T]
        x = self.token(tokens)
        if self.previous is not None:
            x = x + self.previous * earlier(x)
        if self.pairs:
            x = x + self.pairs((36313 * tokens ^ 27191 * earlier(tokens)) % self.pairs.num_embeddings)
        embedded = x
        for block in self.blocks:
            x = block(x, tokens, embedded)
        logits = self.head(self.norm_final(x))  # [B, T, vocabulary]
        return self.logit_cap * torch.tanh(logits / self.logit_cap) if self.logit_cap else logits
