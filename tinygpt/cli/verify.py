"""`tinygpt verify`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.reports.text import visible


def verify(
    repair: Annotated[bool, Option("--repair", help="Set damaged runs aside and rebuild tables.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every file of a store against its hash.

    Without --repair it changes nothing, and exits with 1 if anything is damaged.

    \b
    Example:
      tinygpt verify --repair --store s3://lab/tinygpt
    """
    from tinygpt.store import verification
    from tinygpt.store.store import Store

    opened = Store.existing(store)
    found = verification.verify(opened, repair=repair)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        for fault in found.faults:
            print(visible(f"{fault.file} {fault.problem}" + (f": {fault.remedy}" if repair else "")))
        advice = " Run `tinygpt verify --repair`." if found.faults and not repair else ""
        print(f"{opened.url}: intact runs {found.runs}, sweeps {found.sweeps}, faults {len(found.faults)}.{advice}")
    if found.faults and not repair:
        raise Exit(1)
