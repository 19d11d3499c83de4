"""The checks of a user's model: it gives logits of the right shape, has gradients, and cannot see the future."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tinygpt.own_code import adapters
from tinygpt.own_code.attributes import Attributes, attributes, owners
from tinygpt.own_code.building import seeded
from tinygpt.own_code.loading import Factory, definition, explain, located_errors, origin
from tinygpt.own_code.model import RETURN_PENALTY, WrappedModel, example, fields_of, watching
from tinygpt.system.errors import InputError

TOLERANCE = 1e-5
"""A smaller change, relative to the largest value, is taken for rounding."""
TRAINED_TOLERANCE = 1e-4
"""Trained weights magnify rounding. A leak below this is worth about a thousandth of a nat at most."""
PASSES = 12
"""The most backward passes before a parameter is said to get no gradient. A model may skip layers at random."""
CUTS = 12
"""The number of places at which a window is cut, to change the tokens from there on."""

_RULED_OUT = 1e3
_WIDEST_STREAM = 8192


def check_untrained(factory: Factory, vocabulary: int, context: int) -> list[str]:
    """Raise InputError for the first mistake, and otherwise return warnings."""
    model, tokens = example(factory, vocabulary, context)
    with located_errors(model.where):
        _check_state(model)
        _check_logits(model, tokens)
        _wake_constant_weights(model)
        warnings = [f"{model.where}: {it}" for it in (*_check_gradients(model, tokens), *_check_width(model, factory))]
        others = (tokens + torch.randint_like(tokens, 1, max(2, vocabulary))) % vocabulary
        _check_causality(model, tokens, others, TOLERANCE)
    return warnings


@torch.no_grad()
def check_trained(model: WrappedModel, windows: Tensor, scored: Tensor, changed: Sequence[str]) -> None:
    """Check a model that was loaded from its checkpoint, on real text. Raises InputError.

    `scored` has the logits that the model gave for these windows as training left it, and `changed` names the
    attributes that training changed.
    """
    with located_errors(model.where):
        if _differ(scored, model(windows).cpu().double(), TRAINED_TOLERANCE):
            lost = " or ".join(changed[:4]) or "values outside its state_dict"
            raise model.mistake(
                f"its checkpoint gives other logits than those that were scored, since it lacks {lost}. "
                "Keep such values with register_buffer."
            )
        others = torch.where(windows.roll(1, 0) == windows, (windows + 1) % model.vocabulary, windows.roll(1, 0))
        _check_causality(model, windows, others, TRAINED_TOLERANCE)


def _check_state(model: WrappedModel) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise model.mistake("the model has no parameters to train. Keep lists of layers in an nn.ModuleList.")
    for name, value in model.plain.state_dict().items():
        if not isinstance(value, Tensor):
            raise model.mistake(f"{name} in the state_dict is not a tensor, so a checkpoint cannot hold it")


def _check_logits(model: WrappedModel, tokens: Tensor) -> None:
    # Two batch sizes, so that no two axes can be taken for each other.
    for is_training, inputs in ((True, tokens), (False, tokens[:1]), (False, tokens[[0, 1, 0]])):
        logits, wanted = model.train(is_training)(inputs), [*inputs.shape, model.vocabulary]
        if list(logits.shape) != wanted:
            is_last_only = list(logits.shape) in ([len(inputs), 1, model.vocabulary], [len(inputs), model.vocabulary])
            if is_last_only and len(adapters.arguments_of(model.plain.forward)) > 1:
                adapter = adapters.for_targets(model.plain)
                raise model.mistake(f"without targets, forward gives only the last position's logits. {adapter}")
            raise model.mistake(
                f"for tokens of shape {list(inputs.shape)}, the logits should have shape "
                f"[batch, tokens, vocabulary] = {wanted}, and have {list(logits.shape)}"
            )
        if not logits.is_floating_point() or not logits.amax(-1).isfinite().all():
            raise model.mistake("the untrained model's logits are not finite floating-point numbers")


@torch.no_grad()
def _check_width(model: WrappedModel, factory: Factory) -> Iterator[str]:
    """Logits that are too wide are cropped. But so would be the last hidden states of a model that lacks its head."""

    def width(it: WrappedModel) -> int:
        return int(fields_of(it.eval().plain(torch.zeros(2, it.context, dtype=torch.int64)))["logits"].shape[-1])

    tables = [it.num_embeddings for it in model.modules() if isinstance(it, nn.Embedding)]
    if model.vocabulary < (found := width(model)) <= _WIDEST_STREAM and found not in tables[:1]:
        with suppress(Exception):  # It may take no other vocabulary.
            if width(example(factory, found + 1, model.context)[0]) == found:
                yield f"it gives {found} logits whatever the vocabulary, which are cropped. Is the head missing?"


def check_loss(loss: Callable[..., Any], name: str, vocabulary: int, context: int) -> None:
    """Raise InputError unless a user's `loss(logits, targets)` gives one finite number that has a gradient."""
    where, generator = definition(loss) or name, torch.Generator()
    shapes = "It is called as loss(logits, targets), with shapes [batch, tokens, vocabulary] and [batch, tokens]."
    # Where the two axes are equally long, PyTorch's losses would take the tokens for the classes and not complain.
    for tokens in (context, context + 1) if context == vocabulary else (context,):
        logits = torch.randn(2, tokens, vocabulary, generator=generator, requires_grad=True)
        try:
            value = loss(logits.clone(), torch.randint(vocabulary, (2, tokens), generator=generator))
        except Exception as error:
            is_about_axes = "Expected target size" in str(error)
            if tokens == context or is_about_axes:
                advice = " Give cross_entropy logits.flatten(0, 1) and targets.flatten()." * is_about_axes
                raise InputError(f"{origin(error) or where}: {explain(error)}. {shapes}{advice}") from None
            return
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.isfinite()):
            raise InputError(f"{where}: the loss should be one finite number in a tensor, such as a mean. {shapes}")
        if not value.requires_grad:
            raise InputError(f"{where}: the loss has no gradient. Look for detach, no_grad, item or argmax.")


