"""The `leanexe` kernel beside its peers, on one core: `python -m benchmarks.kernel`. Prints Markdown.

Each contestant lives in a process of its own, with its own settings. They take turns, so that a slow spell of the
machine falls on all alike, and each time is the median of its rounds in CPU seconds.
"""

import functools
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

CONTEXTS = (4, 64, 128)
BATCH_SIZE = 128
ROUNDS = 7

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# Without these the peers fault their large tensors' pages in again at every step.
PEER = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}

EAGER, TUNED, COMPILED = "Eager PyTorch", "Eager PyTorch, fused attention and Adam", "`torch.compile`, fused Adam"
JAX, JAX_VMAP = "JAX, `jit` over `scan`", "JAX, also `vmap` over 4 runs, per run"
KERNEL, KERNEL_AVX2 = "Fused kernel", "Fused kernel, compiled for AVX2"

Job = tuple[Callable[[], object], float]  # some work, and how many units it is


def corpus() -> tuple[str, NDArray[np.uint8]]:
    path = Path(os.environ.get("TINYGPT_SHARED", "../shared")) / "corpora" / "tiny-shakespeare.txt"
    if path.is_file():
        return "Tiny Shakespeare", np.fromfile(path, np.uint8)
    from pydoc_data.topics import topics

    return "Python's language reference", np.frombuffer("".join(topics.values()).encode(), np.uint8)


def new_engine(context: int) -> Any:
    from tinygpt.engines.fused.leanexe.engine import LeanexeKernel

    return LeanexeKernel(context=context, batch_size=BATCH_SIZE, seed=17)


