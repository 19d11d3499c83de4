"""`tinygpt train`: one run, with the original trainer's flags and JSON lines."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from tinygpt.cli.options import (
    DeviceOption,
    EngineOption,
    JsonOption,
    RecipeOption,
    SetOption,
    StepsOption,
    StoreOption,
    TrustCodeOption,
    run_layers,
)
from tinygpt.outcomes import RunStatus
from tinygpt.system.errors import TinyGPTError

ConfigOption = Annotated[
    list[Path] | None, Option("--config", metavar="FILE", help="A TOML file of settings. Repeatable; later ones win.")
]
ContextOption = Annotated[str | None, Option("--context", metavar="N", help="Tokens that the model sees at once.")]
BatchSizeOption = Annotated[str | None, Option("--batch-size", metavar="N", help="Windows per update.")]

_log = logging.getLogger(__name__)


def train(
    corpus: Annotated[list[str], Option("--corpus", metavar="C", help="A file, folder, glob, URL or builtin:prose.")],
    output: Annotated[str, Option("--output", metavar="FILE", help="Where the checkpoint goes.")],
    validation: Annotated[
        str | None, Option("--validation", metavar="C", help="Validate on this text. The corpus then trains whole.")
    ] = None,
    steps: StepsOption = None,
    seed: Annotated[str | None, Option("--seed", metavar="N", help="From 0 to 2^63 - 1.")] = None,
    batch_size: BatchSizeOption = None,
    learning_rate: Annotated[str | None, Option("--learning-rate", metavar="RATE", help="The peak rate.")] = None,
    context: ContextOption = None,
    recipe: RecipeOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    engine: EngineOption = None,
    device: DeviceOption = None,
    resume: Annotated[bool, Option("--resume", help="Continue this same run from where it was stopped.")] = False,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="CHECKPOINT", help="Start a new run from a file, URL, run id or GPT-2 folder."),
    ] = None,
    store: StoreOption = None,
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train one model, with no server and no store.

    Prints JSON lines and writes a checkpoint. The default recipe, leanexe, takes 4000 steps of 128 windows at
    context 4, with seed 17 and rate 0.001.

    \b
    Example:
      tinygpt train --corpus builtin:prose --output model.json
      tinygpt train --corpus book.txt --recipe speedrun-3 --output book.safetensors
    """
    from tinygpt.api.train import train_layers
    from tinygpt.cli.display.train_progress import TrainDisplay
    from tinygpt.settings.layers import Layer

    flags = {
        "--recipe": recipe,
        "--steps": steps,
        "--seed": seed,
        "--batch-size": batch_size,
        "--learning-rate": learning_rate,
        "--context": context,
        "--engine": engine,
        "--device": device,
    }
    layers = run_layers(config, assignments, flags)
    if validation is not None:
        layers.append(Layer({"data.validation": validation}, "--validation"))
    if len(set(corpus)) > 1:
        _log.warning(
            "train takes one --corpus, so only the last, %s, is used. To validate on another text, give --validation. "
            "To train on several, put them in a folder, or make a mixture in a sweep file",
            corpus[-1],
        )
    with TrainDisplay(as_json=as_json) as display:
        outcome = train_layers(
            layers,
            corpus[-1],
            output,
            resume=resume,
            start_from=start_from,
            store=store,
            trust_code=trust_code,
            callback=display.show,
        )
    if outcome.status == RunStatus.DIVERGED:
        raise TinyGPTError(
            f"training diverged: non-finite loss or weights at step {outcome.extra['diverged_at']}. "
            "No checkpoint was written. Try a lower learning rate."
        )
    display.finish(outcome, output)