def check_loss_skips(loss: Callable[..., Any], name: str, vocabulary: int, targets: Any) -> None:
    """Raise InputError if a user's loss fails on the negative ones among these targets, or takes them for tokens."""
    where, targets = definition(loss) or name, torch.tensor(targets)
    advice = "A target that is not scored is -100. Leave those out, as F.cross_entropy does."
    logits = torch.randn(*targets.shape, vocabulary, generator=torch.Generator())

    def value(targets: Tensor) -> Tensor:
        with seeded(0):
            found: Tensor = loss(logits.clone().requires_grad_(), targets.clone())
        return found

    try:
        found = value(targets)
    except Exception as error:
        raise InputError(f"{origin(error) or where}: {explain(error)}. {advice}") from None
    as_tokens = (targets % vocabulary, targets.clamp(min=0))  # An index below 0 counts from the end.
    if not found.isfinite() or ((targets < 0).any() and any(torch.equal(found, value(it)) for it in as_tokens)):
        raise InputError(f"{where}: the loss counts targets that are not scored. {advice}")


@torch.no_grad()
def _wake_constant_weights(model: WrappedModel) -> None:
    """A layer that starts at zero hides what flows through it until it has been trained."""
    generator = torch.Generator()
    for parameter in model.parameters():
        if parameter.numel() and (parameter == parameter.flatten()[0]).all():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)


def _check_gradients(model: WrappedModel, tokens: Tensor) -> Iterator[str]:
    for seed in range(PASSES):
        with seeded(seed):
            # Other tokens each time, which may go to other experts.
            logits, penalty, _ = model.train().output(torch.randint_like(tokens, model.vocabulary))
        graph = _graph(logits, penalty)
        _check_no_loss_is_left(model, graph, tokens)
        leaves = (getattr(node, "variable", None) for node in graph)
        if {it for it in leaves if isinstance(it, nn.Parameter)} - set(model.parameters()):
            raise model.mistake(
                "the logits depend on weights that are not among the model's parameters, and would never be "
                "trained. Keep lists of layers in an nn.ModuleList, and single tensors in an nn.Parameter."
            )
        if logits.requires_grad:
            loss = F.cross_entropy(logits.flatten(0, 1), logits.argmax(-1).roll(1, 1).flatten())
            torch.autograd.backward(loss if penalty is None else loss + penalty)
        trained = {name: it.grad for name, it in model.plain.named_parameters() if it.requires_grad}
        if all(gradient is not None for gradient in trained.values()):
            break
    if not any(gradient is not None and gradient.to_dense().any() for gradient in trained.values()):
        raise model.mistake("no gradient reaches the parameters. Look for detach, no_grad or argmax.")
    if unused := [name for name, gradient in trained.items() if gradient is None]:
        yield f"no gradient reaches {', '.join(unused[:3])}{' and others' if unused[3:] else ''}"
    if penalty is not None and not penalty.requires_grad and penalty != 0:
        yield "the penalty has no gradient, so it changes nothing. Look for detach, no_grad or item"
    if (logits >= 0).all() and torch.allclose(logits.sum(-1), torch.ones(())):
        yield "forward seems to return probabilities. The loss takes the softmax itself, so return logits"
    with torch.no_grad():
        if _differ(model.read(model.eval().plain(tokens)).logits, model.read(model.plain(tokens)).logits, TOLERANCE):
            yield (
                "two calls in evaluation mode give different logits, which worsens its scores. "
                "Does F.dropout lack training=self.training?"
            )


