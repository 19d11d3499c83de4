"""Ruling out a Prefect server without importing Prefect, which takes as long as all else that a finished sweep does."""

import os
from pathlib import Path

ADDRESS_FILE = "tinygpt-server"
"""In Prefect's home folder. `tinygpt serve` leaves its API's URL there, for the other commands to find."""


def may_have_server() -> bool:
    """Whether the environment, a Prefect profile or `tinygpt serve` may name one."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    return bool(os.environ.get("PREFECT_API_URL")) or any(
        (home / it).exists() for it in ("profiles.toml", ADDRESS_FILE)
    )
