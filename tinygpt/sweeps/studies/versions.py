"""A study's files: reading those that a try used, telling two versions apart, and putting one back."""

import base64
import difflib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from tinygpt.own_code.loading import allowed_snapshot
from tinygpt.own_code.snapshots import MAIN
from tinygpt.settings.layers import Layer, as_toml, read_layer
from tinygpt.store.studies import Idea, Study, Version
from tinygpt.sweeps.spec.corpus_entries import checked_name
from tinygpt.system.errors import InputError
from tinygpt.system.paths import EarlierFiles, write_whole
from tinygpt.system.urls import redacted_values, without_secrets

_log = logging.getLogger(__name__)


def version_of(layers: Sequence[Layer]) -> Version:
    """The files behind a request's layers, as they were when planning read them. The first is the sweep file."""
    file, overrides, _ = layers
    files = {os.path.relpath(path, file.folder): content for layer in layers for path, content in _sources(layer)}
    return Version(
        folder=os.path.normpath(file.folder),
        sweep_file=Path(file.origin).name,
        files={path: base64.b64encode(content).decode() for path, content in files.items()},
        overrides=[f"{key}={as_toml(value)}" for key, value in redacted_values(overrides.values).items()],
    )


def _sources(layer: Layer) -> Iterator[tuple[Path, bytes]]:
    """The layer's own file, and the recipes and code that it names."""
    if layer.text:
        yield Path(layer.origin), _shareable(layer.origin, _exact_bytes([Path(layer.origin)], layer.text)[1])
    for key, found in layer.read.items():
        if isinstance(found, Layer):
            yield from (its := list(_sources(found)))
            # A link is recorded under its own name too, since it may later point elsewhere.
            named = layer.folder / os.path.expanduser(str(layer.values.get("recipe")).strip())  # noqa: PTH111
            if its and named.resolve() == key:
                yield named, its[0][1]
        elif isinstance(key, tuple):
            folder, place = key
            main = folder / os.path.expanduser(place)  # noqa: PTH111
            roots = [main.parent, main.resolve().parent, folder] if place.endswith(".py") else [folder]
            for name, text in allowed_snapshot(found).files.items():
                yield _exact_bytes([main] if name == MAIN else [root / name for root in roots], text)


def _exact_bytes(places: Sequence[Path], text: str) -> tuple[Path, bytes]:
    """The first of these files that still has this text, with its own line ends and encoding."""
    for path in places:
        with suppress(OSError, ValueError, SyntaxError):
            if decode_source(content := path.read_bytes()) == text:
                return path, content
    return places[0], text.encode()


def _shareable(path: str, content: bytes) -> bytes:
    """A settings file without the credentials in its URLs. Code is stored as it runs."""
    return content if path.endswith(".py") else without_secrets(content.decode(errors="replace")).encode()


def diff_of(old: Version | None, new: Version) -> str:
    """A unified diff, in which the overrides count as a file."""

    def texts(version: Version | None) -> dict[str, str]:
        if version is None:
            return {}
        files = {path: content.decode(errors="replace") for path, content in version.contents().items()}
        return files | {"--set": "".join(f"{it}\n" for it in version.overrides)}

    before, after, lines = texts(old), texts(new), list[str]()
    for path in dict.fromkeys([*after, *before]):
        old_lines, new_lines = (
            re.findall(r"[^\n]*\n|[^\n]+", it.get(path, "").replace("\r\n", "\n")) for it in (before, after)
        )
        lines += difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def name_in(sweep_file: Path) -> str | None:
    """The name of the study that a sweep file belongs to. None if it cannot be read."""
    with suppress(InputError):
        return checked_name(read_layer(sweep_file).values.get("name", sweep_file.stem))
    return None


def restore(study: Study, idea: Idea, folder: Path) -> list[Path]:
    """Put an idea's files into the folder, and return those that changed.

    A file that would be replaced, and that no idea of the record has, is first moved to a folder beside them.
    """
    changes = {}
    for name, content in idea.version.contents().items():
        path = (folder / name).resolve()
        if path.is_file() and _shareable(name, path.read_bytes()) == content:
            continue
        if not path.is_relative_to(folder.resolve()) or path.is_dir():
            raise InputError(
                f"idea {idea.number} has another {name}, which is no file inside {folder}, so nothing was changed. "
                f"`tinygpt bundle` writes every idea's files."
            )
        changes[path] = content
    recorded = {content for each in study.ideas for content in each.version.contents().values()}
    earlier = EarlierFiles(folder / "edits")
    try:
        for path, content in changes.items():
            is_safe = not path.is_file() or path.read_bytes() in recorded
            write_whole(path, content, earlier=None if is_safe else earlier)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Give --to another folder.") from None
    if idea.version.overrides:
        _log.warning("idea %d also had --set %s", idea.number, " --set ".join(idea.version.overrides))
    return list(changes)
