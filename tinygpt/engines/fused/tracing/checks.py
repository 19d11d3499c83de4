"""The checks that keep a wrong program from training: for Python state that a trace freezes, and against PyTorch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tinygpt.data.windows import Starts, trial_windows
from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.engine import TracedEngine
from tinygpt.engines.interface import Tokens
from tinygpt.models.interface import LanguageModel, Loss
from tinygpt.own_code.attributes import Attributes
from tinygpt.own_code.building import seeded

_GRADIENTS, _OTHERS = 1e-3, 5e-5
"""The differences that are taken for rounding, relative to a result's norm. The usual ones are 100 times smaller."""
_FLOOR = 1e-6
"""Some results, such as the gradient of a key's bias, are nothing but rounding."""
_NUDGE = 4e-6
_MOST_FLOPS, _MOST_LOGITS = 5 * 10**9, 2**25

Results = dict[str, Tensor]
"""By the name that an error would give them."""


def check_state(model: LanguageModel, loss: Loss | None, *, may_keep_values: bool) -> None:
    """Raise Untraceable if a step depends on more than the tokens and the weights.

    It `may_keep_values` of its last call in attributes, to be looked at, unless a user's optimizer might look.
    """
    windows = torch.randint(model.vocabulary, (2, 2, model.context + 1), generator=torch.Generator())

    def call(batch: Tensor, watch: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        with seeded(0), watch():
            model.objective(batch[:, :-1].clone(), batch[:, 1:], loss)

    for is_training in (True, False):
        model.train(is_training)
        call(windows[0])  # It may fill a cache.
        if may_keep_values:  # The next call then keeps the same values again.
            call(windows[1])
        changes = Changes(model.plain)
        call(windows[1], _refusing_other_generators)
        if name := next(iter(changes), None):
            raise Untraceable(f"changes {name} as it runs, which a trace would freeze")


@contextmanager
def _refusing_other_generators() -> Iterator[None]:
    """NumPy's draws show in its state, and a fresh generator of NumPy's takes its seed from `os.urandom`."""
    draws, before, outer = [], _numpy_state(), sys.getprofile()

    def watch(_: object, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in ("random", "getrandbits", "urandom"):
            draws.append(function)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(outer)
    if draws or _numpy_state() != before:
        raise Untraceable("draws from Python's or NumPy's random numbers, which a trace would freeze")


def _numpy_state() -> tuple[int, bytes]:
    state = np.random.get_state(legacy=False)["state"]
    return state["pos"], state["key"].tobytes()


def check_hooks(module: nn.Module, forward_hooks: int) -> None:
    """`forward_hooks` is how many the module had when it was traced."""
    hooks = [it._backward_hooks or it._backward_pre_hooks for it in module.modules()]
    hooks += [it._backward_hooks or it._post_accumulate_grad_hooks for it in module.parameters()]
    if any(hooks) or count_forward_hooks(module) != forward_hooks:
        raise Untraceable("has hooks that the kernel would never call")


def count_forward_hooks(module: nn.Module) -> int:
    return sum(len(it._forward_hooks) + len(it._forward_pre_hooks) for it in module.modules())


class Changes:
    """The names of what has changed, since this was made, of all that a trace takes for constant."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, Attributes(module)
        self._constants = {name: it.clone() for name, it in self._constants_now().items()}

    def _constants_now(self) -> dict[str, Tensor]:
        frozen = {name: it for name, it in self._module.named_parameters() if not it.requires_grad}
        return dict(self._module.named_buffers()) | frozen

    def __iter__(self) -> Iterator[str]:
        yield from self._attributes.changed()
        before, now = self._constants, self._constants_now()
        for name in before | now:
            if (
                name not in before
                or name not in now
                or not torch.equal(before[name].nan_to_num(), now[name].nan_to_num())
            ):
                yield f"self.{name}"


def compare(engine: TracedEngine, *, shakes: bool = True) -> None:
    """Raise Untraceable unless the programs' losses, metrics and gradients are PyTorch's, in both modes.

    Layers that start at zero would hide errors, so it `shakes` the weights meanwhile. Unshaken, they show the
    slopes at kinks such as ReLU's, and how ties are broken.
    """
    model, context = engine.model, engine.model.context
    # A whole batch shows any use of its size in Python. Where that would take seconds, take fewer windows.
    affordable = max(1, min(_MOST_FLOPS // max(1, engine.window_flops), _MOST_LOGITS // (context * model.vocabulary)))
    count = engine.batch_size if engine.sees_whole_batches else min(engine.batch_size, affordable)
    with seeded(0):
        windows = trial_windows(model.vocabulary, context, count, has_unscored=engine.has_unscored)
        with _changed(engine.trained, _shaken if shakes else torch.clone), engine.without_dropout():
            engine.take_module_weights()
            ours = _of_kernel(engine, windows, np.arange(count))
            difference = _difference(ours, lambda: _of_pytorch(engine, torch.tensor(windows)), engine.trained)
    engine.take_module_weights()
    if difference:
        raise Untraceable(f"gives another {difference} in the kernel than in PyTorch")


@torch.no_grad()
def gives_same_logits(model: LanguageModel, windows: Tensor, logits: Tensor) -> bool:
    """Whether a trained module gives the kernel's logits. Their softmax is compared, since they may hold −∞."""
    ours, parameters = {"logits": logits.softmax(-1)}, dict(model.named_parameters())
    return not _difference(ours, lambda: {"logits": model(windows).softmax(-1)}, parameters)


def _shaken(weight: Tensor) -> Tensor:
    """Signs stay, since a model may take the logarithm of a weight."""
    noise = 0.2 * torch.randn_like(weight)
    return torch.where(weight == 0, noise / (weight.shape[-1] if weight.ndim > 1 else 1) ** 0.5, weight * noise.exp())


def _nudged(share: float, weight: Tensor) -> Tensor:
    return weight * (1 + share * torch.randn_like(weight))


@contextmanager
def _changed(parameters: Mapping[str, Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    before = {name: it.data for name, it in parameters.items()}
    for name, it in parameters.items():
        it.data = change(before[name]).contiguous()
    try:
        yield
    finally:
        for name, it in parameters.items():
            it.data = before[name]


def _of_kernel(engine: TracedEngine, tokens: Tokens, starts: Starts) -> Results:
    (loss, *metrics), gradients = engine.gradients(tokens, starts)
    found = _named(loss, dict(zip(engine.metric_names, metrics, strict=True)), gradients)
    found |= _named(engine.token_losses(tokens, starts).ravel(), engine.metrics(tokens, starts), {}, " in evaluation")
    return found


def _of_pytorch(engine: TracedEngine, windows: Tensor) -> Results:
    inputs, targets = windows.unbind(1)
    with _KeepingAll(), torch.enable_grad():  # type: ignore[no-untyped-call]
        loss, lowered, metrics = engine.model.train().objective(inputs.clone(), targets, engine.own_loss)
    gradients = torch.autograd.grad(lowered, list(engine.trained.values()), materialize_grads=True)
    found = _named(loss, metrics, dict(zip(engine.trained, gradients, strict=True)))
    with torch.no_grad():
        logits, _, metrics = engine.model.eval().output(inputs.clone())
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return found | _named(losses, metrics, {}, " in evaluation")


def _named(loss: Any, metrics: Mapping[str, Any], gradients: Mapping[str, Any], mode: str = "") -> Results:
    found = {f"loss{mode}": loss} | {f"gradient of {name}": it for name, it in gradients.items()}
    found = {name: torch.as_tensor(it).detach().to_dense() for name, it in found.items()}
    # A metric that is not finite is left out of the records.
    for name, it in metrics.items():
        found[f"value of {name}{mode}"] = torch.as_tensor(it).float().nan_to_num(0, 0, 0)
    return found


def _difference(ours: Results, of_pytorch: Callable[[], Results], parameters: Mapping[str, Tensor]) -> str | None:
    """The name of a result that differs by more than rounding explains.

    Rounding can also tip a router or a quantizer, or cross a ReLU's kink. So a result may differ about as much as
    PyTorch's own does when the weights are nudged by a few parts in a million, either way.
    """
    theirs = of_pytorch()

    def distance(found: Results, name: str) -> float:
        return float((found[name].float() - theirs[name].float()).norm())

    norms = {name: float(it.float().norm()) for name, it in theirs.items()}
    largest = max((norm for name, norm in norms.items() if name.startswith("gradient")), default=1.0)
    allowed = {name: _OTHERS * norm + _FLOOR for name, norm in norms.items()}
    allowed |= {name: _GRADIENTS * norms[name] + _FLOOR * largest for name in norms if name.startswith("gradient")}
    doubtful = [name for name in theirs if not distance(ours, name) <= allowed[name]]
    for nudge in (_NUDGE, -_NUDGE) if doubtful else ():
        with seeded(0), _changed(parameters, partial(_nudged, nudge)):
            nudged = of_pytorch()
        doubtful = [name for name in doubtful if not distance(ours, name) <= allowed[name] + 2 * distance(nudged, name)]
    return next(iter(doubtful), None)


class _KeepingAll(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Switches off every dropout, that within attention too. PyTorch divides each mask by the share that it keeps."""

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation is torch.ops.aten.bernoulli_.float:
            return arguments[0].fill_(arguments[1] if len(arguments) > 1 else 0.5)
        return operation(*arguments, **(keywords or {}))
