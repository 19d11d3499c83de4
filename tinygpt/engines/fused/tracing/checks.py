"""The checks that keep a wrong program from training: for Python state that a trace freezes, and against PyTorch."""

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.engine import TracedEngine
from tinygpt.models.interface import LanguageModel, Loss
from tinygpt.own_code.attributes import Attributes
from tinygpt.own_code.building import seeded

TOLERANCE = 1e-3
"""Of a gradient, relative to its norm. Rounding gives about a thousandth of this."""
_NOISE = 1e-6
"""Of a gradient, relative to the norm of them all. Some, such as that of a key's bias, are nothing but rounding."""
_MOST_FLOPS, _MOST_LOGITS = 5 * 10**9, 2**25
_ATTEMPTS = 3
"""Rounding may tip a ReLU or a router one way here and the other there. A wrong program fails every attempt."""


def check_state(model: LanguageModel, loss: Loss | None, *, may_keep_values: bool) -> None:
    """Raise Untraceable if a step depends on more than the tokens and the weights.

    It `may_keep_values` of its last call in attributes, to be looked at, unless a user's optimizer might look.
    """
    windows = torch.randint(model.vocabulary, (2, 2, model.context + 1), generator=torch.Generator())

    def call(batch: Tensor) -> None:
        with seeded(0):
            before = random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]
            model.objective(batch[:, :-1].clone(), batch[:, 1:], loss)
            if before != (random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]):
                raise Untraceable("draws from Python's or NumPy's random numbers, which a trace would freeze")

    for is_training in (True, False):
        model.train(is_training)
        call(windows[0])
        if may_keep_values:
            call(windows[1])
        changes = Changes(model.plain)
        call(windows[1])
        if name := next(iter(changes), None):
            raise Untraceable(f"changes {name} as it runs, which a trace would freeze")


def check_hooks(module: nn.Module, forward_hooks: int) -> None:
    """`forward_hooks` is how many the module had when it was traced."""
    hooks = [it._backward_hooks or it._backward_pre_hooks for it in module.modules()]
    hooks += [it._backward_hooks or it._post_accumulate_grad_hooks for it in module.parameters()]
    if any(hooks) or count_forward_hooks(module) != forward_hooks:
        raise Untraceable("has hooks that the kernel would never call")


def count_forward_hooks(module: nn.Module) -> int:
    return sum(len(it._forward_hooks) + len(it._forward_pre_hooks) for it in module.modules())


class Changes:
    """The names of a module's attributes and buffers that have changed since this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, Attributes(module)
        self._buffers = {name: it.clone() for name, it in module.named_buffers()}

    def __iter__(self) -> Iterator[str]:
        yield from self._attributes.changed()
        for name, it in self._module.named_buffers():
            if name not in self._buffers or not torch.equal(it.nan_to_num(), self._buffers[name].nan_to_num()):
                yield f"self.{name}"


def compare(engine: TracedEngine) -> None:
    """Raise Untraceable unless the programs agree with PyTorch. Layers that start at zero would hide errors, so the
    weights are changed at random meanwhile."""
    initial = {name: it.detach().clone() for name, it in engine.trained.items()}

    def set_weights(weights: dict[str, Tensor]) -> None:
        for name, it in weights.items():
            engine.trained[name].data.copy_(it)
        engine.take_module_weights()

    try:
        for attempt in range(_ATTEMPTS):
            with seeded(attempt), engine.without_dropout():
                set_weights({name: _shaken(it, 0.3 / (1 + 3 * attempt)) for name, it in initial.items()})
                if not (difference := next(_differences(engine), None)):
                    return
    finally:
        set_weights(initial)
    raise Untraceable(f"gives another {difference} in the kernel than in PyTorch")


def _shaken(weight: Tensor, spread: float) -> Tensor:
    """Signs stay, since a model may take the logarithm of a weight."""
    noise = torch.randn_like(weight) * spread
    return torch.where(
        weight == 0, noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else noise, weight * noise.exp()
    )


def _differences(engine: TracedEngine) -> Iterator[str]:
    model, context = engine.model, engine.model.context
    # A whole batch shows any use of its size in Python. Where that would take seconds, take fewer windows than that.
    affordable = max(1, min(_MOST_FLOPS // max(1, engine.window_flops), _MOST_LOGITS // (context * model.vocabulary)))
    count = engine.batch_size if engine.sees_whole_batches else min(engine.batch_size, affordable)
    windows = torch.randint(model.vocabulary, (count, context + 1))
    tokens, starts = windows.flatten().numpy(), np.arange(count) * (context + 1)

    with _KeepingAll(), torch.enable_grad():  # type: ignore[no-untyped-call]
        expected = model.train().objective(windows[:, :-1].clone(), windows[:, 1:], engine.own_loss)
    gradients = torch.autograd.grad(expected.lowered, list(engine.trained.values()), allow_unused=True)
    (loss, *metrics), found = engine.gradients(tokens, starts)
    if not _is_close(loss, expected.cross_entropy, 1e-6):
        yield "loss"
    wanted = {name: it.to_dense() for name, it in zip(engine.trained, gradients, strict=True) if it is not None}
    noise = _NOISE * float(torch.stack([it.norm() for it in wanted.values()]).norm())
    for name, gradient in found.items():
        if not _is_close(gradient, wanted.get(name, torch.zeros(())), noise, TOLERANCE):
            yield f"gradient of {name}"
    yield from _other_metrics(dict(zip(expected.metrics, metrics, strict=True)), expected.metrics)
    del expected, gradients, wanted, found

    with torch.no_grad():
        logits, _, its_metrics = model.eval().output(windows[:, :-1].clone())
        losses = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
    if not _is_close(engine.token_losses(tokens, starts).ravel(), losses, 1e-6):
        yield "loss in evaluation"
    yield from _other_metrics(engine.metrics(tokens, starts), its_metrics)


def _other_metrics(ours: dict[str, float], theirs: dict[str, Tensor]) -> Iterator[str]:
    for name, value in theirs.items():
        if (value.isfinite() or math.isfinite(ours[name])) and not _is_close(ours[name], value, 1e-6, TOLERANCE):
            yield f"value of {name}"


def _is_close(ours: Any, theirs: Tensor, absolute: float, relative: float = 2e-5) -> bool:
    theirs = theirs.detach().float()
    return bool((torch.as_tensor(ours).float() - theirs).norm() <= relative * theirs.norm() + absolute)


class _KeepingAll(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Switches off every dropout, that within attention too. PyTorch divides each mask by the share that it keeps."""

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation is torch.ops.aten.bernoulli_.float:
            return arguments[0].fill_(arguments[1] if len(arguments) > 1 else 0.5)
        return operation(*arguments, **(keywords or {}))
