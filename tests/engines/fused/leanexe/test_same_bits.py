"""The kernel gives one pinned result. Run as a script, this prints its hash."""

import hashlib

import numpy as np

from tinygpt.engines.fused.leanexe import NUMERICS_VERSION
from tinygpt.engines.fused.leanexe.engine import LeanexeKernel
from tinygpt.engines.fused.loading import Target
from tinygpt.engines.fused.twister import randint

# Stored runs are reused on the strength of the version. If the hash moves, add a version; never edit one.
# The second hash is of runs with weight decay and clipping.
PINNED = {
    1: "db73eb0428b7258c0168e0551d5d2df22daad974addc3ac81b815bc1717c8bfd "
    "a7ad9cfe345542d07f34f7f57b7cf76b1e5b4b0450da5cde6fc980b1045c87d5"
}


def fingerprint(**options):
    tokens = (randint(7, 16, 3000) * randint(8, 17, 3000)).astype(np.uint8)
    digest = hashlib.sha256()
    # The last rate drives the scores and the logits into the guarded softmax.
    for context, batch_size, steps, rate in [(1, 3, 20, 1e-3), (4, 64, 20, 1e-2), (37, 11, 5, 1e-2), (6, 9, 20, 9.0)]:
        engine = LeanexeKernel(context=context, batch_size=batch_size, seed=17, **options)
        starts = np.arange(0, 2100, 100)
        results = [engine.advance(tokens, np.full(steps, rate)), *engine.state().values()]
        results += [engine.loss(tokens, starts), engine.token_losses(tokens, starts)]
        ranges = engine.ranges(tokens[starts[:, None] + np.arange(context)])
        assert rate < 1 or options or min(ranges["scores"][1], ranges["logits"][1]) > 400
        for result in map(np.asarray, (*results, *ranges.values())):
            assert np.isfinite(result).all()
            digest.update(result.tobytes())
    return digest.hexdigest()


def fingerprints():
    return f"{fingerprint()} {fingerprint(weight_decay=1e-3, decoupled=True, decay_vectors=False, clip=0.5)}"


def test_this_cpu_gives_the_pinned_bits():
    assert fingerprints() == PINNED[NUMERICS_VERSION]


if __name__ == "__main__":
    print(Target.chosen().cpu, fingerprints())
