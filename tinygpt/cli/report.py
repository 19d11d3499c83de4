"""`tinygpt report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tinygpt.cli.compare import BaselineOption, ByOption, MarginOption, MetricOption, SweepsArgument, WhereOption
from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.errors import InputError
from tinygpt.locations import write_whole


def report(
    sweeps: SweepsArgument = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path("report.html"),
    by: ByOption = None,
    where: WhereOption = None,
    metric: MetricOption = None,
    baseline: BaselineOption = None,
    margin: MarginOption = 0.01,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Write one HTML file, which works offline: verdicts, curves, every seed, activation ranges and failures.

    Example: tinygpt report contexts --output contexts.html
    """
    from tinygpt.analysis.comparison import compare
    from tinygpt.analysis.report import render_report
    from tinygpt.analysis.results import select
    from tinygpt.store.store import Store

    output = output.expanduser().absolute()
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Give a file, such as {output / 'report.html'}.")
    selection = select(Store.existing(store), sweeps or [])
    found = compare(selection, by=by or [], where=where or [], metric=metric, baseline=baseline or [], margin=margin)
    page = render_report(selection, found).encode(errors="replace")
    try:
        if output.exists() and not output.is_file():
            output.write_bytes(page)  # A pipe or a device must not be replaced.
        else:
            write_whole(output.resolve(), page)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Choose another --output.") from None
    print(json.dumps([{"sweep": selection.title, "output": str(output)}]) if as_json else output)
