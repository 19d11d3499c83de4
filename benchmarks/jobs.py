"""Whole jobs, from start to exit: `python -m benchmarks.jobs`. Prints Markdown. Needs MinIO and a quiet machine."""

import statistics
import sys
from pathlib import Path

from benchmarks.bench import minio, prefect, print_rows, seconds, workplace
from benchmarks.kernel import AVX2, PEER, hardware
from tests.rigs.processes import COMMAND
from tests.rigs.servers import dask_cluster
from tinygpt.engines.fused.loading import Target

RUNS = 64


def one_run(folder: Path) -> dict[str, str]:
    corpus, output = folder / "corpus.txt", folder / "out.json"
    eager = seconds(sys.executable, "-m", "benchmarks.eager", corpus, output, env=PEER | {"OMP_NUM_THREADS": "1"})
    rows = {"The default job in eager PyTorch": f"{eager:.1f} s"}
    targets = {"": {}} | ({", compiled for AVX2": AVX2} if "+avx512f" in Target.chosen().features else {})
    for name, target in targets.items():
        _, *warm = (seconds(COMMAND, "train", "--corpus", corpus, "--output", output, env=target) for _ in range(6))
        rows[f"`tinygpt train`{name}"] = f"{statistics.median(warm):.2f} s, {eager / statistics.median(warm):.1f}×"
    return rows | {"`tinygpt --help`": f"{statistics.median(seconds(COMMAND, '--help') for _ in range(5)):.2f} s"}


def on_dask(folder: Path, bucket: str) -> dict[str, str]:
    sweep = (COMMAND, "sweep", "--corpus", folder / "corpus.txt", "--seeds", f"1-{RUNS}", "--store")
    with dask_cluster(2) as (address, _):
        # A standing cluster, like a standing server, has done its imports.
        seconds(*sweep, f"{bucket}/warm-up", "--dask", address, "--steps", 1)
        dask = seconds(*sweep, f"{bucket}/dask", "--dask", address)
    local = seconds(*sweep, f"{bucket}/local", "--workers", 2)
    return {
        f"{RUNS} default runs on two local workers": f"{local:.1f} s",
        "The same on two Dask workers": f"{dask:.1f} s, {dask / local - 1:+.0%}",
    }


def main() -> None:
    with workplace() as folder:
        rows = one_run(folder)
        with minio(folder) as bucket, prefect(folder):
            rows |= on_dask(folder, bucket)
    print_rows(f"Whole jobs, on {hardware()}", rows)


if __name__ == "__main__":
    main()
