"""Schedule-free AdamW (Defazio et al., 2024), which averages its iterates in place of lowering the rate.

Use it with `optimizer.schedule = "constant"` and a warm-up. Gradients are taken between the newest iterate and the
average. Only the average should be scored, so tinygpt calls `eval()` before it scores or saves, and `train()` after.
"""

import torch


class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate, (_, beta2) = group["lr"], group["betas"]
            for weight in group["params"]:
                if weight.grad is None or rate == 0:
                    continue
                if not (state := self.state[weight]):
                    state.update(newest=weight.clone(), average=weight.clone(), square=torch.zeros_like(weight))
                    state.update(steps=0, total=0.0)
                state["steps"] += 1
                square = state["square"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2 ** state["steps"])
                direction = weight.grad / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
                state["newest"].sub_(direction, alpha=rate)
                state["total"] += rate**2  # So the warm-up's iterates count for less in the average.
                state["average"].lerp_(state["newest"], rate**2 / state["total"])
        self.train()

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            for weight in group["params"]:
                if state := self.state.get(weight):
                    weight.copy_(state["average"].lerp(state["newest"], 1 - group["betas"][0] if mode else 0))

    def eval(self):
        self.train(False)
