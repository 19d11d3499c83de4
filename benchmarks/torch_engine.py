"""The torch engine beside a plain eager float32 loop, on one core: `python -m benchmarks.torch_engine`.

First the time of a `nanogpt-cpu` step, in turns; then the `speedrun` recipes beside the plain loop's whole run.
With `--large` it times `speedrun-large` instead, on two cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain_loop import STEPS, PlainLoop
from tinygpt.data.datasets import prepare_dataset
from tinygpt.data.reading.corpora import Corpus, read_corpus
from tinygpt.engines.registry import make_engine
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve
from tinygpt.system.hardware import has_bfloat16, processor
from tinygpt.training.checks import resolve_auto

ROOT = Path(__file__).parent.parent
SEEDS = range(100, 105)  # none of which a recipe was tuned on
RECIPES = [(recipe, engine) for recipe in ("speedrun-2", "speedrun-3") for engine in ("torch", "fused")]
STEPS_PER_TURN = 10
HEADINGS = "| Trained by | Validation loss | Seconds of training | From start to exit |"

# The engine asks this of glibc itself. Without it, page faults would slow the plain loop and flatter us.
PLAIN_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def engine_steps(corpus: Corpus, scratch: Path, changes: dict[str, object]) -> Callable[[int], object]:
    settings = resolve_auto(resolve([Layer({"recipe": "nanogpt-cpu", "engine": "torch", **changes})]))
    dataset = prepare_dataset(corpus, settings, Path(tempfile.mkdtemp(dir=scratch)))
    engine = make_engine(settings, dataset.tokenizer.vocabulary, settings.seed)
    return lambda steps: engine.advance(dataset.training, np.full(steps, 1e-4))


def compare_steps(corpus: Corpus, scratch: Path, turns: int, with_compiled: bool) -> None:
    loops = {"plain eager loop, float32": PlainLoop(corpus.path.read_text("utf-8")).advance}
    for precision in ["float32", *(["bfloat16"] if has_bfloat16("cpu") else [])]:
        loops[f"torch engine, {precision}"] = engine_steps(corpus, scratch, {"precision": precision})
        if with_compiled:
            changes = {"precision": precision, "training.compile": True}
            loops[f"torch engine, {precision}, compiled"] = engine_steps(corpus, scratch, changes)
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(1 + turns):
        for name, advance in loops.items():
            started = time.process_time()
            advance(STEPS_PER_TURN)
            times[name].append((time.process_time() - started) / STEPS_PER_TURN)
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    plain = next(iter(medians.values()))
    print("| `nanogpt-cpu` | CPU ms per step | Steps per second, against the plain loop |\n|---|--:|--:|")
    for name, seconds in medians.items():
        print(f"| {name} | {1000 * seconds:.1f} | {plain / seconds:.2f}× |", flush=True)


def timed(*arguments: object, environment: dict[str, str] | None = None) -> tuple[float, str]:
    """A Python process's seconds from start to exit, and its last line."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout.splitlines()[-1]


def train(corpus: Corpus, scratch: Path, recipe: str, engine: str, seeds: range, threads: int) -> tuple[str, float]:
    """A row of the table, and the mean seconds from start to exit."""
    command = ("tinygpt", "train", "--recipe", recipe, "--engine", engine, "--corpus", corpus.path, "--json")
    command += ("--output", scratch / "model")
    timed(*command, "--steps", 1)  # Fills the kernel's cache.
    runs = (timed(*command, "--seed", seed, environment={"OMP_NUM_THREADS": str(threads)}) for seed in seeds)
    walls, lines = zip(*runs, strict=True)
    losses, seconds = ([json.loads(line)[key] for line in lines] for key in ("validation_loss", "seconds"))
    loss = f"{statistics.mean(losses):.4f}" + (f" ± {statistics.stdev(losses):.4f}" if losses[1:] else "")
    wall = statistics.mean(walls)
    return f"| `{recipe}`, {engine} engine | {loss} | {statistics.mean(seconds):.2f} | {wall:.2f} |", wall


def compare_runs(corpus: Corpus, scratch: Path, plain_steps: int) -> None:
    plain, loss = timed("benchmarks.plain_loop", corpus.path, plain_steps, environment=PLAIN_ENVIRONMENT)
    print(f"{HEADINGS} Faster by |\n|---|--:|--:|--:|--:|")
    print(f"| plain eager loop, {plain_steps:,} steps | {float(loss):.3f} | | {plain:.1f} | |")
    for recipe, engine in RECIPES:
        row, wall = train(corpus, scratch, recipe, engine, SEEDS, 1)
        print(f"{row} {plain / wall:.1f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10, help=f"turns of {STEPS_PER_TURN} steps for each loop")
    parser.add_argument("--plain-steps", type=int, default=STEPS, help="of the plain loop's run; 0 skips whole runs")
    parser.add_argument("--compiled", action="store_true", help="also time compiled steps, which takes minutes")
    parser.add_argument("--large", action="store_true", help="five seeds on the fused engine, and one on torch")
    arguments = parser.parse_args()
    cores = 2 if arguments.large else 1
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])

    shakespeare = Path(os.environ.get("TINYGPT_SHARED", ROOT.parent / "shared")) / "corpora" / "tiny-shakespeare.txt"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        corpus = read_corpus(str(shakespeare) if shakespeare.is_file() else "builtin:prose", scratch)
        print(f"{processor()}, PyTorch {torch.__version__}, corpus {corpus.name}.\n")
        if arguments.large:
            print(f"{HEADINGS}\n|---|--:|--:|--:|")
            for engine, seeds in (("fused", SEEDS), ("torch", SEEDS[:1])):
                print(train(corpus, scratch, "speedrun-large", engine, seeds, cores)[0], flush=True)
            return
        compare_steps(corpus, scratch, arguments.turns, arguments.compiled)
        if arguments.plain_steps:
            print()
            compare_runs(corpus, scratch, arguments.plain_steps)


if __name__ == "__main__":
    main()
