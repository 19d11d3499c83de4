"""Where tinygpt keeps its own files on this machine, and how it locks files and writes them atomically."""

import fcntl
import hashlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """The folder of compiled kernels and downloads. It is safe to delete, and may not exist yet."""
    if chosen := os.environ.get("TINYGPT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tinygpt"


def starting_folder() -> Path:
    """Where relative paths start. A deployed flow runs in a temporary folder, so its deployment names another."""
    return Path(os.environ.get("TINYGPT_FOLDER") or Path.cwd())


def private_folder(inside: Path | None = None) -> Path:
    """The folder that holds this user's lock files and scratch folders on this machine."""
    folder = Path(inside or tempfile.gettempdir()) / f"tinygpt-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(
            f"{folder} belongs to another user{'' if inside else '. Set TMPDIR to a folder of your own.'}"
        )
    return folder


def try_lock(path: Path) -> int | None:
    """Lock a file or folder without waiting, and return the descriptor, or None if it is already locked.

    The lock is released when the descriptor is closed or the process dies.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder that is deleted after the block or, if this process is killed, by a later call."""
    # Lock it before naming it "scratch-…": an unlocked folder of that name counts as abandoned.
    unlocked = Path(tempfile.mkdtemp(prefix="new-", dir=private_folder()))
    lock = try_lock(unlocked)
    assert lock is not None
    folder = unlocked.rename(unlocked.with_name(f"scratch-{secrets.token_hex(8)}"))
    for other in folder.parent.glob("scratch-*"):
        with suppress(FileNotFoundError):
            if (abandoned := try_lock(other)) is not None:
                shutil.rmtree(other, ignore_errors=True)
                os.close(abandoned)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


class EarlierFiles:
    """Keeps a user's files that a command would destroy, in a new folder beside its output: `OUTPUT.earlier-N`."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._folder: Path | None = None

    def keep(self, path: Path) -> Path:
        """Move the file there, under its own name, and return the folder."""
        numbers = count(1)
        while self._folder is None or (self._folder / path.name).exists():
            folder = self._output.with_name(f"{self._output.name}.earlier-{next(numbers)}")
            with suppress(FileExistsError):
                folder.mkdir()
                self._folder = folder
        _log.warning("the earlier %s is kept as %s", path.name, path.rename(self._folder / path.name))
        return self._folder

    def keep_if_different(self, path: Path, content: bytes) -> None:
        """Keep the file, unless writing `content` over it loses nothing."""
        size = path.stat().st_size if path.is_file() else 0
        if size and (size != len(content) or path.read_bytes() != content):
            self.keep(path)


def write_whole(
    path: Path, content: bytes | Path, *, replace: bool = True, add_mode: int = 0, earlier: EarlierFiles | None = None
) -> None:
    """Write bytes, or a copy of a file, atomically: neither a reader nor a crash ever finds it half written.

    With `replace=False` an existing file stays, and FileExistsError is raised. With `earlier`, one that has other
    bytes is kept there. The file is no more open than the umask and the file that it replaces, apart from the
    permissions in `add_mode`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    allowed = 0o666
    with suppress(FileNotFoundError):
        allowed &= path.stat().st_mode | 0o600
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, allowed)) as file:
            if add_mode & ~(mode := os.fstat(file.fileno()).st_mode):
                with suppress(OSError):  # Some file systems have no permissions.
                    os.fchmod(file.fileno(), mode | add_mode)
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file, 2**20)
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if earlier:
            assert isinstance(content, bytes)
            earlier.keep_if_different(path, content)
        if replace:
            partial.replace(path)
        else:
            os.link(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
