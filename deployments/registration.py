"""The deployments, and registering them without undoing what a user changed in the UI."""

import logging
import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, cast
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags, FlowFilter, FlowFilterName
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType

from tinygpt import flows
from tinygpt.deployments.pools import check_image, check_store, create_process_pool, find_pool, takes_image
from tinygpt.prefect_server.connection import explained_refusals
from tinygpt.prefect_server.heartbeats import PREFECT_HEARTBEAT_SECONDS, TAG, watch_for_crashes
from tinygpt.store.store import locate_store
from tinygpt.system.errors import Problems
from tinygpt.system.paths import starting_folder

_log = logging.getLogger(__name__)
_FIRST_SWEEP = files("tinygpt.deployments") / "sweeps" / "first.toml"
DEFAULT_POOL = "tinygpt"
DEFAULT_CRON = "0 2 * * *"


@dataclass(frozen=True)
class DeploymentSpec:
    """A deployment to register: a flow, a name, and any schedule and default parameters."""

    flow: Flow[..., Any]
    name: str
    schedule: Schedule | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"


def nightly_spec(name: str, cron: str, timezone: str, **parameters: Any) -> DeploymentSpec:
    return DeploymentSpec(flows.nightly, name, Cron(cron, timezone=timezone, slug=TAG), parameters)


STANDARD = (
    DeploymentSpec(flows.sweep, "on-demand"),
    DeploymentSpec(flows.train, "on-demand"),
    nightly_spec("default", DEFAULT_CRON, "UTC"),
    DeploymentSpec(flows.report, "on-demand"),
    DeploymentSpec(flows.sweep, "first", parameters={"name": "first", **tomllib.loads(_FIRST_SWEEP.read_text())}),
    DeploymentSpec(flows.try_idea, "on-demand"),
)


def find(client: SyncPrefectClient, full_name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(full_name)
    except ObjectNotFound:
        return None


def register_all(pool: str, store: str | None, image: str | None = None) -> list[DeploymentResponse]:
    """Create or update the standard deployments. Nothing is changed if one of them could not work in this pool.

    A `store` or `image` that is given replaces the recorded one; otherwise only new deployments get the default. Users'
    schedules that shared the pool or the store of these deployments go on sharing it.
    """
    with explained_refusals("register the deployments"), get_client(sync_client=True) as client:
        standard, work_pool = [find(client, spec.full_name) for spec in STANDARD], find_pool(client, pool)
        before = standard[0]
        nightly = nightly_deployments(client) if before else []
        moving = [it for it in nightly if before and it.work_pool_name == before.work_pool_name]
        sharing = [it for it in nightly if before and it.parameters.get("store") == before.parameters.get("store")]

        def image_of(it: DeploymentResponse | None) -> str | None:
            return image or ((recorded_image(it) or recorded_image(before)) if takes_image(work_pool) else None)

        def store_of(it: DeploymentResponse | None) -> str:
            is_replaced = store and it in (*standard, *sharing)
            return locate_store(it.parameters.get("store") if it and not is_replaced else store)

        problems = Problems()
        with problems.gather():
            check_image(work_pool, pool, image_of(before))
        for it in (*standard, *moving):
            with problems.gather():
                check_store(work_pool, store_of(it), it.job_variables if it else {})
        problems.check()

        prepare_server(client, pool)
        for it in nightly:
            changes = _placement(it, pool, image_of(it)) if it in moving else {}
            if changes.get("work_pool_name") and takes_image(work_pool) and (file := it.parameters.get("sweep_file")):
                _log.warning(
                    "schedule %s now starts containers, which need %s and its files at those paths", it.name, file
                )
            if store and it in sharing:
                changes["parameters"] = it.parameters | {"store": store_of(it)}
            if changes:
                client.update_deployment(it.id, DeploymentUpdate(**changes))
        return [register(client, spec, pool, store, image_of(it)) for spec, it in zip(STANDARD, standard, strict=True)]


def recorded_image(deployment: DeploymentResponse | None) -> str | None:
    return deployment.job_variables.get("image") if deployment else None


def nightly_deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    found = client.read_deployments(
        flow_filter=FlowFilter(name=FlowFilterName(any_=["nightly"])),
        deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG])),
    )
    return sorted(found, key=lambda deployment: deployment.name)


def _placement(deployment: DeploymentResponse, pool: str, image: str | None, **environment: str) -> dict[str, Any]:
    """The fields of an update that has a deployment run in this pool and image, with more environment variables."""
    variables = {name: value for name, value in deployment.job_variables.items() if name != "image"}
    variables |= {"env": (variables.get("env") or {}) | environment} | ({"image": image} if image else {})
    move = {} if deployment.work_pool_name == pool else {"work_pool_name": pool, "work_queue_name": "default"}
    return {"job_variables": variables, **move}


def prepare_server(client: SyncPrefectClient, pool: str) -> None:
    """Create the work pool if it is absent, and the automation that marks dead flow runs as Crashed."""
    if not find_pool(client, pool):
        create_process_pool(client, pool)
    with explained_refusals("save the automation that notices crashed flow runs"):
        watch_for_crashes(client)


def register(
    client: SyncPrefectClient, spec: DeploymentSpec, pool: str, store: str | None, image: str | None
) -> DeploymentResponse:
    """Create or update one deployment.

    An existing deployment keeps its schedules, pauses, tags, limits and default parameters.
    """
    environment = {
        "TINYGPT_FOLDER": str(starting_folder()),
        "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(PREFECT_HEARTBEAT_SECONDS),
    }
    ours = RunnerDeployment.from_flow(
        spec.flow,
        spec.name,
        work_pool_name=pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
        parameters={"store": locate_store(store), **spec.parameters},
        schedules=[spec.schedule] if spec.schedule else None,
        concurrency_limit=1 if spec.schedule else None,  # Nights do not overlap.
        job_variables={"env": environment} | ({"image": image} if image else {}),
        enforce_parameter_schema=False,  # The flow checks them, and says more.
        tags=[TAG],
    )
    if (theirs := find(client, spec.full_name)) is None:
        return client.read_deployment(cast(UUID, ours.apply()))
    chosen = (spec.parameters if spec.schedule else {}) | ({"store": locate_store(store)} if store else {})
    update = DeploymentUpdate(
        entrypoint=ours.entrypoint,
        parameter_openapi_schema=spec.flow.parameters.model_dump(exclude_unset=True),
        parameters=ours.parameters | theirs.parameters | chosen,
        **_placement(theirs, pool, image, **environment),
    )
    client.update_deployment(theirs.id, update)
    return client.read_deployment(theirs.id)
