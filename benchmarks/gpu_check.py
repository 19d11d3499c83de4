"""Does this machine's GPU train correctly, and how fast? `python -m benchmarks.gpu_check [--device cpu]`.

Each kind of model is trained, stopped and resumed, sampled, and compared with the CPU. Then a sweep's runs per hour are
set against one eager run at a time. The exit status is 1 if any check fails.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.bench import print_rows, workplace
from tinygpt.api.load import TrainedModel
from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.datasets import Dataset, prepare_dataset
from tinygpt.data.reading.corpora import Corpus, read_corpus
from tinygpt.data.reading.sources import read_for_run
from tinygpt.data.windows import windows_at
from tinygpt.engines.registry import environment
from tinygpt.models.build import restore_model
from tinygpt.outcomes import Outcome
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve
from tinygpt.settings.run import Settings
from tinygpt.system.errors import TinyGPTError
from tinygpt.training.checks import check_device, resolve_auto
from tinygpt.training.loop import Stopped, run

Values = dict[str, object]

EXAMPLES = Path(__file__).parent.parent / "examples"
MODELS: dict[str, Values] = {
    "GPT with AdamW and dropout": {"recipe": "nanogpt-cpu", "model.layers": 2, "model.dropout": 0.1},
    "rotary GPT with Muon": {"recipe": "speedrun"},
    "BDH": {"recipe": "bdh", "model.width": 32, "model.neuron_ratio": 8, "model.layers": 2, "model.dropout": 0.1},
    "own LSTM with own Lion": {
        "recipe": "nanogpt-cpu",
        "model.kind": f"{EXAMPLES}/lstm.py:LSTM",
        "optimizer.kind": f"{EXAMPLES}/lion.py:Lion",
        "model.options.layers": 2,  # with dropout between them, which cuDNN draws itself
        "model.options.dropout": 0.1,
    },
    "own experts with a penalty": {"recipe": "nanogpt-cpu", "model.kind": f"{EXAMPLES}/experts.py:Net"},
    "parameter groups, on a task": {
        "recipe": "speedrun-3",
        "task": "copy",
        "data.options.symbols": 2,  # so that a few steps lower the loss
        "optimizer.groups.tables.match": ["token"],
        "optimizer.groups.tables.rate": 2.0,
    },
}
SHORT: Values = {
    "engine": "torch",
    "context": 32,
    "training.batch_size": 8,
    "optimizer.warmup_steps": 0,
    "evaluation.windows": 16,
    "audit.windows": 4,
    "generation.enabled": False,
}
LOSS_TOLERANCE = 2e-3
"""Between devices, in float32: of every loss on a short run's curve, relative to the CPU's."""
LOGIT_TOLERANCE = 1e-3
PLAIN_RUNS = 2


class Mismatch(Exception):
    pass


class ModelChecks:
    """Each check returns what it measured, or raises Mismatch."""

    def __init__(self, values: Values, device: str, corpus: Corpus, folder: Path) -> None:
        self._values, self._device = {key: it for key, it in values.items() if key != "task"}, device
        if "task" in values:
            corpus, found = read_for_run(f"task:{values['task']}", [Layer(self._values)], folder)
            self._values |= found.values
        self._dataset = prepare_dataset(corpus, self._settings({}), folder)

    def _settings(self, changes: Values) -> Settings:
        layers = [Layer(self._values), Layer({"device": self._device} | changes)]
        return resolve_auto(resolve(layers))

    def matches_cpu(self) -> str:
        # Each device draws dropout from a generator of its own kind.
        same: Values = {"precision": "float32"} | {key: 0 for key in self._values if key.endswith(".dropout")}
        here, on_cpu = (
            np.array([point.loss for point in run(self._settings(same | {"device": device}), self._dataset).curve])
            for device in (self._device, "cpu")
        )
        gap = np.abs(here / on_cpu - 1).max()
        return _verdict(gap <= LOSS_TOLERANCE and here[-1] < here[1], f"losses within {gap:.1e}, and falling")

    def resumes(self) -> str:
        settings = self._settings({"precision": "auto"})
        whole, resumed = run(settings, self._dataset), _stopped_and_resumed(settings, self._dataset)
        same = (whole.extra["weights_sha256"], whole.curve) == (resumed.extra["weights_sha256"], resumed.curve)
        return _verdict(same, f"the same bits in {settings.precision}")

    def samples(self) -> str:
        outcome = run(self._settings({"precision": "auto"}), self._dataset)
        checkpoint = read_checkpoint(outcome.files["checkpoint.safetensors"], "the run's")
        trained = TrainedModel(replace(checkpoint, is_trusted=True))
        window = torch.tensor(windows_at(self._dataset.validation, np.array([0]), 32)[:, 0].astype(np.int64))
        with torch.no_grad():
            model = restore_model(checkpoint.settings.model, self._dataset.tokenizer.vocabulary, 32, checkpoint.weights)
            on_cpu = model(window)
            gap = (model.to(self._device)(window.to(self._device)).cpu() - on_cpu).abs().max().item()
        prompt = self._dataset.tokenizer.decode(window[0, :2].tolist())
        first, second = (trained.generate(prompt, tokens=40, seed=1) for _ in range(2))
        return _verdict(
            gap <= LOGIT_TOLERANCE and first == second != prompt, f"the same text twice, logits within {gap:.1e}"
        )


def _verdict(holds: bool, claim: str) -> str:
    if not holds:
        raise Mismatch(f"not so: {claim}")
    return claim


def _stopped_and_resumed(settings: Settings, dataset: Dataset) -> Outcome:
    """The run stops after its first event past step 0. It is evaluated each quarter, so that is halfway at most."""
    states: list[bytes] = []
    steps = [0]
    with suppress(Stopped):
        run(
            settings,
            dataset,
            on_event=lambda event: steps.append(event["step"]),
            save_state=states.append,
            should_stop=lambda: steps[-1] > 0,
        )
    return run(settings, dataset, resume=states[-1])


def _attempt(check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:  # One failure must not hide the other results.
        return f"FAILED ({type(error).__name__}: {str(error).partition(chr(10))[0]})"


def check_models(device: str, steps: int, corpus: Corpus, folder: Path) -> bool:
    print("| Model | Against the CPU | Resumed | Sampled |\n|---|---|---|---|")
    results = []
    for name, values in MODELS.items():
        length: Values = {"training.steps": steps, "evaluation.every": max(1, steps // 4)}
        checks = ModelChecks(SHORT | length | values, device, corpus, folder)
        results += (row := [_attempt(check) for check in (checks.matches_cpu, checks.resumes, checks.samples)])
        print(f"| {name} | {' | '.join(row)} |", flush=True)
    return not any(result.startswith("FAILED") for result in results)


def runs_per_hour(device: str, runs: int, steps: int | None, corpus: Corpus, folder: Path) -> dict[str, str]:
    """The plain runs share one process, so only the sweep pays for starting."""
    values: Values = {"recipe": "speedrun-3", "device": device} | ({"training.steps": steps} if steps else {})
    settings = resolve_auto(resolve([Layer(values | {"engine": "torch"})]))
    dataset, started = prepare_dataset(corpus, settings, folder), time.perf_counter()
    for seed in range(PLAIN_RUNS):
        run(settings.model_copy(update={"seed": seed}), dataset)
    plain = 3600 * PLAIN_RUNS / (time.perf_counter() - started)

    command = [sys.executable, "-m", "tinygpt", "sweep", "--corpus", folder / "corpus.txt", "--store", folder / "store"]
    command += ["--seeds", f"0-{runs - 1}", "--json", *(f"--set={key}={value}" for key, value in values.items())]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or json.loads(done.stdout)["trained"] != runs:
        raise SystemExit(f"the sweep did not complete its runs: {done.stderr[-2000:]}")
    swept = 3600 * runs / (time.perf_counter() - started)
    return {
        "One eager run at a time": f"{plain:,.0f}",
        f"A sweep of {runs} runs, from start to exit": f"{swept:,.0f} ({swept / plain:.2f}×)",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--steps", type=int, default=20, help="of each run that is checked")
    parser.add_argument("--runs", type=int, default=16, help="of the sweep that is timed")
    parser.add_argument("--sweep-steps", type=int, help="of each run that is timed; default: the recipe's")
    arguments = parser.parse_args()
    settings = resolve_auto(resolve([Layer({"recipe": "speedrun", "engine": "torch", "device": arguments.device})]))
    try:
        check_device(settings)
    except TinyGPTError as error:
        sys.exit(str(error))
    print(", ".join(f"{key}: {value}" for key, value in environment(settings).items()), end="\n\n")
    with workplace() as folder:
        corpus = read_corpus(str(folder / "corpus.txt"), folder)
        passed = check_models(arguments.device, arguments.steps, corpus, folder)
        rows = runs_per_hour(arguments.device, arguments.runs, arguments.sweep_steps, corpus, folder)
    print_rows(f"`speedrun-3` runs per hour on {arguments.device}", rows)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
