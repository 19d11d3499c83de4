"""Saving each group's settings as a recipe file, which gives that group's run ids again."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.own_code.snapshots import Reference
from tinygpt.reports.text.formatting import visible
from tinygpt.settings.layers import as_toml, toml_key
from tinygpt.settings.own_code import CODE_KEYS, PIECES
from tinygpt.settings.resolve import fields
from tinygpt.store.inputs import fetch_code
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError
from tinygpt.system.paths import EarlierFiles, write_whole
from tinygpt.system.store_paths import slug

_MARK = "# Saved by tinygpt"
# The recipe's name, the seed, and what is filled in from files.
_LEFT_OUT = ("recipe", "seed", "data.tokenizer_sha256", "data.validation_sha256", *CODE_KEYS)


def write_recipes(store: Store, comparison: Comparison, folder: Path) -> list[Path]:
    """Write a file for each group, named after its label, and return their paths.

    A group with a user's own code gets a folder, with the stored source beside its recipe. Only a recipe that this
    wrote is ever replaced, and it is kept, since it may have been edited.
    """
    if not comparison.groups:
        raise InputError(f"--save-recipes: {comparison.title} has no group yet. Let its tuning finish first.")
    if any(group.pools for group in comparison.groups):
        raise InputError("--save-recipes needs groups of one configuration each, and --by pools several. Drop --by.")
    several = len({group.scored_on for group in comparison.groups}) > 1
    names = [slug(f"{it.corpus} " * several + it.label.replace("arm=", "")) for it in comparison.groups]
    uses = Counter(name.lower() for name in names)
    recipes, files = [], []
    for name, group in zip(names, comparison.groups, strict=True):
        name += f"-{group.newest.config_id[:8]}" * (uses[name.lower()] > 1)
        kinds, sources = _own_code(store, group.newest.values)
        place = folder / name if sources else folder
        recipes.append(place / f"{name}.toml")
        files += [(recipes[-1], _recipe(group, kinds)), *((place / path, text) for path, text in sources)]
    try:
        for path, text in files:
            if path.exists() and not (
                path.read_bytes() == text.encode() or path.read_bytes().startswith(_MARK.encode())
            ):
                raise InputError(f"--save-recipes would replace {path}, which it did not write. Choose another folder.")
        for path, text in files:
            write_whole(path, text.encode(), earlier=EarlierFiles(path))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Give --save-recipes another folder.") from None
    return recipes


def _own_code(store: Store, settings: Mapping[str, Any]) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """The settings that name a user's code from the recipe's folder, and that code by its paths there."""
    kinds, sources, folders = {}, [], dict[str, str]()
    for name, piece in PIECES.items():
        if code := settings.get(piece.code_key):
            kind, files = fetch_code(store, code).as_folder(settings[piece.name_key])
            # Pieces from one file share its globals, so it stays one file. Others may have files of the same name.
            below = folders.setdefault(code, f"{name}/") * Reference.parse(kind).is_file
            kinds[piece.name_key] = below + kind
            sources += [(below + path, text) for path, text in files.items()]
    return kinds, list(dict.fromkeys(sources))


def _recipe(group: Group, kinds: Mapping[str, str]) -> str:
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
        f"{toml_key(key)} = {as_toml(value)}" + "  # tuned" * (key in tuned)
        for key, value in {**configuration.values, **kinds}.items()
        if key not in _LEFT_OUT and (key in tuned or key not in defaults or value != defaults[key])
    ]
    return "\n".join([*map(visible, comments), "", *lines, ""])
