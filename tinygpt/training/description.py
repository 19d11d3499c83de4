"""A run's size before it is trained: its layers, FLOPs, memory and length."""

from typing import Any

from tinygpt.data.datasets import Dataset
from tinygpt.data.fitting import load_tokenizer_file
from tinygpt.engines.registry import engine_spec, process_bytes
from tinygpt.models.mup import rate_factors
from tinygpt.models.registry import PASSES, layers, non_embedding_parameters, trained_parameters
from tinygpt.own_code.sizes import sizes_of
from tinygpt.settings.run import Settings
from tinygpt.training.checks import check_model
from tinygpt.training.own_code import check_schedule, own_groups
from tinygpt.training.schedules import run_length


def describe(settings: Settings, dataset: Dataset | None) -> dict[str, Any]:
    """Work out a run's sizes, as JSON values. The settings must have been through `resolve_auto`.

    Without a dataset, the values that depend on the corpus are None.
    """
    vocabulary = vocabulary_of(settings, dataset)
    check_model(settings, vocabulary)
    own = sizes_of(settings.model.factory, vocabulary, settings.context) if settings.model.is_own else None
    per_step = PASSES * settings.training.batch_size
    sizes: list[dict[str, Any]] = [
        {"name": name, "shape": list(shape), "parameters": parameters, "flops_per_step": per_step * flops}
        for name, shape, parameters, flops in layers(settings.model, vocabulary, settings.context)
    ]
    length = run_length(settings, dataset.training_tokens if dataset else 10**18, vocabulary)
    has_length = dataset or settings.training.steps or settings.training.tokens or settings.training.flops
    if has_length:
        check_schedule(settings, length.schedule)
    return {
        "recipe": settings.recipe,
        "engine": settings.engine,
        "device": settings.device,
        "precision": settings.precision,
        "vocabulary": vocabulary,
        "parameters": sum(size["parameters"] for size in sizes),
        "non_embedding_parameters": non_embedding_parameters(settings.model, vocabulary, settings.context),
        "flops_per_step": sum(size["flops_per_step"] for size in sizes),
        "memory_bytes": process_bytes(settings, vocabulary),
        "gpu_memory_bytes": engine_spec(settings).gpu_bytes(settings, vocabulary),
        "steps": length.steps if has_length else None,
        "steps_per_epoch": length.epoch if dataset else None,
        "training_tokens": dataset.training_tokens if dataset else None,
        "validation_tokens": dataset.validation_tokens if dataset else None,
        "layers": sizes,
        "uncounted_work": own.uncounted_share if own else None,
        "updates": _updates(settings, vocabulary),
        "settings": settings.model_dump(mode="json"),
    }


def _updates(settings: Settings, vocabulary: int) -> list[dict[str, Any]]:
    """For each trained parameter: its role, and the rule, peak rate and weight decay that it gets."""
    optimizer, mup, rows = settings.optimizer, rate_factors(settings.model, vocabulary, settings.context), []
    own = own_groups(settings, vocabulary) if optimizer.is_own else None
    for name, (role, axes) in trained_parameters(settings.model, vocabulary, settings.context).items():
        given = optimizer.treatment(name, axes, role == "matrix", mup)
        rule = "adamw" if optimizer.kind == "muon" and not given.uses_muon else optimizer.kind
        rate = given.rate * optimizer.learning_rate
        decay: float | None = float(f"{given.weight_decay:.12g}")
        if own is not None:  # It may give each parameter a rate of its own, or none.
            rule, group = ("none", {"lr": 0.0}) if (its := own[name]) is None else (rule, its)
            rate, decay = group.get("lr", rate), group.get("weight_decay")
        rate = float(f"{rate:.12g}")
        rows.append({"name": name, "role": role, "optimizer": rule, "learning_rate": rate, "weight_decay": decay})
    return rows


def vocabulary_of(settings: Settings, dataset: Dataset | None) -> int:
    """Without a dataset, the one that the settings suggest."""
    if dataset:
        return dataset.tokenizer.vocabulary
    data = settings.data
    if data.tokenizer == "file":
        return load_tokenizer_file(data).vocabulary
    return 256 if data.tokenizer == "bytes" else data.vocabulary
