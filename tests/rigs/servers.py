"""MinIO, a Prefect server and a Dask cluster."""

import os
import shutil
import socket
import sqlite3
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import s3fs

from tests.rigs.processes import BIN, background, free_port, wait_for

BUCKET = "tinygpt"
SEAWEEDFS_BUCKET = "tinygpt-seaweedfs"  # Polars keeps one client for each bucket name, whatever the endpoint.
NO_MINIO = "MinIO is absent. Get it with `micromamba create -y -p .tools -c conda-forge minio-server`."
NO_SEAWEEDFS = "SeaweedFS is absent. Get it with `micromamba install -y -p .tools -c conda-forge seaweedfs`."

_USER, _PASSWORD = "tester", "secret-of-the-tests"


def find_minio():
    return find_program("minio")


def find_program(name):
    tools = Path(__file__).parents[2] / ".tools" / "bin"
    return shutil.which(name, path=f"{tools}{os.pathsep}{os.environ['PATH']}")


def ask(method, url, **options):
    """A request that uses no proxy, and gives a busy server time to answer."""
    return httpx.request(method, url, timeout=60, trust_env=False, **options)


def responds(url):
    with suppress(httpx.HTTPError):
        return ask("GET", url).is_success
    return False


def s3_client(variables):
    keys = {"key": variables["AWS_ACCESS_KEY_ID"], "secret": variables["AWS_SECRET_ACCESS_KEY"]}
    return s3fs.S3FileSystem(endpoint_url=variables["AWS_ENDPOINT_URL"], use_listings_cache=False, **keys)


@contextmanager
def minio_server(folder):
    """Yields the AWS variables for it. It has one bucket, BUCKET."""
    address = f"127.0.0.1:{free_port()}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    settings |= {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD}
    command = [
        find_minio(),
        "server",
        folder / "data",
        "--address",
        address,
        "--certs-dir",
        folder / "certs",
        "--quiet",
    ]
    with background(*command, env=settings) as server:
        server.until(lambda: responds(f"http://{address}/minio/health/cluster"))
        variables = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_REGION": "us-east-1"}
        variables |= {"AWS_ACCESS_KEY_ID": _USER, "AWS_SECRET_ACCESS_KEY": _PASSWORD}
        s3_client(variables).mkdir(BUCKET)
        yield variables


@contextmanager
def seaweedfs_server(folder):
    """Like `minio_server`, with the bucket SEAWEEDFS_BUCKET."""
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
    options += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", *(f"-{it}={port}" for it, port in ports.items())]
    keys = {"AWS_ACCESS_KEY_ID": _USER, "AWS_SECRET_ACCESS_KEY": _PASSWORD}
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_REGION": "us-east-1", **keys}
    with background(find_program("weed"), "server", *options, folder=folder, env=keys) as server:
        server.until(lambda: responds(f"{variables['AWS_ENDPOINT_URL']}/healthz"))
        (client := s3_client(variables)).mkdir(SEAWEEDFS_BUCKET)
        # For 15 seconds after it reports its health, it holds up every write but the first. So wait for a second.
        for name in ("first", "second"):
            client.pipe_file(f"{SEAWEEDFS_BUCKET}/{name}", b"ready")
        yield variables


_EMPTY_DATABASE = Path(__file__).parents[2] / "build" / f"empty-prefect-{version('prefect')}.db"
"""Making Prefect's tables takes longer than the rest of a server's start, so the first server keeps a copy."""


def prefect_home(folder):
    """Make a folder for PREFECT_HOME, with an empty database if there is a copy of one."""
    folder.mkdir(exist_ok=True)
    if _EMPTY_DATABASE.exists() and not (folder / "prefect.db").exists():
        shutil.copy(_EMPTY_DATABASE, folder / "prefect.db")
    return str(folder)


def _keep_empty_database(folder):
    if not _EMPTY_DATABASE.exists():
        _EMPTY_DATABASE.parent.mkdir(exist_ok=True)
        with closing(sqlite3.connect(folder / "prefect.db")) as database:
            database.execute("vacuum into ?", [str(copy := _EMPTY_DATABASE.with_suffix(f".{os.getpid()}"))])
        copy.replace(_EMPTY_DATABASE)


@contextmanager
def prefect_server(folder):
    """Yields the API's URL. The server is tuned as the product's own are, and has a database to itself."""
    from tinygpt.prefect_server.launch import api_url, launch

    settings = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{prefect_home(folder)}/prefect.db"}
    settings |= {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    with (folder / "server.log").open("wb") as log, socket.create_server(("127.0.0.1", 0)) as listener:
        server = launch(listener, settings, log)
        try:
            _keep_empty_database(folder)
            yield api_url(listener)
        finally:
            server.end()


class Api:
    """Prefect's REST API, as plain JSON."""

    def __init__(self, url, auth=None):
        self.url = url
        self._client = httpx.Client(base_url=url, auth=auth, timeout=60, trust_env=False)

    def call(self, method, path, items=None, /, **body):
        response = self._client.request(method, path, json=None if method == "GET" else items or body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def of_flow_run(self, kind, flow_run_id):
        """Its `task_runs` or `artifacts`."""
        return self.call("POST", f"/{kind}/filter", flow_runs={"id": {"any_": [flow_run_id]}})

    def log(self, flow_run_id):
        lines = self.call("POST", "/logs/filter", logs={"flow_run_id": {"any_": [flow_run_id]}})
        return "\n".join(line["message"] for line in lines)

    def events(self, name):
        return self.call("POST", "/events/filter", filter={"event": {"name": [name]}})["events"]

    def deployment(self, name):
        return self.call("GET", f"/deployments/name/{name}")

    def start(self, name, scheduled=None, /, **parameters):
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": scheduled and scheduled.isoformat()}}
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.call("POST", path, parameters=parameters, state=state)["id"]

    def state(self, flow_run_id):
        return self.call("GET", f"/flow_runs/{flow_run_id}")["state"]

    def final_state(self, flow_run_id):
        def final():
            state = self.state(flow_run_id)
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return wait_for(final, seconds=400, pause=0.5)


@contextmanager
def dask_cluster(workers=2, folder=None, worker_command=(BIN / "dask",)):
    """Yields the scheduler's address and the workers' processes."""
    from distributed import Client

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    place = {"folder": folder, "env": {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "false"}}  # as the docs advise
    with ExitStack() as stack:
        stack.enter_context(background(BIN / "dask", "scheduler", "--port", port, *local, **place))
        command = [*worker_command, "worker", address, "--nthreads", "1", "--no-nanny", *local]
        processes = [stack.enter_context(background(*command, **place)) for _ in range(workers)]
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        yield address, processes
