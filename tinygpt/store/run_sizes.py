"""The size of a stored run's model, and what it cost to train. This builds no model, and runs no user's code."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tinygpt.models.registry import flops_per_token, non_embedding_parameters, parameter_count
from tinygpt.settings.model import ModelSettings


class RunSize(NamedTuple):
    flops: float
    non_embedding_parameters: int


def run_size(row: Mapping[str, Any]) -> RunSize:
    """Of a stored row of the `runs` table. Runs of earlier releases lack these in `extra`, so they are worked out."""
    settings, extra = (json.loads(it) if isinstance(it, str) else it for it in (row["settings"], row["extra"]))
    if extra.keys() >= set(RunSize._fields):
        return RunSize(*(extra[name] for name in RunSize._fields))
    model, context = ModelSettings.model_validate(settings["model"]), settings["context"]
    # No row has the vocabulary, but each further token adds the same number of parameters.
    without_tokens, with_one = (parameter_count(model, vocabulary, context) for vocabulary in (0, 1))
    sizes = model, (row["parameters"] - without_tokens) // (with_one - without_tokens), context
    return RunSize(flops_per_token(*sizes) * row["tokens_seen"], non_embedding_parameters(*sizes))


def training_flops(row: Mapping[str, Any]) -> float | None:
    """None for a run that is not stored."""
    return None if row["tokens_seen"] is None else run_size(row).flops
