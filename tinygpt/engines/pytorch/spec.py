"""What the torch engine's runs need. PyTorch is imported only by the methods that use it."""

from importlib import import_module

from tinygpt.engines.interface import Engine, EngineSpec, Heartbeat
from tinygpt.engines.pytorch import memory
from tinygpt.settings.identity import OWN_CODE_NUMERICS_VERSION
from tinygpt.settings.run import Settings
from tinygpt.system.hardware import has_bfloat16, has_device, processor

NUMERICS_VERSION = 1
"""Part of a run's id. Raise it with any change that moves a result."""


class TorchSpec(EngineSpec):
    trains_everything = True

    def obstacles(self, settings: Settings) -> list[str]:
        return []

    def resolve(self, settings: Settings) -> Settings:
        device, precision = settings.device, settings.precision
        if device == "auto":
            device = "cuda" if has_device("cuda") else "mps" if precision != "float64" and has_device("mps") else "cpu"
        if precision == "auto":
            precision = "bfloat16" if has_bfloat16(device) else "float32"
        return settings.model_copy(update={"device": device, "precision": precision})

    def create(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> Engine:
        from tinygpt.engines.pytorch.engine import TorchEngine

        return TorchEngine(settings, vocabulary, seed, heartbeat)

    def warm_up(self, settings: Settings) -> None:
        if not settings.own_code():  # That trains in another process.
            import_module("tinygpt.engines.pytorch.engine")

    def numerics_version(self, settings: Settings) -> int:
        return NUMERICS_VERSION + (OWN_CODE_NUMERICS_VERSION - 1 if settings.own_code() else 0)

    def environment(self, settings: Settings) -> dict[str, str]:
        import torch

        facts = {
            "torch": str(torch.__version__),
            "processor": processor(),
            "vector_unit": torch.backends.cpu.get_cpu_capability(),
            "threads": str(torch.get_num_threads()),
        }
        if settings.device == "cuda":
            facts |= {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}
            facts["deterministic"] = str(settings.training.deterministic).lower()
        return facts

    def host_bytes(self, settings: Settings, vocabulary: int) -> int:
        return memory.host_bytes(settings, vocabulary)

    def gpu_bytes(self, settings: Settings, vocabulary: int) -> int | None:
        return memory.training_bytes(settings, vocabulary) if settings.device == "cuda" else None

    def estimated_seconds(self, settings: Settings, tokens: int) -> float:
        return 0.2 + tokens * (4e-6 + 1.5e-9 * settings.model.layers * settings.model.width**2)
