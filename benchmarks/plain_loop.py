"""The yardstick for the torch engine: the `nanogpt-cpu` recipe as a plain eager float32 loop, with no tinygpt in it.

`python -m benchmarks.plain_loop CORPUS [STEPS]` trains it and prints the loss on the whole validation split.
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_RATE, FINAL_RATE = 2000, 100, 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.expand, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.expand(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of windows [B, T + 1]."""
        x = self.blocks(self.token(windows[:, :-1]) + self.position.weight)
        return F.cross_entropy(F.linear(x, self.token.weight).flatten(0, 1), windows[:, 1:].flatten())


class PlainLoop:
    def __init__(self, text: str) -> None:
        torch.manual_seed(1337)
        ids = {character: index for index, character in enumerate(sorted(set(text)))}
        tokens = torch.tensor([ids[character] for character in text])
        self.training, self.validation = tokens.tensor_split([len(tokens) * 9 // 10])
        self.model = Model(len(ids))
        matrices, vectors = ([p for p in self.model.parameters() if p.ndim == rank] for rank in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
        self.step = 0

    def advance(self, steps: int) -> None:
        for step in range(self.step, self.step + steps):
            left = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
            rate = PEAK_RATE * (step + 1) / WARMUP if step < WARMUP else FINAL_RATE + (PEAK_RATE - FINAL_RATE) * left
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            starts = torch.randint(len(self.training) - CONTEXT, (BATCH, 1))
            self.model(self.training[starts + torch.arange(CONTEXT + 1)]).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step += steps

    @torch.no_grad()
    def validation_loss(self) -> float:
        windows = self.validation.unfold(0, CONTEXT + 1, CONTEXT)
        return sum(self.model(batch).item() * len(batch) for batch in windows.split(32)) / len(windows)


if __name__ == "__main__":
    loop = PlainLoop(Path(sys.argv[1]).read_text("utf-8"))
    loop.advance(int(sys.argv[2]) if sys.argv[2:] else STEPS)
    print(loop.validation_loss())
