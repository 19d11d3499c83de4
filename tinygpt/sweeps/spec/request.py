"""What a user asks for, as the command or a flow's parameters give it. Nothing here has been checked yet."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from tinygpt.data.reading.corpora import locate
from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.layers import Layer, as_toml, flatten, parse_assignments, read_layer
from tinygpt.settings.own_code import PIECES
from tinygpt.store.store import locate_store
from tinygpt.sweeps.spec.corpus_entries import located_entry
from tinygpt.sweeps.spec.starting_weights import locate_source
from tinygpt.system.errors import Problems
from tinygpt.system.paths import starting_folder
from tinygpt.system.urls import redacted_values

_FLAGS = {
    "contexts": "--context",
    "training.steps": "--steps",
    **{key: f"--{key.replace('_', '-')}" for key in ("recipe", "max_seeds", "baseline", "metric", "margin", "where")},
}
_NAMING_CODE = tuple(piece.name_key for piece in PIECES.values())


@dataclass(frozen=True)
class SweepRequest:
    files: Sequence[str | os.PathLike[str]] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)
    """By their keys in a sweep file. An empty one leaves the file's value in force."""
    overrides: Sequence[str] | Mapping[str, Any] | None = None
    store: str | os.PathLike[str] | None = None
    workers: int | str | None = None
    dask: str | None = None
    night: date | None = None
    slurm: int | str | None = None
    """The most jobs at once."""
    is_dry_run: bool = False

    def paths(self) -> list[Path]:
        return [starting_folder() / os.path.expanduser(os.fspath(file).strip()) for file in self.files]  # noqa: PTH111

    def layers(self, problems: Problems) -> list[Layer]:
        """Files in order, then overrides, then flags."""
        layers = []
        for path in self.paths():
            with problems.gather():
                layers.append(read_layer(path))
        overrides: dict[str, Any] = {}
        if isinstance(self.overrides, Mapping):
            with problems.gather():
                overrides = {key: _plain(value) for key, value in flatten(self.overrides).items()}
        else:
            for text in filter(None, [self.overrides] if isinstance(self.overrides, str) else self.overrides or ()):
                with problems.gather():
                    overrides |= parse_assignments([str(text)]).values
        return [
            *layers,
            Layer(overrides, "--set", starting_folder()),
            Layer(self._given_flags(), "", starting_folder()),
        ]

    def _given_flags(self) -> dict[str, Any]:
        flags = {key: _plain(value) for key, value in self.flags.items()}
        flags |= {
            key: [it for it in value if it not in (None, "")] for key, value in flags.items() if type(value) is list
        }
        return {key: value for key, value in flags.items() if value not in (None, "", [])}

    def flow_parameters(self) -> dict[str, Any]:
        """The same request as parameters of the `sweep` flow, which is how a flow run's page shows it."""
        flags = self._given_flags()
        overrides = [f"{key}={flags.pop(key)}" for key in ("engine", "device") if key in flags]
        files = [str(path) for path in self.paths()]
        return {key.removeprefix("training."): value for key, value in flags.items()} | {
            "sweep_file": files if len(files) > 1 else next(iter(files), None),
            "overrides": [*(self.overrides or ()), *overrides] or None,
            "store": locate_store(self.store),
            "workers": self.workers,
            "dask": self.dask,
            "slurm": self.slurm,
        }

    def command(self, name: str, seeds: str) -> str:
        """A command that trains the same runs. Call it only once the request has been checked."""
        words = ["tinygpt", "sweep", *map(str, self.paths()), "--name", name, "--seeds", seeds]
        *_, overrides, flags = self.layers(Problems())
        for key, value in {**overrides.values, **flags.values}.items():
            if key not in ("name", "seeds", "seed"):
                words += _as_flags(key, value, flags.folder)
        return shlex.join(redacted_values(words))

    def try_command(self, name: str, own_length: bool | None) -> str:
        """The `tinygpt try` that this request is."""
        overrides = self.layers(Problems())[-2].values
        words = ["tinygpt", "try", *map(str, self.paths()), "--name", name, *["--own-length"] * bool(own_length)]
        words += [word for key, value in overrides.items() for word in ("--set", f"{key}={as_toml(value)}")]
        return shlex.join(redacted_values(words))


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's, and a tuple as a list."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _as_flags(key: str, value: Any, folder: Path) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if key == "corpora":
        located = located_entry(items, folder)
        if any(isinstance(item, Mapping) for item in located):
            return ["--set", f"corpora={as_toml(located)}"]
        return [word for source in located for word in ("--corpus", source)]
    if key in ("validation", "data.validation") and str(value).lower() != "none":
        return ["--validation", locate(os.fspath(value), folder)]
    if key.endswith(_NAMING_CODE) and isinstance(value, str) and Reference.parse(value).is_file:
        value = os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111
    if key == "start_from":
        return ["--from", locate_source(os.fspath(value), folder)]
    if key in ("until_decided", "trust_code", "maximize") and value is True:
        return [f"--{key.replace('_', '-')}"]
    if (flag := _FLAGS.get(key)) and not isinstance(value, Mapping):
        return [word for item in items for word in (flag, str(item))]
    return ["--set", f"{key}={as_toml(value)}"]
