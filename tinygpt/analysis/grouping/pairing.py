"""Which groups train on the same batches for a seed, and so are compared seed by seed.

Both engines draw the windows' starts from one generator, as whole numbers below the training split's length less the
context. That generator has a seed of its own, so the model, the optimizer, the engine, the device, the precision and a
user's code change no batch. Only under `training.streams = "single"` do the initial weights draw from it first.

Pairing is valid whether or not the runs are correlated. A mistake here costs seeds, and cannot make a verdict wrong.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tinygpt.data.datasets import BYTE_TOKENIZERS
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.settings.identity import is_identifying
from tinygpt.settings.layers import flatten
from tinygpt.settings.run import Settings
from tinygpt.store.records import Configuration

_DEFAULTS = flatten(Settings().model_dump(mode="json"))
_OF_BATCHES = ("context", "training.batch_size", "training.batches")
_OF_TOKENS = [key for key in _DEFAULTS if key.startswith("data.") and is_identifying(key)]
# These decide how many random numbers the initial weights take.
_OF_WEIGHTS = (
    *("model.kind", "model.width", "model.layers", "model.positions", "model.feedforward", "model.feedforward_ratio"),
    *("model.tied_head", "model.init", "model.token_std", "model.position_std", "model.neuron_ratio"),
)
_LEANEXE = flatten({"model": LEANEXE_MODEL.model_dump(mode="json")})


def batches_of(configurations: Iterable[Configuration]) -> set[str]:
    """A value that is equal for two groups, given by their configurations, if they share their batches.

    A run's parent is part of its batches' seed. But where each seed continues a run of its own, the parents may have
    shared theirs, and a kept state goes on with them. Such groups are paired with each other.
    """
    by_group: dict[str, list[Configuration]] = {}
    for each in configurations:
        by_group.setdefault(each.group_id, []).append(each)
    found = set()
    for its in by_group.values():
        parents = {each.parent and each.parent.fingerprint for each in its}
        parent = parents.pop() if len(parents) == 1 else "one for each seed"
        found.add(repr([its[0].corpus_sha256, parent, _deciding_values(its[0].values)]))
    return found


def _deciding_values(given: Mapping[str, Any]) -> list[Any]:
    values, keys = _DEFAULTS | dict(given), [*_OF_BATCHES, *_OF_TOKENS]  # An earlier release had fewer settings.
    if values["data.tokenizer"] in (*BYTE_TOKENIZERS, "characters"):
        values["data.vocabulary"] = None
    if values["training.streams"] == "single" and values["training.batches"] != "sequential":
        keys += _OF_WEIGHTS
        if values["model.code"]:  # The engine gives a user's model the batches of this one.
            values |= _LEANEXE
    elif values["data.tokenizer"] in BYTE_TOKENIZERS:  # They number the same tokens differently.
        values["data.tokenizer"] = "bytes"
    return [values[key] for key in keys] + sorted(it for it in values.items() if it[0].startswith("data.options."))
