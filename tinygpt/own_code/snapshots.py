"""A snapshot of a user's code: a file, the local files that it imports, and the versions of the packages that they do.

Imports are found by reading the source. Nothing here runs it.
"""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from tinygpt.own_code.trimming import trimmed
from tinygpt.system.errors import InputError, did_you_mean

VERSIONS = (1, 2)
"""Only a snapshot that has `inputs` is written as version 2, so that the others keep their hashes."""
LARGEST_SOURCE = 8 * 2**20
MAIN = "__main__.py"
"""Stands for the file that the user named, whose own name is only a label."""

# Runs of built-in models do not count these two by their versions either.
_NOT_COUNTED = ("torch", "tinygpt")


class Reference(NamedTuple):
    """The two parts of `idea.py:Net` or `package.module:Name`."""

    place: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        place, _, name = text.rpartition(":")
        return cls(place.strip(), name.strip())

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")

    @property
    def is_valid(self) -> bool:
        words = [*self.name.split("."), *([] if self.is_file else self.place.split("."))]
        return all(map(str.isidentifier, words)) and self.place.isprintable() and "://" not in self.place

    def __str__(self) -> str:
        return f"{self.place}:{self.name}"


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, str]
    """Each module's source, by its path below the folder that it is imported from."""
    packages: dict[str, str]
    """The version of each installed package that is imported."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The name of each data file or environment variable that it reads, by its hash. The check finds these."""

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if value or name != "inputs"}
        version = VERSIONS[bool(self.inputs)]
        return json.dumps({"format": "tinygpt-code", "version": version, **fields}, sort_keys=True).encode()

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Snapshot":
        version = VERSIONS[0]
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            saved = json.loads(content)
            if (version := saved["version"]) in VERSIONS:
                tables = saved["files"], saved["packages"], saved.get("inputs", {})
                texts = [text for table in tables for text in table.values()]
                names = [name for key in saved["files"] for name in key.removesuffix(".py").split("/")]
                if all(isinstance(text, str) for text in texts) and all(map(str.isidentifier, names)):
                    return cls(*tables)
        if version not in VERSIONS:
            raise InputError(f"the stored code has format version {version!r:.20}. Upgrade tinygpt.")
        raise InputError("the stored code is damaged")

    def as_folder(self, kind: str) -> tuple[str, dict[str, str]]:
        """The files by their paths in a folder of their own, and the `kind` that names the same code from there."""
        reference = Reference.parse(kind)
        if not reference.is_file:
            return kind, self.files
        name = Path(reference.place).name
        name = name if self.files.get(name) in (None, self.files.get(MAIN)) else MAIN
        return str(reference._replace(place=name)), {name if key == MAIN else key: it for key, it in self.files.items()}

    def other_versions(self) -> list[str]:
        """A phrase for each package that this machine has in another version."""
        found = []
        for package, then in self.packages.items():
            with suppress(metadata.PackageNotFoundError, ValueError):  # Importing it will say so, if it is needed.
                if (now := _release(metadata.version(package))) != then:
                    found.append(f"{package} {now} in place of {then}")
        return found


def take_snapshot(reference: Reference, folder: Path, *, is_trimmed: bool = False) -> Snapshot:
    """Read the code as it is now. A relative path starts at `folder`, where modules are looked for too.

    A file that `is_trimmed` keeps only what the named function needs.
    """
    if reference.is_file:
        path = folder / os.path.expanduser(reference.place)  # noqa: PTH111 - pathlib's raises for an unknown user
        if not os.path.isfile(path):  # noqa: PTH113 - pathlib's raises for a long name
            siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
            hint = did_you_mean(path.name, siblings) or " A path starts at the file that names it."
            raise InputError(f"there is no file {path}.{hint}")
        collector = _Collector(path.resolve().parent, folder)
        collector.read(MAIN, path, reference.name if is_trimmed else None)
    else:
        collector, top = _Collector(folder, folder), reference.place.partition(".")[0]
        collector.follow(reference.place.split("."))
        if top in _NOT_COUNTED:
            collector.packages[top] = _release(metadata.version(top))
        if not (collector.files or collector.packages):
            raise InputError(
                f"no module {reference.place} is installed, or is in {folder}. "
                f"Install it, or name a file, as in idea.py:{reference.name}."
            )
    return Snapshot(collector.files, collector.packages)


