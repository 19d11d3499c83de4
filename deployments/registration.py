"""The deployments, and registering them without undoing what a user changed in the UI."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags, FlowFilter, FlowFilterName
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from tinygpt import flows
from tinygpt.prefect_server.heartbeats import PREFECT_HEARTBEAT_SECONDS, TAG, watch_for_crashes
from tinygpt.store.store import locate_store
from tinygpt.system.paths import starting_folder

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
)


def find(client: SyncPrefectClient, full_name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(full_name)
    except ObjectNotFound:
        return None


def register_all(pool: str, store: str | None) -> list[DeploymentResponse]:
    """Create or update the standard deployments.

    A `store` that is given replaces the recorded one; otherwise only new deployments get the default. Users' schedules
    that shared the pool or the store of these deployments go on sharing it.
    """
    with get_client(sync_client=True) as client:
        prepare_server(client, pool)
        if before := find(client, STANDARD[0].full_name):
            for theirs in nightly_deployments(client):
                new_pool = pool if theirs.work_pool_name == before.work_pool_name else theirs.work_pool_name
                new_store = store if theirs.parameters.get("store") == before.parameters.get("store") else None
                if new_store or new_pool != theirs.work_pool_name:
                    _move(client, theirs, new_pool, new_store)
        return [register(client, spec, pool, store) for spec in STANDARD]


def nightly_deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    found = client.read_deployments(
        flow_filter=FlowFilter(name=FlowFilterName(any_=["nightly"])),
        deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG])),
    )
    return sorted(found, key=lambda deployment: deployment.name)


def _move(client: SyncPrefectClient, deployment: DeploymentResponse, pool: str | None, store: str | None) -> None:
    parameters = deployment.parameters | ({"store": locate_store(store)} if store else {})
    client.update_deployment(deployment.id, DeploymentUpdate(parameters=parameters, **_pool_change(deployment, pool)))


def _pool_change(deployment: DeploymentResponse, pool: str | None) -> dict[str, Any]:
    """The fields of an update that moves a deployment to `pool`; none if it is there already."""
    return {} if deployment.work_pool_name == pool else {"work_pool_name": pool, "work_queue_name": "default"}


def prepare_server(client: SyncPrefectClient, pool: str) -> None:
    """Create the work pool if it is absent, and the automation that marks dead flow runs as Crashed."""
    try:
        client.read_work_pool(pool)
    except ObjectNotFound:
        template = ProcessWorker.get_default_base_job_template()
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    watch_for_crashes(client)


def register(client: SyncPrefectClient, spec: DeploymentSpec, pool: str, store: str | None) -> DeploymentResponse:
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
        job_variables={"env": environment},
        enforce_parameter_schema=False,  # The flow checks them, and says more.
        tags=[TAG],
    )
    if (theirs := find(client, spec.full_name)) is None:
        return client.read_deployment(cast(UUID, ours.apply()))
    chosen = spec.parameters | ({"store": locate_store(store)} if store else {})
    update = DeploymentUpdate(
        entrypoint=ours.entrypoint,
        parameter_openapi_schema=spec.flow.parameters.model_dump(exclude_unset=True),
        parameters=ours.parameters | theirs.parameters | chosen,
        job_variables=theirs.job_variables | {"env": (theirs.job_variables.get("env") or {}) | environment},
        **_pool_change(theirs, pool),
    )
    client.update_deployment(theirs.id, update)
    return client.read_deployment(theirs.id)
