"""Models that are written for other training loops, and the few lines that adapt each to this one, for an error."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_SIZES = {
    "vocabulary": ("vocabulary", "vocab_size", "vocab", "n_vocab", "num_tokens", "ntoken"),
    "context": ("context", "block_size", "max_seq_len", "sequence_len", "seq_len", "max_position_embeddings", "n_ctx"),
}
"""What others call the two sizes that a model is given."""


def arguments_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """By name. Those of compiled code may be unknown."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def required(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that have no default."""
    named = (it for it in arguments_of(function).values() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD))
    return [it.name for it in named if it.default is it.empty]


def for_constructor(make: Callable[..., Any], name: str) -> str | None:
    """An adapter for a constructor that takes a config object, or the sizes under other names. Else None."""
    arguments = arguments_of(make)
    takes_any = any(it.kind is it.VAR_KEYWORD for it in arguments.values())
    if not arguments or "vocabulary" in arguments or (takes_any and not required(make)):
        return None
    first = next(iter(arguments.values()))
    if first.name in ("config", "cfg", "params", "args", "hparams"):
        beside = vars(sys.modules[make.__module__]).values() if make.__module__ in sys.modules else ()
        classes = [it for it in (first.annotation, *beside) if inspect.isclass(it)]
        config = next((it for it in classes if it.__name__.endswith(("Config", "Args"))), None)
        call = f"{config.__name__}({_sizes(arguments_of(config))})" if config else f"Config({_sizes(())})"
    elif takes_any and not set(required(make)) & {*_SIZES["vocabulary"], *_SIZES["context"]}:
        return None
    else:
        call = _sizes(arguments)
    if not inspect.isclass(make):
        return _shown("def adapted(vocabulary, context, **options):", f"    return {name}({call})")
    header = f"class Adapted({name}):", "    def __init__(self, vocabulary, context, **options):"
    # Some leave it to their training script to draw the weights.
    draws = hasattr(make, "init_weights") and len(required(make.init_weights)) == 1
    return _shown(*header, f"        super().__init__({call})", *["        self.init_weights()"] * draws)


def _sizes(names: Iterable[str]) -> str:
    """The arguments of a call that passes on the sizes and the options, to what has arguments of these names."""
    found = {ours: next((it for it in theirs if it in names), None) for ours, theirs in _SIZES.items()}
    found["vocabulary"] = found["vocabulary"] or "vocab_size"
    return ", ".join([*(f"{theirs}={ours}" for ours, theirs in found.items() if theirs), "**options"])


def for_targets(model: object) -> str:
    """An adapter for a `forward` that needs targets, or gives only the last position's logits without them."""
    losses = [name for name, value in vars(model).items() if "loss" in name and value is None]
    return _shown(
        f"class WithoutTargets({type(model).__name__}):",
        "    def forward(self, tokens):",
        "        output = super().forward(tokens, tokens)  # Any targets will do: only the logits are used.",
        *(f"        self.{name} = None" for name in losses),
        "        return output[0] if isinstance(output, tuple) else output",
    )


def _shown(*lines: str) -> str:
    return "Add these lines, and name what they define in model.kind:\n\n" + "\n".join(f"    {it}" for it in lines)
