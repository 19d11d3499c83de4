"""A user's model: any `nn.Module` from token ids to logits."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tinygpt.own_code import adapters
from tinygpt.own_code.building import built, loaded, seeded
from tinygpt.own_code.loading import Factory, definition, located_errors
from tinygpt.system.errors import InputError

Probe = Callable[[str, Tensor], None]

EXAMPLE_WINDOWS = 2
"""Some layers refuse to train on one."""
_EXAMPLE_SEED = 7785418659933774336
"""It must not change: the FLOPs of a model that routes its tokens depend on it, and with them a run's length may."""
RETURN_PENALTY = 'To add a loss of your own, return {"logits": logits, "penalty": weight * loss}'


class Output(NamedTuple):
    """What a model gives for a batch."""

    logits: Tensor
    """[B, T, vocabulary]."""
    penalty: Tensor | None
    """One number, which is added to what training lowers, and never to a score."""
    metrics: dict[str, Tensor]
    """Single numbers without gradients, which are only recorded."""


class WrappedModel(nn.Module):
    """Builds a user's module, which is `plain`, and calls it in a way that repeats itself."""

    def __init__(self, factory: Factory, vocabulary: int, context: int, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.vocabulary, self.context, self._dtype = vocabulary, context, dtype
        make = loaded(factory.kind, factory.code)
        if adapter := adapters.for_constructor(make, name := factory.kind.rpartition(":")[2]):
            call = f"{name}(vocabulary=…, context=…, **options)"
            raise InputError(f"{definition(make) or factory.kind}: it should be callable as {call}. {adapter}")
        with built(factory, seed, vocabulary=vocabulary, context=context) as (made, where):
            if not isinstance(made, nn.Module):
                raise InputError(f"{where}: it should make a torch.nn.Module, and makes a {type(made).__name__}")
        if any(map(is_lazy, made.parameters())):
            raise InputError(f"{where}: lazy layers, such as LazyLinear, cannot be used. Give each layer its sizes.")
        self.plain, self.kind = made, factory.kind
        self.where = definition(made.forward) or factory.kind
        if extra := adapters.required(made.forward)[1:]:
            adapter = adapters.for_targets(made)
            raise self.mistake(f"forward is given only the tokens, and also needs {', '.join(extra)}. {adapter}")
        # Unlike `to`, these leave complex tensors complex.
        (self.double if dtype == torch.float64 else self.float)()
        self.train()

    def mistake(self, what: str) -> InputError:
        return InputError(f"{self.where}: {what}")

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(tokens).logits

    def output(self, tokens: Tensor, probe: Probe | None = None) -> Output:
        """`probe` is shown each submodule's output, by name."""
        if self.training and self._dtype != torch.float64:
            return self.read(self.plain(tokens))
        # Evaluating must repeat itself, and leave training's random streams alone, even if the model draws then too.
        drawing = nullcontext() if self.training else seeded(0, tokens.device)
        watched = watching(self.plain, partial(_show, probe)) if probe else nullcontext()
        with drawing, _default_dtype(self._dtype), watched:
            output = self.read(self.plain(tokens))
        if probe:
            _show(probe, "logits", output.logits)
        return output

    def read(self, returned: Any) -> Output:
        """What `forward` returned, with padded logits cropped. It looks at no tensor's values, so it can be traced."""
        fields = fields_of(returned)
        logits, penalty, metrics = (fields.pop(name, None) for name in ("logits", "penalty", "metrics"))
        if not isinstance(logits, Tensor):
            raise self.mistake(
                "forward should return the logits, alone, beside None, or as `logits` in a mapping or an object, and "
                f"returns a {type(returned).__name__}. {RETURN_PENALTY}"
            )
        for name, value in fields.items():
            if value is not None and (_is_loss(value) or re.search("loss|penal|aux|metric", name)):
                raise self.mistake(
                    f"forward returns {name}, which would be neither trained on nor recorded. Give it a weight and "
                    f'return {{"logits": logits, "penalty": weight * {name}}}, or put it under "metrics"'
                )
        if not isinstance(metrics, Mapping | None):
            raise self.mistake('"metrics" should be a dict from names to single numbers')
        if logits.ndim == 3 and logits.shape[2] > self.vocabulary:
            logits = logits[..., : self.vocabulary].contiguous()
        return Output(
            logits,
            None if penalty is None else self._number(penalty, "the penalty"),
            # Copied, since a metric may be a weight or a counter that changes later.
            {name: self._number(it, f"the metric {name!r}").detach().clone() for name, it in (metrics or {}).items()},
        )

    def _number(self, value: Any, what: str) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            return value.reshape(())
        if isinstance(value, Real):
            return torch.tensor(float(value), dtype=torch.float64)
        raise self.mistake(f"{what} should be a single number. Take its mean or its sum.")

    def next_logits(self, text: Tensor) -> Tensor:
        """Those that follow texts [B, T] of any length up to the context."""
        length = text.shape[1]
        with located_errors(self.kind):
            try:
                logits: Tensor = self(text)[:, length - 1]
            except (RuntimeError, AssertionError, ValueError):
                # It takes only whole windows, as in training. It cannot see what is added after the text.
                logits = self(nn.functional.pad(text, (0, self.context - length)))[:, length - 1]
        return logits.clamp(min=torch.finfo(logits.dtype).min)  # It may rule a token out with −∞.


def example(factory: Factory, vocabulary: int, context: int) -> tuple[WrappedModel, Tensor]:
    """A model to check or to measure, and random tokens for it."""
    model = WrappedModel(factory, vocabulary, context, torch.float32, _EXAMPLE_SEED)
    return model, torch.randint(vocabulary, (EXAMPLE_WINDOWS, context), generator=torch.Generator())


def fields_of(returned: Any) -> dict[str, Any]:
    """What `forward` returned, by name. A tuple is understood only if it has nothing but None after the logits."""
    if isinstance(returned, Tensor):
        return {"logits": returned}
    if isinstance(returned, Mapping):
        return {str(name): value for name, value in returned.items()}
    if hasattr(returned, "logits"):
        declared = (name for kind in ("_fields", "__slots__", "__dict__") for name in getattr(returned, kind, ()))
        return {name: getattr(returned, name, None) for name in ("logits", "penalty", "metrics", *declared)}
    if isinstance(returned, tuple | list) and returned and all(it is None for it in returned[1:]):
        return {"logits": returned[0]}
    return {}


def _is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.requires_grad


def hookable(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module and all within it, by name. Scripted ones take no hooks."""
    return ((name, it) for name, it in module.named_modules() if not isinstance(it, torch.jit.ScriptModule))


@contextmanager
def watching(module: nn.Module, watch: Probe) -> Iterator[None]:
    """Show `watch` the name and the output of each submodule as it finishes. Of several, the first."""

    def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        while isinstance(output, tuple | list | dict) and output:
            output = next(iter(output.values() if isinstance(output, dict) else output))
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            watch(name, output)

    with ExitStack() as hooks:
        for name, submodule in hookable(module):
            if name:
                hooks.enter_context(submodule.register_forward_hook(partial(hook, name)))
        yield


def _show(probe: Probe, name: str, values: Tensor) -> None:
    """−∞ is how masks are written, so it is no part of a range."""
    if (shown := values[values != -math.inf] if values.amin() == -math.inf else values).numel():
        probe(name, shown)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """So that the tensors which a model makes as it runs, such as a first hidden state, suit its weights."""
    outer = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(outer)
