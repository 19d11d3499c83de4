"""A GPT with one changed block: each token first takes in a linear map of the token before it."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads, shift):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.shift = nn.Linear(width, width) if shift else None

    def forward(self, x):
        if self.shift:  # the idea
            x = x + self.shift(F.pad(self.norm1(x), (0, 0, 1, -1)))
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
        x = x + self.out(attended.flatten(2))
        return x + self.mlp(self.norm2(x))


class Net(nn.Module):
    def __init__(self, vocabulary, context, width=64, layers=2, heads=4, shift=True):
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, shift) for _ in range(layers)), nn.LayerNorm(width))
        for name, weight in self.named_parameters():  # as the built-in GPT starts
            if weight.ndim == 2 or name.endswith("bias"):
                nn.init.normal_(weight, std=0.02 if weight.ndim == 2 else 0)

    def forward(self, tokens):
        x = self.token(tokens) + self.position.weight[: tokens.shape[1]]
        return F.linear(self.blocks(x), self.token.weight)
