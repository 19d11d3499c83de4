"""`tinygpt report`: writing a sweep's results as one HTML file."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from tinygpt.cli.compare import (
    BaselineOption,
    ByOption,
    MarginOption,
    MetricOption,
    SweepsArgument,
    WhereOption,
)
from tinygpt.cli.options import JsonOption, MaximizeOption, StoreOption
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import write_whole

_REPORT_MARK = " · tinygpt</title>".encode()
_LARGEST_SAMPLED = 5_000_000
"""The most parameters of a model that the report samples from. A larger one would take too long on a CPU."""


def report(
    sweeps: SweepsArgument = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path("report.html"),
    figures: Annotated[
        Path | None, Option("--figures", metavar="DIR", help="Also write each chart there, as SVG and PDF.")
    ] = None,
    by: ByOption = None,
    where: WhereOption = None,
    metric: MetricOption = None,
    maximize: MaximizeOption = None,
    baseline: BaselineOption = None,
    margin: MarginOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Write one HTML file, which works offline: verdicts, curves, every seed, activation ranges and failures.

    Example: tinygpt report contexts --output contexts.html
    """
    from tinygpt.analysis.verdicts.stored_sweeps import select_and_compare
    from tinygpt.reports.html.figures import write_figures
    from tinygpt.reports.html.page import render_report
    from tinygpt.reports.html.renderer import Renderer
    from tinygpt.settings.own_code import TABLES
    from tinygpt.store.store import Store
    from tinygpt.sweeps.sharing.resolved_file import with_sweep_files

    output = output.expanduser().absolute()
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Give a file, such as {output / 'report.html'}.")
    with suppress(OSError):
        if output.is_file():
            with output.open("rb") as file:
                if (start := file.read(2**16)) and _REPORT_MARK not in start:
                    raise InputError(f"--output {output} exists, and is not a report. Choose another file.")
    if figures and (figures := figures.expanduser().absolute()).exists() and not figures.is_dir():
        raise InputError(f"--figures {figures} is a file. Give a folder.")
    opened = Store.existing(store)
    selection, found = select_and_compare(opened, sweeps, by, where, metric, baseline, margin, maximize)
    selection = with_sweep_files(opened, selection)
    given = {"by": by, "where": where, "baseline": baseline, "metric": [metric], "margin": [margin]}
    options = [f"--{name}={value}" for name, each in given.items() for value in each or [] if value is not None]
    if options := options + ["--maximize" if maximize else "--minimize"] * (maximize is not None):
        command = shlex.join(["tinygpt", "report", *(sweeps or []), *options])
        selection = replace(selection, commands=[*selection.commands, command])

    def write_sample(run_id: str) -> str | None:
        """Only from a small model, and never by running a user's code."""
        run = selection.runs.filter(run_id=run_id).row(0, named=True)
        is_own = any(json.loads(run["settings"])[table].get("code") for table in TABLES)
        return _sample(run_id, store) if 0 < (run["parameters"] or 0) <= _LARGEST_SAMPLED and not is_own else None

    with Renderer() as renderer:
        page = render_report(selection, renderer, found, write_sample).encode(errors="replace")
        saved = list(map(str, write_figures(selection, found, renderer, figures))) if figures else []
    try:
        if output.exists() and not output.is_file():
            output.write_bytes(page)  # A pipe or a device must not be replaced.
        else:
            write_whole(output.resolve(), page)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Choose another --output.") from None
    written = {"sweep": selection.title, "output": str(output)} | ({"figures": saved} if figures else {})
    print(json.dumps([written]) if as_json else "\n".join([str(output), *saved]))


def _sample(run_id: str, store: str | None) -> str | None:
    from tinygpt.checkpoints.formats import read_checkpoint
    from tinygpt.store.lookup import checkpoint_of
    from tinygpt.training.sample import sample

    try:
        return sample(read_checkpoint(checkpoint_of(run_id, store), f"run {run_id}"))
    except TinyGPTError as error:
        print(f"no sample from run {run_id}: {error}", file=sys.stderr)
        return None
