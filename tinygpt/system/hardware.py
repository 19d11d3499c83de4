"""What this machine offers. PyTorch is imported only to look for a GPU."""

import platform
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tinygpt.system.gpus import known_gpus

# Without one of these drivers (NVIDIA's, NVIDIA's on Jetson, WSL's, AMD's), Linux has no GPU for PyTorch to find.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")


class ProcessorFacts(NamedTuple):
    is_x86: bool
    vendor: str
    flags: frozenset[str]
    """As Linux lists them; empty on other systems."""

    @property
    def has_avx2(self) -> bool:
        """With fused multiply-add. Where the flags are unknown it is assumed, as on x86 processors since 2013."""
        return self.is_x86 and (not self.flags or {"avx2", "fma"} <= self.flags)

    @property
    def has_amx(self) -> bool:
        return "amx_bf16" in self.flags

    @property
    def bfloat16_pays(self) -> bool:
        """True of AMD's from Zen 4 on, and of Intel's with AMX. Intel's AVX-512 bfloat16 is slower than float32."""
        return self.has_amx or (self.vendor == "AuthenticAMD" and "avx512_bf16" in self.flags)


def processor_facts() -> ProcessorFacts:
    facts, is_x86 = _cpu_facts(), platform.machine().lower() in ("x86_64", "amd64")
    return ProcessorFacts(is_x86, facts.get("vendor_id", ""), frozenset(facts.get("flags", "").split()))


def has_gpu() -> bool:
    """Where the absence of drivers settles it, this does not import PyTorch."""
    if sys.platform == "linux" and not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return False
    return has_device("cuda") or has_device("mps")


def has_device(device: str) -> bool:
    if device == "cpu":
        return True
    import torch

    return torch.cuda.is_available() if device == "cuda" else torch.backends.mps.is_available()


def has_bfloat16(device: str) -> bool:
    """Whether the device multiplies bfloat16 faster than float32."""
    if device == "cpu":
        return processor_facts().bfloat16_pays
    return device == "cuda" and has_device(device) and all(gpu.has_bfloat16 for gpu in known_gpus())


def processor() -> str:
    facts = _cpu_facts()
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


@cache
def _cpu_facts() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
