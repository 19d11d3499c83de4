"""`tinygpt bundle` and `tinygpt track`: handing a sweep to other people and other tools."""

import json
import logging
import shlex
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.reports.text.formatting import visible
from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted

SweepArgument = Annotated[str | None, Argument(metavar="SWEEP", help="A name or id. Default: the newest sweep.")]
_log = logging.getLogger(__name__)


def bundle(
    output: Annotated[Path, Option("--output", metavar="DIR", help="A new or empty folder.")],
    sweep: SweepArgument = None,
    corpora: Annotated[bool, Option("--corpora/--no-corpora", help="Include the texts, or only their hashes.")] = True,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a folder that gives a sweep's run ids anywhere.

    It has a sweep.toml, and the corpora, recipes, tokenizers, code and weights that the file names. For a study,
    that is the sweep in which its champion won, with the record and every idea's files.

    \b
    Example:
      tinygpt bundle contexts --output to-share
    """
    from tinygpt.store.store import Store
    from tinygpt.sweeps.sharing.bundle import write_bundle

    written = write_bundle(Store.existing(store), sweep, output.expanduser(), with_corpora=corpora)
    for note in written.notes:
        _log.warning("%s", note)
    if as_json:
        print(json.dumps({"sweep_files": list(map(str, written.sweep_files))}))
    else:
        print(visible(f"Wrote {output}. To train the same runs:"))
        for file in written.sweep_files:
            print(visible(f"  tinygpt sweep {shlex.quote(str(file))}"))


def track(
    to: Annotated[str, Option("--to", metavar="TRACKER", help="mlflow or tensorboard.")],
    output: Annotated[str, Option("--output", metavar="URI", help="MLflow's tracking URI, or TensorBoard's folder.")],
    sweep: SweepArgument = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a sweep's runs to MLflow or TensorBoard.

    Each gets its settings, curves and final metrics. Repeating this adds only the runs that are new.

    \b
    Example:
      tinygpt track contexts --to mlflow --output http://127.0.0.1:5000
    """
    from tinygpt.analysis.grouping.selection import select
    from tinygpt.reports.trackers.tracked_runs import tracked_runs
    from tinygpt.store.store import Store

    if (name := to.strip().lower()) not in ("mlflow", "tensorboard"):
        raise InputError(f"--to is {name!r}, but must be mlflow or tensorboard.")
    if find_spec(name) is None:
        raise InputError(f"{name} is not installed. Install it with: pip install 'tinygpt[{name}]'")
    if not output.strip():
        raise InputError("--output is empty. Is a shell variable unset?")
    selection = select(Store.existing(store), sweep or None)
    if not (runs := tracked_runs(selection)):
        raise InputError(f"{selection.title} has no stored run yet. `tinygpt runs` shows their status.")
    added = import_module(f"tinygpt.reports.trackers.to_{name}").add_runs(selection.title, runs, output.strip())
    if as_json:
        print(json.dumps({"added": added, "present": len(runs) - added}))
    else:
        print(
            visible(f"{selection.title} in {redacted(output)}: {added} runs added, {len(runs) - added} already there")
        )
