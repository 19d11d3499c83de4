"""The `leanexe` trainer in plain eager PyTorch, as the baseline. It uses nothing of tinygpt.

    python -m benchmarks.eager CORPUS OUTPUT

does the whole default job: the losses before and after, 4,000 steps, the range audit, and writing the weights.
"""

import argparse
import json
import math
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]

BATCH_SIZE = 128
LEARNING_RATE = 1e-3
SEED = 17
TOKENS_AT_ONCE = 4096  # in evaluation and the audit, so that the logits stay in cache


def initial_weights(context: int, generator: torch.Generator) -> Weights:
    matrices = {"token": (256, 4), "position": (context, 4)}
    matrices |= dict.fromkeys(("query", "key", "value", "attention"), (4, 4))
    matrices |= {"expand": (4, 8), "contract": (8, 4), "head": (4, 256)}
    weights = {}
    for name, shape in matrices.items():
        bound = 0.02 if name in ("token", "position") else math.sqrt(6 / sum(shape))
        weights[name] = torch.empty(shape, dtype=torch.float64).uniform_(-bound, bound, generator=generator)
    for name in ("attention", "expand", "contract", "head"):
        weights[f"{name}_bias"] = torch.zeros(matrices[name][1], dtype=torch.float64)
    for name in ("norm1", "norm2", "norm_final"):
        weights[f"{name}_scale"] = torch.ones(4, dtype=torch.float64)
        weights[f"{name}_bias"] = torch.zeros(4, dtype=torch.float64)
    return {name: tensor.requires_grad_() for name, tensor in weights.items()}


def forward(w: Weights, inputs: Tensor, *, fused: bool = False, seen: dict[str, Tensor] | None = None) -> Tensor:
    """The logits. `fused` uses PyTorch's fused attention, and `seen` collects the activations."""
    batch, context = inputs.shape

    def keep(name: str, x: Tensor) -> Tensor:
        if seen is not None:
            seen[name] = x
        return x

    def norm(name: str, x: Tensor) -> Tensor:
        if seen is not None:
            keep(f"{name}_variance", x.var(-1, correction=0))
        return keep(name, functional.layer_norm(x, (4,), w[f"{name}_scale"], w[f"{name}_bias"]))

    def linear(name: str, x: Tensor) -> Tensor:
        return functional.linear(x, w[name].T, w[f"{name}_bias"])

    x = keep("embedding", functional.embedding(inputs, w["token"]) + w["position"])
    norm1 = norm("norm1", x)
    q, k, v = (keep(n, norm1 @ w[n]).view(batch, context, 2, 2).transpose(1, 2) for n in ("query", "key", "value"))
    if fused:
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        scores = keep("scores", q / math.sqrt(2) @ k.transpose(2, 3))
        attended = (scores + torch.full((context, context), -math.inf, dtype=torch.float64).triu(1)).softmax(-1) @ v
    attended = keep("attended", attended.transpose(1, 2).reshape(batch, context, 4))
    x = keep("residual1", x + linear("attention", attended))
    hidden = keep("gelu_input", linear("expand", norm("norm2", x)))
    hidden = keep("gelu_output", functional.gelu(hidden, approximate="tanh"))
    x = keep("residual2", x + linear("contract", hidden))
    return keep("logits", linear("head", norm("norm_final", x)))


def window_loss(w: Weights, windows: Tensor, fused: bool = False) -> Tensor:
    return functional.cross_entropy(forward(w, windows[:, :-1], fused=fused).flatten(0, 1), windows[:, 1:].flatten())


def trainer(
    tokens: Tensor, context: int, *, fused: bool = False, compiled: bool = False
) -> tuple[Weights, Callable[[], Tensor]]:
    """Fresh weights, and a function that takes a step and returns its loss. `fused` covers attention and Adam."""
    generator = torch.Generator().manual_seed(SEED)
    weights = initial_weights(context, generator)
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=fused or compiled or None)
    loss_of = torch.compile(window_loss, dynamic=False, fullgraph=True) if compiled else window_loss
    windows = tokens.unfold(0, context + 1, 1)

    def step() -> Tensor:
        loss = loss_of(weights, windows[torch.randint(len(windows), (BATCH_SIZE,), generator=generator)], fused)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return weights, step


def spaced_windows(tokens: Tensor, context: int, limit: int) -> Tensor:
    windows = tokens.unfold(0, context + 1, 1)
    return windows[torch.linspace(0, len(windows) - 1, min(limit, len(windows)), dtype=torch.float64).long()]


@torch.no_grad()
def mean_loss(w: Weights, windows: Tensor) -> float:
    parts = windows.split(max(1, TOKENS_AT_ONCE // windows.shape[1]))
    return sum(window_loss(w, part).item() * len(part) for part in parts) / len(windows)


@torch.no_grad()
def ranges(w: Weights, inputs: Tensor) -> dict[str, tuple[float, float]]:
    found: dict[str, tuple[float, float]] = {}
    for part in inputs.split(max(1, TOKENS_AT_ONCE // inputs.shape[1])):
        seen: dict[str, Tensor] = {}
        forward(w, part, seen=seen)
        for name, activation in seen.items():
            (low, high), (least, most) = found.get(name, (math.inf, -math.inf)), activation.aminmax()
            found[name] = min(low, least.item()), max(high, most.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the leanexe model in plain eager PyTorch, on one thread.")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--context", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4000)
    arguments = parser.parse_args()
    context = arguments.context
    torch.set_num_threads(1)

    tokens = torch.frombuffer(bytearray(arguments.corpus.read_bytes()), dtype=torch.uint8).long()
    splits = {"training": tokens[: len(tokens) * 9 // 10], "validation": tokens[len(tokens) * 9 // 10 :]}
    weights, step = trainer(splits["training"], context)

    def losses() -> dict[str, float]:
        return {name: mean_loss(weights, spaced_windows(split, context, 8192)) for name, split in splits.items()}

    before = losses()
    print(json.dumps({"step": 0, "loss": before}), flush=True)
    for number in range(1, arguments.steps + 1):
        loss = step()
        if number % 500 == 0 or number == arguments.steps:
            print(json.dumps({"step": number, "batch_loss": loss.item()}), flush=True)
    after = losses()

    inputs = [
        spaced_windows(splits["training"], context, 16384)[:, :-1],
        torch.arange(256)[:, None].expand(256, context),
        torch.randint(256, (16384, context), generator=torch.Generator().manual_seed(1729)),
    ]
    bits = {name: [struct.pack(">d", x).hex().upper() for x in w.flatten().tolist()] for name, w in weights.items()}
    result = {"loss_before": before, "loss_after": after, "ranges": ranges(weights, torch.cat(inputs)), "weights": bits}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps({"loss_after": after, "output": str(arguments.output)}))


if __name__ == "__main__":
    main()
