"""Reading a sweep's files, `--set` and flags into one description: its name, arms, axes and settings."""

import logging
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinygpt.data.reading.sources import CorpusSource
from tinygpt.execution.slurm.options import SlurmOptions
from tinygpt.settings.layers import Layer, flatten
from tinygpt.settings.resolve import is_setting, unknown_key, warn_of_replaced_values
from tinygpt.sweeps.spec.axes import Axes, is_about_settings, listed
from tinygpt.sweeps.spec.corpus_entries import checked_name, in_place_of, read_entry
from tinygpt.sweeps.spec.decision_rule import RULE_KEYS, RuleValue, read_rule_value
from tinygpt.sweeps.spec.seeds import parse_seeds
from tinygpt.sweeps.spec.starting_weights import START_KEYS, StartOptions
from tinygpt.sweeps.spec.tune_table import SPACE_EXAMPLE, TuneOptions
from tinygpt.system.errors import InputError, Problems

_OWN_KEYS = (
    "name",
    "seeds",
    "contexts",
    "corpora",
    "validation",
    "grid",
    "exclude",
    "stall_seconds",
    "arms",
    "tune",
    "slurm",
    *RULE_KEYS,
    *START_KEYS,
)
_SPELLINGS = {
    **dict.fromkeys(["seed", "grid.seed", "grid.seeds"], "seeds"),
    **dict.fromkeys(["context", "contexts", "grid.contexts"], "grid.context"),
    **dict.fromkeys(["grid.corpus", "grid.corpora"], "corpora"),
    "validation": "data.validation",
}

_log = logging.getLogger(__name__)


@dataclass
class SweepSpec:
    name: str = "sweep"
    seeds: list[int] | None = None
    """None leaves the seed to the recipe."""
    corpora: list[CorpusSource] | None = None
    layers: list[Layer] = field(default_factory=list)
    """Each layer's plain settings, which all arms share."""
    arms: dict[str | None, Axes] = field(default_factory=dict)
    """By name. A sweep without arms has one, named None."""
    exclusions: list[dict[str, Any]] = field(default_factory=list)
    stall_seconds: float = 1800
    rule: dict[str, RuleValue] = field(default_factory=dict)
    """The values given for `RULE_KEYS`."""
    tune: TuneOptions | None = None
    slurm: SlurmOptions | None = None
    start_from: StartOptions = field(default_factory=StartOptions)


def merge_layers(layers: Sequence[Layer], name: str, problems: Problems) -> SweepSpec:
    """Later layers override earlier ones. A mistake is noted and left out, so that the rest can still be checked."""
    spec = SweepSpec(name=name)
    warn_of_replaced_values(layers, _SPELLINGS)
    split = [split_arms(layer, lambda key: is_about_settings(_SPELLINGS.get(key, key)), problems) for layer in layers]
    shared = [_respelled(layer, problems) for layer, _ in split]
    for layer, _ in split:
        for written, value in layer.values.items():
            with problems.gather(layer.where(written.removeprefix("grid."))):
                if not is_about_settings(key := _SPELLINGS.get(written, written)):
                    _read_sweep_key(spec, key, value, layer)

    spec.layers = [replace(it, values={k: v for k, v in it.values.items() if is_setting(k)}) for it in shared]

    # An arm overrides the file that it stands in, and is overridden by what comes later, as an axis is.
    names: list[str | None] = list(dict.fromkeys(name for _, arms in split for name in arms))
    for arm in names or [None]:
        axes, own_keys = Axes(), set[str]()
        for layer, (_, arms) in zip(shared, split, strict=True):
            for key in sorted(own_keys & layer.values.keys()):
                _log.warning("%s%s replaces the value that arm %s gives it", layer.where(key), key, arm)
            axes.add(replace(layer, values={k: v for k, v in layer.values.items() if is_about_settings(k)}), problems)
            if arm in arms:
                axes.add(own := _arm_layer(arms[arm], problems), problems)
                own_keys |= own.values.keys()
        with problems.gather(f"arm {arm!r}: "):
            spec.arms[arm if arm is None else checked_name(arm)] = axes
    for warning in dict.fromkeys(warning for axes in spec.arms.values() for warning in axes.warnings):
        _log.warning("%s", warning)
    if any(axes.space for axes in spec.arms.values()):
        spec.tune = spec.tune or TuneOptions()
    elif spec.tune and not problems.found:
        problems.add(f"[tune] has nothing to search. Give it a range or a list, such as {SPACE_EXAMPLE}.")
    return spec


def _respelled(layer: Layer, problems: Problems) -> Layer:
    """The layer with each key in its one spelling."""
    written_as: dict[str, str] = {}
    for written in layer.values:
        if (first := written_as.setdefault(_SPELLINGS.get(written, written), written)) != written:
            problems.add(
                f"{layer.where(written.removeprefix('grid.'))}{first} and {written} set the same thing. Keep one."
            )
    return replace(layer, values={key: layer.values[written] for key, written in written_as.items()})


def _arm_layer(layer: Layer, problems: Problems) -> Layer:
    """An arm's keys, less those that it may not have."""
    values = {}
    for key, value in _respelled(layer, problems).values.items():
        if is_about_settings(key):
            values[key] = value
        elif key.startswith("tune.") and key.removeprefix("tune.") in TuneOptions.model_fields:
            problems.add(f"{layer.where(key)}every arm is tuned with the same effort. Move {key} to [tune].")
        elif key.partition(".")[0] in _OWN_KEYS:
            problems.add(f"{layer.where(key)}{key} is the same for all arms. Move it above the file's first table.")
        else:
            problems.add(layer.where(key) + unknown_key(key))
    # One context is a plain value here, as a model's context often goes with its other settings.
    if isinstance(values.get("grid.context"), int):
        values["context"] = values.pop("grid.context")
    return replace(layer, values=values)


