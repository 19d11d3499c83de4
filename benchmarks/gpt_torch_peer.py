"""A GPT's training step as a PyTorch user would write it, as a peer for the GPT kernel: fused attention and AdamW."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.gpt_shapes import LEARNING_RATE, WEIGHT_DECAY, Shape


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention(attended.transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(self.norm2(x)), approximate="tanh"))


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.token = nn.Embedding(shape.vocabulary, shape.width)
        self.position = nn.Parameter(torch.empty(shape.context, shape.width))
        blocks = (Block(shape.width, shape.heads) for _ in range(shape.layers))
        head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(shape.width), head)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.layers(self.token(windows[:, :-1]) + self.position)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def trainer(shape: Shape, tokens: NDArray[np.uint8], steps: int, *, compiled: bool) -> Callable[[], None]:
    """A function that takes `steps` steps."""
    model, text = Model(shape), torch.tensor(tokens).long().unfold(0, shape.context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    loss = torch.compile(model, dynamic=False) if compiled else model

    def train() -> None:
        for _ in range(steps):
            loss(text[torch.randint(len(text), (shape.batch_size,))]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train
