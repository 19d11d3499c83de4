"""A store's files in a folder."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tinygpt.store.files import Entry
from tinygpt.system.errors import StoreError
from tinygpt.system.paths import write_whole
from tinygpt.system.store_paths import is_own_folder

_ABSENT = (FileNotFoundError, NotADirectoryError)
_FIXES = {
    errno.ENOSPC: "Free some space (see `tinygpt prune`) and submit again",
    errno.EDQUOT: "Free some space (see `tinygpt prune`) and submit again",
    errno.EROFS: "Choose a store that can be written",
    errno.EACCES: "Check its permissions",
}


class FolderFiles:
    patience = 0.0

    def __init__(self, root: Path) -> None:
        self.root, self.url = root, str(root)

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = _FIXES.get(error.errno or 0, "Check the path")
            raise StoreError(f"cannot {verb} {self.root / key}: {error.strerror}. {fix}.") from None

    def read_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._read(key) for key in keys]

    def _read(self, key: str) -> bytes | None:
        with self._explained("read", key), suppress(*_ABSENT):
            return (self.root / key).read_bytes()
        return None

    def download(self, key: str, target: Path) -> bool:
        with self._explained("copy", key), suppress(*_ABSENT):
            shutil.copyfile(self.root / key, target)
            return True
        return False

    def write(self, key: str, content: bytes | Path) -> None:
        with self._explained("write", key):
            write_whole(self.root / key, content)

    def create(self, key: str, content: bytes) -> bool:
        with self._explained("write", key):
            (self.root / key).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                write_whole(self.root / key, content, replace=False)
                return True
        return False

    def list_under(self, folders: Iterable[str]) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        pending = list(folders)
        while pending:
            folder = pending.pop()
            with self._explained("list", folder), suppress(*_ABSENT), os.scandir(self.root / folder) as items:
                for item in items:
                    key = f"{folder}/{item.name}".removeprefix("/")
                    if item.is_dir():
                        pending.append(key)
                        continue
                    with suppress(FileNotFoundError):
                        status = item.stat()
                        found[key] = Entry(status.st_size, status.st_mtime)
        return found

    def move(self, key: str, target: str) -> None:
        with self._explained("move", key), suppress(*_ABSENT):
            (self.root / target).parent.mkdir(parents=True, exist_ok=True)
            (self.root / key).replace(self.root / target)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._explained("delete", key):
                (self.root / key).unlink(missing_ok=True)

    def drop_empty_folders(self) -> None:
        """Only while nothing else writes: a writer expects the folder that it made to be there."""
        for folder in [*self.root.glob("*/*/"), self.root / "damaged"]:
            if is_own_folder(folder.relative_to(self.root).as_posix()):
                with suppress(OSError):
                    folder.rmdir()
