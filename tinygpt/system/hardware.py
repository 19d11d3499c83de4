"""What this machine offers. PyTorch is imported only to look for a GPU."""

import platform
from functools import cache
from pathlib import Path


def has_device(device: str) -> bool:
    if device == "cpu":
        return True
    import torch

    return torch.cuda.is_available() if device == "cuda" else torch.backends.mps.is_available()


def has_bfloat16(device: str) -> bool:
    """Whether it multiplies bfloat16 in hardware. Emulated, that is slower than float32."""
    if device == "cpu":
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_facts().get("flags", "").split())
    import torch

    return device == "cuda" and has_device(device) and torch.cuda.is_bf16_supported(including_emulation=False)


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
