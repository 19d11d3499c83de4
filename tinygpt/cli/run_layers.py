"""One run's settings from the command line: files first, then `--set`, then flags."""

from pathlib import Path

from tinygpt.settings.layers import Layer, parse_assignments, read_layer
from tinygpt.system.errors import Problems

_KEYS = {
    "--recipe": "recipe",
    "--seed": "seed",
    "--context": "context",
    "--engine": "engine",
    "--device": "device",
    "--steps": "training.steps",
    "--batch-size": "training.batch_size",
    "--learning-rate": "optimizer.learning_rate",
}


def run_layers(files: list[Path] | None, assignments: list[str] | None, flags: dict[str, str | None]) -> list[Layer]:
    layers, problems = [], Problems()
    for file in files or []:
        with problems.gather():
            layers.append(read_layer(file))
    with problems.gather():
        layers.append(assigned := parse_assignments(assignments or []))
        if flags.get("--steps") and (
            other := assigned.values.keys() & {"training.epochs", "training.tokens", "training.flops"}
        ):
            problems.add(f"--steps and {min(other)} each set the run's length. Keep one.")
    problems.check()
    return layers + [Layer({_KEYS[flag]: value}, flag) for flag, value in flags.items() if value is not None]
