"""Adam, AdamW and Muon, and clipping.

These use PyTorch's fused Adam kernel directly. Its optimizer classes would import the compiler, which costs a short
run a second, and its Muon treats one matrix at a time.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from tinygpt.models.interface import LanguageModel
from tinygpt.models.mup import rate_factors
from tinygpt.settings.optimizer import OptimizerSettings, Treatment

Parameters = dict[str, Tensor]

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


@torch.no_grad()
def clip_gradients(parameters: Collection[Tensor], settings: OptimizerSettings) -> Tensor:
    """Ready the gradients for an optimizer's step, and return their norm before clipping."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse and not settings.is_own:  # A user's optimizer may want it sparse.
            parameter.grad = gradient = gradient.to_dense()
        values.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    norm = torch.nn.utils.get_total_norm(values)
    if settings.clip is not None:
        torch.nn.utils.clip_grads_with_norm_(parameters, settings.clip, norm)
    return norm


class Optimizer:
    def __init__(self, model: LanguageModel, settings: OptimizerSettings, product_dtype: torch.dtype) -> None:
        """`product_dtype` is the arithmetic of Muon's matrix products."""
        self._parameters: Parameters = {name: it for name, it in model.plain.named_parameters() if it.requires_grad}
        hidden: dict[Any, int] = model.block_matrices() if settings.kind == "muon" else {}
        mup = rate_factors(model.settings, model.vocabulary, model.context)
        for_muon: dict[tuple[torch.Size, int | None, Treatment], Parameters] = {}
        for_adam: dict[Treatment, Parameters] = {}
        for name, parameter in self._parameters.items():
            treatment = settings.treatment(name, parameter.ndim, parameter in hidden, mup)
            if treatment.uses_muon:
                for_muon.setdefault((parameter.shape, hidden.get(parameter), treatment), {})[name] = parameter
            else:
                for_adam.setdefault(treatment, {})[name] = parameter
        self._groups: list[_Adam | _Muon] = [
            *(_Adam(group, settings, treatment) for treatment, group in for_adam.items()),
            *(_Muon(group, inputs, settings, its, product_dtype) for (_, inputs, its), group in for_muon.items()),
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients and drop them. A parameter without one stays as it is. Nothing waits for the device."""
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


def _real(tensor: Tensor) -> Tensor:
    """As PyTorch's own Adam does, treat a complex number as two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Adam:
    def __init__(self, parameters: Parameters, settings: OptimizerSettings, treatment: Treatment) -> None:
        self._parameters, self._settings, self._treatment = parameters, settings, treatment
        self._first = [torch.zeros_like(_real(p)) for p in parameters.values()]
        self._second = [torch.zeros_like(_real(p)) for p in parameters.values()]
        self._steps = [torch.zeros((), dtype=torch.float32, device=p.device) for p in parameters.values()]

    def step(self, rate: float) -> None:
        moving = {i: (p, p.grad) for i, p in enumerate(self._parameters.values()) if p.grad is not None}
        adam(
            [_real(parameter) for parameter, _ in moving.values()],
            [_real(gradient) for _, gradient in moving.values()],
            [self._first[i] for i in moving],
            [self._second[i] for i in moving],
            [],
            [self._steps[i] for i in moving],
            fused=True,
            decoupled_weight_decay=self._settings.kind != "adam",
            amsgrad=False,
            beta1=self._settings.beta1,
            beta2=self._settings.beta2,
            lr=rate * self._treatment.rate,
            weight_decay=self._treatment.weight_decay,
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
    """Muon for parameters of one shape, which are orthogonalized as one batch. Each may be a stack of matrices."""

    def __init__(
        self,
        parameters: Parameters,
        inputs: int | None,
        settings: OptimizerSettings,
        treatment: Treatment,
        product_dtype: torch.dtype,
    ) -> None:
        self._parameters, self._settings, self._product_dtype = parameters, settings, product_dtype
        self._treatment = treatment
        self._momentum = torch.stack([torch.zeros_like(p) for p in parameters.values()])
        self._matrix, self._scale = muon_matrices(self._momentum.shape[1:], inputs)

    def step(self, rate: float) -> None:
        settings, decay = self._settings, self._treatment.weight_decay
        rate *= self._treatment.rate
        moving = {i: (p, p.grad) for i, p in enumerate(self._parameters.values()) if p.grad is not None}
        if not moving:
            return
        gradients = torch.stack([gradient for _, gradient in moving.values()])
        rows = slice(None) if len(moving) == len(self._momentum) else list(moving)
        self._momentum[rows] = momentum = self._momentum[rows].lerp_(gradients, 1 - settings.muon_momentum)
        matrices = gradients.lerp_(momentum, settings.muon_momentum).to(self._product_dtype).view(-1, *self._matrix)
        updates = _orthogonalize(matrices).reshape(gradients.shape)
        for (parameter, _), update in zip(moving.values(), updates, strict=True):
            if decay:
                parameter.mul_(1 - rate * decay)
            parameter.add_(update, alpha=-rate * self._scale)

    def state(self) -> Parameters:
        return {f"momentum/{name}": matrix for name, matrix in zip(self._parameters, self._momentum, strict=True)}


def muon_matrices(shape: torch.Size, inputs: int | None) -> tuple[tuple[int, int], float]:
    """The shape of the matrices that Muon sees in a parameter, and its step size over its learning rate.

    `inputs` is how many values each output sums over, if the parameter is a hidden matrix.
    """
    matrix = _matrix_shape(shape, inputs := inputs or math.prod(shape[1:]))
    inputs = inputs if inputs in matrix else matrix[1]
    return matrix, math.sqrt(max(1, math.prod(matrix) // inputs / inputs))


def _matrix_shape(shape: torch.Size, inputs: int) -> tuple[int, int]:
    """The rows and columns of each matrix in a parameter, such as [experts, in, out] or [in, heads, head width]."""
    *stacked, rows, columns = [length for length in shape if length > 1] if len(shape) > 2 else shape
    if inputs not in (rows, columns) and shape.numel() % inputs == 0:
        outputs = shape.numel() // inputs
        if stacked and inputs in (stacked[0], shape.numel() // columns):
            return inputs, outputs
        if stacked and inputs == rows * columns:
            return outputs, inputs
    return rows, columns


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
