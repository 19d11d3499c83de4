"""The kernel gives one pinned result, whichever CPU it is compiled for. Run as a script, this prints its hash."""

import hashlib
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from tinygpt.engines.fused import NUMERICS_VERSION
from tinygpt.engines.fused.engine import FusedEngine
from tinygpt.engines.fused.loading import Target
from tinygpt.engines.fused.twister import randint

# Stored runs are reused on the strength of the version. If the hash moves, add a version; never edit one.
PINNED = {1: "db73eb0428b7258c0168e0551d5d2df22daad974addc3ac81b815bc1717c8bfd"}

TARGETS = {
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
    # The C library's fma then does the multiply-adds, and the tunable makes glibc do them in software.
    "no-fma": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4"},
}


def fingerprint():
    tokens = (randint(7, 16, 3000) * randint(8, 17, 3000)).astype(np.uint8)
    digest = hashlib.sha256()
    # The last rate drives the scores and the logits into the guarded softmax.
    for context, batch_size, steps, rate in [(1, 3, 20, 1e-3), (4, 64, 20, 1e-2), (37, 11, 5, 1e-2), (6, 9, 20, 9.0)]:
        engine, starts = FusedEngine(context=context, batch_size=batch_size, seed=17), np.arange(0, 2100, 100)
        results = [engine.advance(tokens, np.full(steps, rate)), *engine.state().values()]
        results += [engine.loss(tokens, starts), engine.token_losses(tokens, starts)]
        ranges = engine.ranges(tokens[starts[:, None] + np.arange(context)])
        assert rate < 1 or min(ranges["scores"][1], ranges["logits"][1]) > 400
        for result in map(np.asarray, (*results, *ranges.values())):
            assert np.isfinite(result).all()
            digest.update(result.tobytes())
    return digest.hexdigest()


def test_this_cpu_gives_the_pinned_bits():
    assert fingerprint() == PINNED[NUMERICS_VERSION]


@pytest.mark.parametrize("name", TARGETS)
def test_other_cpus_give_the_pinned_bits(name, tmp_path):
    needed = set(filter(None, TARGETS[name]["NUMBA_CPU_FEATURES"].split(",")))
    if platform.machine() not in ("x86_64", "AMD64") or needed - set(Target.chosen().features.split(",")):
        pytest.skip(f"this machine cannot run {name} code")
    environment = os.environ | TARGETS[name] | {"TINYGPT_CACHE": str(tmp_path)}
    found = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
    assert found.split() == [TARGETS[name]["NUMBA_CPU_NAME"], PINNED[NUMERICS_VERSION]]


if __name__ == "__main__":
    print(Target.chosen().cpu, fingerprint())
