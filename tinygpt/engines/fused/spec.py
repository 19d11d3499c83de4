"""Which runs the fused engine trains, on which of its two kernels, and what they need."""

from tinygpt.engines.fused import gpt, leanexe
from tinygpt.engines.fused.choice import gpt_kernel_is_quicker
from tinygpt.engines.fused.gpt.layout import TOKEN_MULTIPLE
from tinygpt.engines.fused.gpt.memory import Plan
from tinygpt.engines.interface import Engine, EngineSpec, Heartbeat
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.models.registry import layers, parameter_count
from tinygpt.settings.run import Settings
from tinygpt.system.hardware import has_gpu, processor_facts
from tinygpt.system.limits import MIB

_LEANEXE_PROCESS_BYTES = 200 * MIB
_GPT_PROCESS_BYTES = 130 * MIB
_GPT_FLOPS_PER_SECOND = 7e10


def uses_leanexe_kernel(settings: Settings) -> bool:
    """The precision chooses the kernel: float64 is the `leanexe` kernel's, and float32 the GPT kernel's."""
    return settings.precision == "float64"


class FusedSpec(EngineSpec):
    def obstacles(self, settings: Settings) -> list[str]:
        training = settings.training
        needs = {"the cpu device": settings.device in ("cpu", "auto"), "no compilation": not training.compile}
        needs["a built-in optimizer"] = not settings.optimizer.is_own
        if uses_leanexe_kernel(settings) and settings.model == LEANEXE_MODEL:
            in_float64 = {
                "the bytes tokenizer": settings.data.tokenizer == "bytes",
                "random batches": training.batches == "random",
                "a single random stream": training.streams == "single",
                "Adam or AdamW": settings.optimizer.kind != "muon",
            }
            needs |= {f"{need} (or float32 precision)": met for need, met in in_float64.items()}
        else:
            needs["a GPT"] = settings.model.kind == "gpt"
            alternative = " (or the leanexe recipe's [model] unchanged)" if uses_leanexe_kernel(settings) else ""
            needs[f"float32 precision{alternative}"] = settings.precision in ("float32", "auto")
        return [need for need, met in needs.items() if not met]

    def is_preferred(self, settings: Settings) -> bool:
        if uses_leanexe_kernel(settings):
            return True
        return gpt_kernel_is_quicker(settings, processor_facts()) and not (settings.device == "auto" and has_gpu())

    def resolve(self, settings: Settings) -> Settings:
        precision = "float64" if uses_leanexe_kernel(settings) else "float32"
        return settings.model_copy(update={"device": "cpu", "precision": precision})

    def create(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> Engine:
        if uses_leanexe_kernel(settings):
            from tinygpt.engines.fused.leanexe.adapter import LeanexeEngine

            return LeanexeEngine(settings, seed)
        from tinygpt.engines.fused.gpt.engine import GPTEngine

        return GPTEngine(settings, vocabulary, seed, heartbeat)

    def sampling_multiple(self) -> int:
        return TOKEN_MULTIPLE

    def warm_up(self, settings: Settings) -> None:
        if uses_leanexe_kernel(settings):
            from tinygpt.engines.fused.leanexe.engine import entry_points

            entry_points()
        else:
            from tinygpt.engines.fused.gpt.engine import entry_point

            entry_point()

    def numerics_version(self, settings: Settings) -> int:
        return leanexe.NUMERICS_VERSION if uses_leanexe_kernel(settings) else gpt.NUMERICS_VERSION

    def environment(self, settings: Settings) -> dict[str, str]:
        return {}  # Its bits are the same on every CPU.

    def host_bytes(self, settings: Settings, vocabulary: int) -> int:
        """With one thread. Further threads take their buffers only if the memory is free."""
        if uses_leanexe_kernel(settings):
            return _LEANEXE_PROCESS_BYTES
        plan = Plan(settings, vocabulary)
        weights = 4 * parameter_count(settings.model, vocabulary, settings.context)
        kept = settings.checkpoint.keep_newest + settings.checkpoint.keep_best
        saving = 3 * (3 + kept) * weights  # the state and the kept checkpoints: copied, packed, and checksummed
        batch = 12 * settings.training.batch_size * (settings.context + 1)
        engines = 2 if settings.generation.enabled else 1  # the sample has its own, and fills less than half of it
        return _GPT_PROCESS_BYTES + plan.shared_bytes() + engines * plan.worker_bytes() + saving + batch

    def estimated_seconds(self, settings: Settings, tokens: int) -> float:
        if uses_leanexe_kernel(settings):
            return 1.5e-7 * (tokens + 15_000 * settings.context) * (1 + settings.context / 250)
        # The corpus is not known here, and with it the vocabulary: take that of bytes.
        flops = 3 * sum(layer.flops for layer in layers(settings.model, 256, settings.context)) / settings.context
        return 0.1 + tokens * flops / _GPT_FLOPS_PER_SECOND
