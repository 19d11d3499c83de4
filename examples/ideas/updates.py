"""Three ideas about updates: two as options of an optimizer that is otherwise the built-in `muon`, and a schedule."""

import math

import torch
from torch import nn


def cool_down(step, steps, hold=0.25):
    """After holding the peak, fall as 1 − √t."""
    return 1 - math.sqrt(max(0, (step / steps - hold) / (1 - hold)))


def orthogonalized(matrix):
    """Every singular value brought near 1, by a Newton–Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Muon for the `nn.Linear` matrices in `model.blocks`, at `muon_share` times the rate, and AdamW for the rest.

    The defaults are `speedrun-2`'s. With another recipe, give its values as options, or a comparison with the built-in
    `muon` measures that difference too.

    With `cautious`, a weight decays only where the update also moves it toward zero. With `average`, such as 0.95, a
    running average of the weights is what tinygpt scores and saves, since it calls `eval()` first.
    """

    def __init__(
        self,
        model,
        lr,
        muon_share=0.04 / 0.045,
        momentum=0.87,
        betas=(0.8, 0.99),
        decay=0.02,
        cautious=False,
        average=0.0,
    ):
        hidden = {it.weight for it in model.blocks.modules() if isinstance(it, nn.Linear)}
        groups = [
            {"params": [it], "lr": lr * (muon_share if it in hidden else 1), "muon": it in hidden}
            | {"weight_decay": decay if it.ndim > 1 else 0.0}
            for it in model.parameters()
        ]
        super().__init__(groups, {"momentum": momentum, "betas": betas, "cautious": cautious, "average": average})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            [weight] = group["params"]
            if not (state := self.state[weight]):
                state.update(steps=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                state.update(average=weight.clone())
            state["steps"] += 1
            if group["muon"]:
                ahead = weight.grad.lerp(state["mean"].lerp_(weight.grad, 1 - group["momentum"]), group["momentum"])
                update = orthogonalized(ahead) * math.sqrt(max(1, weight.shape[0] / weight.shape[1]))
            else:
                first, second = group["betas"]
                mean = state["mean"].lerp_(weight.grad, 1 - first) / (1 - first ** state["steps"])
                square = state["square"].lerp_(weight.grad.square(), 1 - second) / (1 - second ** state["steps"])
                update = mean / (square.sqrt() + 1e-8)
            decayed = weight * (update * weight > 0) if group["cautious"] else weight
            weight.sub_(update.add_(decayed, alpha=group["weight_decay"]), alpha=group["lr"])
            state["average"].lerp_(weight, 1 - group["average"])

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.copy_(state["average"])

    def train(self):
        """tinygpt puts back the weights that were being trained."""
