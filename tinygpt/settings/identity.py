"""A run is named by what determines it."""

import hashlib
import json
from typing import Any

from tinygpt.settings.run import Settings

# Labels, locations, and what is done with a model rather than to it.
_LEFT_OUT: dict[str, Any] = {"recipe": True, "checkpoint": True, "generation": True, "data": {"tokenizer_file"}}


def digest(facts: object, length: int = 20) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:length]


def _determining(settings: Settings) -> dict[str, Any]:
    """Defaults are left out, so that a setting added later changes no id."""
    facts = settings.model_dump(mode="json", exclude_defaults=True, exclude=_LEFT_OUT | {"seed": True})
    return {key: value for key, value in facts.items() if value != {}}


def config_id(settings: Settings, corpus_sha256: str, numerics_version: int) -> str:
    """The name shared by runs that differ only in their seed. The engine and device must be settled."""
    assert "auto" not in (settings.engine, settings.device)
    return digest([_determining(settings), corpus_sha256, numerics_version])


def run_id(config: str, seed: int) -> str:
    return digest([config, seed])


def experiment_id(settings: Settings, corpus_sha256: str) -> str:
    """Like `config_id`, but the same on either engine: a seed that both trained is one piece of evidence."""
    facts = _determining(settings)
    facts.pop("engine", None)
    return digest([facts, corpus_sha256])
