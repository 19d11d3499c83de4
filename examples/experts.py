"""A GPT whose MLPs are mixtures of experts, with the balancing penalty of the Switch Transformer (Fedus et al., 2021).

Every expert computes every token, and those that the router did not choose get a weight of 0. So no shape depends
on the tokens, but the FLOPs count all the experts.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self, width, experts, chosen):
        super().__init__()
        self.chosen, self.router = chosen, nn.Linear(width, experts, bias=False)
        self.expand = nn.Linear(width, experts * 2 * width, bias=False)  # The experts lie side by side.
        self.contract = nn.Linear(experts * 2 * width, width, bias=False)

    def forward(self, x):
        """The output, an imbalance that is 1 when the load is even, and the busiest expert's share of the load."""
        preference = self.router(x).softmax(-1)
        is_chosen = torch.zeros_like(preference).scatter(-1, preference.topk(self.chosen).indices, 1.0)
        hidden = F.gelu(self.expand(x), approximate="tanh").unflatten(-1, (preference.shape[-1], -1))
        output = self.contract((hidden * (preference * is_chosen).unsqueeze(-1)).flatten(-2))
        load = is_chosen.mean((0, 1)) / self.chosen
        return output, len(load) * (load * preference.mean((0, 1))).sum(), load.amax()


class Block(nn.Module):
    def __init__(self, width, heads, experts, chosen):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mixture = Mixture(width, experts, chosen)

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
        x = x + self.out(attended.flatten(2))
        mixed, imbalance, busiest = self.mixture(self.norm2(x))
        return x + mixed, imbalance, busiest


class Net(nn.Module):
    def __init__(self, vocabulary, context, width=64, layers=2, heads=4, experts=4, chosen=1, balance=0.01):
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, experts, chosen) for _ in range(layers))
        self.norm, self.balance = nn.LayerNorm(width), balance
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        x, imbalances, loads = self.token(tokens) + self.position.weight[: tokens.shape[1]], [], []
        for block in self.blocks:
            x, imbalance, busiest = block(x)
            imbalances.append(imbalance)
            loads.append(busiest)
        return {
            "logits": F.linear(self.norm(x), self.token.weight),
            "penalty": self.balance * sum(imbalances),
            "metrics": {"busiest_expert": sum(loads) / len(loads)},
        }
