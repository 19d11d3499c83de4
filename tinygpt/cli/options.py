"""Options that several commands share, and the settings that they make."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tinygpt.settings.layers import Layer, parse_assignments, read_layer
from tinygpt.system.errors import Problems

StoreOption = Annotated[
    str | None,
    Option("--store", metavar="STORE", help="A folder or an s3:// URL. Default: $TINYGPT_STORE, or ./tinygpt-store."),
]
MaximizeOption = Annotated[
    bool | None,
    Option("--maximize/--minimize", help="Whether a higher --metric is better. Default: only for accuracies."),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value.")]
RecipeOption = Annotated[str | None, Option("--recipe", metavar="R", help="A recipe's name or file. Default: leanexe.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as model.width=64. Repeatable.")
]
EngineOption = Annotated[str | None, Option("--engine", metavar="E", help="auto, fused or torch.")]
DeviceOption = Annotated[str | None, Option("--device", metavar="D", help="cpu, cuda, mps or auto.")]
StepsOption = Annotated[str | None, Option("--steps", metavar="N", help="Optimizer updates per run.")]
WorkersOption = Annotated[str | None, Option(metavar="N", help="Runs at once. Default: one per usable core.")]
DaskOption = Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")]
SlurmOption = Annotated[str | None, Option(metavar="JOBS", help="Train in up to this many Slurm jobs at once.")]
TrustCodeOption = Annotated[
    bool, Option("--trust-code", help="Run the Python code that is stored with the checkpoint.")
]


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
    """One run's settings from the command line: files first, then `--set`, then flags."""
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