def _read_sweep_key(spec: SweepSpec, key: str, value: Any, layer: Layer) -> None:
    if key == "name":
        spec.name = checked_name(value)
    elif key == "seeds":
        spec.seeds = parse_seeds(value)
    elif key == "corpora":
        earlier, spec.corpora = spec.corpora, []
        problems = Problems()
        for item in listed(key, value):
            with problems.gather():
                spec.corpora += in_place_of(earlier, read_entry(item, layer.folder))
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
    elif key.startswith("validation."):
        raise InputError(
            "validation is a path in quotes. data.column and data.format say how to read it, and a corpus can have a "
            "table of its own."
        )
    elif key.startswith("exclude."):
        raise InputError("an exclusion starts with [[exclude]], in double brackets")
    elif key in RULE_KEYS:
        earlier_metric = spec.rule["metric"].value if "metric" in spec.rule else None
        if key == "metric" and earlier_metric not in (None, value) and "maximize" not in layer.values:
            spec.rule.pop("maximize", None)  # It was said of the earlier metric.
        spec.rule[key] = RuleValue(None, layer.where(key), is_refused=True)
        spec.rule[key] = RuleValue(read_rule_value(key, value), layer.where(key))
    elif key.startswith("baseline."):  # baseline = { context = 4 }
        table = {
            name.removeprefix("baseline."): it for name, it in layer.values.items() if name.startswith("baseline.")
        }
        spec.rule["baseline"] = RuleValue(read_rule_value("baseline", table), layer.where("baseline"))
    elif key == "stall_seconds":
        spec.stall_seconds = _seconds(value)
    elif key in START_KEYS or key.startswith("where."):
        spec.start_from = spec.start_from.with_key(key, value, layer)
    elif key.startswith("tune.") and key.removeprefix("tune.") not in _OWN_KEYS:
        spec.tune = (spec.tune or TuneOptions()).with_key(key.removeprefix("tune."), value)
    elif key.startswith("slurm.") and key.removeprefix("slurm.") not in _OWN_KEYS:
        spec.slurm = (spec.slurm or SlurmOptions()).with_key(key.removeprefix("slurm."), value)
    elif key == "slurm":
        if value != {}:
            raise InputError(
                '[slurm] is a table, with lines such as queue = "short". --slurm gives the number of jobs.'
            )
    elif key == "tune":
        raise InputError(f"[tune] is a table, with lines such as {SPACE_EXAMPLE}")
    elif "." in key and (own := key.rpartition(".")[2]) in _OWN_KEYS:
        raise InputError(f"{own} stands below [{key.rpartition('.')[0]}]. Move it above the file's first table.")
    elif key == "grid":
        raise InputError('[grid] is a table, with lines such as "optimizer.learning_rate" = [1e-3, 3e-3]')
    elif key == "corpus":
        raise InputError("unknown key 'corpus'. Did you mean 'corpora'?")
    else:
        raise InputError(unknown_key(key, _OWN_KEYS))


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise InputError(f"stall_seconds is {reprlib.repr(value)}, but should be a positive number")
    return seconds


def _exclusion(rule: Any) -> dict[str, Any]:
    if not isinstance(rule, Mapping) or not rule:
        raise InputError("each [[exclude]] needs the values to leave out, such as context = 128")
    flat = flatten(rule)
    if unknown := [key for key in flat if not is_setting(key) and key not in ("corpus", "arm")]:
        raise InputError(*(f"[[exclude]] has the {unknown_key(key, ['corpus', 'arm'])}" for key in unknown))
    if "seed" in flat:
        flat["seed"] = parse_seeds(flat["seed"])
    return flat


_EXAMPLE = "An arm is a table with a name, such as [arms.muon], followed by its settings."


def split_arms(layer: Layer, is_known: Callable[[str], bool], problems: Problems) -> tuple[Layer, dict[str, Layer]]:
    """The layer without its arms, and a layer for each of them, by name. `is_known` tells an arm's possible keys."""
    rest: dict[str, Any] = {}
    arms: dict[str, dict[str, Any]] = {}
    for key, value in layer.values.items():
        top, *parts = key.split(".")
        if top != "arms":
            rest[key] = value
        elif parts and value == {}:
            arms.setdefault(".".join(parts), {})
        elif len(parts) < 2 or is_known(".".join(parts)):
            problems.add(f"{layer.where(key)}{key} names no arm. {_EXAMPLE}")
        else:
            # A name in quotes may have dots, so it ends where a known key begins.
            cut = next((at for at in range(1, len(parts)) if is_known(".".join(parts[at:]))), 1)
            arms.setdefault(".".join(parts[:cut]), {})[".".join(parts[cut:])] = value
    own = {
        name: Layer(values, f"{layer.origin}, arm {name}".removeprefix(", "), layer.folder, _lines(layer.text, name))
        for name, values in arms.items()
    }
    return replace(layer, values=rest, text=_lines(layer.text, None)), own


def _lines(text: str, arm: str | None) -> str:
    """A file's text with all lines blank but those of this arm, or of no arm. Messages take line numbers from it."""
    start = (
        r"\s*\[?\s*arms\s*[.\]]" if arm is None else rf"""\s*\[?\s*(arms\s*\.\s*)?["']?{re.escape(arm)}["']?\s*[.\]=]"""
    )
    kept, is_inside = [], False
    for line in text.split("\n"):
        is_named = bool(re.match(start, line))
        if re.match(r"\s*\[+\s*[A-Za-z\"']", line):
            is_inside = is_named
        kept.append(line if (is_inside or is_named) == (arm is not None) else "")
    return "\n".join(kept)
