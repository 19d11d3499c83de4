"""What the benchmarks of whole commands share: a scratch folder, MinIO, a Prefect server and a stopwatch."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.kernel import corpus
from tests.rigs import servers
from tests.rigs.processes import go_offline


@contextmanager
def workplace() -> Iterator[Path]:
    """A folder to work in, with the benchmarks' corpus in it as `corpus.txt`. Enter it before Prefect is imported."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        go_offline(folder)
        corpus()[1].tofile(folder / "corpus.txt")
        yield folder


@contextmanager
def minio(folder: Path) -> Iterator[str]:
    """Yields a bucket's URL."""
    if not servers.find_minio():
        raise SystemExit(servers.NO_MINIO)
    with servers.minio_server(folder) as variables:
        os.environ.update(variables)
        yield f"s3://{servers.BUCKET}"


@contextmanager
def prefect(folder: Path) -> Iterator[None]:
    with servers.prefect_server(folder) as url:
        os.environ["PREFECT_API_URL"] = url
        yield


def seconds(*command: object, env: dict[str, str] | None = None) -> float:
    """Wall time from start to exit."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - started


def print_rows(title: str, rows: dict[str, str]) -> None:
    print(f"\n## {title}\n\n| | Measured |\n|---|---|", *(f"| {what} | {it} |" for what, it in rows.items()), sep="\n")
