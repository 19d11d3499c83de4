"""How much memory a run needs, estimated from its settings, and how much there is."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from tinygpt.models.sizes import activation_values, parameter_count
from tinygpt.settings.run import Settings

MIB = 2**20

_FUSED_PROCESS = 200 * MIB
_TORCH_PROCESS = {"cpu": 400 * MIB, "cuda": 2000 * MIB, "mps": 600 * MIB}
_COMPILER = 800 * MIB
_CUDA_CONTEXT = 600 * MIB


def scoring_rows(settings: Settings, vocabulary: int) -> int:
    """Windows evaluated or audited at once: on a CPU, few enough to stay in cache."""
    tokens, values = (2**11, 2**24) if settings.device == "cpu" else (2**16, 2**27)
    return max(1, min(tokens // settings.context, values // _scoring_values(settings, vocabulary)))


def _scoring_values(settings: Settings, vocabulary: int) -> int:
    """What one window holds without gradients: one layer's activations, the audit's scores, and the logits."""
    model, context = settings.model, settings.context
    one_layer = activation_values(model.model_copy(update={"layers": 1}), vocabulary, context)
    return one_layer + 3 * model.heads * context**2 + context * vocabulary


def keeps_attention_weights(settings: Settings) -> bool:
    """Whether the torch engine trains with plain attention, which stores its weights, in place of the fused kernel."""
    return settings.device == "cpu" and settings.precision == "bfloat16" and settings.model.kind == "gpt"


def training_bytes(settings: Settings, vocabulary: int) -> int:
    """On the device: weights, gradients and two moments, and the activations with their gradients."""
    model, context = settings.model, settings.context
    per_window = activation_values(model, vocabulary, context) + 2 * context * vocabulary
    per_window += activation_values(model.model_copy(update={"layers": 1}), vocabulary, context) // 2
    if keeps_attention_weights(settings):
        per_window += model.layers * model.heads * context**2
    scoring = scoring_rows(settings, vocabulary) * _scoring_values(settings, vocabulary)
    values = 4 * parameter_count(model, vocabulary, context) + max(settings.training.batch_size * per_window, scoring)
    return _value_bytes(settings) * values + (_CUDA_CONTEXT if settings.device == "cuda" else 0)


def process_bytes(settings: Settings, vocabulary: int) -> int:
    """In the host's memory, for a whole process. The corpus is mapped and shared, so it does not count."""
    indices = 48 * (settings.training.batch_size + settings.evaluation.windows + settings.audit.windows)
    if settings.engine == "fused":
        return _FUSED_PROCESS + indices + (_TORCH_PROCESS["cpu"] if settings.generation.enabled else 0)
    weights = _value_bytes(settings) * parameter_count(settings.model, vocabulary, settings.context)
    kept = settings.checkpoint.keep_newest + settings.checkpoint.keep_best
    saving = 3 * (3 + kept) * weights  # the state and the kept checkpoints: copied, packed, and checksummed
    process = _TORCH_PROCESS[settings.device] + (_COMPILER if settings.training.compile else 0)
    return process + indices + saving + (0 if settings.device == "cuda" else training_bytes(settings, vocabulary))


def _value_bytes(settings: Settings) -> int:
    return 8 if settings.precision == "float64" else 4


def available_memory() -> int:
    """What the system has free, within the limits of this process's control groups."""
    return min([int(psutil.virtual_memory().available), *cgroup_headroom(Path("/"))])


def cgroup_headroom(root: Path) -> Iterator[int]:
    """For each enclosing group with a limit: that, less what cannot be reclaimed."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if controllers == "":
            mount, limit_file, used_keys = "sys/fs/cgroup", "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            mount, limit_file, used_keys = "sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            try:
                limit = int((folder / limit_file).read_text())
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
            yield max(0, limit - sum(int(usage.get(key, 0)) for key in used_keys))


def readable_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / MIB:,.0f} MiB"
