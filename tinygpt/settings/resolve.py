"""From layers to validated settings: the recipe first, then each layer in turn.

Merging finds the layer that has the last word on each key, so that a mistake can name its file and line. Settings that
the chosen `kind` of model or optimizer does not take are then dropped, so that they make no second run, and a user's
own code is read, and its hash becomes a setting. Last, pydantic validates what is left.
"""

import json
import logging
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tinygpt.own_code.loading import allow, is_allowed
from tinygpt.own_code.snapshots import Reference, take_snapshot
from tinygpt.settings.data import TASK_OPTIONS
from tinygpt.settings.layers import Layer, read_layer
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.optimizer import OF_BUILT_IN_SCHEDULES, OptimizerSettings, ParameterGroup
from tinygpt.settings.own_code import PIECES, OwnCodeSection, Piece
from tinygpt.settings.run import DEFAULT_RECIPE, Settings
from tinygpt.settings.section import Section, alternatives
from tinygpt.system.errors import InputError, Problems, did_you_mean, reason_of

_log = logging.getLogger(__name__)
_RECIPES = Path(__file__).with_name("recipes")
_OTHER_NAMES = {"lr": "learning_rate", "n_layer": "layers", "n_head": "heads", "n_embd": "width"}
SECTIONS: dict[str, type[OwnCodeSection]] = {"model": ModelSettings, "optimizer": OptimizerSettings}
GROUPS = "optimizer.groups"
LENGTHS = ("training.steps", "training.epochs", "training.tokens", "training.flops")


@cache
def fields(section: type[Section] = Settings) -> dict[str, FieldInfo]:
    """The pydantic field of every setting, by dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, info in section.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            found.update({f"{name}.{key}": inner for key, inner in fields(info.annotation).items()})
        else:
            found[name] = info
    return found


def field_of(key: str) -> FieldInfo | None:
    """The field of a setting, or of a key of a parameter group. A user's own option has none."""
    if in_group := re.fullmatch(rf"{re.escape(GROUPS)}\.[\w-]+\.(\w+)", key):
        return fields(ParameterGroup).get(in_group[1])
    return None if key == GROUPS or key.endswith("options") else fields().get(key)


def kinds_of(key: str) -> list[Any]:
    """The types that a setting takes. Those of a user's own option are not known."""
    return alternatives(field.annotation) if (field := field_of(key)) else []


def is_setting(key: str) -> bool:
    """Whether a dotted key names a setting, or an option of a user's own model or optimizer."""
    return is_option(key) or field_of(key) is not None


def takes_list(key: str) -> bool:
    """Whether one value of this setting may be a list."""
    return is_option(key) or any(get_origin(kind) is tuple for kind in kinds_of(key))


def value_of(settings: Settings, key: str) -> Any:
    """An option that is not set is None. One that is a list comes as a tuple, as other settings' lists do."""
    value: Any = settings
    for name in key.split("."):
        value = getattr(value, name) if isinstance(value, Section) else value.get(name) if type(value) is dict else None
    return _frozen(value)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


@cache
def builtin_recipe(name: str) -> Layer:
    """Read a built-in recipe's own file, `description` included, without any recipe that it builds on."""
    return replace(read_layer(_RECIPES / f"{name}.toml"), origin=f"recipe {name}", text="")


def unknown_key(key: str, others: Sequence[str] = ()) -> str:
    """The error message for an unknown key. It suggests the nearest setting, or the nearest of `others`."""
    known = [*others, *fields()]
    if key in fields() and key.endswith("options"):
        return f"{key!r} is a table. Set one option at a time, such as '{key}.width'."
    if f"{key}.".startswith(f"{GROUPS}."):
        return (
            f"unknown key {reprlib.repr(key) if len(key) > 80 else repr(key)}. A group's keys are {GROUPS}.NAME.match, "
            ".rate, .weight_decay and .muon, with a NAME of letters, digits, _ and -."
        )
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key!r} is a table of settings. Set one of them, such as {inside[0]!r}."
    last = key.rpartition(".")[2].lower().replace("-", "_")
    last = _OTHER_NAMES.get(last, last)
    nearest = get_close_matches(last, [name.rpartition(".")[2] for name in known], n=1, cutoff=0.75)
    alike = [name for name in known if [name.rpartition(".")[2]] == nearest]  # Also when it is in the wrong table.
    hint = did_you_mean(key, alike or known) or (f" Did you mean {alike[0]!r}?" if alike else "")
    return f"unknown key {reprlib.repr(key) if len(key) > 80 else repr(key)}.{hint or ' See `tinygpt describe`.'}"


