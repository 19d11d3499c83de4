"""Reading a sweep's files, `--set` and flags into one description: its name, axes, exclusions and settings."""

import logging
import math
import os
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, get_origin

from tinygpt.data.corpora import locate
from tinygpt.settings.layers import Layer, flatten
from tinygpt.settings.resolve import LENGTHS, fields, unknown_key, warn_of_replaced_values
from tinygpt.settings.section import alternatives
from tinygpt.sweeps.decision_rule import RULE_KEYS, RuleValue, read_rule_value
from tinygpt.sweeps.seeds import parse_seeds
from tinygpt.system.errors import InputError, Problems, did_you_mean

_OWN_KEYS = ("name", "seeds", "contexts", "corpora", "grid", "exclude", "stall_seconds", *RULE_KEYS)
_SPELLINGS = {
    **dict.fromkeys(["seed", "grid.seed", "grid.seeds"], "seeds"),
    **dict.fromkeys(["context", "contexts", "grid.contexts"], "grid.context"),
    **dict.fromkeys(["grid.corpus", "grid.corpora"], "corpora"),
}
_LONGEST_NAME = 200

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusSource:
    location: str
    name: str | None


@dataclass(frozen=True)
class Axis:
    values: Sequence[Any]
    layer: int
    """The index of the layer that gave it, and that its values override."""


@dataclass
class SweepSpec:
    name: str = "sweep"
    seeds: list[int] | None = None
    """None leaves the seed to the recipe."""
    corpora: list[CorpusSource] | None = None
    axes: dict[str, Axis] = field(default_factory=dict)
    exclusions: list[dict[str, Any]] = field(default_factory=list)
    stall_seconds: float = 1800
    rule: dict[str, RuleValue] = field(default_factory=dict)
    """The values given for `RULE_KEYS`."""
    layers: list[Layer] = field(default_factory=list)
    """Each layer's plain settings."""

    def layers_at(self, point: Mapping[str, Any]) -> list[Layer]:
        """The layers of one point of the grid."""
        layers = []
        for index, layer in enumerate(self.layers):
            layers.append(layer)
            if values := {key: value for key, value in point.items() if self.axes[key].layer == index}:
                layers.append(replace(layer, values=values))
        return layers


def merge_layers(layers: Sequence[Layer], name: str, problems: Problems) -> SweepSpec:
    """Later layers override earlier ones. A mistake is noted and left out, so that the rest can still be checked."""
    spec = SweepSpec(name=name)
    warn_of_replaced_values(layers, _SPELLINGS)
    for layer in layers:
        settings = {key: value for key, value in layer.values.items() if key in fields() and key not in _SPELLINGS}
        for key in list(settings):
            if isinstance(settings[key], list) and not _takes_list(key):
                problems.add(f"{layer.where(key)}{key} takes one value. To vary it, list the values under [grid].")
                del settings[key]
            _override(spec, key)
        spec.layers.append(replace(layer, values=settings))
        written_as: dict[str, str] = {}
        for written, value in layer.values.items():
            key = _SPELLINGS.get(written, written)
            with problems.gather(layer.where(written.removeprefix("grid."))):
                if written_as.setdefault(key, written) != written:
                    raise InputError(f"{written_as[key]} and {written} set the same thing. Keep one.")
                if key not in fields():
                    _read_sweep_key(spec, key, value, layer)
    return spec


def _takes_list(key: str) -> bool:
    return any(get_origin(kind) is tuple for kind in alternatives(fields()[key].annotation))


def _override(spec: SweepSpec, key: str) -> None:
    """A later value replaces an earlier layer's axis, and one kind of length replaces the others."""
    for other in LENGTHS if key in LENGTHS else [key]:
        spec.axes.pop(other, None)