class _Collector:
    def __init__(self, first: Path, last: Path) -> None:
        """A module is looked for in the folder `first`, then where Python looks, then in the folder `last`."""
        self.files: dict[str, str] = {}
        self.packages: dict[str, str] = {}
        self._first, self._last, self._room = first, last, LARGEST_SOURCE
        self._roots: dict[str, Sequence[Path]] = {}

    def read(self, key: str, path: Path, only: str | None = None) -> None:
        try:
            with path.open("rb") as file:
                content = file.read(self._room + 1)
            self._room -= len(content)
            if self._room < 0:
                raise InputError(f"with {path}, the code is over 8 MiB. Install the large part as a package.")
            self.files[key] = util.decode_source(content)
            if only:
                self.files[key] = trimmed(self.files[key], only)
            tree = ast.parse(self.files[key])
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (SyntaxError, UnicodeError) as error:
            if key not in self.files or "\0" in self.files[key]:
                raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            assert isinstance(error, SyntaxError)
            raise InputError(f"{path}, line {error.lineno}: {type(error).__name__}: {error.msg}") from None
        except (RecursionError, MemoryError):
            raise InputError(f"{path} is nested too deeply for Python to read") from None
        for name in _imports(tree, key.split("/")[:-1]):
            self.follow(name)

    def follow(self, name: Sequence[str]) -> None:
        """Read the local files that importing this dotted name would run."""
        if name[0] not in self._roots:
            self._roots[name[0]] = self._find_roots(name[0])
        folders = self._roots[name[0]]
        for depth, part in enumerate(name):
            if path := _source_of(part, folders):
                is_package = path.name == "__init__.py"
                key = "/".join([*name[: depth + is_package], path.name])
                if key not in self.files:
                    self.read(key, path)
                folders = [path.parent] if is_package else []
            else:  # A folder is a package even without an __init__.py.
                folders = [folder / part for folder in folders]

    def _find_roots(self, top: str) -> Sequence[Path]:
        """The folders in which a top-level module may have source files. An installed one has none: it is noted."""
        if top in (*_NOT_COUNTED, "__main__"):
            return []
        if _source_of(top, [self._first]):
            return [self._first]
        if top in sys.stdlib_module_names:
            return []
        places: list[Path] = []
        with suppress(ValueError):  # The calling program has made up a module of this name.
            if spec := util.find_spec(top):
                places = [Path(it).parent for it in spec.submodule_search_locations or [spec.origin or ""]]
        if places and (package := _installed_package(top, places)):
            self.packages[package.name] = _release(package.version)
            return []
        return [self._first, *places, self._last]


def _source_of(name: str, folders: Sequence[Path]) -> Path | None:
    paths = (path for folder in folders for path in (folder / name / "__init__.py", folder / f"{name}.py"))
    return next(filter(os.path.isfile, paths), None)


def _installed_package(top: str, places: Sequence[Path]) -> metadata.Distribution | None:
    """The package that installed a module there. An editable one does not count: its code changes, not its version."""

    def names() -> Iterator[str]:
        yield top
        yield from sorted(metadata.packages_distributions().get(top, ()))  # This takes a second.

    packages = (package for name in names() for package in metadata.distributions(name=name))
    return next((it for it in packages if Path(str(it.locate_file(""))) in places and it.read_text("METADATA")), None)


def _release(version: str) -> str:
    """Without a local part such as `+cpu`, which tells only builds apart."""
    return version.partition("+")[0]


def nodes_that_run(tree: ast.AST) -> Iterator[ast.AST]:
    """The parts of a module, without what only a script runs."""
    nodes = [tree]
    while nodes:
        match node := nodes.pop():
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                nodes += node.orelse
            case _:
                yield node
                nodes += ast.iter_child_nodes(node)


def _imports(tree: ast.AST, package: Sequence[str]) -> Iterator[list[str]]:
    """The dotted name of everything that a module may import, in functions too."""
    for node in nodes_that_run(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module, names, level):
                start = [
                    *(package[: len(package) + 1 - level] if level else ()),
                    *(module.split(".") if module else ()),
                ]
                yield from ([*start, alias.name] for alias in names)
