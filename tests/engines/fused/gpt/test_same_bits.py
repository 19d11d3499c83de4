"""The kernel gives one pinned result on any number of threads. Run as a script, this prints its hash."""

import hashlib

import numpy as np
import pytest

from tinygpt.data.windows import UNSCORED, windows_at
from tinygpt.engines.fused.gpt import NUMERICS_VERSION
from tinygpt.engines.fused.gpt.engine import GPTEngine
from tinygpt.engines.fused.loading import Target
from tinygpt.engines.fused.twister import randint
from tinygpt.settings.run import Settings

# Stored runs are reused on the strength of the version. If the hash moves, add a version; never edit one.
PINNED = {
    1: "28350b5fc5e446104e4714c8c49eec7768df31161d26d9e9a78b7d658d77c1e1 "
    "fd279a6ce8b2024ed8c6d141cc18da3f8e5c8a07f502d9a4bec62b4e0b1fe8ae"
}

ROTARY = {"positions": "rotary", "qk_norm": True, "norm": "rms", "biases": "none"}
UNTIED = {"tied_head": False, "head_bias": True}
ADAMW = {"kind": "adamw", "weight_decay": 0.1, "decayed": "matrices", "clip": 0.5}
# Vocabulary, context, batch size, model and optimizer. Between them they take every branch and size of tile.
CASES = [
    (65, 64, 5, {"width": 64, "heads": 2, "activation": "relu-squared", "init": "lecun", **ROTARY}, {"kind": "muon"}),
    (300, 7, 90, {"width": 21, "heads": 3, "dropout": 0.2, **UNTIED}, ADAMW),
    (11, 150, 3, {"width": 40, "heads": 4, "feedforward": "swiglu", "init": "xavier"}, {"weight_decay": 0.01}),
    (5, 1, 70, {"width": 3, "heads": 1, "activation": "gelu", "init": "scaled-normal"}, {"clip": 0.01}),
    (37, 16, 9, {"width": 8, "heads": 2, "activation": "relu", "dropout": 0.5, "dropout_on": "attention"}, {}),
    (37, 32, 4, {"width": 290, "heads": 1, "layers": 1, "feedforward": "linear"}, {"kind": "muon", "clip": 1.0}),
    (37, 20, 7, {"width": 16, "heads": 2, "init_scale": 9.0}, {}),  # losses that need the softmax's true maximum
    (37, 64, 8, {"width": 160, "heads": 2, "layers": 4}, ADAMW),
]
# Settings that came later have a hash of their own. These train on examples.
LOCAL = {"previous_token": True, "hashed_pairs": 3, "convolution": 4}
LATER_CASES = [(37, 21, 9, {"width": 20, "heads": 2, **LOCAL}, {}), (65, 80, 3, {"width": 32, **LOCAL}, ADAMW)]


def fingerprint(threads=1):
    return f"{hash_of(CASES, threads)} {hash_of(LATER_CASES, threads)}"


def hash_of(cases, threads):
    digest = hashlib.sha256()
    for vocabulary, context, batch_size, model, optimizer in cases:
        settings = Settings(context=context, model=model, optimizer=optimizer, training={"batch_size": batch_size})
        tokens, starts = randint(7, 4, 1000).cumsum() % vocabulary, np.arange(0, 700, 100)
        inputs = tokens[starts[:, None] + np.arange(context)]
        if cases is LATER_CASES:
            tokens, starts = windows_at(tokens, starts, context), np.arange(7)
            tokens[:, 1][tokens[:, 0] % 3 > 0] = UNSCORED
        engine = GPTEngine(settings, vocabulary, 17)
        engine.use_threads(threads)
        results = [*engine.advance(tokens, np.full(3, 3e-3))[:2], *engine.state().values(), engine.loss(tokens, starts)]
        results += [engine.token_losses(tokens, starts), engine.logits(inputs), *engine.ranges(inputs).values()]
        for result in map(np.asarray, results):
            assert np.isfinite(result).all()
            digest.update(result.tobytes())
    return digest.hexdigest()


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_any_number_of_threads_gives_the_pinned_bits(threads):
    assert fingerprint(threads) == PINNED[NUMERICS_VERSION]


if __name__ == "__main__":
    print(Target.chosen().cpu, fingerprint())
