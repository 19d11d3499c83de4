"""`tinygpt verify` and `tinygpt prune`: looking after a store."""

import json
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, confirm

from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.terminal import print_table

if TYPE_CHECKING:
    from tinygpt.store.upkeep.pruning import Pruning

_KINDS = {
    "sweeps": "plans, tables and reports",
    "studies": "records of ideas",
    "runs": "runs that no kept sweep uses",
    "corpora": "corpora and other inputs that no kept sweep uses",
    "damaged": "damaged files that were set aside",
    "leftovers": "leftovers of interrupted work",
}


def verify(
    repair: Annotated[bool, Option("--repair", help="Set damaged runs aside and rebuild tables.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every file of a store against its hash.

    Without --repair it changes nothing. It exits with 1 if anything is damaged, or still is after the repair.

    \b
    Example:
      tinygpt verify --repair --store s3://lab/tinygpt
    """
    from tinygpt.store.store import Store
    from tinygpt.store.upkeep import verification

    opened = Store.existing(store)
    found = verification.verify(opened, repair=repair)
    left = verification.verify(opened, repair=False).faults if repair and found.faults else found.faults
    if as_json:
        print(json.dumps(asdict(found) | ({"unrepaired": list(map(asdict, left))} if repair else {})))
    else:
        for fault in found.faults:
            print(visible(f"{fault.file} {fault.problem}" + (f": {fault.remedy}" if repair else "")))
        advice = f" Not repaired: {', '.join(it.file for it in left)}." if repair else " Run `tinygpt verify --repair`."
        counts = f"intact runs {found.runs}, sweeps {found.sweeps}, faults {len(found.faults)}"
        print(visible(f"{opened.url}: {counts}.{advice if left else ''}"))
    if left:
        raise Exit(1)


def prune(
    sweeps: Annotated[list[str] | None, Argument(metavar="SWEEP", help="Names or ids of sweeps to delete.")] = None,
    older_than: Annotated[
        int | None, Option(metavar="DAYS", min=0, help="Delete sweeps (of those named) last submitted before that.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete without asking.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Free space in a store. Shows what would go, and asks.

    With no sweep named, only leftovers and damaged files go. What a kept or running sweep needs always stays.
    A study's record and its champions go only if it is named, without --older-than.

    \b
    Example:
      tinygpt prune nightly --older-than 90 --yes
    """
    from tinygpt.store.plans import find_plans, read_plans
    from tinygpt.store.store import Store
    from tinygpt.store.studies import study_names
    from tinygpt.store.upkeep import pruning

    opened = Store.existing(store)
    plans = find_plans(opened, sweeps) if sweeps else [] if older_than is None else read_plans(opened)
    now = datetime.now(UTC)
    chosen = {it.sweep_id for it in plans if not it.pruned and (now - it.submitted_at).days >= (older_than or 0)}
    studies = set(sweeps or ()).intersection(study_names(opened)) if older_than is None else set()
    if older_than is not None:
        chosen -= pruning.champions_sweeps(opened).keys()
    found = (pruning.prune if yes else pruning.preview)(opened, chosen, studies)
    sizes = {key: size for files in found.files.values() for key, size in files.items()}
    if as_json:
        print(
            json.dumps({"deleted": yes, "sweeps": found.sweeps, "files": sorted(sizes), "bytes": sum(sizes.values())})
        )
    elif not sizes and not found.sweeps:
        print(f"There is nothing to prune in {opened.url}.")
    else:
        _print_summary(found)
        if not yes and sys.stdin.isatty() and (yes := confirm("Delete these?", err=True)):
            pruning.prune(opened, chosen, studies)
        print("Deleted." if yes else "Nothing was deleted. Add --yes to delete these.")


def _print_summary(found: "Pruning") -> None:
    from rich.filesize import decimal

    for sweep_id in found.sweeps:
        print(f"sweep {sweep_id}")
    rows = [[_KINDS[kind], str(len(files)), decimal(sum(files.values()))] for kind, files in found.files.items()]
    print_table(["what", "files", "size"], rows, right=["files", "size"])