def resolve(layers: Sequence[Layer]) -> Settings:
    """Merge the recipe and the layers into validated settings.

    Later layers override earlier ones. Raises one InputError with every mistake.
    """
    problems = Problems()
    name, recipe = DEFAULT_RECIPE, [builtin_recipe(DEFAULT_RECIPE)]
    if chooser := next((layer for layer in reversed(layers) if "recipe" in layer.values), None):
        with problems.gather():
            name, recipe = _recipe(chooser, seen=())
    sources: dict[str, Layer] = {}
    for layer in [*recipe, *layers]:
        _apply(layer, sources, problems, is_recipe=any(layer is other for other in recipe))
    _settle_kinds(sources, [*recipe, *layers], problems)
    tree: dict[str, Any] = {"recipe": name}
    for key, layer in sources.items():
        *tables, last = key.split(".")
        table = tree
        for step in tables:
            table = table.setdefault(step, {})
        table[last] = _typed(key, layer)
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError(*problems.found, *_explain(error, sources)) from None
    problems.check()
    return settings


def _recipe(chooser: Layer, seen: tuple[Path, ...]) -> tuple[str, list[Layer]]:
    """The name and the layers of the recipe that a layer asks for. A recipe may build on another."""
    wanted = str(chooser.values["recipe"]).strip()
    if wanted.lower() in recipe_names():
        name, layer = wanted.lower(), builtin_recipe(wanted.lower())
    elif wanted.lower().endswith(".toml"):
        path = (chooser.folder / os.path.expanduser(wanted)).resolve()  # noqa: PTH111
        if path in seen:
            raise InputError(f"recipe {path} builds on itself. Remove its `recipe` line.")
        if path not in chooser.read:
            chooser.read[path] = read_layer(path)
        name, layer, seen = path.stem, chooser.read[path], (*seen, path)
    else:
        hint = did_you_mean(wanted, recipe_names()) or f" Give a .toml file, or one of: {', '.join(recipe_names())}."
        raise InputError(f"{chooser.where('recipe')}unknown recipe {wanted!r}.{hint}")
    return name, [*(_recipe(layer, seen)[1] if "recipe" in layer.values else []), layer]


def _apply(layer: Layer, sources: dict[str, Layer], problems: Problems, *, is_recipe: bool) -> None:
    """Record `layer` as the source of each key that it sets. A run length replaces an earlier one of any kind."""
    if lengths := [key for key in LENGTHS if key in layer.values]:
        if len(lengths) > 1:
            problems.add(f"{layer.where(lengths[1])}{' and '.join(lengths)} each set the run's length. Keep one.")
        for key in LENGTHS:
            sources.pop(key, None)
    for key in layer.values:
        if key == "recipe" or key in lengths[1:] or (is_recipe and key == "description"):
            continue
        if not is_setting(key):
            problems.add(layer.where(key) + unknown_key(key))
        elif is_option(key) and not _is_json(layer.values[key]):
            problems.add(
                f"{layer.where(key)}{key} is {reprlib.repr(layer.values[key])}, but should be a finite number, text, "
                "true, false, or a list or table of those"
            )
        else:
            if is_option(key):  # It replaces a table of options of the same name, and the reverse.
                for other in [it for it in sources if it.startswith(f"{key}.") or key.startswith(f"{it}.")]:
                    del sources[other]
            sources[key] = layer


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _typed(key: str, layer: Layer) -> Any:
    """A layer's value for a key, with a file's path made absolute, and a number made text where text is expected."""
    value = layer.values[key]
    if is_option(key):
        return json.loads(json.dumps(value))  # A tuple becomes the list that a trainer would get.
    if key.endswith("_file") and isinstance(value, str) and "://" not in value and value.strip().lower() != "none":
        return str(layer.folder / os.path.expanduser(value))  # noqa: PTH111
    if isinstance(value, int | float) and str in kinds_of(key):
        return str(value).lower()  # --set generation.prompt=42
    return value


def _explain(error: ValidationError, sources: dict[str, Layer]) -> Iterator[str]:
    """Reword pydantic's errors to name the key, its value, and the file and line that set it."""
    for detail in error.errors():
        place = [str(part) for part in detail["loc"]]
        reason = reason_of(detail)
        if detail["type"] == "too_short":
            reason = "should not be empty. Leave it unset, or give it a value"
        keys = (".".join(place[:depth]) for depth in range(len(place), 0, -1))
        if key := next((key for key in keys if key in sources), None):
            yield f"{sources[key].where(key)}{key} is {reprlib.repr(detail['input'])}, but {reason}"
        else:
            yield f"{'.'.join(place)}: {reason}" if place[1:2] == ["options"] else reason


def _as_typed(value: Any) -> str:
    """Flags arrive as text, which should not show as quotes."""
    return reprlib.repr(value).replace("'", "")


