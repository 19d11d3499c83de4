"""The Lion optimizer (Chen et al., 2023): every weight moves by the rate, in the direction of a smoothed gradient."""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate, (beta1, beta2) = group["lr"], group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - rate * group["weight_decay"])
                weight.sub_(momentum.lerp(weight.grad, 1 - beta1).sign(), alpha=rate)
                momentum.lerp_(weight.grad, 1 - beta2)
