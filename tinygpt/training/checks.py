"""Before a run starts: completing its settings, and checking that its model, device, corpus and memory suit them."""

import os
import shutil
from collections.abc import Callable

from tinygpt.checkpoints import leanexe_json
from tinygpt.data.datasets import Dataset
from tinygpt.data.fitting import read_tokenizer_file
from tinygpt.data.windows import every_start
from tinygpt.engines.fused.spec import is_traced
from tinygpt.engines.registry import ENGINES, choose_engine, engine_spec, process_bytes
from tinygpt.inference.sampling import usable_prompt
from tinygpt.models.mup import rate_factors
from tinygpt.models.registry import trained_parameters
from tinygpt.settings.run import Settings
from tinygpt.system.errors import CompileError, InputError, Problems, warn_once
from tinygpt.system.hardware import has_device, known_gpus
from tinygpt.system.limits import available_memory, readable_bytes
from tinygpt.training.own_code import check_own_code, check_schedule, tracing_obstacle
from tinygpt.training.schedules import run_length


def resolve_auto(settings: Settings, choose: Callable[[Settings], Settings] = choose_engine) -> Settings:
    """Replace every `auto` with a choice and hash the tokenizer file, so that the run can get its id and be trained.

    By default it chooses for this machine. Raises InputError if the model cannot take the context.
    """
    if settings.data.tokenizer_file is not None:
        _, sha256 = read_tokenizer_file(settings.data.tokenizer_file)
        data = settings.data.model_copy(update={"tokenizer": "file", "tokenizer_sha256": sha256})
        settings = settings.model_copy(update={"data": data})
    _check_context(settings)
    return choose(settings)


def fallback_reason(asked: Settings, chosen: Settings, vocabulary: Callable[[], int]) -> str | None:
    """Why a model that `auto` would give to the fused engine must train on the CPU with PyTorch instead."""
    if chosen.engine == "fused":
        try:
            ENGINES["fused"].warm_up(chosen)
        except CompileError as error:
            return str(error)
    if chosen.device != "cpu" or asked.engine == "torch" or not is_traced(chosen):
        return None
    if chosen.engine == "torch":
        needs = ENGINES["fused"].obstacles(asked)
        return f"the fused engine needs {' and '.join(needs)}" if needs else None
    return tracing_obstacle(chosen, vocabulary()) if chosen.own_code() else None


def with_fallback(
    asked: Settings, vocabulary: Callable[[Settings], int], resolve: Callable[[Settings], Settings] = resolve_auto
) -> Settings:
    """Like `resolve`, but what cannot be compiled or traced faithfully goes to the torch engine, with a line on why."""
    chosen = resolve(asked)
    if not (reason := fallback_reason(asked, chosen, lambda: vocabulary(chosen))):
        return chosen
    if asked.engine == "fused":
        raise InputError(f"{reason}. Use the torch engine instead.")
    warn_once(f"{reason}, so it trains on the slower torch engine")
    return resolve(asked.model_copy(update={"engine": "torch"}))


def _check_context(settings: Settings) -> None:
    if leanexe_json.applies(settings) and settings.context > leanexe_json.LONGEST_CONTEXT:
        raise InputError(f"the leanexe model takes a context from 1 to 1,024, not {settings.context}")
    model, rows = settings.model, [row for row, _ in settings.model.active_tiles or ()]
    if model.tile and rows and max(rows) * model.tile >= settings.context:
        raise InputError(
            f"model.active_tiles has row {max(rows)}, but context {settings.context} makes rows 0 to "
            f"{(settings.context - 1) // model.tile} of size {model.tile}"
        )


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


def check_model(settings: Settings, vocabulary: int) -> None:
    """Raise InputError if a user's own code cannot train, or the optimizer or its groups do not suit the model."""
    check_own_code(settings, vocabulary)
    _check_mup(settings, vocabulary)
    if settings.optimizer.groups:
        trained = trained_parameters(settings.model, vocabulary, settings.context)
        settings.optimizer.check_groups({name: axes for name, (_, axes) in trained.items()})


def _check_mup(settings: Settings, vocabulary: int) -> None:
    model, optimizer = settings.model, settings.optimizer
    if "base_width" in model.options and model.base_width is None:
        warn_once("model.options.base_width changes no learning rate. For muP, set model.base_width instead")
    if not rate_factors(model, vocabulary, settings.context):
        return
    if optimizer.is_own:
        raise InputError(
            f"muP's rates depend on the update rule, and that of {optimizer.kind} is unknown. Set "
            "model.base_width=none, and tune each width."
        )
    if optimizer.kind == "adam" and (
        optimizer.weight_decay or any(it.weight_decay for it in optimizer.groups.values())
    ):
        raise InputError(
            "adam adds its weight decay to the gradient, and muP does not carry that to another width. Set "
            "optimizer.kind=adamw."
        )


def check_dataset(settings: Settings, dataset: Dataset, corpus_name: str) -> None:
    """Raise InputError if a split is too short for the context, and warn of an unsuitable prompt.

    `check_model` is called here too, since it needs the vocabulary.
    """
    context = settings.context
    of_bytes = dataset.tokenizer.kind in ("bytes", "seen-bytes")
    problems = Problems()
    for name, tokens in (("training", dataset.training), ("validation", dataset.validation)):
        if not every_start(tokens, context):
            problems.add(
                f"corpus {corpus_name}: its {name} split has {len(tokens)} {'bytes' if of_bytes else 'tokens'}, and "
                f"context {context} needs at least {context + 1}. Use a longer corpus or a shorter context."
            )
    with problems.gather():
        check_model(settings, dataset.tokenizer.vocabulary)
    problems.check()
    check_schedule(settings, run_length(settings, dataset.training_tokens, dataset.tokenizer.vocabulary).schedule)
    prompt = settings.generation.prompt
    if settings.generation.enabled and (usable := usable_prompt(prompt, dataset.tokenizer)) != prompt:
        warn_once(f"corpus {corpus_name} lacks some characters of generation.prompt; the sample continues {usable!r}")


def check_memory(settings: Settings, dataset: Dataset) -> None:
    vocabulary = dataset.tokenizer.vocabulary
    places = [("memory", process_bytes(settings, vocabulary), available_memory())]
    if (on_gpu := engine_spec(settings).gpu_bytes(settings, vocabulary)) and has_device("cuda"):
        places.append(("GPU memory", on_gpu, max(gpu.total_bytes for gpu in known_gpus())))
    for place, needed, available in places:
        if needed > available:
            raise InputError(
                f"a run needs about {readable_bytes(needed)} of {place}, and {readable_bytes(available)} is available. "
                "Lower training.batch_size, context or the model's size; `tinygpt describe` shows the estimate."
            )
