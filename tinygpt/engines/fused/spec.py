"""Which runs the fused engine trains, on which of its kernels, and what they need.

Whether `auto` prefers it is a rule on the processor and the shape, never a timing, so that run ids do not vary.
"""

import sys
from collections.abc import Iterator
from importlib.metadata import version

from tinygpt.engines.fused import gpt, leanexe, program
from tinygpt.engines.fused.float32.grouping import Grouping
from tinygpt.engines.fused.float32.layout import TOKEN_MULTIPLE
from tinygpt.engines.fused.gpt.memory import Plan
from tinygpt.engines.interface import Engine, EngineSpec, Heartbeat
from tinygpt.engines.pytorch.spec import TorchSpec
from tinygpt.models.gpt.leanexe import is_leanexe_model
from tinygpt.models.registry import flops_per_token, parameter_count
from tinygpt.settings.identity import OWN_CODE_NUMERICS_VERSION
from tinygpt.settings.run import Settings
from tinygpt.system.hardware import ProcessorFacts, has_gpu, processor_facts
from tinygpt.system.limits import MIB

_LEANEXE_PROCESS_BYTES = 200 * MIB
_GPT_PROCESS_BYTES = 130 * MIB
_GPT_FLOPS_PER_SECOND = 7e10

SUPPORTED: dict[str, dict[str, tuple[str, ...] | None]] = {
    "": dict.fromkeys(("recipe", "seed", "context", "engine", "device", "precision")),
    "model": {
        **dict.fromkeys(("width", "layers", "heads", "feedforward_ratio", "dropout", "norm_epsilon", "rotary_base")),
        **dict.fromkeys(("qk_norm", "tied_head", "head_bias", "init_scale", "token_std", "position_std")),
        **dict.fromkeys(("base_width", "base_heads")),
        **dict.fromkeys(("previous_token", "hashed_pairs", "convolution")),
        "positions": ("learned", "rotary"),
        "norm": ("layer", "rms"),
        "feedforward": ("mlp", "linear", "swiglu"),
        "activation": ("gelu-tanh", "gelu", "relu", "relu-squared"),
        "biases": ("all", "except-qkv", "none"),
        "dropout_on": ("all", "attention"),
        "init": ("normal", "scaled-normal", "lecun", "xavier"),
        "residual_init": ("plain", "scaled", "zero"),
        "head_init": ("plain", "zero"),
    },
    "optimizer": {
        **dict.fromkeys(("learning_rate", "schedule", "warmup_steps", "hold_share", "final_share", "decay_steps")),
        **dict.fromkeys(("schedule_code", "gamma", "beta1", "beta2", "epsilon", "weight_decay", "clip")),
        **dict.fromkeys(("muon_learning_rate", "muon_momentum", "groups", "options", "code")),
        "kind": ("adam", "adamw", "muon"),
        "decayed": ("all", "matrices"),
    },
    "training": {
        **dict.fromkeys(("steps", "epochs", "tokens", "flops", "max_steps", "epoch_steps", "batch_size")),
        **dict.fromkeys(("deterministic", "loss", "loss_code")),
        "batches": ("random", "shuffled", "sequential"),
        "streams": ("separate", "single"),
    },
}
"""By table, the settings that may differ from their defaults, each with its values or None for any. A model with
another setting or value is traced. Any other new one sends a run to the torch engine until it is listed here."""

_OF_THE_LOOP = {"data", "evaluation", "audit", "checkpoint", "generation"}
"""The tables that mean the same on every engine."""


def _unsupported(settings: Settings, *, of_model: bool) -> Iterator[str]:
    """The needs that `SUPPORTED` states and these settings lack: those of the model, or all the others."""
    for key, value in settings.model_dump(exclude_defaults=True, exclude=_OF_THE_LOOP).items():
        table, changed = (key, value) if isinstance(value, dict) else ("", {key: value})
        for name, it in changed.items() if (table == "model") == of_model else ():
            values = SUPPORTED.get(table, {}).get(name, ())
            if values is not None and it not in values and not (name == "kind" and settings.optimizer.is_own):
                yield f"{table}.{name} to be {' or '.join(values) or 'left at its default'}".lstrip(".")


def is_traced(settings: Settings) -> bool:
    """Whether the fused engine would trace this run's PyTorch module, since no kernel is written for it."""
    return bool(settings.own_code().keys() - {"schedule"}) or any(_unsupported(settings, of_model=True))


def uses_leanexe_kernel(settings: Settings) -> bool:
    """The precision chooses the kernel: float64 is the `leanexe` kernel's, and float32 the others'."""
    return settings.precision == "float64"


