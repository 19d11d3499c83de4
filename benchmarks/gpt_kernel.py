"""The GPT kernel beside its peers, on one core: `python -m benchmarks.gpt_kernel`. Prints Markdown.

Each contestant lives in a process of its own, with its own settings. They take turns, so that a slow spell of the
machine falls on all alike, and each time is the median of its rounds.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import math
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.gpt_shapes import LEARNING_RATE, SHAPES, WEIGHT_DECAY, Shape
from benchmarks.kernel import AVX2, ONE_THREAD, PEER, contestant, corpus, hardware, print_table
from tinygpt.engines.fused.loading import Target
from tinygpt.system.limits import allowed_cores

TORCH_ON_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}

# Each one's row in the table, its environment, and the one that its speed is given against.
CONTESTANTS = {
    "eager": ("Eager PyTorch", PEER, "eager"),
    "compile": ("`torch.compile`", PEER, "eager"),
    "jax": ("JAX, `jit` over `scan`", PEER, "eager"),
    "kernel": ("GPT kernel", {}, "eager"),
    "eager-avx2": ("Eager PyTorch on AVX2", PEER | TORCH_ON_AVX2, "eager-avx2"),
    "kernel-avx2": ("GPT kernel on AVX2, against that", AVX2, "eager-avx2"),
    "threads": ("GPT kernel on two threads, in wall time, against one", {}, "kernel"),
    "pair": ("Two separate runs at once, likewise: the most that the machine allows", {}, "kernel"),
}
ON_TWO_CORES = ("threads", "pair")
FLOPS_PER_TURN = 4e9


def kernel_trainer(shape: Shape, tokens: Any, steps: int, threads: int) -> Callable[[], object]:
    from tinygpt.engines.registry import make_engine
    from tinygpt.settings.run import Settings

    settings = Settings(
        engine="fused",
        context=shape.context,
        model={"layers": shape.layers, "width": shape.width, "heads": shape.heads, "tied_head": False},
        optimizer={"kind": "adamw", "weight_decay": WEIGHT_DECAY},
        training={"batch_size": shape.batch_size},
    )
    engine = make_engine(settings, shape.vocabulary, 0)
    engine.use_threads(threads)
    return functools.partial(engine.advance, tokens, np.full(steps, LEARNING_RATE))


@functools.lru_cache(1)
def warmed_trainer(name: str, shape: Shape) -> tuple[Callable[[], object], int]:
    """A function that trains, and the steps that it takes."""
    tokens = (np.unique(corpus()[1], return_inverse=True)[1] % shape.vocabulary).astype(np.uint8)
    steps = math.ceil(FLOPS_PER_TURN / shape.flops)
    if name == "jax":
        from benchmarks import gpt_jax_peer

        train = gpt_jax_peer.trainer(shape, tokens, steps)
    elif name.startswith(("eager", "compile")):
        from benchmarks import gpt_torch_peer

        steps = min(steps, 20)
        train = gpt_torch_peer.trainer(shape, tokens, steps, compiled=name == "compile")
    elif name == "pair":
        runs, threads = [kernel_trainer(shape, tokens, steps, 1) for _ in range(2)], ThreadPoolExecutor(2)
        train, steps = lambda: list(threads.map(operator.call, runs)), 2 * steps
    else:
        train = kernel_trainer(shape, tokens, steps, 2 if name == "threads" else 1)
    train()
    return train, steps


def seconds_per_step(name: str, shape: Shape) -> float:
    train, steps = warmed_trainer(name, shape)
    clock = time.perf_counter if name in ON_TWO_CORES else time.process_time
    began = clock()
    train()
    return (clock() - began) / steps


@functools.cache
def multiply_adds() -> tuple[Callable[[float], float], int]:
    """Nothing but independent float32 multiply-adds in registers, and their FLOPs."""
    import numba

    from tinygpt.engines.fused.vectors import filled, fma, stack, sum_lanes, sum_rows

    rows, repeats = 12 if "+avx512f" in Target.chosen().features else 6, 10_000_000
    start = (lambda x: stack(x, x + 1.0)) if rows == 12 else (lambda x: x)
    widen = numba.njit(forceinline=True, no_cpython_wrapper=True)(start)

    @numba.njit
    def spin(factor: float) -> float:
        x = widen(stack(filled(1, np.float32(0.1)), 0.2, 0.3, 0.4, 0.5, 0.6) * factor)
        for _ in range(repeats):
            x = fma(x, factor, factor)
        return sum_lanes(sum_rows(x))

    spin(0.5)
    return spin, 32 * rows * repeats


def peak_flops() -> float:
    spin, flops = multiply_adds()
    began = time.process_time()
    spin(0.5)
    return flops / (time.process_time() - began)


def race(processes: dict[str, ProcessPoolExecutor], shape: Shape, rounds: int) -> dict[str, float]:
    """Seconds per step by contestant, and FLOPs per second by `peak/<kernel>`."""
    jobs: dict[str, tuple[Any, ...]] = {name: (name, seconds_per_step, name, shape) for name in processes}
    jobs |= {f"peak/{name}": (name, peak_flops) for name in processes if name.startswith("kernel")}
    found: dict[str, list[float]] = {key: [] for key in jobs}
    for _ in range(rounds):
        for key in list(found):
            name, *job = jobs[key]
            try:
                found[key].append(processes[name].submit(*job).result())
            except Exception as error:
                if name != "compile":  # which needs a C++ compiler
                    raise
                print(f"torch.compile did not run: {error}", file=sys.stderr)
                del found[key]
    return {key: statistics.median(figures) for key, figures in found.items()}


LOAD = """
import time
import tinygpt.engines.registry
began = time.perf_counter()
from tinygpt.engines.fused.float32.engine import entry_point
entry_point("gpt")
print(time.perf_counter() - began)
"""
# getrusage would count the parent's memory too, so this reads Linux's figure for the program itself.
TRAIN = """
import os, sys, tinygpt
from pathlib import Path
output = Path(os.environ["TINYGPT_CACHE"], "model.safetensors")
tinygpt.train("builtin:prose", output, recipe="nanogpt-cpu", engine="fused", overrides={"training.max_steps": 20})
assert "torch" not in sys.modules
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def start_up() -> list[list[str]]:
    def figure(code: str, cache: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TINYGPT_CACHE": cache}))

    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (figure(LOAD, cache) for _ in range(4))
        rows = [["First compilation", f"{cold:.1f} s"], ["Loading from the cache", f"{statistics.median(warm):.3f} s"]]
        if sys.platform == "linux":
            megabytes = figure(TRAIN, cache) * 1024 / 1e6
            rows.append(["Peak memory of a process that trains 4 × 128 (`nanogpt-cpu`)", f"{megabytes:.0f} MB"])
    return rows


def report(results: dict[str, dict[str, float]], names: list[str]) -> None:
    def cell(found: dict[str, float], name: str) -> str:
        if name not in found:
            return "absent"
        against = CONTESTANTS[name][2]
        ratio = f" ({found[against] / found[name]:.2f}×)" if against in found and against != name else ""
        return f"{1e3 * found[name]:.3g}{ratio}" if found[name] < 1 else f"{1e3 * found[name]:,.0f}{ratio}"

    rows = [["Context, batch, vocabulary", *(", ".join(map(str, SHAPES[shape][3:])) for shape in results)]]
    rows += [[CONTESTANTS[name][0], *(cell(found, name) for found in results.values())] for name in names]
    for name in (name for name in names if name.startswith("kernel")):
        peak = statistics.median(found[f"peak/{name}"] for found in results.values())
        shares = (SHAPES[shape].flops / found[name] / found[f"peak/{name}"] for shape, found in results.items())
        title = f"Share of the {'AVX2 ' if 'avx2' in name else ''}peak of {peak / 1e9:.0f} GFLOP/s"
        rows.append([title, *(f"{share:.0%}" for share in shares)])
    header = ["Layers × width", *(shape.replace("x", " × ") for shape in results)]
    print_table("Milliseconds per training step, and speed against eager PyTorch:", header, rows)
    print("\nThe peak is a loop of float32 multiply-adds in registers. The share counts matrix products alone.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, help="time these alone, and skip the start-up table")
    parser.add_argument("--quick", action="store_true", help="the same as --only eager kernel")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    only = options.only or (["eager", "kernel"] if options.quick else None)

    cores, has_avx512 = allowed_cores(), "+avx512f" in Target.chosen().features
    possible = {"jax": importlib.util.find_spec("jax")} | dict.fromkeys(ON_TWO_CORES, len(cores) > 1)
    possible |= {"eager-avx2": has_avx512, "kernel-avx2": has_avx512}
    names = [name for name in CONTESTANTS if name in (only or CONTESTANTS) and possible.get(name, True)]
    libraries = ["torch", "numba", *(["jax"] if "jax" in names else [])]
    versions = ", ".join(f"{library} {importlib.metadata.version(library)}" for library in libraries)
    print(f"## GPT kernel\n\nOne core of {hardware()}; {versions}. Float32, GELU and AdamW.")
    print(f"Medians of {options.rounds} interleaved rounds, in CPU time, compilation excluded.", flush=True)

    os.environ.update(ONE_THREAD)
    with ExitStack() as running:
        processes = {}
        for name in names:
            if hasattr(os, "sched_setaffinity"):  # which the new process inherits
                os.sched_setaffinity(0, cores if name in ON_TWO_CORES else cores[-1:])
            processes[name] = running.enter_context(contestant(CONTESTANTS[name][1]))
        report({shape: race(processes, SHAPES[shape], options.rounds) for shape in options.shapes}, names)
    if not only:
        print_table("Starting, in wall time, and memory:", ["", "Measured"], start_up())


if __name__ == "__main__":
    main()
