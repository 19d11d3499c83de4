"""Whole jobs, from start to exit: `python -m benchmarks.jobs`. Prints Markdown. Needs MinIO and a quiet machine."""

import statistics
import sys
import time
from pathlib import Path

from benchmarks.bench import minio, prefect, print_rows, seconds, workplace
from benchmarks.kernel import AVX2, PEER, hardware
from tests.rigs.processes import COMMAND
from tests.rigs.servers import dask_cluster
from tests.rigs.stores import table
from tinygpt.data.corpora import read_corpus
from tinygpt.data.datasets import open_dataset
from tinygpt.engines.fused.loading import Target
from tinygpt.settings.resolve import resolve
from tinygpt.system.limits import usable_cores
from tinygpt.training.auto import resolve_auto
from tinygpt.training.loop import run

RUNS = 256


def one_run(folder: Path) -> dict[str, str]:
    corpus, output = folder / "corpus.txt", folder / "out.json"
    eager = seconds(sys.executable, "-m", "benchmarks.eager", corpus, output, env=PEER | {"OMP_NUM_THREADS": "1"})
    rows = {"The default job in eager PyTorch": f"{eager:.1f} s"}
    targets = {"": {}} | ({", compiled for AVX2": AVX2} if "+avx512f" in Target.chosen().features else {})
    for name, target in targets.items():
        _, *warm = (seconds(COMMAND, "train", "--corpus", corpus, "--output", output, env=target) for _ in range(6))
        rows[f"`tinygpt train`{name}"] = f"{statistics.median(warm):.2f} s, {eager / statistics.median(warm):.1f}×"
    return rows | {"`tinygpt --help`": f"{statistics.median(seconds(COMMAND, '--help') for _ in range(5)):.2f} s"}


def bare_seconds(folder: Path) -> float:
    """The CPU time of one default run's training, evaluation and audit, with nothing else running."""
    settings = resolve_auto(resolve([]))
    dataset = open_dataset(read_corpus(str(folder / "corpus.txt"), folder), settings, None)
    times = []
    for _ in range(6):
        started = time.thread_time()
        run(settings, dataset)
        times.append(time.thread_time() - started)
    return statistics.median(times[1:])


def many_runs(folder: Path, bucket: str) -> dict[str, str]:
    bare, cores, started = bare_seconds(folder), usable_cores(), time.time()
    sweep = (COMMAND, "sweep", "--corpus", folder / "corpus.txt", "--seeds", f"1-{RUNS}", "--store", f"{bucket}/many")
    wall = seconds(*sweep)
    rows = table(f"{bucket}/many").select("finished_at", "seconds").iter_rows()
    first = min(finished.timestamp() - taken for finished, taken in rows) - started
    return {
        f"{RUNS} default runs through Prefect into MinIO, on {cores} cores": f"{wall:.1f} s",
        "One such run's training, evaluation and audit, alone": f"{bare:.3f} s",
        "Share of the cores' time that goes to those": f"{RUNS * bare / (cores * wall):.0%}",
        "From the command's start to the first run's": f"{first:.1f} s",
    }


def on_dask(folder: Path, bucket: str) -> dict[str, str]:
    sweep = (COMMAND, "sweep", "--corpus", folder / "corpus.txt", "--context", 64, "--seeds", "1-12", "--store")
    local = seconds(*sweep, f"{bucket}/local", "--workers", 2)
    with dask_cluster(2) as (address, _):
        seconds(
            *sweep, f"{bucket}/warm-up", "--dask", address, "--steps", 1
        )  # A standing cluster has done its imports.
        dask = seconds(*sweep, f"{bucket}/dask", "--dask", address)
    each = table(f"{bucket}/local")["seconds"].mean()
    return {
        f"12 runs of {each:.1f} s on two local workers": f"{local:.1f} s",
        "The same on two Dask workers": f"{dask:.1f} s, {dask / local - 1:+.0%}",
    }


def main() -> None:
    with workplace() as folder:
        rows = one_run(folder)
        with minio(folder) as bucket, prefect(folder):
            rows |= many_runs(folder, bucket) | on_dask(folder, bucket)
    print_rows(f"Whole jobs, on {hardware()}", rows)


if __name__ == "__main__":
    main()
