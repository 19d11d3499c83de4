"""Settling and checking a run before any work starts. PyTorch is imported only where a run uses it."""

import logging
import os
import shutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from tinygpt import fused
from tinygpt.checkpoints import leanexe_json
from tinygpt.data.datasets import Dataset
from tinygpt.data.fitting import read_tokenizer_file
from tinygpt.data.text import evident_encodings
from tinygpt.errors import InputError, Problems
from tinygpt.models.leanexe import LEANEXE_MODEL
from tinygpt.settings.run import DataSettings, Settings
from tinygpt.training.hardware import has_bfloat16, has_device, processor
from tinygpt.training.memory import available_memory, process_bytes, readable_bytes, training_bytes
from tinygpt.training.sample import usable_prompt

__all__ = [
    "available_memory",
    "check_dataset",
    "check_device",
    "check_memory",
    "environment",
    "memory_needed",
    "numerics_version",
    "settle",
    "warm_up",
]

# Part of a run's identity. Raise it with any change to the models or the torch engine that moves a result.
TORCH_NUMERICS_VERSION = 1

_log = logging.getLogger(__name__)


def settle(settings: Settings) -> Settings:
    """Replace every `auto` with a choice, and add the hash of a tokenizer file."""
    settings = settings.model_copy(update={"data": _settled_data(settings.data)})
    if leanexe_json.applies(settings) and settings.context > leanexe_json.LONGEST_CONTEXT:
        raise InputError(f"the leanexe model takes a context from 1 to 1,024, not {settings.context}")
    model, rows = settings.model, [row for row, _ in settings.model.active_tiles or ()]
    if model.tile and rows and max(rows) * model.tile >= settings.context:
        raise InputError(
            f"model.active_tiles has row {max(rows)}, but context {settings.context} makes rows 0 to "
            f"{(settings.context - 1) // model.tile} of size {model.tile}"
        )
    if settings.engine != "torch":
        obstacles = list(_obstacles_to_fused(settings))
        if not obstacles:
            return settings.model_copy(update={"engine": "fused", "device": "cpu"})
        if settings.engine == "fused":
            raise InputError(f"the fused engine needs {', '.join(obstacles)}. Use the torch engine instead.")
    device, precision = settings.device, settings.precision
    if device == "auto":
        device = "cuda" if has_device("cuda") else "mps" if precision != "float64" and has_device("mps") else "cpu"
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16(device) else "float32"
    return settings.model_copy(update={"engine": "torch", "device": device, "precision": precision})


def _settled_data(data: DataSettings) -> DataSettings:
    if data.tokenizer_file is None:
        return data
    _, sha256 = read_tokenizer_file(data.tokenizer_file)
    return data.model_copy(update={"tokenizer": "file", "tokenizer_sha256": sha256})


def _obstacles_to_fused(settings: Settings) -> Iterator[str]:
    training, optimizer = settings.training, settings.optimizer
    needs = {
        "the leanexe recipe's [model] unchanged": settings.model == LEANEXE_MODEL,
        "the cpu device": settings.device in ("cpu", "auto"),
        "float64 precision": settings.precision == "float64",
        "the bytes tokenizer": settings.data.tokenizer == "bytes",
        "random batches": training.batches == "random",
        "a single random stream": training.streams == "single",
        "no compilation": not training.compile,
        "Adam without weight decay": optimizer.kind != "muon" and not optimizer.weight_decay,
        "no clipping": optimizer.clip is None,
        "no decoded predictions": not settings.evaluation.predictions,
    }
    return (need for need, met in needs.items() if not met)


def check_device(settings: Settings) -> None:
    if not has_device(settings.device):
        import torch

        raise InputError(
            f"device {settings.device} is not available to PyTorch {torch.__version__} on this machine. "
            "Use --device cpu, or --device auto to take a GPU only where there is one."
        )
    if settings.device == "mps" and settings.precision == "float64":
        raise InputError("device mps has no float64. Use --device cpu, or set precision=float32.")
    compilers = (os.environ.get("CXX", "g++"), "clang++")
    if settings.training.compile and settings.device == "cpu" and not any(map(shutil.which, compilers)):
        raise InputError("training.compile needs a C++ compiler on a CPU. Install g++, or set training.compile=false.")


def check_dataset(settings: Settings, dataset: Dataset, corpus_name: str) -> None:
    context = settings.context
    of_bytes = dataset.tokenizer.kind in ("bytes", "seen-bytes")
    problems = Problems()
    for name, tokens in (("training", dataset.training), ("validation", dataset.validation)):
        if len(tokens) <= context:
            problems.add(
                f"corpus {corpus_name}: its {name} split has {len(tokens)} {'bytes' if of_bytes else 'tokens'}, and "
                f"context {context} needs at least {context + 1}. Use a longer corpus or a shorter context."
            )
    problems.check()
    if of_bytes and (wide := evident_encodings(dataset.corpus) & {"utf-16", "utf-32"}):
        _warn_once(
            f"corpus {corpus_name} is {min(wide).upper()}, and a tokenizer of bytes takes its bytes as they are. "
            "Save it as UTF-8, or set data.tokenizer=characters."
        )
    prompt = settings.generation.prompt
    if settings.generation.enabled and (usable := usable_prompt(prompt, dataset.tokenizer)) != prompt:
        _warn_once(f"corpus {corpus_name} lacks some characters of generation.prompt; the sample continues {usable!r}")


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def memory_needed(settings: Settings, dataset: Dataset) -> int:
    """Bytes of the host's memory for a whole worker."""
    return process_bytes(settings, dataset.tokenizer.vocabulary)


def check_memory(settings: Settings, dataset: Dataset) -> None:
    places = [("memory", memory_needed(settings, dataset), available_memory())]
    if settings.device == "cuda" and has_device("cuda"):
        import torch

        total = torch.cuda.get_device_properties().total_memory
        places.append(("GPU memory", training_bytes(settings, dataset.tokenizer.vocabulary), total))
    for place, needed, available in places:
        if needed > available:
            raise InputError(
                f"a run needs about {readable_bytes(needed)} of {place}, and {readable_bytes(available)} is available. "
                "Lower training.batch_size, context or the model's size; `tinygpt describe` shows the estimate."
            )


def numerics_version(settings: Settings) -> int:
    return fused.NUMERICS_VERSION if settings.engine == "fused" else TORCH_NUMERICS_VERSION


def environment(settings: Settings) -> dict[str, str]:
    """What a run's bits depend on besides its settings. For the fused engine, nothing."""
    if settings.engine == "fused":
        return {}
    import torch

    facts = {
        "torch": str(torch.__version__),
        "processor": processor(),
        "vector_unit": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
    }
    if settings.device == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}
    return facts


def warm_up(settings: Settings) -> None:
    """Import and compile what such a run needs, so that the first one does not wait."""
    import_module("tinygpt.training.loop")
    if settings.engine == "fused":
        import_module("tinygpt.fused.engine").warm_up()
    else:
        import_module("tinygpt.training.torch_engine")
