"""`tinygpt compare`, and the options that choose and group runs."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinygpt.cli.options import JsonOption, MaximizeOption, StoreOption
from tinygpt.system.errors import InputError

SweepsArgument = Annotated[
    list[str] | None, Argument(metavar="SWEEP", help="Names or ids, which are pooled. Default: the newest sweep.")
]
ByOption = Annotated[
    list[str] | None,
    Option("--by", metavar="KEY", help="Group by this key only. Repeatable. Default: all that varied."),
]
WhereOption = Annotated[
    list[str] | None,
    Option("--where", metavar="KEY=VALUE", help="Keep only these runs; also !=, <, <=, > and >=. Repeatable."),
]
MetricOption = Annotated[
    str | None,
    Option(
        "--metric",
        metavar="M",
        help="validation_loss, bits_per_byte, best_validation_loss, training_loss, seconds, gradient_norm, or a "
        "metric of your model. "
        "Default: validation_loss, or bits_per_byte where contexts or tokenizers differ.",
    ),
]
BaselineOption = Annotated[
    list[str] | None,
    Option(
        "--baseline",
        metavar="KEY=VALUE",
        help="The group to compare with, or best. Default: the first value of each axis.",
    ),
]
MarginOption = Annotated[
    float | None, Option("--margin", metavar="X", help="Differences up to this are equivalent. Default: 0.01.")
]


def compare(
    sweeps: SweepsArgument = None,
    by: ByOption = None,
    where: WhereOption = None,
    metric: MetricOption = None,
    maximize: MaximizeOption = None,
    baseline: BaselineOption = None,
    margin: MarginOption = None,
    form: Annotated[
        str | None, Option("--format", metavar="F", help="table (the default), markdown, latex, csv or json.")
    ] = None,
    save_recipes: Annotated[
        Path | None,
        Option("--save-recipes", metavar="DIR", help="Also save each group's settings, tuned ones too, as a recipe."),
    ] = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Say which differences between groups of runs are real.

    Example: tinygpt compare contexts --baseline context=4
    """
    from tinygpt.analysis.verdicts.stored_sweeps import select_and_compare
    from tinygpt.reports.text.comparison import WRITERS
    from tinygpt.reports.text.formatting import visible
    from tinygpt.store.store import Store

    name = (form or ("json" if as_json else "table")).strip().lower()
    if name not in WRITERS:
        raise InputError(f"--format is {form!r}, but must be one of: {', '.join(WRITERS)}.")
    if as_json and name != "json":
        raise InputError(f"--json and --format {name} ask for different output. Keep one.")
    opened = Store.existing(store)
    _, found = select_and_compare(opened, sweeps, by, where, metric, baseline, margin, maximize)
    if save_recipes:
        from tinygpt.reports.recipe_files import write_recipes

        for path in write_recipes(opened, found, save_recipes.expanduser()):
            print(f"Saved {visible(str(path))}", file=sys.stderr)
    print(WRITERS[name](found))
    if name in ("csv", "json"):
        for note in (*found.headlines, *found.notes):
            print(visible(note), file=sys.stderr)
