"""Many runs, and a large corpus: `python -m benchmarks.scale`. Prints Markdown. Needs MinIO, Linux and 4 GB of disk."""

import json
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.bench import minio, prefect, print_rows, seconds, workplace
from benchmarks.kernel import hardware
from tests.rigs.processes import COMMAND, background
from tests.rigs.stores import table

SHORT = ("--steps", 10, "--set", "audit.windows=8", "--set", "evaluation.windows=64", "--json")


def watched(*command: object) -> tuple[float, int, int, dict[str, object]]:
    """Wall time, the peak memory of the command and of a trainer (less the files that it maps), and the summary."""
    started, coordinator, trainer = time.perf_counter(), 0, 0
    with background(*command) as sweep:
        while sweep.poll() is None:
            with suppress(psutil.Error):
                coordinator = max(coordinator, psutil.Process(sweep.pid).memory_info().rss)
                trainer = max([trainer, *(it.memory_info().rss - it.memory_info().shared for it in sweep.trainers())])
            time.sleep(0.25)
        if sweep.returncode:
            raise SystemExit(sweep.err[-2000:])
        return time.perf_counter() - started, coordinator, trainer, json.loads(sweep.out)


def many_runs(folder: Path, bucket: str) -> dict[str, str]:
    rows = {}
    for count in (1_000, 10_000):
        store = f"{bucket}/{count}"
        sweep = (COMMAND, "sweep", "--corpus", folder / "corpus.txt", *SHORT, "--seeds", f"1-{count}", "--store", store)
        wall, memory, _, summary = watched(*sweep)
        assert summary["trained"] == table(store)["run_id"].n_unique() == count
        rows[f"{count:,} runs of 10 steps into MinIO"] = (
            f"{wall:.0f} s, {1000 * wall / count:.0f} ms each; the coordinator peaks at {memory / 1e6:.0f} MB"
        )
    return rows | {f"Submitting the {count:,} again": f"{seconds(*sweep):.1f} s"}


def large_corpus(folder: Path) -> dict[str, str]:
    text, large = (folder / "corpus.txt").read_bytes(), folder / "large.txt"
    with large.open("wb") as file:
        for _ in range(10**9 // len(text) + 1):
            file.write(text)
    sweep = (COMMAND, "sweep", "--corpus", large, "--seeds", "1-8", "--store", folder / "store", "--json")
    _, coordinator, trainer, _ = watched(*sweep)
    return {
        "On a 1 GB corpus, peak memory": f"{trainer / 1e6:.0f} MB a trainer, {coordinator / 1e6:.0f} MB the coordinator"
    }


def main() -> None:
    with workplace() as folder, minio(folder) as bucket, prefect(folder):
        print_rows(f"Scale, on {hardware()}", many_runs(folder, bucket) | large_corpus(folder))


if __name__ == "__main__":
    main()
