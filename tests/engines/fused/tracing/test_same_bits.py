"""Traced models give one pinned result on any number of threads. Run as a script, this prints its hash."""

import hashlib

import numpy as np
import pytest
import torch
from torch import nn

from tests.rigs.graphs import PIECES, engine_of
from tinygpt.engines.fused.loading import Target
from tinygpt.engines.fused.program import NUMERICS_VERSION
from tinygpt.engines.fused.tracing.portable import Portable
from tinygpt.engines.fused.twister import randint

# Stored runs are reused on the strength of the version. If the hash moves, add a version; never edit one.
PINNED = {2: "69db51ea27beeff1a253f42edbcaed9fed0bc32bce88f10a5a97904f4406cff3"}


def drawn(m, x):
    """Weights and a table that PyTorch's own code gives other bits for on another vector unit."""

    def make():
        weights = [torch.empty(40, m.D).normal_(0, 0.3), torch.empty(40, m.D).uniform_(-0.3, 0.7), torch.randn(3)]
        return nn.ParameterList([*weights, nn.init.trunc_normal_(torch.empty(m.D, 40), std=0.1)])

    first, second, third, last = m.layer(make)
    table = (1.7 ** torch.linspace(-3, 1, m.T * 40).view(m.T, 40)).softmax(0).cumsum(1)
    hidden = nn.functional.dropout(x @ (first + second).T * table + third.sum(), 0.2, m.training)
    return hidden @ last.T


def dropping(m, x):
    return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.1 * m.training)


# Pieces, context, width, batch size and optimizer. Between them they have every instruction.
CASES = [
    (["functions", "of positives", "straight through", "logic", "hashed"], 9, 8, 11, {"clip": 0.5}),
    (["rotary", "gated", "shared weight", "low rank", drawn, dropping], 64, 36, 5, {"kind": "muon"}),
    (["forgetting", "chunks", "depthwise", "experts", "batch statistics"], 40, 12, 9, {"kind": "adamw"}),
]


def fingerprint(threads=1):
    digest = hashlib.sha256()
    for pieces, context, width, batch_size, optimizer in CASES:
        with Portable():
            engine = engine_of([PIECES.get(it, it) for it in pieces], 23, context, width, batch_size, **optimizer)
        engine.use_threads(threads)
        tokens, starts = randint(7, 4, 1000).cumsum() % 23, np.arange(batch_size) * 50
        inputs, updates = tokens[starts[:, None] + np.arange(context)], engine.advance(tokens, np.full(3, 3e-3))
        results = [updates.losses, *updates.metrics.values(), *engine.state().values(), engine.logits(inputs)]
        results += [
            engine.loss(tokens, starts),
            *engine.ranges(inputs).values(),
            *engine.metrics(tokens, starts).values(),
        ]
        for result in map(np.asarray, results):
            assert np.isfinite(result).all()
            digest.update(result.tobytes())
    return digest.hexdigest()


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads_gives_the_pinned_bits(threads):
    assert fingerprint(threads) == PINNED[NUMERICS_VERSION]


def test_portable_operations_give_pytorchs_results():
    def results():
        total = torch.zeros(3, dtype=torch.float64)
        total += torch.ones(3)
        return total.tolist(), torch.tensor([-torch.inf, torch.nan]).nan_to_num().tolist()

    with Portable():
        found = results()
    assert found == results()


if __name__ == "__main__":
    print(Target.chosen().cpu, fingerprint())
