"""Run ids. A run is named by a hash of what determines its result, and of nothing else."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.data import READING_KEYS
from tinygpt.settings.own_code import PIECES
from tinygpt.settings.run import Settings

# These describe one machine or one attempt, so no checkpoint records them.
_LOCAL = ("checkpoint", "data.tokenizer_file", *READING_KEYS)
# Nor does any of these change a run's weights or losses: the recipe's name is a label, and sampling follows training.
_NOT_IDENTIFYING = (*_LOCAL, "recipe", "generation")

OWN_CODE_NUMERICS_VERSION = 2
"""The numerics version of runs with a user's own code, on an engine at version 1. It rises with the engine's. Runs of
another version are neither reused nor pooled."""

FIRST_TUNING_SEED = 2**52 + 4_000_000_000
"""Tuning draws its seeds from here on. No sweep file names them by accident, and their low 32 bits differ from those
of usual and nightly seeds too."""
TUNING_SEEDS = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1000)


def is_tuning_seed(seed: int) -> bool:
    """Whether this seed is one of those that are set aside for tuning."""
    return seed in TUNING_SEEDS


def is_identifying(key: str) -> bool:
    """Whether the setting with this dotted key is part of a run's id."""
    return key not in _NOT_IDENTIFYING and key.partition(".")[0] not in _NOT_IDENTIFYING


def identifying_settings(settings: Settings) -> dict[str, Any]:
    """The settings that are hashed into a `config_id`. The seed is not among them: `run_id` adds it."""
    return _with_code_files(_non_default(settings, (*_NOT_IDENTIFYING, "seed")), lambda path: "")


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """The settings that a checkpoint records."""
    return _with_code_files(_non_default(settings, _LOCAL), os.path.basename)


def _with_code_files(facts: dict[str, Any], shortened: Callable[[str], str]) -> dict[str, Any]:
    """The path of a user's file is only a label, since `code` has the hash of its content."""
    for table, name, _ in PIECES.values():
        if (reference := Reference.parse(facts.get(table, {}).get(name, ""))).is_file:
            facts[table][name] = str(reference._replace(place=shortened(reference.place)))
    return facts


def _non_default(settings: Settings, left_out: Sequence[str]) -> dict[str, Any]:
    """The settings that differ from their defaults, without the keys in `left_out`.

    Defaults never change. Leaving them out means that a setting added in a later release changes no id.
    """
    facts = settings.model_dump(mode="json", exclude_defaults=True)
    for table, _, name in (key.rpartition(".") for key in left_out):
        (facts.get(table, {}) if table else facts).pop(name, None)
    return {key: value for key, value in facts.items() if value != {}}


def digest(facts: object, length: int = 20) -> str:
    """The first `length` hex digits of the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:length]


def config_id(settings: Settings, corpus_sha256: str, numerics_version: int) -> str:
    """The id shared by runs that differ only in their seed. Every `auto` must have been resolved."""
    assert "auto" not in (settings.engine, settings.device)
    return digest([identifying_settings(settings), corpus_sha256, numerics_version])


def run_id(config: str, seed: int) -> str:
    return digest([config, seed])


def experiment_id(settings: Settings, corpus_sha256: str) -> str:
    """Like `config_id`, but the same on every engine, so that a seed trained on two of them counts once."""
    facts = identifying_settings(settings)
    facts.pop("engine", None)
    return digest([facts, corpus_sha256, *([OWN_CODE_NUMERICS_VERSION] if settings.own_code() else [])])


def stream_seed(seed: int, purpose: str) -> int:
    """The seed of one of a run's independent random streams.

    It is a hash, so every bit of the run's seed counts, although PyTorch's CPU generator reads only 32 bits.
    """
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little") >> 1
