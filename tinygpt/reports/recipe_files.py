"""Saving each group's settings as a recipe file, which gives that group's run ids again."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tinygpt.analysis.comparison import Comparison
from tinygpt.analysis.groups import Group
from tinygpt.reports.text import visible
from tinygpt.settings.resolve import fields
from tinygpt.system.errors import InputError
from tinygpt.system.paths import write_whole
from tinygpt.system.store_paths import slug

_MARK = "# Saved by tinygpt"
# The recipe's name, the seed, and what is filled in from files.
_LEFT_OUT = ("recipe", "seed", "data.tokenizer_sha256", "data.validation_sha256", "model.code", "optimizer.code")


def write_recipes(comparison: Comparison, folder: Path) -> list[Path]:
    """Write a file for each group, named after its label. Only files that this wrote are replaced."""
    if not comparison.groups:
        raise InputError(f"--save-recipes: {comparison.title} has no group yet. Let its tuning finish first.")
    if any(group.pools for group in comparison.groups):
        raise InputError("--save-recipes needs groups of one configuration each, and --by pools several. Drop --by.")
    several = len({group.scored_on for group in comparison.groups}) > 1
    names = [slug(f"{it.corpus} " * several + it.label.replace("arm=", "")) for it in comparison.groups]
    uses = Counter(name.lower() for name in names)
    recipes = {
        folder / (f"{name}.toml" if uses[name.lower()] == 1 else f"{name}-{group.newest.config_id[:8]}.toml"): group
        for name, group in zip(names, comparison.groups, strict=True)
    }
    try:
        for path in recipes:
            if path.exists() and not path.read_bytes().startswith(_MARK.encode()):
                raise InputError(f"--save-recipes would replace {path}, which it did not write. Choose another folder.")
        for path, group in recipes.items():
            write_whole(path, _recipe(group).encode())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Give --save-recipes another folder.") from None
    return list(recipes)


def _recipe(group: Group) -> str:
    """It builds on no other recipe, and so lists every setting that is not at its default."""
    configuration = group.newest
    start = " and the same --from" if configuration.facts["parent"] else ""
    comments = [
        f"{_MARK}: {group.label} in the sweep {configuration.facts['sweep_id']}.",
        f"# Give it as --recipe, with the corpus {group.corpus}{start}, for the same runs.",
    ]
    defaults = {key: to_jsonable_python(it.get_default(call_default_factory=True)) for key, it in fields().items()}
    tuned = group.search.space if group.search else {}
    lines = [
        f"{key} = {_toml(value)}" + "  # tuned" * (key in tuned)
        for key, value in configuration.settings.items()
        if key not in _LEFT_OUT and (key in tuned or key not in defaults or value != defaults[key])
    ]
    return "\n".join([*map(visible, comments), "", *lines, ""])


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps("none" if value is None else value, ensure_ascii=False).replace("\x7f", "\\u007f")
