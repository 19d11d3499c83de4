"""Adam, AdamW and Muon, with clipping.

These use PyTorch's fused Adam kernel directly. Its optimizer classes would import the compiler, which costs a short
run a second, and its Muon treats one matrix at a time.
"""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from tinygpt.models.interface import LanguageModel
from tinygpt.settings.optimizer import OptimizerSettings

Parameters = dict[str, Tensor]

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Optimizer:
    def __init__(self, model: LanguageModel, settings: OptimizerSettings, product_dtype: torch.dtype) -> None:
        """`product_dtype` is the arithmetic of Muon's matrix products."""
        self._settings = settings
        self._parameters: Parameters = {name: it for name, it in model.plain.named_parameters() if it.requires_grad}
        for_muon = set(model.block_matrices()) if settings.kind == "muon" else set()
        by_shape: dict[torch.Size, Parameters] = {}
        by_decay: dict[float, Parameters] = {}
        for name, parameter in self._parameters.items():
            if parameter in for_muon:
                by_shape.setdefault(parameter.shape, {})[name] = parameter
            else:
                decayed = settings.decayed == "all" or parameter.ndim > 1
                by_decay.setdefault(settings.weight_decay if decayed else 0.0, {})[name] = parameter
        self._groups: list[_Adam | _Muon] = [
            *(_Adam(group, settings, decay) for decay, group in by_decay.items()),
            *(_Muon(group, settings, product_dtype) for group in by_shape.values()),
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients and drop them. Nothing here waits for the device."""
        if self._settings.clip is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._settings.clip)
        for group in self._groups:
            group.step(rate)
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> Parameters:
        """The tensors themselves, not copies."""
        return {name: tensor for group in self._groups for name, tensor in group.state().items()}

    def restore(self, state: Parameters) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])


def _gradients(parameters: Parameters) -> list[Tensor]:
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters.values()]


class _Adam:
    def __init__(self, parameters: Parameters, settings: OptimizerSettings, decay: float) -> None:
        self._parameters, self._settings, self._decay = parameters, settings, decay
        self._first = [torch.zeros_like(p) for p in parameters.values()]
        self._second = [torch.zeros_like(p) for p in parameters.values()]
        self._steps = [torch.zeros((), dtype=torch.float32, device=p.device) for p in parameters.values()]

    def step(self, rate: float) -> None:
        adam(
            list(self._parameters.values()),
            _gradients(self._parameters),
            self._first,
            self._second,
            [],
            self._steps,
            fused=True,
            decoupled_weight_decay=self._settings.kind != "adam",
            amsgrad=False,
            beta1=self._settings.beta1,
            beta2=self._settings.beta2,
            lr=rate,
            weight_decay=self._decay,
            eps=self._settings.epsilon,
            maximize=False,
        )

    def state(self) -> Parameters:
        parts = {"first_moment": self._first, "second_moment": self._second, "steps": self._steps}
        return {
            f"{part}/{name}": tensor
            for part, tensors in parts.items()
            for name, tensor in zip(self._parameters, tensors, strict=True)
        }


class _Muon:
    """Muon for matrices of one shape, which are orthogonalized as one batch."""

    def __init__(self, parameters: Parameters, settings: OptimizerSettings, product_dtype: torch.dtype) -> None:
        self._parameters, self._settings, self._product_dtype = parameters, settings, product_dtype
        self._momentum = torch.stack([torch.zeros_like(p) for p in parameters.values()])

    def step(self, rate: float) -> None:
        settings = self._settings
        rate *= settings.muon_learning_rate / settings.learning_rate
        gradients = torch.stack(_gradients(self._parameters))
        self._momentum.lerp_(gradients, 1 - settings.muon_momentum)
        updates = _orthogonalize(gradients.lerp_(self._momentum, settings.muon_momentum).to(self._product_dtype))
        _, outputs, inputs = updates.shape
        for parameter, update in zip(self._parameters.values(), updates, strict=True):
            if settings.weight_decay:
                parameter.mul_(1 - rate * settings.weight_decay)
            parameter.add_(update, alpha=-rate * math.sqrt(max(1, outputs / inputs)))

    def state(self) -> Parameters:
        return {f"momentum/{name}": matrix for name, matrix in zip(self._parameters, self._momentum, strict=True)}


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring every singular value near 1, by a quintic Newton–Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
