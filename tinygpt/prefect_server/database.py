"""Where the Prefect database is kept: where only this user can read it, and never on a network's file system."""

import hashlib
import logging
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
from prefect.settings import PREFECT_SERVER_DATABASE_CONNECTION_URL, get_current_settings

from tinygpt.prefect_server.access import private_file
from tinygpt.system.errors import TinyGPTError
from tinygpt.system.paths import private_folder

LOCAL_DISK = Path("/var/tmp")
"""Unlike /tmp, it outlasts a restart."""
_SHARED = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|cifs|smb|panfs|weka|gluster|sshfs|afs")

_log = logging.getLogger(__name__)


def url_of(database: Path) -> str:
    return f"sqlite+aiosqlite:///{database}"


def is_shared(path: Path) -> bool:
    """Whether other machines may have this path too."""
    mounts = [it for it in psutil.disk_partitions(all=True)[::-1] if path.resolve().is_relative_to(it.mountpoint)]
    return bool(mounts and _SHARED.search(max(mounts, key=lambda it: len(it.mountpoint)).fstype))


def _default() -> Path:
    return get_current_settings().home / "prefect.db"


def _stand_in() -> Path | None:
    """Where this machine keeps a default database whose home is shared.

    SQLite's journal needs memory that all its processes share, so two machines that opened one file would damage it.
    """
    if PREFECT_SERVER_DATABASE_CONNECTION_URL.value() != url_of(_default()) or not is_shared(_default()):
        return None
    return LOCAL_DISK / f"tinygpt-{os.getuid()}" / f"prefect-{hashlib.sha256(bytes(_default())).hexdigest()[:8]}.db"


def has_database_here() -> bool:
    """False on a cluster's node where no server has been kept, and where a sweep should leave nothing behind."""
    return not (local := _stand_in()) or os.access(local, os.F_OK)


def users_database() -> str:
    """Its URL. A stand-in begins as a copy of the database in the home folder."""
    if not (local := _stand_in()):
        return str(PREFECT_SERVER_DATABASE_CONNECTION_URL.value())
    default = _default()
    try:
        if not (private_folder(LOCAL_DISK) / local.name).exists():
            if default.exists():
                copy = private_file(local.with_suffix(".partial"))
                with closing(sqlite3.connect(default)) as source, closing(sqlite3.connect(copy)) as target:
                    source.backup(target)
                copy.rename(local)
            _log.warning("%s is on a shared file system, so this machine keeps its database in %s", default, local)
    except (OSError, sqlite3.Error) as error:
        raise TinyGPTError(
            f"cannot move {default} to a local disk: {error}. Set PREFECT_HOME to a folder on one."
        ) from None
    return url_of(local)


def protect(url: str) -> None:
    """It holds what was typed into forms, and what workers will run. SQLite gives new journals the database's mode."""
    if url.startswith("sqlite") and not re.search(":memory:|mode=memory", url):
        database = private_file(Path(url.partition(":///")[2].partition("?")[0].removeprefix("file:")))
        for journal in filter(Path.exists, (Path(f"{database}-wal"), Path(f"{database}-shm"))):
            private_file(journal)
