"""The kernels give their pinned bits when they are compiled for other processors."""

import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tinygpt.engines.fused.loading import Target

TARGETS = {
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
    # The C library's fma then does the multiply-adds, and the tunable makes glibc do them in software.
    "no-fma": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4"},
}
ARM = {"NUMBA_CPU_NAME": "neoverse-n1", "NUMBA_CPU_FEATURES": "+neon,+fp-armv8"}
# NumPy and PyTorch make initial weights and tables, so they are held to their baseline instructions too.
PLAIN = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR", "ATEN_CPU_CAPABILITY": "default"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "name"), [("leanexe", "avx2"), ("leanexe", "no-fma"), ("gpt", "avx2"), ("tracing", "avx2")]
)
def test_other_processors_give_the_pinned_bits(kernel, name, tmp_path):
    needed = set(filter(None, TARGETS[name]["NUMBA_CPU_FEATURES"].split(",")))
    if platform.machine() not in ("x86_64", "AMD64") or needed - set(Target.chosen().features.split(",")):
        pytest.skip(f"this machine cannot run {name} code")
    check_bits(kernel, sys.executable, TARGETS[name] | PLAIN | {"TINYGPT_CACHE": str(tmp_path)})


def check_bits(kernel, python, variables):
    script = str(Path(__file__).parent / kernel / "test_same_bits.py")
    pins = runpy.run_path(script)
    found = subprocess.check_output([python, script], env=os.environ | variables | {"PYTHONPATH": str(ROOT)}, text=True)
    assert found.split() == [variables["NUMBA_CPU_NAME"], *pins["PINNED"][pins["NUMERICS_VERSION"]].split()]


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="`make arm-check` runs this")
@pytest.mark.parametrize("kernel", ["tracing", "gpt", "leanexe"])
def test_the_pinned_bits_on_arm(kernel):
    check_bits(kernel, os.environ["ARM_PYTHON"], ARM)
