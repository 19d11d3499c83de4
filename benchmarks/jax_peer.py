"""The `leanexe` training step in JAX, as a peer for the fused kernel: `jit` over `scan`, and `vmap` over runs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

jax.config.update("jax_enable_x64", True)

Weights = dict[str, Any]

BATCH_SIZE = 128
LEARNING_RATE = 1e-3


def window_loss(w: Weights, windows: Any) -> Any:
    inputs, targets = windows[:, :-1], windows[:, 1:]
    batch, context = inputs.shape

    def norm(name: str, x: Any) -> Any:
        centered = x - x.mean(-1, keepdims=True)
        unit = centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + 1e-5)
        return unit * w[f"{name}_scale"] + w[f"{name}_bias"]

    def linear(name: str, x: Any) -> Any:
        return x @ w[name] + w[f"{name}_bias"]

    x = (w["token"][inputs] + w["position"]).reshape(-1, 4)
    norm1 = norm("norm1", x)
    q, k, v = ((norm1 @ w[name]).reshape(batch, context, 2, 2).swapaxes(1, 2) for name in ("query", "key", "value"))
    scores = jnp.where(np.tri(context, dtype=bool), q / math.sqrt(2) @ k.swapaxes(2, 3), -jnp.inf)
    x += linear("attention", (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(-1, 4))
    x += linear("contract", jax.nn.gelu(linear("expand", norm("norm2", x))))
    final = norm("norm_final", x)
    # Taking the target's logit from its own column spares a scatter into [tokens, 256] in the backward pass.
    targets = targets.reshape(-1)
    chosen = (final * w["head"].T[targets]).sum(-1) + w["head_bias"][targets]
    return (jax.nn.logsumexp(linear("head", final), -1) - chosen).mean()


def trainer(tokens: NDArray[np.uint8], weights: Weights, steps: int, runs: int | None = None) -> Callable[[], Any]:
    """A function that takes `steps` Adam steps and returns their losses; with `runs`, that many runs side by side."""
    text, context = jnp.asarray(tokens, jnp.int32), len(weights["position"])

    def step(state: Any, starts: Any) -> Any:
        w, first, second, count = state
        loss, gradients = jax.value_and_grad(window_loss)(w, text[starts[:, None] + jnp.arange(context + 1)])
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        rate, correction = LEARNING_RATE / (1 - 0.9**count), 1 - 0.999**count
        w = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v / correction) + 1e-8), w, first, second)
        return (w, first, second, count), loss

    def scan(state: Any, starts: Any) -> Any:
        return jax.lax.scan(step, state, starts)

    lead = (runs,) if runs else ()
    zeros = jax.tree.map(np.zeros_like, weights)
    state = jax.tree.map(lambda x: jnp.array(np.broadcast_to(x, lead + np.shape(x))), (weights, zeros, zeros, 0.0))
    advance = jax.jit(jax.vmap(scan) if runs else scan, donate_argnums=0)
    random = np.random.default_rng(17)

    def train() -> Any:
        nonlocal state
        state, losses = advance(state, random.integers(len(tokens) - context, size=(*lead, steps, BATCH_SIZE)))
        return np.asarray(losses)

    return train
