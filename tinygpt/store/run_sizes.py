"""What a stored run cost to train. This builds no model, and runs no user's code."""

import json
from collections.abc import Mapping
from typing import Any

from tinygpt.models.registry import flops_per_token, parameter_count
from tinygpt.settings.model import ModelSettings


def training_flops(row: Mapping[str, Any]) -> float | None:
    """The FLOPs of a row of the `runs` table, from its `settings`, `extra`, `tokens_seen` and `parameters`."""
    if row["tokens_seen"] is None:
        return None
    settings, extra = (json.loads(it) if isinstance(it, str) else it for it in (row["settings"], row["extra"]))
    model, context = ModelSettings.model_validate(settings["model"]), settings["context"]
    if model.is_own:
        return float(extra["flops_per_token"] * row["tokens_seen"])
    # No row has the vocabulary, but each further token adds the same number of parameters.
    without_tokens, with_one = (parameter_count(model, vocabulary, context) for vocabulary in (0, 1))
    vocabulary = (row["parameters"] - without_tokens) // (with_one - without_tokens)
    return float(flops_per_token(model, vocabulary, context) * row["tokens_seen"])