class FusedSpec(EngineSpec):
    def obstacles(self, settings: Settings) -> list[str]:
        training = settings.training
        needs = {"the cpu device": settings.device in ("cpu", "auto"), "no compilation": not training.compile}
        if is_traced(settings):
            needs["float32 precision"] = settings.precision in ("float32", "auto")
            needs["separate random streams"] = training.streams == "separate"
        elif uses_leanexe_kernel(settings) and is_leanexe_model(settings.model):
            in_float64 = {
                "the bytes tokenizer": settings.data.tokenizer == "bytes",
                "a text, not examples": not settings.data.has_examples,
                "random batches": training.batches == "random",
                "a single random stream": training.streams == "single",
                "Adam or AdamW": settings.optimizer.kind != "muon",
                "no optimizer.groups": not settings.optimizer.groups,
            }
            needs |= {f"{need} (or float32 precision)": met for need, met in in_float64.items()}
        else:
            alternative = " (or the leanexe recipe's [model] unchanged)" if uses_leanexe_kernel(settings) else ""
            needs[f"float32 precision{alternative}"] = settings.precision in ("float32", "auto")
        return [need for need, met in needs.items() if not met] or list(_unsupported(settings, of_model=False))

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
        if is_traced(settings):
            from tinygpt.engines.fused.tracing.building import traced_engine

            return traced_engine(settings, vocabulary, seed, heartbeat)
        from tinygpt.engines.fused.gpt.engine import GPTEngine

        return GPTEngine(settings, vocabulary, seed, heartbeat)

    def sampling_multiple(self, settings: Settings) -> int | None:
        return None if is_traced(settings) else TOKEN_MULTIPLE

    def warm_up(self, settings: Settings) -> None:
        if uses_leanexe_kernel(settings):
            from tinygpt.engines.fused.leanexe.engine import entry_points

            entry_points()
        else:
            from tinygpt.engines.fused.float32.engine import entry_point

            entry_point("program" if is_traced(settings) else "gpt")

    def numerics_version(self, settings: Settings) -> int:
        if settings.optimizer.is_own:  # The torch engine makes its updates, so a rise in either version counts.
            return program.NUMERICS_VERSION + TorchSpec().numerics_version(settings) - OWN_CODE_NUMERICS_VERSION
        if is_traced(settings):
            return program.NUMERICS_VERSION
        kernel = leanexe.NUMERICS_VERSION if uses_leanexe_kernel(settings) else gpt.NUMERICS_VERSION
        return kernel + bool(settings.own_code())  # With a user's code, version 1 marks the runs of release 0.2.0.

    def environment(self, settings: Settings) -> dict[str, str]:
        if settings.optimizer.is_own:
            return TorchSpec().environment(settings)
        return {"torch": version("torch")} if is_traced(settings) else {}  # Its bits are the same on every CPU.

    def host_bytes(self, settings: Settings, vocabulary: int) -> int:
        """With one thread. Further threads take their buffers only if the memory is free."""
        if uses_leanexe_kernel(settings):
            return _LEANEXE_PROCESS_BYTES
        weights = 4 * parameter_count(settings.model, vocabulary, settings.context)
        if is_traced(settings):  # PyTorch makes one step beside it, to check it.
            few = settings.training.model_copy(update={"batch_size": min(4, settings.training.batch_size)})
            return TorchSpec().host_bytes(settings.model_copy(update={"training": few}), vocabulary) + 5 * weights
        plan = Plan(settings, vocabulary)
        kept = settings.checkpoint.keep_newest + settings.checkpoint.keep_best
        saving = 3 * (3 + kept) * weights  # the state and the kept checkpoints: copied, packed, and checksummed
        batch = 24 * settings.training.batch_size * settings.context
        engines = 2 if settings.generation.enabled else 1  # the sample has its own, and fills less than half of it
        return _GPT_PROCESS_BYTES + plan.shared_bytes() + engines * plan.worker_bytes() + saving + batch

    def estimated_seconds(self, settings: Settings, tokens: int) -> float:
        if uses_leanexe_kernel(settings):
            return 1.5e-7 * (tokens + 15_000 * settings.context) * (1 + settings.context / 250)
        if is_traced(settings):
            return 0.5 + TorchSpec().estimated_seconds(settings, tokens) / 4
        # The corpus is not known here, and with it the vocabulary: take that of bytes.
        return 0.1 + tokens * flops_per_token(settings.model, 256, settings.context) / _GPT_FLOPS_PER_SECOND


WIDE = 256
"""From this width on, a step is mostly large matrix products, which PyTorch's libraries also do near the peak."""
WIDE_FOR_AMD_BFLOAT16 = 384
WIDEST = 1024
"""Beyond this, the kernel's blocks outgrow the cache, and PyTorch is as quick or quicker."""
LONGEST_CONTEXT = 2048
MOST_SCORES = 2**27
"""A bound on layers × heads × context². The kernel keeps all attention weights of a window, 256 MiB at this bound,
where PyTorch's memory grows only linearly with the context."""


def gpt_kernel_is_quicker(settings: Settings, processor: ProcessorFacts) -> bool:
    width, batch_size = settings.model.width, settings.training.batch_size
    if settings.context > LONGEST_CONTEXT or width > WIDEST:
        return False
    if settings.model.layers * settings.model.heads * settings.context**2 > MOST_SCORES:
        return False
    if processor.is_x86 and not processor.has_avx2:  # each multiply-add would be a call to the C library
        return False
    if width < WIDE:
        return True
    if sys.platform == "darwin":  # PyTorch multiplies on Apple's matrix unit, which the kernel cannot use.
        return False
    if settings.precision == "auto" and processor.bfloat16_pays:
        return not processor.has_amx and width < WIDE_FOR_AMD_BFLOAT16
    # A batch of very few tokens leaves most of the kernel's lanes empty.
    grouping = Grouping(settings.context, batch_size, 12 * settings.model.layers * width**2)
    return -(-batch_size // grouping.windows) * grouping.tokens <= 1.25 * batch_size * settings.context