def step_job(name: str, context: int) -> Job:
    tokens, steps = corpus()[1], max(2, 256 // context)
    if name in (KERNEL, KERNEL_AVX2):
        return functools.partial(new_engine(context).advance, tokens, np.full(20 * steps, 1e-3)), 20 * steps
    if name in (JAX, JAX_VMAP):
        from benchmarks import jax_peer

        runs = 4 if name == JAX_VMAP else None
        return jax_peer.trainer(tokens, new_engine(context).weights(), steps, runs), steps * (runs or 1)
    import torch

    from benchmarks import eager

    _, step = eager.trainer(torch.tensor(tokens).long(), context, fused=name == TUNED, compiled=name == COMPILED)
    return lambda: [step() for _ in range(steps)], steps


def scoring_job(name: str, context: int, *, audit: bool) -> Job:
    """Evaluation or the audit of evenly spaced windows, in units of 8,192 of them."""
    tokens, count = corpus()[1], 2**15 // context
    starts = np.linspace(0, len(tokens) - context - 1, count).astype(np.int64)
    windows = tokens[starts[:, None] + np.arange(context + 1)]
    inputs = np.ascontiguousarray(windows[:, :-1])
    if name != EAGER:
        engine = new_engine(context)
        return (lambda: engine.ranges(inputs)) if audit else (lambda: engine.loss(tokens, starts)), count / 8192
    import torch

    from benchmarks import eager

    score, rows = (eager.ranges, inputs) if audit else (eager.mean_loss, windows)
    weights = eager.initial_weights(context, torch.Generator().manual_seed(17))
    return functools.partial(score, weights, torch.tensor(rows).long()), count / 8192


def peak_job(name: str, _context: int) -> Job:
    """Nothing but independent multiply-adds in registers, in units of one on eight lanes."""
    import numba

    from tinygpt.engines.fused.loading import Target
    from tinygpt.engines.fused.vectors import fma, stack, sum_lanes, sum_rows

    rows, repeats = 12 if "+avx512f" in Target.chosen().features else 6, 20_000_000
    start = (lambda x: stack(x, x + 1.0)) if rows == 12 else (lambda x: x)
    widen = numba.njit(forceinline=True, no_cpython_wrapper=True)(start)

    @numba.njit
    def spin(factor: float) -> float:
        x = widen(stack(0.1, 0.2, 0.3, 0.4, 0.5, 0.6) * factor)
        for _ in range(repeats):
            x = fma(x, factor, factor)
        return sum_lanes(sum_rows(x))

    return functools.partial(spin, 0.5), rows * repeats


JOBS: dict[str, Callable[[str, int], Job]] = {
    "step": step_job,
    "evaluation": functools.partial(scoring_job, audit=False),
    "audit": functools.partial(scoring_job, audit=True),
    "peak": peak_job,
}


@functools.cache
def warmed(job: str, name: str, context: int) -> Job:
    work, units = JOBS[job](name, context)
    work()
    return work, units


def seconds_per_unit(job: str, name: str, context: int) -> float:
    work, units = warmed(job, name, context)
    began = time.process_time()
    work()
    return (time.process_time() - began) / units


@contextmanager
def contestant(environment: dict[str, str]) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(os.getpid).result()
        yield process


def race(processes: dict[str, ProcessPoolExecutor], context: int) -> dict[tuple[str, str], float]:
    """Seconds per unit, by job and contestant. One that cannot run here is left out, with its reason on stderr."""
    kernels = [name for name in processes if name in (KERNEL, KERNEL_AVX2)]
    entries = [("step", name) for name in processes] + [("peak", name) for name in kernels]
    entries += [(job, name) for job in ("evaluation", "audit") for name in (EAGER, *kernels)]
    times: dict[tuple[str, str], list[float]] = {entry: [] for entry in entries}
    for _ in range(ROUNDS):
        for job, name in list(times):
            try:
                times[job, name].append(processes[name].submit(seconds_per_unit, job, name, context).result())
            except Exception as error:
                if name != COMPILED:  # which needs a C++ compiler
                    raise
                print(f"{name} did not run: {error}", file=sys.stderr)
                del times[job, name]
    return {entry: statistics.median(found) for entry, found in times.items()}


def multiplies_per_step(context: int) -> float:
    """The eight-lane multiplies and multiply-adds that the kernel's main loops must do in one step."""
    tokens, random, distinct = corpus()[1], np.random.default_rng(0), []
    for _ in range(50):
        batch = tokens[random.integers(len(tokens) - context, size=(BATCH_SIZE, 1)) + np.arange(context + 1)]
        groups = batch[np.lexsort((batch[:, 1], batch[:, 0])), :-1].reshape(-1, 8, context)
        repeats = np.logical_and.accumulate(groups[:, 1:] == groups[:, :-1], axis=2)
        distinct.append(BATCH_SIZE * context - int(repeats.sum()))
    exp = 6
    head = statistics.mean(distinct) * (256 / 8) * (3 + exp + 3 + 4)
    attention = BATCH_SIZE / 8 * context * (context + 1) / 2 * 2 * (2 + exp + 2 + 9)
    block = BATCH_SIZE / 8 * context * (3 * 128 + 8 * (exp + 8))
    return head + attention + block


START = """
import resource, sys, time
import numpy as np
began = time.perf_counter()
from tinygpt.engines.fused.leanexe.engine import LeanexeKernel, entry_points
entry_points()
seconds = time.perf_counter() - began
engine = LeanexeKernel(context=1024, batch_size=128, seed=17)
tokens = np.random.default_rng(0).integers(256, size=2**20, dtype=np.uint8)
engine.advance(tokens, np.full(2, 1e-3))
engine.loss(tokens, np.arange(128))
engine.ranges(tokens[: 128 * 1024].reshape(128, 1024))
megabytes = 1e6 if sys.platform == "darwin" else 1e6 / 1024
peaks = [resource.getrusage(who).ru_maxrss / megabytes for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
print(seconds, *peaks)
"""


def start_up() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TINYGPT_CACHE": cache}
        outputs = [subprocess.check_output([sys.executable, "-c", START], env=environment) for _ in range(4)]
    cold, *warm = ([float(figure) for figure in output.split()] for output in outputs)
    return [
        ["First compilation", f"{cold[0]:.1f} s"],
        ["Import and load from the cache, after NumPy", f"{statistics.median(run[0] for run in warm):.3f} s"],
        ["Peak memory of a process that trains, evaluates and audits at context 1024", f"{cold[1]:.0f} MB"],
        ["Peak memory of the compiling process", f"{cold[2]:.0f} MB"],
    ]


def hardware() -> str:
    from tinygpt.engines.fused.loading import Target

    listing = Path("/proc/cpuinfo")
    names = [line for line in listing.read_text().splitlines() if "model name" in line] if listing.exists() else []
    return f"{names[0].partition(': ')[2] if names else platform.machine()} ({Target.chosen().cpu})"


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    print(f"\n{title}\n", *lines, sep="\n")


def report(times: dict[int, dict[tuple[str, str], float]], kernels: list[str]) -> None:
    header, peers = ["", *(f"Context {context}" for context in CONTEXTS)], (EAGER, TUNED, COMPILED, JAX, JAX_VMAP)

    def against_eager(job: str, name: str) -> list[str]:
        pairs = [(found.get((job, name)), found[job, EAGER]) for found in times.values()]
        return [name, *(f"{1e3 * own:.4g} ({eager / own:.1f}×)" if own else "absent" for own, eager in pairs)]

    rows = [against_eager("step", name) for name in (*peers, *kernels)]
    leads = [
        min(found.get(("step", peer), np.inf) for peer in peers) / found["step", KERNEL] for found in times.values()
    ]
    rows.append(["Fused kernel against the fastest peer", *(f"{lead:.1f}×" for lead in leads)])
    print_table("Milliseconds per training step, and speed against eager PyTorch:", header, rows)
    for job in ("evaluation", "audit"):
        print_table(
            f"Milliseconds of {job} per 8,192 windows:", header, [against_eager(job, n) for n in (EAGER, *kernels)]
        )

    rows = []
    for name in kernels:
        peak = statistics.median(16e-9 / found["peak", name] for found in times.values())
        shares = [multiplies_per_step(c) * found["peak", name] / found["step", name] for c, found in times.items()]
        rows.append([name, *(f"{share:.0%}" for share in shares), f"{peak:.0f}"])
    print_table("Share of the core's peak vector rate:", [*header, "Peak, GFLOP/s"], rows)
    print(
        "\nThe peak is a loop of independent float64 multiply-adds in registers, at the same vector width. The share "
        "counts the eight-lane multiplies and multiply-adds of the head (16 per 8 logits, once for windows that "
        "share a prefix), attention (19 per unmasked score of 8 windows), the block's matrices and GELU. Each exp is 6 "
        "of them. Additions, divisions, normalization and Adam count as nothing."
    )


def main() -> None:
    from tinygpt.engines.fused.loading import Target

    os.environ.update(ONE_THREAD)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    environments = {EAGER: PEER, TUNED: PEER, COMPILED: PEER, KERNEL: {}}
    libraries = ["torch", "numba"]
    if importlib.util.find_spec("jax"):
        environments |= {JAX: PEER, JAX_VMAP: PEER}
        libraries.append("jax")
    if "+avx512f" in Target.chosen().features:
        environments[KERNEL_AVX2] = AVX2

    versions = ", ".join(f"{library} {importlib.metadata.version(library)}" for library in libraries)
    print(f"## Fused kernel\n\nOne core of {hardware()}; {versions}. {corpus()[0]}, batch {BATCH_SIZE}, float64.")
    print(f"Medians of {ROUNDS} interleaved rounds, in CPU time, compilation excluded.", flush=True)
    starting = start_up()
    with ExitStack() as running:
        processes = {name: running.enter_context(contestant(settings)) for name, settings in environments.items()}
        times = {context: race(processes, context) for context in CONTEXTS}
    report(times, [name for name in (KERNEL, KERNEL_AVX2) if name in environments])
    print_table("Starting, in wall time, and memory:", ["", "Measured"], starting)


if __name__ == "__main__":
    main()
