"""A GPT's training step in JAX, as a peer for the GPT kernel: `jit` over `scan`, in float32."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from benchmarks.gpt_shapes import LEARNING_RATE, WEIGHT_DECAY, Shape


def initial_weights(shape: Shape) -> dict[str, Any]:
    random, width = np.random.default_rng(0), shape.width

    def matrix(rows: int, columns: int) -> Any:
        return jnp.asarray(random.normal(0, 0.02, (rows, columns)), jnp.float32)

    def linear(inputs: int, outputs: int) -> Any:
        return matrix(inputs, outputs), jnp.zeros(outputs)

    def norm() -> Any:
        return jnp.ones(width), jnp.zeros(width)

    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return {
        "token": matrix(shape.vocabulary, width),
        "position": matrix(shape.context, width),
        "blocks": [(norm(), norm(), *(linear(*size) for size in sizes)) for _ in range(shape.layers)],
        "norm": norm(),
        "head": matrix(width, shape.vocabulary),
    }


def batch_loss(weights: dict[str, Any], windows: Any, shape: Shape) -> Any:
    def norm(layer: Any, x: Any) -> Any:
        centered = x - x.mean(-1, keepdims=True)
        return centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + 1e-5) * layer[0] + layer[1]

    def linear(layer: Any, x: Any) -> Any:
        return x @ layer[0] + layer[1]

    x = (weights["token"][windows[:, :-1]] + weights["position"]).reshape(-1, shape.width)
    for norm1, norm2, qkv, attention, expand, contract in weights["blocks"]:
        parts = jnp.split(linear(qkv, norm(norm1, x)), 3, axis=-1)
        q, k, v = (part.reshape(shape.batch_size, shape.context, shape.heads, -1).swapaxes(1, 2) for part in parts)
        scores = jnp.where(np.tri(shape.context, dtype=bool), q / math.sqrt(q.shape[-1]) @ k.swapaxes(2, 3), -jnp.inf)
        x += linear(attention, (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))
        x += linear(contract, jax.nn.gelu(linear(expand, norm(norm2, x))))
    logits = norm(weights["norm"], x) @ weights["head"]
    chosen = jnp.take_along_axis(logits, windows[:, 1:].reshape(-1, 1), -1)[:, 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def trainer(shape: Shape, tokens: NDArray[np.uint8], steps: int) -> Callable[[], Any]:
    """A function that takes `steps` AdamW steps and returns their losses."""
    text, random = jnp.asarray(tokens, jnp.int32), np.random.default_rng(0)

    def step(state: Any, starts: Any) -> Any:
        weights, first, second, count = state
        windows = text[starts[:, None] + jnp.arange(shape.context + 1)]
        loss, gradients = jax.value_and_grad(batch_loss)(weights, windows, shape)
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        rate, correction = LEARNING_RATE / (1 - 0.9**count), 1 - 0.999**count

        def update(weight: Any, m: Any, v: Any) -> Any:
            return weight * (1 - LEARNING_RATE * WEIGHT_DECAY) - rate * m / (jnp.sqrt(v / correction) + 1e-8)

        return (jax.tree.map(update, weights, first, second), first, second, count), loss

    weights = initial_weights(shape)
    state = (weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.zeros(()))
    advance = jax.jit(lambda state, starts: jax.lax.scan(step, state, starts), donate_argnums=0)

    def train() -> Any:
        nonlocal state
        state, losses = advance(state, random.integers(len(tokens) - shape.context, size=(steps, shape.batch_size)))
        return np.asarray(losses)

    return train
