"""Where tinygpt keeps files of its own on this machine, and how it writes a file whole."""

import os
import secrets
from pathlib import Path


def cache_folder() -> Path:
    """Compiled kernels and downloads: all that can be deleted at any time. It may not exist yet."""
    if chosen := os.environ.get("TINYGPT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tinygpt"


def write_whole(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Write a file so that readers, and a crash, leave either all of it or none.

    With `replace=False` an existing file stays, and FileExistsError is raised.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            os.link(partial, path)
    finally:
        partial.unlink(missing_ok=True)