def _graph(*outputs: object) -> set[object]:
    """The nodes that a backward pass from these outputs would reach."""
    waiting, seen = [it.grad_fn for it in outputs if isinstance(it, Tensor)], set[object]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _check_no_loss_is_left(model: WrappedModel, graph: set[object], tokens: Tensor) -> None:
    """Many training loops collect extra losses from attributes. This one does not, so they would do nothing."""
    for name, value in attributes(owners(model.plain)):
        for it in tree_leaves(value):
            is_unused = isinstance(it, Tensor) and it.grad_fn is not None and it.grad_fn not in graph
            if is_unused and (it.numel() in (1, len(tokens), tokens.numel()) or re.search("loss|penalt|aux", name)):
                raise model.mistake(
                    f"{name.rpartition(':')[2]} looks like a loss, and nothing trains on it. "
                    f"{RETURN_PENALTY}. If it is only to be looked at, detach it."
                )


@torch.no_grad()
def _check_causality(model: WrappedModel, tokens: Tensor, others: Tensor, tolerance: float) -> None:
    """`others` differs from `tokens` at every position."""
    differ = partial(_differ, tolerance=tolerance)
    model.eval()
    if differ(model(tokens), model(tokens)):
        raise model.mistake("the model remembers earlier calls, which may hold the very text that it predicts")
    for is_training in (False, True):
        model.train(is_training)
        logits = _repeatable(model)
        if differ(before := logits(tokens), logits(tokens)):  # It counts its own updates, so no two calls compare.
            continue
        for cut in _cuts(model.context):
            changed = torch.cat([tokens[:, :cut], others[:, cut:]], dim=1)
            if differ(before[:, :cut], logits(changed)[:, :cut]):
                one, other = (_outputs(model, logits, it) for it in (tokens, changed))
                leaking = [name for name in one if name in other and differ(one[name][:, :cut], other[name][:, :cut])]
                raise InputError(_explain_leak(model, [*leaking, ""][0], cut))
    model.eval()
    for kept in (0, -1):
        mixed = others.clone()
        mixed[kept] = tokens[kept]
        if differ(model(tokens)[kept], model(mixed)[kept]):
            raise model.mistake("a window's logits depend on the others in its batch. Is batch_first=True missing?")


def _cuts(context: int) -> list[int]:
    """Both ends, the middle, and places at random: attention within blocks leaks nothing across their borders."""
    chosen = [context // 2, 1, 2, context - 1, *torch.randperm(context, generator=torch.Generator()).tolist()]
    return [cut for cut in dict.fromkeys(chosen) if 0 < cut < context][:CUTS]


class _WithoutDropout(TorchFunctionMode):
    """Its masks would shift wherever a shape depends on the tokens."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_dropout = re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd)?_?", getattr(function, "__name__", ""))
        return arguments[0] if is_dropout and arguments else function(*arguments, **(keywords or {}))


def _repeatable(model: WrappedModel) -> Callable[[Tensor], Tensor]:
    """A function that gives the model's logits in its present mode, without dropout, and leaves the model as it was."""
    attributes, weights = Attributes(model.plain), copy.deepcopy(model.plain.state_dict())
    snapshot = attributes.snapshot()

    def logits(tokens: Tensor) -> Tensor:
        with seeded(0), torch.compiler.set_stance("force_eager"), _WithoutDropout():
            found: Tensor = model(tokens)
        if model.training:
            model.plain.load_state_dict(weights)
            attributes.restore(copy.deepcopy(snapshot))
        return found

    return logits


def _outputs(model: WrappedModel, logits: Callable[[Tensor], Tensor], tokens: Tensor) -> dict[str, Tensor]:
    """Each submodule's first output [B, T, …] by name, and then the logits under ""."""
    found: dict[str, Tensor] = {}

    def note(name: str, output: Tensor) -> None:
        if output.shape[:2] == tokens.shape:
            found.setdefault(name, output.clone())

    with watching(model.plain, note):
        found[""] = logits(tokens)
    return found


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """A model may rule tokens out with −∞ or with a huge number, which must not set the scale."""
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    scale = first.abs().where(first.abs() < _RULED_OUT, 0).amax()
    return bool(((first - second).abs() > tolerance * first.abs().clamp(min=scale)).any())


def _explain_leak(model: WrappedModel, first: str, cut: int) -> str:
    """Blame the user's innermost module around the `first` output that leaks."""
    name = first
    while name and not definition(model.plain.get_submodule(name).forward):
        name = name.rpartition(".")[0]
    where = definition(model.plain.get_submodule(name).forward) or model.where
    seen = f", first in the output of {first}" if first else ""
    advice = "Is a causal mask missing, or does a filter reach ahead?"
    if model.training and any(isinstance(it, _BatchNorm) for it in model.modules()):
        advice = "Do not normalise over time, as BatchNorm does."
    elif model.training:
        advice = "Treat each token by itself: routing by an expert's capacity, for one, ranks it among later tokens."
    return (
        f"{where}: the model can see the future{' while it trains' if model.training else ''}: changing the tokens "
        f"from position {cut} on changes the logits before it{seen}. {advice}"
    )
