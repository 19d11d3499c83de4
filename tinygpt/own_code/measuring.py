"""Measuring a user's model by running it: its parameters and their roles, its FLOPs, and its activations."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tinygpt.own_code.building import seeded
from tinygpt.own_code.loading import Factory, located_errors
from tinygpt.own_code.model import WrappedModel, example, hookable
from tinygpt.own_code.sizes import Sizes
from tinygpt.own_code.tracing import Trace


def measure(factory: Factory, vocabulary: int, context: int) -> Sizes:
    model, tokens = example(factory, vocabulary, context)
    trace = Trace(model.plain, vocabulary)
    with seeded(0), torch.enable_grad(), located_errors(model.kind), torch.compiler.set_stance("force_eager"):
        flops, activations = _flops(model, tokens, trace), _saved_values(model, tokens)
        other_work = {name: work // len(tokens) for name, work in trace.other_work.items()}
        with trace.following(tokens):  # Training may have skipped layers.
            trace.found_logits(model.eval()(tokens))
        metrics = [name for is_training in (False, True) for name in model.train(is_training).output(tokens).metrics]
    roles, layers, counted, embeddings = trace.roles(), [], set[nn.Parameter](), 0
    outer = {it for name, it in model.plain.named_parameters() if name in roles and roles[name].name != "matrix"}
    for name, module in model.plain.named_modules():
        held = list(module.parameters(recurse=False))
        own = [it for it in held if it not in counted]  # A tied weight counts once.
        counted.update(own)
        is_head = isinstance(module, nn.Linear) and not outer.isdisjoint(held)  # Its bias counts too.
        embeddings += sum(it.numel() for it in own if is_head or it in outer)
        if own or flops[name]:
            largest = max(held, key=Tensor.numel, default=torch.empty(()))
            shape = tuple(largest.shape[::-1] if isinstance(module, nn.Linear) else largest.shape)
            label = name or type(module).__name__
            layers.append((label, shape, sum(map(Tensor.numel, own)), flops[name] // len(tokens)))
    trained = [name for name, it in model.plain.named_parameters() if it.requires_grad and it.numel()]
    return Sizes(
        layers=layers,
        shapes={name: tuple(tensor.shape) for name, tensor in model.plain.state_dict().items()},
        roles={name: roles[name].name if name in roles else "other" for name in trained},
        matrix_inputs={name: role.inputs for name, role in roles.items() if role.name == "matrix"},
        embeddings=embeddings,
        activations=activations // len(tokens),
        uncounted_share=sum(other_work.values()) / max(1, sum(layer[-1] for layer in layers)),
        uncounted_operation=max(other_work, key=other_work.__getitem__, default=""),
        metrics=frozenset(map(str, metrics)),
    )


def _flops(model: WrappedModel, tokens: Tensor, trace: Trace) -> Counter[str]:
    """By module, those that it does itself, and not in a submodule."""
    flops, running = Counter[str](), [""]

    def settle() -> None:
        flops[running[-1]] += trace.flops - flops.total()

    def enter(name: str, *_: Any) -> None:
        settle()
        running.append(name)

    def leave(*_: Any) -> None:
        settle()
        running.pop()

    with ExitStack() as stack:
        for name, module in hookable(model.plain):
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(leave))
        with trace.following(tokens):
            trace.found_logits(model(tokens))
            settle()
    return flops


def _saved_values(model: nn.Module, tokens: Tensor) -> int:
    """The memory that a forward pass keeps for the backward pass, as a number of float32 values."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(tokens)
    weights = {it.untyped_storage().data_ptr() for it in model.parameters()}
    return sum(size for place, size in saved.items() if place not in weights) // 4
