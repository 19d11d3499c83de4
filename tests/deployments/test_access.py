"""Who can reach `tinygpt serve`."""

import asyncio
import json
import os
import signal
import socket
import uuid

import httpx
import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, PREFECT_HOME, temporary_settings
from starlette.responses import Response

from tests.rigs.processes import COMMAND, background, free_port
from tests.rigs.servers import ask
from tinygpt.prefect_server.access import OwnSiteOnly
from tinygpt.prefect_server.connection import Service, announced, any_server, running_service


@pytest.mark.parametrize(
    ("listening", "host", "origin", "status"),
    [
        ("127.0.0.1", "localhost:9000", "http://localhost:9000", 200),  # through a tunnel
        ("127.0.0.1", "[::1]:4200", None, 200),
        ("127.0.0.1", "lab.example.org", "https://lab.example.org", 200),
        ("127.0.0.1", "127.0.0.1:4200", "https://lab.example.org", 200),  # through a proxy that rewrites Host
        ("127.0.0.1", "127.0.0.1:4200", "http://127.0.0.1:8000", 403),
        ("127.0.0.1", "127.0.0.1:4200", "null", 403),
        ("127.0.0.1", "localhost.example.org:4200", "http://localhost.example.org:4200", 403),
        ("127.0.0.1", "192.0.2.1:4200", None, 403),
        ("127.0.0.1", "[", None, 403),
        ("0.0.0.0", "192.0.2.1:4200", "http://192.0.2.1:4200", 200),
        ("0.0.0.0", "mine.example.org:4200", None, 200),
        ("0.0.0.0", "example.org:4200", None, 403),
    ],
)
def test_a_server_answers_only_to_its_own_names_and_pages(listening, host, origin, status, monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "mine.example.org")
    transport = httpx.ASGITransport(OwnSiteOnly(Response(), listening, "https://lab.example.org", "/api"))
    request = httpx.Request("GET", "http://localhost", headers={"Host": host} | ({"Origin": origin} if origin else {}))
    assert asyncio.run(transport.handle_async_request(request)).status_code == status


def test_the_password_goes_to_the_service_alone(tmp_path, monkeypatch):
    def used(configured):
        with temporary_settings({PREFECT_API_URL: configured}), any_server():
            return PREFECT_API_URL.value(), PREFECT_API_AUTH_STRING.value()

    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "example.org")
    with temporary_settings({PREFECT_HOME: tmp_path}), socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with announced(service := Service(f"http://127.0.0.1:{port}/api", "me:hunter2")):
            assert used(None) == used(service.url) == used(f"http://localhost:{port}/api/") == service
            assert os.environ["no_proxy"] == "example.org,127.0.0.1"
            for other in (f"http://127.0.0.1:{port + 1}/api", f"http://127.0.0.2:{port}/api"):
                assert used(other) == (other, None)

            # A service was killed, and another process has taken its port.
            path = tmp_path / "tinygpt-server"
            path.write_text(json.dumps(json.loads(path.read_text()) | {"process": os.getppid()}))
            assert running_service() is None and used(service.url) == (service.url, None)


@pytest.mark.slow
def test_a_busy_port_is_named(tinygpt):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in tinygpt("serve", "--port", taken.getsockname()[1], status=2).stderr


@pytest.mark.slow
def test_a_configured_password_replaces_the_made_one(tinygpt, tmp_path):
    port, env = free_port(), {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_API_AUTH_STRING": "me:hunter2"}
    with background(COMMAND, "serve", "--port", port, folder=tmp_path, env=env) as service:
        service.until(lambda: "The UI is at" in service.out)
        url = f"http://127.0.0.1:{port}/api"
        assert ask("POST", f"{url}/deployments/filter").status_code == 401
        report = f"http://127.0.0.1:{port}/reports/{uuid.uuid4()}"
        answers = [ask("GET", report, auth=auth) for auth in (None, ("me", "wrong"), ("me", "hunter2"))]
        assert [it.status_code for it in answers] == [401, 401, 404] and "WWW-Authenticate" in answers[0].headers
        service.until(lambda: ask("POST", f"{url}/work_pools/tinygpt/workers/filter", auth=("me", "hunter2")).json())
        assert "hunter2" not in ask("POST", f"{url}/deployments/filter", auth=("me", "hunter2")).text + service.out
        assert "refuses the credentials" in tinygpt("deploy", status=2, env={"PREFECT_API_URL": url}).stderr
        assert "already serving" in tinygpt("serve", "--port", free_port(), status=2, env=env).stderr
        assert "default" in tinygpt("schedule", "list", env={"PREFECT_HOME": str(tmp_path)}).stdout

        service.send_signal(signal.SIGINT)
        assert service.wait(60) == 0 and "Traceback" not in service.err
