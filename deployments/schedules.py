"""Adding, listing and removing users' nightly sweeps. Each is a deployment of the `nightly` flow."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import SCHEDULE_TYPES, CronSchedule
from pydantic import TypeAdapter

from tinygpt.deployments.pools import check_store, find_pool, takes_image
from tinygpt.deployments.registration import (
    DEFAULT_CRON,
    DEFAULT_POOL,
    STANDARD,
    find,
    nightly_deployments,
    nightly_spec,
    prepare_server,
    recorded_image,
    register,
)
from tinygpt.prefect_server.heartbeats import TAG
from tinygpt.store.store import locate_store
from tinygpt.system.errors import InputError, did_you_mean
from tinygpt.system.store_paths import slug

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScheduleRow:
    """One row of `tinygpt schedule list`."""

    name: str
    cron: str | None
    timezone: str | None
    next: str | None
    """When it runs next; None while it is paused."""
    sweep_file: str | None
    store: str | None


def check_cron(cron: str) -> str:
    """Return a cron line with its spacing tidied, or raise InputError if it is invalid or never fires."""
    line = " ".join(cron.split())
    try:
        if len(line.split()) != 5:
            reason = "it needs five fields"
        elif _next_run(CronSchedule(cron=line)) is None:
            reason = "it never runs"
        else:
            return line
    except ValueError:
        reason = "a field is out of range or misspelt"
    raise InputError(f"{cron!r} is no cron line: {reason}. For 02:30 daily, write '30 2 * * *'.")


def _next_run(schedule: SCHEDULE_TYPES) -> datetime | None:
    """When a schedule next fires. The scheduler's own code says so, since programs read cron lines differently."""
    from prefect.server.schemas.schedules import SCHEDULE_TYPES as SERVER_SCHEDULES  # Slow to import.

    theirs: Any = TypeAdapter(SERVER_SCHEDULES).validate_python(schedule.model_dump())
    with suppress(ValueError):  # Such as February 30.
        return next(iter(asyncio.run(theirs.get_dates(n=1))), None)
    return None


def check_timezone(timezone: str) -> str:
    """Return a time zone's standard name, or raise InputError with a suggestion."""
    zones = {zone.lower(): zone for zone in sorted(available_timezones())}
    if zone := zones.get(timezone.strip().lower()):
        return zone
    places = {name: zone for name, zone in zones.items() if "/" in zone}  # Never suggest an abbreviation.
    cities = {zone.rpartition("/")[2].lower(): zone for zone in places.values()}
    near = get_close_matches(timezone.strip().lower(), [*places, *cities], n=1, cutoff=0.8)
    hint = f"Did you mean {(cities | zones)[near[0]]!r}?" if near else "Give a name such as Europe/Paris or UTC."
    raise InputError(f"unknown time zone {timezone!r}. {hint}")


def add(
    name: str, sweep_file: str, cron: str | None, timezone: str | None, store: str | None, slurm: int | None = None
) -> list[ScheduleRow]:
    """Schedule a sweep file, in the work pool, the image and, by default, the store of the standard deployments.

    Adding it again changes only the arguments that are given.
    """
    with get_client(sync_client=True) as client:
        _check_free(client, slug(name), sweep_file)
        standard, earlier = find(client, STANDARD[0].full_name), find(client, f"nightly/{slug(name)}")
        ours = next((each for each in (earlier.schedules if earlier else ()) if each.slug == TAG), None)
        cron = cron or getattr(ours and ours.schedule, "cron", None) or DEFAULT_CRON
        timezone = timezone or getattr(ours and ours.schedule, "timezone", None) or "UTC"
        spec = nightly_spec(slug(name), cron, timezone, sweep_file=sweep_file, **({"slurm": slurm} if slurm else {}))
        pool = (standard and standard.work_pool_name) or DEFAULT_POOL
        inherited = source.parameters.get("store") if (source := earlier or standard) else None
        work_pool = find_pool(client, pool)
        check_store(work_pool, locate_store(store or inherited), earlier.job_variables if earlier else {})
        if takes_image(work_pool):
            _log.warning("pool %s starts containers, which need this sweep's files at the same paths", pool)
        prepare_server(client, pool)
        deployment = register(
            client, spec, pool, store or inherited, recorded_image(earlier) or recorded_image(standard)
        )
        if earlier:
            schedule = CronSchedule(cron=cron, timezone=timezone)
            if ours:
                client.update_deployment_schedule(deployment.id, ours.id, schedule=schedule)
            else:
                client.create_deployment_schedules(
                    deployment.id, [DeploymentScheduleCreate(schedule=schedule, slug=TAG)]
                )
        return _listed(client.read_deployment(deployment.id))


def _is_standard(name: str) -> bool:
    return any(f"nightly/{name}" == spec.full_name for spec in STANDARD)


def _check_free(client: SyncPrefectClient, name: str, sweep_file: str) -> None:
    """Raise InputError if the name is built in or another file's, or if the file is scheduled under another name."""
    if _is_standard(name):
        raise InputError(f"the schedule {name} is built in. Give this sweep another name.")
    for deployment in nightly_deployments(client):
        file = deployment.parameters.get("sweep_file")
        if deployment.name == name and file not in (None, sweep_file):
            raise InputError(f"schedule {name} already runs {file}. Give this sweep another name, or remove that one.")
        if deployment.name != name and file == sweep_file:
            raise InputError(f"schedule {deployment.name} already runs {file}. Remove that one first.")


def listing() -> list[ScheduleRow]:
    with get_client(sync_client=True) as client:
        return [row for deployment in nightly_deployments(client) for row in _listed(deployment)]


def _listed(deployment: DeploymentResponse) -> list[ScheduleRow]:
    def row(each: DeploymentSchedule) -> ScheduleRow:
        cron, timezone = getattr(each.schedule, "cron", None), getattr(each.schedule, "timezone", None) or "UTC"
        upcoming = None
        if each.active and not deployment.paused:
            time = _next_run(each.schedule) if each.schedule else None
            upcoming = time.astimezone(ZoneInfo(timezone)).isoformat() if time else "never"
        parameters = deployment.parameters | each.parameters
        return ScheduleRow(
            deployment.name, cron, timezone, upcoming, parameters.get("sweep_file"), parameters.get("store")
        )

    return [row(each) for each in deployment.schedules]


def remove(name: str) -> None:
    """Delete a nightly deployment, but not its results.

    The built-in `default` loses only its schedule: if it were deleted, registering again would bring both back.
    """
    with get_client(sync_client=True) as client:
        deployments = {it.name: it for it in nightly_deployments(client) if it.schedules or not _is_standard(it.name)}
        deployment = deployments.get(name.removeprefix("nightly/")) or deployments.get(slug(name))
        if deployment is None:
            hint = did_you_mean(name, deployments) or " `tinygpt schedule list` shows them."
            raise InputError(f"there is no schedule {name!r}.{hint}")
        if _is_standard(deployment.name):
            for schedule in deployment.schedules:
                client.delete_deployment_schedule(deployment.id, schedule.id)
        else:
            client.delete_deployment(deployment.id)
