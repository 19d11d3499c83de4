"""`tinygpt sweep`."""

from typing import Annotated

from typer import Argument, Option

from tinygpt.cli.options import (
    DeviceOption,
    EngineOption,
    JsonOption,
    RecipeOption,
    SetOption,
    StepsOption,
    StoreOption,
)
from tinygpt.system.errors import InputError


def sweep(
    files: Annotated[
        list[str] | None, Argument(metavar="FILE", help="Sweep files. Later ones override earlier ones.")
    ] = None,
    seeds: Annotated[list[str] | None, Option(metavar="0-15", help="Such as 7, 0-15 or 1,2,10-12.")] = None,
    corpus: Annotated[
        list[str] | None,
        Option(metavar="C", help="A file, folder, glob, URL or name. Repeatable. Default: builtin:prose."),
    ] = None,
    context: Annotated[list[str] | None, Option(metavar="N", help="A context size. Repeatable.")] = None,
    steps: StepsOption = None,
    recipe: RecipeOption = None,
    assignments: SetOption = None,
    name: Annotated[str | None, Option(metavar="N", help="The name to compare by. Default: the file's.")] = None,
    workers: Annotated[str | None, Option(metavar="N", help="Runs at once. Default: one per usable core.")] = None,
    engine: EngineOption = None,
    device: DeviceOption = None,
    dask: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")] = None,
    until_decided: Annotated[bool, Option("--until-decided", help="Add seeds to undecided groups in rounds.")] = False,
    max_seeds: Annotated[int | None, Option(metavar="N", help="With --until-decided: seeds per group at most.")] = None,
    margin: Annotated[float | None, Option(metavar="M", help="With --until-decided: as in compare.")] = None,
    metric: Annotated[str | None, Option(metavar="M", help="With --until-decided: as in compare.")] = None,
    baseline: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="With --until-decided: as in compare.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be trained and reused. Writes nothing.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a grid of runs, keep them, and compare them.

    Flags override files. Submitting again trains only what is missing.

    \b
    Example:
      tinygpt sweep --corpus builtin:prose --context 4 --context 16 --seeds 0-7
    """
    from tinygpt.cli.sweeping import run_sweep, show_plan
    from tinygpt.sweeps.request import Request, Rule

    rule = None
    if until_decided and max_seeds is not None:
        rule = Rule(max_seeds, Rule.margin if margin is None else margin, metric, baseline or ())
    elif until_decided:
        raise InputError("--until-decided needs a limit. Add --max-seeds N.")
    elif (max_seeds, margin, metric, baseline) != (None,) * 4:
        raise InputError("--max-seeds, --margin, --metric and --baseline go with --until-decided. Add it.")
    if "" in [text.strip() for text in [*(corpus or ()), *(seeds or ())]]:
        raise InputError("--corpus or --seeds was given an empty value. Is a shell variable unset?")
    contexts = [size for text in context or () for size in text.split(",")]
    flags = {"name": name, "seeds": seeds, "corpora": corpus, "contexts": contexts, "training.steps": steps}
    flags |= {"recipe": recipe, "engine": engine, "device": device}
    request = Request(files or (), flags, assignments, store, workers, dask, rule=rule)
    (show_plan if dry_run else run_sweep)(request, as_json=as_json)
