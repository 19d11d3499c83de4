"""Our optimizers against PyTorch's own."""

import copy

import pytest
import torch

from tinygpt.engines.pytorch.optimizers import Optimizer, clip_gradients
from tinygpt.models.build import build_model
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.optimizer import OptimizerSettings

ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def adam(model):
    return [torch.optim.Adam(model.parameters(), **ADAM)]


def adamw_on_matrices(model):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    return [torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **ADAM)]


def muon(model):
    rest = [p for p in model.parameters() if p not in set(model.block_matrices())]
    return [torch.optim.AdamW(rest, **ADAM), torch.optim.Muon(model.block_matrices(), lr=0.02, weight_decay=0.1)]


@pytest.mark.parametrize(
    ("changes", "reference", "tolerance"),
    [
        ({"kind": "adam"}, adam, 1e-12),
        ({"kind": "adamw", "decayed": "matrices", "clip": 40.0}, adamw_on_matrices, 1e-12),
        ({"kind": "muon"}, muon, 0.05),  # both orthogonalize in bfloat16, with sums in different orders
    ],
)
def test_updates_match(changes, reference, tolerance):
    generator = torch.Generator().manual_seed(0)
    start = build_model(ModelSettings(width=16, heads=2), 11, 8, torch.float64, generator)
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    settings = OptimizerSettings(learning_rate=0.01, beta1=0.8, beta2=0.95, epsilon=1e-6, weight_decay=0.1, **changes)
    optimizer, references = Optimizer(ours, settings, torch.bfloat16), reference(theirs)
    for scale in (1, 0.1, 3, 0.3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = scale * torch.randn(a.shape, dtype=a.dtype, generator=generator)
            b.grad = a.grad.clone()
        clip_gradients(list(ours.parameters()), settings)
        optimizer.step(0.01)
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), settings.clip)
        for each in references:
            each.step()
    for a, b, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() <= tolerance * (b - first).norm()
