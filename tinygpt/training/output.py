"""The files of `tinygpt train`: the checkpoint, the kept checkpoints beside it, and the resume state."""

import os
import re
import tempfile
from pathlib import Path

from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import write_whole


class Output:
    """The `--output` file and the files beside it.

    Beside `model.json` these are `model.best.json`, `model.step-500.json` and, until the run ends, `model.json.resume`.
    """

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.name = os.fspath(given)
        if not self.name or "\0" in self.name or "://" in self.name or self.name.endswith(("/", os.sep)):
            raise InputError(f"--output {self.name!r} is not the path of a file. Give one such as runs/model.json.")
        path = Path(os.path.expanduser(self.name))  # noqa: PTH111
        if os.path.isdir(path):  # noqa: PTH112
            raise InputError(f"--output {self.name} is a folder. Give a file, such as {path / 'model.json'}.")
        # A device or a pipe, such as /dev/null, is written to directly and has nothing beside it.
        self.is_stream = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
        self.path = path if self.is_stream else Path(os.path.realpath(path))
        self.state = self.path.with_name(f"{self.path.name}.resume")
        self.older_state = self.path.with_name(f"{self.path.name}.resume-older")
        self._kept: dict[str, bytes] = {}

    def check_writable(self) -> None:
        """Raise InputError if the output cannot be written. It leaves no file or folder behind."""
        try:
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise PermissionError("the file is read-only")
            if not self.is_stream:
                nearest = next(folder for folder in self.path.parents if folder.exists())
                with tempfile.TemporaryDirectory(dir=nearest, prefix=".") as trial:
                    beside = Path(trial) / self.path.relative_to(nearest).with_name(self.older_state.name)
                    beside.parent.mkdir(parents=True, exist_ok=True)
                    beside.touch()
        except OSError as error:
            raise InputError(f"cannot write {self.name}: {error.strerror or error}. Choose another --output.") from None

    def saved_states(self) -> list[Path]:
        """The resume state files that exist, newest first."""
        return [path for path in (self.state, self.older_state) if path.is_file()]

    def kept_beside(self) -> list[str]:
        """The names of the `best` and `step-N` checkpoints beside the output, whichever run wrote them."""
        kept = re.compile(re.escape(self.path.stem) + r"\.(best|step-\d+)\.(json|safetensors)")
        return sorted(path.name for path in self.path.parent.glob("*") if kept.fullmatch(path.name))

    def save_state(self, content: bytes) -> None:
        """Write a resume state, and keep the previous one in case this one gets damaged."""
        if self.is_stream:
            return
        if self.state.exists():
            self.state.replace(self.older_state)
        self._write(self.state, content)

    def drop_states(self) -> None:
        for path in reversed(self.saved_states()):
            path.unlink()

    def keep(self, files: dict[str, bytes]) -> None:
        """Write the kept checkpoints that are new, and delete those of this run that have been replaced."""
        if self.is_stream:
            return
        for name, content in files.items():
            if content is not self._kept.get(name):
                self._write(self._beside(name), content)
        for name in self._kept.keys() - files.keys():
            self._beside(name).unlink(missing_ok=True)
        self._kept = dict(files)

    def write(self, content: bytes) -> None:
        if self.is_stream:
            self.path.write_bytes(content)
        else:
            self._write(self.path, content)

    def _beside(self, name: str) -> Path:
        return self.path.with_name(f"{self.path.stem}.{name}")

    def _write(self, path: Path, content: bytes) -> None:
        try:
            write_whole(path, content)
        except OSError as error:
            advice = " Mend that, and add --resume to go on from the last saved state." if self.saved_states() else ""
            raise TinyGPTError(f"cannot write {path}: {error.strerror}.{advice}") from None
