"""`tinygpt schedule add`, `list` and `remove`."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from tinygpt.cli.options import JsonOption, SlurmOption, StoreOption
from tinygpt.cli.quiet import quiet_prefect
from tinygpt.reports.text.terminal import print_table
from tinygpt.system.errors import Problems

if TYPE_CHECKING:
    from tinygpt.deployments.schedules import ScheduleRow

schedule = Typer(
    help="Add, list and remove nightly sweeps of your own.",
    epilog="Example: tinygpt schedule add contexts.toml",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@contextmanager
def _server(action: str) -> Iterator[None]:
    """Connect to a Prefect server for the block, which asks it to do `action`.

    If only a temporary one could be had, say that schedules need `serve`.
    """
    from tinygpt.prefect_server.connection import any_server, check_server, explained_refusals

    check_server()
    with any_server(keep_history=True) as temporary, explained_refusals(action):
        yield
    if temporary:
        print("No server is running. Schedules run while `tinygpt serve` does.", file=sys.stderr)


def print_schedules(rows: Sequence["ScheduleRow"], *, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps([asdict(row) for row in rows]))
    elif rows:
        lines = [[it.name, it.cron or "", it.timezone or "", it.next or "paused", it.sweep_file or ""] for it in rows]
        print_table(["schedule", "cron", "time zone", "next run", "sweep file"], lines)
    else:
        print("Nothing is scheduled. Add a sweep file with `tinygpt schedule add FILE`.")


@schedule.command()
def add(
    file: Annotated[str, Argument(metavar="FILE", help="A sweep file. It is read afresh each night.")],
    cron: Annotated[str | None, Option(metavar="C", help="Minute hour day month weekday. Default: 0 2 * * *")] = None,
    timezone: Annotated[str | None, Option(metavar="Z", help="The cron line's clock. Default: UTC")] = None,
    store: StoreOption = None,
    slurm: SlurmOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a sweep file every night, with fresh seeds.

    The schedule takes the sweep's name. Adding the file again changes what is given, and keeps the rest.

    \b
    Example:
      tinygpt schedule add contexts.toml --cron "30 1 * * *" --timezone Europe/Paris
    """
    with quiet_prefect():
        from tinygpt.deployments import schedules
        from tinygpt.sweeps.preparing import prepare
        from tinygpt.sweeps.spec.request import SweepRequest

        request, problems = SweepRequest([file], store=store, night=date.today(), slurm=slurm), Problems()
        with problems.gather():
            cron = None if cron is None else schedules.check_cron(cron)
        with problems.gather():
            timezone = None if timezone is None else schedules.check_timezone(timezone)
        with problems.gather(), prepare(request) as submission:
            name, url = submission.plan.sweep, submission.store.url
        problems.check()
        chosen = url if store or os.environ.get("TINYGPT_STORE") else None
        with _server("add the schedule"):
            path, jobs = os.path.normpath(request.paths()[0]), int(slurm) if slurm else None
            rows = schedules.add(name, path, cron, timezone, chosen, jobs)
            print_schedules(rows, as_json=as_json)
            print(f"Its results go to {rows[0].store}.", file=sys.stderr)


@schedule.command("list")
def list_(as_json: JsonOption = False) -> None:
    """Show the schedules and when each runs next.

    \b
    Example:
      tinygpt schedule list --json
    """
    with quiet_prefect(), _server("list the schedules"):
        from tinygpt.deployments import schedules

        print_schedules(schedules.listing(), as_json=as_json)


@schedule.command()
def remove(name: Annotated[str, Argument(metavar="NAME", help="As `tinygpt schedule list` shows it.")]) -> None:
    """Stop a nightly sweep. Its results stay.

    \b
    Example:
      tinygpt schedule remove contexts
    """
    with quiet_prefect(), _server("remove the schedule"):
        from tinygpt.deployments import schedules

        schedules.remove(name)
        print(f"Removed schedule {name}.")