def _read_sweep_key(spec: SweepSpec, key: str, value: Any, layer: Layer) -> None:
    if key == "name":
        spec.name = _name(value)
    elif key == "seeds":
        spec.seeds = parse_seeds(value)
    elif key == "corpora":
        spec.corpora = []
        problems = Problems()
        for item in _listed(key, value):
            with problems.gather():
                spec.corpora.append(_source(item, layer))
        problems.check()
    elif key == "exclude":
        spec.exclusions = []
        problems = Problems()
        for rule in value if isinstance(value, list) else [value]:
            with problems.gather():
                spec.exclusions.append(_exclusion(rule))
        problems.check()
    elif key.startswith("corpora."):
        raise InputError('corpora is a list, as in corpora = [{ name = "poems", path = "poems.txt" }]')
    elif key.startswith("exclude."):
        raise InputError("an exclusion starts with [[exclude]], in double brackets")
    elif key in RULE_KEYS:
        spec.rule[key] = RuleValue(None, layer.where(key), is_refused=True)
        spec.rule[key] = RuleValue(read_rule_value(key, value), layer.where(key))
    elif key.startswith("baseline."):  # baseline = { context = 4 }
        table = {
            name.removeprefix("baseline."): it for name, it in layer.values.items() if name.startswith("baseline.")
        }
        spec.rule["baseline"] = RuleValue(read_rule_value("baseline", table), layer.where("baseline"))
    elif key == "stall_seconds":
        spec.stall_seconds = _seconds(value)
    elif "." in key and (own := key.rpartition(".")[2]) in _OWN_KEYS:
        raise InputError(f"{own} stands below [{key.rpartition('.')[0]}]. Move it above the file's first table.")
    elif key.startswith("grid."):
        axis = key.removeprefix("grid.")
        if axis not in fields():
            raise InputError(f"[grid] has the {unknown_key(axis)}")
        if axis == "context" and isinstance(value, str):
            value = value.split(",")
        if axis != "context" and axis in layer.values:
            _log.warning("%s%s is also in [grid], whose values replace this one", layer.where(axis), axis)
        spec.axes[axis] = Axis(_listed(axis, value), len(spec.layers) - 1)
    elif key == "grid":
        raise InputError('[grid] is a table, with lines such as "optimizer.learning_rate" = [1e-3, 3e-3]')
    elif key == "corpus":
        raise InputError("unknown key 'corpus'. Did you mean 'corpora'?")
    else:
        raise InputError(unknown_key(key, _OWN_KEYS))


def _listed(key: str, value: Any) -> Sequence[Any]:
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise InputError(f"the list of {key} values is empty. Give at least one, or remove it.")
    return values


def _name(value: Any) -> str:
    name = unicodedata.normalize("NFC", str(value).strip())
    is_one_line = {"Cc", "Cs", "Zl", "Zp"}.isdisjoint(map(unicodedata.category, name))
    if not isinstance(value, str | int | date) or not name or len(name) > _LONGEST_NAME or not is_one_line:
        raise InputError(f"a name is one line of 1 to {_LONGEST_NAME} characters, not {reprlib.repr(value)}")
    return name


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise InputError(f"stall_seconds is {reprlib.repr(value)}, but should be a positive number")
    return seconds


def _source(item: Any, layer: Layer) -> CorpusSource:
    table = item if isinstance(item, Mapping) else {"path": item}
    for key in table.keys() - {"name", "path"}:
        raise InputError(f"a corpus has a name and a path, but no {key!r}.{did_you_mean(key, ['name', 'path'])}")
    if not isinstance(table.get("path"), str | os.PathLike):
        raise InputError('a corpus is a path in quotes, or { name = "poems", path = "poems.txt" }')
    return CorpusSource(
        locate(os.fspath(table["path"]), layer.folder), _name(table["name"]) if "name" in table else None
    )


def _exclusion(rule: Any) -> dict[str, Any]:
    if not isinstance(rule, Mapping) or not rule:
        raise InputError("each [[exclude]] needs the values to leave out, such as context = 128")
    flat = flatten(rule)
    if unknown := [key for key in flat if key not in fields() and key != "corpus"]:
        raise InputError(*(f"[[exclude]] has the {unknown_key(key, ['corpus'])}" for key in unknown))
    if "seed" in flat:
        flat["seed"] = parse_seeds(flat["seed"])
    return flat
