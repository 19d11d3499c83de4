"""Users' models on the fused engine, beside the same modules in a plain loop: `python -m benchmarks.own_code`.

The contestants take turns on one core, with float32, AdamW, clipping, 12 windows of 64 tokens and a vocabulary of 65.
A figure is the median CPU time of a step. Any FILE:Net that takes `width`, `layers` and `heads` can be added.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.bench import seconds, workplace
from benchmarks.gpt_kernel import TORCH_ON_AVX2
from benchmarks.kernel import AVX2
from tests.rigs.processes import COMMAND
from tinygpt.engines.registry import make_engine
from tinygpt.models.build import build_model
from tinygpt.own_code.loading import load
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve
from tinygpt.settings.run import Settings
from tinygpt.system.hardware import processor
from tinygpt.training.checks import resolve_auto

ROOT = Path(__file__).parent.parent
SHAPES = {"2x32": (2, 32, 2), "2x64": (2, 64, 2), "4x128": (4, 128, 4)}
VOCABULARY, RATE, TURN_SECONDS = 65, 1e-4, 0.05
TEXT = np.random.default_rng(0).integers(VOCABULARY, size=10**5)

Turn = Callable[[int], object]
"""Makes so many steps."""


def cases(study: Path, others: list[str]) -> dict[str, dict[str, Any]]:
    written, families = f"{study}/model.py:Net", f"{ROOT}/benchmarks/families.py:Net"
    return {
        "built-in GPT": {"model.kind": "gpt"},
        "tinygpt new": {"model.kind": written},
        "with Lion": {"model.kind": written, "optimizer.kind": f"{ROOT}/examples/lion.py:Lion"},
        "BDH": {"recipe": "bdh", "model.kind": "bdh", "model.neuron_ratio": 16},
        **{name: {"model.kind": f"{ROOT}/examples/{name}.py:Net"} for name in ("shifted_gpt", "experts")},
        **{it: {"model.kind": families, "model.options.family": it} for it in ("gpt2", "llama", "qwen3", "gemma2")},
        **{kind: {"model.kind": kind} for kind in others},
    }


def settings_of(case: dict[str, Any], shape: str, engine: str) -> Settings:
    table = "model.options" if ":" in case["model.kind"] else "model"
    sizes = {f"{table}.{name}": it for name, it in zip(("layers", "width", "heads"), SHAPES[shape], strict=True)}
    usual = {"recipe": "speedrun-2", "context": 64, "training.batch_size": 12, "precision": "float32"}
    optimizer = {"optimizer.kind": "adamw", "optimizer.clip": 1.0}
    return resolve_auto(resolve([Layer(usual | optimizer | case | sizes | {"engine": engine})]))


def on_engine(settings: Settings) -> Turn:
    engine = make_engine(settings, VOCABULARY, 0)
    return lambda steps: engine.advance(TEXT, np.full(steps, RATE))


def plain_loop(settings: Settings, *, is_compiled: bool) -> Turn:
    model = build_model(settings.model, VOCABULARY, settings.context, torch.float32, torch.Generator())
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    if settings.optimizer.is_own:
        optimizer = load(settings.optimizer.kind, settings.optimizer.code)(model.parameters(), lr=RATE)
    tokens, offsets = torch.tensor(TEXT), torch.arange(settings.context + 1)
    torch.compiler.reset()
    module = torch.compile(model.plain, dynamic=False) if is_compiled else model.plain

    def turn(steps: int) -> None:
        for _ in range(steps):
            windows = tokens[torch.randint(len(tokens) - len(offsets), (settings.training.batch_size, 1)) + offsets]
            output = module(windows[:, :-1].contiguous())
            logits, penalty, _ = model.wrapped.read(output) if settings.model.is_own else (output, None, None)
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
            (loss if penalty is None else loss + penalty).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.optimizer.clip)
            optimizer.step()
            optimizer.zero_grad()

    return turn


def milliseconds(turns: dict[str, Turn], rounds: int) -> dict[str, float]:
    def timed(turn: Turn, steps: int) -> float:
        started = time.thread_time()
        turn(steps)
        return (time.thread_time() - started) / steps

    steps = {name: max(2, int(TURN_SECONDS / min(timed(it, 1), timed(it, 1)))) for name, it in turns.items()}
    times = [{name: timed(turn, steps[name]) for name, turn in turns.items()} for _ in range(rounds)]
    return {name: 1000 * statistics.median(each[name] for each in times) for name in turns}


def steps(study: Path, options: argparse.Namespace) -> None:
    print("| Model | Shape | Eager, ms | Torch engine | `torch.compile` | Fused | Its step over the GPT kernel's |")
    print("|---|---|--:|--:|--:|--:|--:|")
    every = cases(study, options.models)
    for name, case in ((name, it) for name, it in every.items() if not options.only or name in options.only):
        for shape in options.shapes:
            fused, on_torch = (settings_of(case, shape, engine) for engine in ("fused", "torch"))
            turns = {"torch": on_engine(on_torch), "fused": on_engine(fused)}
            turns |= {"kernel": on_engine(settings_of(every["built-in GPT"], shape, "fused"))}
            turns |= {"eager": plain_loop(on_torch, is_compiled=False)}
            if shape in options.compiled and not fused.optimizer.is_own:
                turns["compiled"] = plain_loop(on_torch, is_compiled=True)
            ms = milliseconds(turns, options.rounds)
            leads = (f"{ms['eager'] / ms[it]:.2f}×" if it in ms else "" for it in ("torch", "compiled", "fused"))
            print(f"| {name} | {shape} | {ms['eager']:.1f} | {' | '.join(leads)} | {ms['fused'] / ms['kernel']:.2f} |")


def whole_commands(folder: Path, study: Path) -> None:
    """From start to exit. The kernel is compiled already, and each sweep starts a Prefect server of its own."""
    print("\n| Command | Fused, s | Torch engine, s |\n|---|--:|--:|")
    run = [COMMAND, "train", "--recipe", "speedrun-2", "--set", f"model.kind={study}/model.py:Net"]
    run += ["--corpus", folder / "corpus.txt", "--output", folder / "out.safetensors"]
    commands = {"The checks alone, by `describe`": [COMMAND, "describe", *run[2:6]], "One run, by `train`": run}
    commands["The tutorial's sweep"] = [COMMAND, "sweep", study / "sweep.toml", "--store", folder / "store"]
    for name, command in commands.items():
        print(f"| {name} |", *(f"{seconds(*command, '--engine', engine):.1f} |" for engine in ("fused", "torch")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="further models, as FILE:Net")
    parser.add_argument("--only", nargs="*", help="the rows to measure; `commands` names the second table")
    parser.add_argument("--shapes", nargs="*", default=SHAPES)
    parser.add_argument("--compiled", nargs="*", default=SHAPES, help="the shapes at which to time torch.compile")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--avx2", action="store_true", help="hold PyTorch and the kernel to AVX2")
    options = parser.parse_args()
    if options.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2 | TORCH_ON_AVX2)
    torch.set_num_threads(1)
    print(f"One core of {processor()}, PyTorch {torch.__version__}.\n")
    with workplace() as folder:
        seconds(COMMAND, "new", study := folder / "study", "--recipe", "speedrun-2")
        steps(study, options)
        if not options.only or "commands" in options.only:
            whole_commands(folder, study)


if __name__ == "__main__":
    main()
