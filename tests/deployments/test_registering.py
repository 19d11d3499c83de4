"""Deploying to container pools, a server's refusals, schedules' next runs and timed pauses."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from tinygpt.deployments import schedules
from tinygpt.deployments.registration import register_all
from tinygpt.prefect_server.pauses import resume_due_runs
from tinygpt.system.errors import InputError, TinyGPTError

TEMPLATES = files("prefect") / "server/api/collections_data/views/aggregate-worker-metadata.json"
S3 = "s3://lab/tinygpt"
JOB = {
    "volumes": [{"name": "kept", "persistentVolumeClaim": {}}, {"name": "lost", "emptyDir": {}}],
    "containers": [
        {
            "volumeMounts": [
                {"name": "kept", "mountPath": "/data"},
                {"name": "lost", "mountPath": "/lost"},
                {"name": "kept", "mountPath": "/read", "readOnly": True},
            ]
        }
    ],
}


@pytest.fixture
def server(api):
    """The tests' shared server, left with no deployments and pools."""
    yield api
    for deployment in api.call("POST", "/deployments/filter"):
        api.call("DELETE", f"/deployments/{deployment['id']}")
    for pool in api.call("POST", "/work_pools/filter"):
        api.call("DELETE", f"/work_pools/{pool['name']}")


def container_pool(api, kind, job=None, **defaults):
    """A pool named after its kind, with the template that Prefect ships for it."""
    workers = json.loads(TEMPLATES.read_text())
    template = next(it[kind] for it in workers.values() if kind in it)["default_base_job_configuration"]
    for name, value in defaults.items():
        template["variables"]["properties"][name]["default"] = value
    if job:
        template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"] |= job
    api.call("POST", "/work_pools/", name=kind, type=kind, base_job_template=template)


def placements(api):
    found = api.call("POST", "/deployments/filter")
    return [(it["work_pool_name"], it["job_variables"].get("image"), it["parameters"]["store"]) for it in found]


@pytest.mark.slow
def test_a_container_pool_needs_an_image_and_a_lasting_store(server, tmp_path):
    container_pool(server, "docker")
    register_all("here", str(tmp_path))
    schedules.add("mine", "/mine.toml", "0 0 1 1 *", None, None)
    with pytest.raises(InputError, match=r"(?s)2 problems.*Give --image.*would vanish"):
        register_all("docker", None)
    for pool, message in [("here", "is a process pool"), ("absent", "does not exist")]:
        with pytest.raises(InputError, match=message):
            register_all(pool, S3, "lab:1")
    assert placements(server) == [("here", None, str(tmp_path))] * 7

    register_all("docker", S3, "lab:1")
    register_all("docker", None)
    schedules.add("other", "/other.toml", "0 0 1 1 *", None, None)
    with pytest.raises(InputError, match="would vanish"):
        schedules.add("third", "/third.toml", None, None, str(tmp_path))
    assert placements(server) == [("docker", "lab:1", S3)] * 8

    register_all("here", None)
    assert placements(server) == [("here", None, S3)] * 8


@pytest.mark.parametrize(
    ("kind", "options"),
    [("docker", {"volumes": ["/srv:/data:rw", "/lost", "/srv:/read:ro,z"]}), ("kubernetes", {"job": JOB})],
)
@pytest.mark.slow
def test_a_pools_own_image_and_volumes_count(server, kind, options):
    container_pool(server, kind, image="lab:2", **options)
    for store in ("/lost/store", "/database", "/read/store"):
        with pytest.raises(InputError, match="would vanish"):
            register_all(kind, store)
    register_all(kind, "/data/store")
    assert placements(server) == [(kind, None, "/data/store")] * 6


@pytest.mark.parametrize(
    ("status", "answer", "said"),
    [
        (403, {"detail": "Your plan does not support hybrid work pools."}, "Your plan does not support hybrid"),
        (422, {"exception_detail": [{"msg": "bad name"}]}, "bad name"),
        (405, "<html>", "405 Method Not Allowed"),
    ],
)
def test_a_refusal_gives_the_servers_reason(status, answer, said):
    class Refusing(BaseHTTPRequestHandler):
        def reply(self, status, content):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        def do_GET(self):
            self.reply(404, {})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(status, answer)

    with HTTPServer(("127.0.0.1", 0), Refusing) as refusing:
        threading.Thread(target=refusing.serve_forever, args=[0.02], daemon=True).start()
        with (
            temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{refusing.server_port}/api"}),
            pytest.raises(TinyGPTError, match=f"refused to create the process pool mine: .*{said}"),
        ):
            register_all("mine", S3)
        refusing.shutdown()


@pytest.mark.slow
def test_the_next_run_is_the_one_that_the_server_schedules(server):
    """Programs differ on whether a day and a weekday must both match, and on a time that the clocks skip."""
    lines = [(f"0 2 */2 * {weekday}", "UTC") for weekday in (1, 4)] + [("30 2 * 3 0#2", "America/New_York")]
    for number, (cron, timezone) in enumerate(lines):
        [row] = schedules.add(f"n{number}", f"/{number}.toml", schedules.check_cron(cron), timezone, S3)
        deployment = server.deployment(f"nightly/n{number}")["id"]
        server.call("POST", f"/deployments/{deployment}/schedule", max_runs=1, end_time="2099-01-01T00:00:00Z")
        runs = server.call("POST", "/flow_runs/filter", deployments={"id": {"any_": [deployment]}})
        assert datetime.fromisoformat(row.next) == min(datetime.fromisoformat(it["expected_start_time"]) for it in runs)
    assert row.next.endswith("T03:30:00-04:00")


@pytest.mark.parametrize(
    ("cron", "reason"), [("0 2 30 2 *", "never runs"), ("61 * * * *", "out of range"), ("@daily", "five fields")]
)
def test_a_bad_cron_line_is_refused(cron, reason):
    with pytest.raises(InputError, match=reason):
        schedules.check_cron(cron)


@pytest.mark.slow
def test_a_pause_ends_when_its_time_has_come(server):
    register_all("here", S3)
    times = [(datetime.now(UTC) + timedelta(hours=hours)).isoformat() for hours in (-1, 1)]
    flow_runs = [server.start("sweep/on-demand") for _ in range(3)]
    for flow_run, time in zip(flow_runs, [*times, None], strict=True):
        details = {"pause_reschedule": True, "scheduled_time": time}
        state = {"type": "PAUSED", "name": "Suspended", "state_details": details}
        server.call("POST", f"/flow_runs/{flow_run}/set_state", state=state, force=True)
    resume_due_runs()
    assert [server.state(it)["type"] for it in flow_runs] == ["SCHEDULED", "PAUSED", "PAUSED"]
