"""The model of the checkpoints beside it, which the releases in their names wrote here with:

SCALE=3 tinygpt train --corpus builtin:prose --recipe speedrun-2 --steps 20 --engine torch --context 8 \
    --set model.kind=scaled.py:Net --output RELEASE.safetensors
"""

import os
from pathlib import Path

from torch import nn


class Net(nn.Module):
    def __init__(self, vocabulary, context):
        super().__init__()
        self.token, self.head = nn.Embedding(vocabulary, 2), nn.Linear(2, vocabulary)
        self.scale = float(os.environ.get("SCALE", "1")) * float(Path("scale.txt").read_text())

    def forward(self, tokens):
        return self.head(self.token(tokens) * self.scale)