def warn_of_replaced_values(layers: Sequence[Layer], aliases: Mapping[str, str] = {}) -> None:
    """Say which value won where a user may not expect one to lose. `aliases` has other spellings of keys.

    A later layer is meant to override a file's value of the same key. But one kind of length also replaces another, and
    flags replace what the same command gave as overrides.
    """
    seen: dict[str, tuple[str, Layer]] = {}
    for layer in layers:
        for key, value in layer.values.items():
            meaning = aliases.get(key, key).removeprefix("grid.")
            slot = "length" if meaning in LENGTHS else meaning
            old_key, old = seen.get(slot, (key, layer))
            is_other_length = slot == "length" and old_key.removeprefix("grid.") != meaning
            if old is not layer and (is_other_length or (not old.text and str(old.values[old_key]) != str(value))):
                _log.warning(
                    "%s = %s is used, and %s = %s (from %s) is not. Give only one of them",
                    *(key, _as_typed(value), old_key, _as_typed(old.values[old_key]), old.origin),
                )
            seen[slot] = key, layer


def is_option(key: str) -> bool:
    """Whether a dotted key is one of the options of a user's own code or a task, such as `model.options.gate`."""
    tables = (*(f"{table}.options" for table in SECTIONS), *TASK_OPTIONS)
    return key.startswith(tuple(f"{table}." for table in tables)) and all(key.split("."))


def is_of_task(key: str) -> bool:
    return key == "data.examples" or key.startswith(TASK_OPTIONS)


def _settle_kinds(sources: dict[str, Layer], layers: Sequence[Layer], problems: Problems) -> None:
    """Change `sources`, which has the layer that each key's value comes from. `layers` are all of them, in order."""
    if (corpus := sources.get("data.kind")) and corpus.values["data.kind"] != "task":
        for key in list(filter(is_of_task, sources)):
            if (layer := sources.pop(key)).origin != "--from":
                _warn_once(layer, f"{layer.where(key)}{key} applies only to a task, and not to {corpus.origin}")
    for name, piece in PIECES.items():
        table, chooser = piece.table, sources.get(piece.name_key)
        kind = str(chooser.values[piece.name_key] if chooser else fields()[piece.name_key].default).strip()
        reference = Reference.parse(kind)
        # A value that was given before the kind was chosen is meant for another kind, such as the recipe's.
        later = {id(it) for it in layers[next((i for i, it in enumerate(layers) if it is chooser), 0) :]}
        code = sources.pop(piece.code_key, None)
        for key in [key for key in sources if key.startswith(f"{table}.")]:
            if advice := _why_dropped(name, kind, key.removeprefix(f"{table}.")):
                layer, field = sources.pop(key), field_of(key)
                if id(layer) in later and (field is None or layer.values[key] != field.default):
                    _warn_once(layer, f"{layer.where(key)}{key} does not apply to {kind}. {advice}")
        if chooser and reference.is_valid:
            given = code.values[piece.code_key] if code and id(code) in later else None
            with problems.gather():
                sources[piece.code_key] = Layer({piece.code_key: _code_hash(piece, reference, chooser, given)})


def _why_dropped(piece: str, kind: str, name: str) -> str | None:
    """Advice about a key of a piece's table, if this kind of that piece does not take it."""
    is_own, section = Reference.parse(kind).is_valid, SECTIONS.get(piece)
    if piece == "schedule" and is_own and name in OF_BUILT_IN_SCHEDULES:
        return "Your function gives the whole schedule, with any warm-up"
    if section and (is_own or kind.lower() in section.BUILT_IN) and section.is_ignored(name, is_own=is_own):
        return f"If it takes one, set {piece}.options.{name}" if is_own else f"Only your own {piece} takes options"
    return None


def _warn_once(layer: Layer, message: str) -> None:
    if message not in layer.read:
        layer.read[message] = True
        _log.warning("%s", message)


def _code_hash(piece: Piece, reference: Reference, chooser: Layer, given: object) -> str:
    """The hash of the code as it first was read. A `given` hash, as from a trusted checkpoint, stands for its code."""
    if isinstance(given, str) and is_allowed(given):
        return given
    if (key := (chooser.folder, reference.place)) not in chooser.read:
        try:
            chooser.read[key] = allow(take_snapshot(reference, chooser.folder))
        except InputError as error:
            raise InputError(f"{chooser.where(piece.name_key)}{piece.name_key}: {error}") from None
    if given not in (None, "none", chooser.read[key]):
        raise InputError(
            f"{piece.code_key} is not the hash of {reference.place} as it is now. Remove it: it is filled in."
        )
    return str(chooser.read[key])
