"""A gated convolution in place of attention: BaseConv, from Arora et al., "Zoology" (arXiv 2312.04927).

As there, the first layer's filter is short, and the second's is as long as the sequence. The head is the embedding.
"""

import torch
import torch.nn.functional as F
from torch import nn


class GatedConvolution(nn.Module):
    def __init__(self, width, taps):
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.filter = nn.Parameter(torch.randn(width * taps) / taps)  # one vector, so that Muon leaves it to AdamW

    def forward(self, x):  # [batch, tokens, width]
        length, filters = x.shape[1], self.filter.view(x.shape[2], -1)
        distances = torch.arange(length, device=x.device)[:, None] - torch.arange(length, device=x.device)
        if filters.shape[1] < length:
            mixed = sum(tap * F.pad(x, (0, 0, back, 0))[:, :length] for back, tap in enumerate(filters.T))
        else:
            mixed = torch.einsum("wts,bsw->btw", filters[:, distances.clamp(min=0)] * (distances >= 0), x)
        return self.gate(x) * mixed


class Net(nn.Module):
    def __init__(self, vocabulary, context, width=32):
        super().__init__()
        self.token = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.token.weight, std=0.02)
        self.mixers = nn.ModuleList(GatedConvolution(width, taps) for taps in (3, context))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, tokens):
        x = self.token(tokens)
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            x = x + mixer(norm(x))
        return F.linear(self.norms[-1](x), self.token.weight)
