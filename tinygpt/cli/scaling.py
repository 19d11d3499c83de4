"""`tinygpt scaling`: how the loss falls as models and their training grow."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from tinygpt.cli.compare import SweepsArgument, WhereOption
from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.system.errors import InputError


def scaling(
    sweeps: SweepsArgument = None,
    table: Annotated[
        str | None, Option(metavar="FILE", help="Fit a CSV file instead, with loss and two of N, D and C.")
    ] = None,
    by: Annotated[
        list[str] | None,
        Option("--by", metavar="KEY", help="Judge each value of this key or column against the first."),
    ] = None,
    where: WhereOption = None,
    metric: Annotated[
        str | None,
        Option(metavar="M", help="Default: validation_loss, or bits_per_byte where contexts or tokenizers differ."),
    ] = None,
    count: Annotated[
        str | None, Option(metavar="WHICH", help="The parameters that count: all (the default) or non-embedding.")
    ] = None,
    budget: Annotated[
        list[float] | None,
        Option(metavar="FLOPS", help="Find the best size for this. Default: the largest trained, and 4 times that."),
    ] = None,
    parameters: Annotated[list[float] | None, Option(metavar="N", help="Predict the loss of this size.")] = None,
    tokens: Annotated[
        list[float] | None, Option(metavar="D", help="The tokens of that prediction. Default: what each budget buys.")
    ] = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Fit a scaling law to runs of several sizes and budgets, check it, and predict larger runs.

    With --by, say how much compute each value saves. One size at three lengths is enough for that.

    Example: tinygpt scaling sizes --by optimizer.kind --budget 1e13
    """
    if table is not None and (sweeps or where or metric or count):
        raise InputError(
            "--table takes the place of a sweep, so it goes with none, nor with --where, --metric or --count."
        )
    from tinygpt.analysis.scaling import study
    from tinygpt.analysis.scaling.from_sweeps import study_sweeps
    from tinygpt.analysis.scaling.from_table import table_points
    from tinygpt.reports.text.scaling import as_terminal
    from tinygpt.store.store import Store

    questions = study.Questions.checked(budget, parameters, tokens)
    if table is not None:
        found = study.study(table_points(Path(os.path.expanduser(table)), by or ()), "loss")  # noqa: PTH111
    else:
        found = study_sweeps(Store.existing(store), sweeps, by, where, metric, count or "all")
    print(json.dumps(study.as_json(found, questions), indent=2) if as_json else as_terminal(found, questions))
