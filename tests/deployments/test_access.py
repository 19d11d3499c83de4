"""Who can reach `tinygpt serve`."""

import signal
import socket
import uuid

import httpx
import pytest

from tests.rigs.processes import COMMAND, background, free_port

pytestmark = pytest.mark.slow


def test_another_address_needs_a_password_and_a_busy_port_is_named(tinygpt):
    assert "PREFECT_SERVER_API_AUTH_STRING" in tinygpt("serve", "--host", "0.0.0.0", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in tinygpt("serve", "--port", taken.getsockname()[1], status=2).stderr


def test_with_a_password_only_those_who_have_it_get_in(tinygpt, tmp_path):
    port, env = free_port(), {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_API_AUTH_STRING": "me:hunter2"}
    with background(COMMAND, "serve", "--port", port, folder=tmp_path, env=env) as service:
        service.until(lambda: "The UI is at" in service.out)
        url = f"http://127.0.0.1:{port}/api"
        assert httpx.post(f"{url}/deployments/filter").status_code == 401
        report = f"http://127.0.0.1:{port}/reports/{uuid.uuid4()}"
        answers = [httpx.get(report, auth=auth) for auth in (None, ("me", "wrong"), ("me", "hunter2"))]
        assert [it.status_code for it in answers] == [401, 401, 404] and "WWW-Authenticate" in answers[0].headers
        service.until(lambda: httpx.post(f"{url}/work_pools/tinygpt/workers/filter", auth=("me", "hunter2")).json())
        assert "hunter2" not in httpx.post(f"{url}/deployments/filter", auth=("me", "hunter2")).text + service.out
        assert "refuses the credentials" in tinygpt("deploy", status=2, env={"PREFECT_API_URL": url}).stderr
        assert "already serving" in tinygpt("serve", "--port", free_port(), status=2, env=env).stderr

        service.send_signal(signal.SIGINT)
        assert service.wait(60) == 0 and "Traceback" not in service.err
