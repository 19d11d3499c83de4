"""`tinygpt serve`, used through its API, its commands and, in Chromium, its UI."""

import json
import os
import re
import shutil
import signal
import time
import tomllib
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.conftest import ROOT, need
from tests.rigs.processes import COMMAND, background, free_port, frozen, is_alive, signal_all, wait_for
from tests.rigs.servers import Api, ask, prefect_home
from tests.rigs.stores import bits, table
from tinygpt.store.plans import read_plans
from tinygpt.store.store import Store

pytestmark = pytest.mark.slow

FIRST_SWEEP = ROOT / "deployments" / "sweeps" / "first.toml"
FLAT = ("string", "integer", "number", "boolean", "array")
ENDLESS = {"overrides": ["grid.training.steps=[20, 10000000]", "audit.windows=8"], "seeds": "0"}


@contextmanager
def serving(folder, *options, **env):
    port, env = free_port(), {"PREFECT_HOME": prefect_home(folder / "prefect"), **env}
    with background(COMMAND, "serve", "--port", port, *options, folder=folder, env=env) as process:
        process.until(lambda: "The UI is at" in process.out)
        url = f"http://127.0.0.1:{port}"
        store = folder / "tinygpt-store"
        password = (folder / "prefect" / "tinygpt-password").read_text().strip()
        api = Api(f"{url}/api", auth := tuple(password.split(":")))
        yield SimpleNamespace(
            process=process, url=url, api=api, folder=folder, store=store, env=env, password=password, auth=auth
        )


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service")) as started:
        yield started


@pytest.fixture
def page(service):
    chromium = need(shutil.which("chromium"), "Chromium is absent. Get it with `apt-get install chromium`.")
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*offline, "--disable-gpu"])
        page = browser.new_context(base_url=service.url, viewport={"width": 1280, "height": 900}).new_page()
        page.route(lambda url: not url.startswith(service.url), lambda route: route.abort())
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        page.goto(f"/reports/{uuid.uuid4()}")
        page.get_by_role("link", name="Log in").click()
        page.locator("input[type=password]").fill(service.password)
        page.get_by_role("button", name="Login").click()
        expect(page.get_by_role("link", name="Deployments").first).to_be_visible()
        yield page
        browser.close()


def screenshot(page, name):
    """Set TINYGPT_SCREENSHOTS to a folder to renew the pictures in the docs."""
    if folder := os.environ.get("TINYGPT_SCREENSHOTS"):
        page.wait_for_timeout(4000)
        page.screenshot(path=Path(folder) / f"{name}.png")


def click(page, button, request):
    """Returns the server's answer."""
    with page.expect_response(request) as response:
        page.get_by_role("button", name=button, exact=True).click()
    assert response.value.ok
    return response.value.json()


def choose(page, flow_run, item):
    """Open a flow run's page, and pick from its menu."""
    page.goto(f"/v2/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=item).click()


def midway(service, name, **parameters):
    """Start a sweep, and wait until one of its runs has finished and the other trains."""
    flow_run = service.api.start("sweep/on-demand", name=name, contexts=[len(name)], **ENDLESS | parameters)
    tasks = lambda: service.api.of_flow_run("task_runs", flow_run)  # noqa: E731
    wait_for(lambda: {it["state_type"] for it in tasks() if "seed=" in it["name"]} == {"COMPLETED", "RUNNING"}, pause=1)
    return flow_run


def test_it_says_where_it_is_and_what_runs_next(service):
    tomorrow = (datetime.now(UTC) - timedelta(hours=2)).date() + timedelta(1)
    assert f"The UI is at {service.url}" in service.process.out and f"{tomorrow}T02:00:00+00:00" in service.process.out
    first = service.api.deployment("sweep/first")["parameters"]
    assert first == {"name": "first", "store": str(service.store), **tomllib.loads(FIRST_SWEEP.read_text())}
    for name in ("sweep/on-demand", "train/on-demand", "nightly/default", "report/on-demand", "try_idea/on-demand"):
        deployment = service.api.deployment(name)
        assert deployment["parameters"] == {"store": str(service.store)}
        fields = deployment["parameter_openapi_schema"]["properties"].values()
        assert all(field["description"] and field["type"] in FLAT for field in fields)
    assert service.api.deployment("nightly/default")["global_concurrency_limit"]["limit"] == 1


def test_only_its_owner_gets_in_and_the_password_is_in_two_private_files(service):
    def status(path, **options):
        return ask("GET", f"{service.url}/{path}", **options).status_code

    paths = ("api/admin/version", f"reports/{uuid.uuid4()}")
    assert [status(it, auth=service.auth) for it in paths] == [200, 404]
    assert {status(it, auth=auth) for it in paths for auth in (None, ("tinygpt", "wrong"))} == {401}
    for headers in ({"Origin": "http://example.org"}, {"Host": "example.org"}):
        assert {status(it, auth=service.auth, headers=headers) for it in (*paths, "v2/")} == {403}
    events = f"ws{service.url.removeprefix('http')}/api/events/out"
    with pytest.raises(InvalidStatus, match="403"):
        connect(events, origin="http://example.org", subprotocols=["prefect"], proxy=None)
    with connect(events, origin=service.url, subprotocols=["prefect"], proxy=None) as socket:
        socket.send(json.dumps({"type": "auth", "token": service.password}))
        assert "auth_success" in socket.recv()

    assert service.api.final_state(service.api.start("train/on-demand", steps=5))["type"] == "COMPLETED"
    home, secret = service.folder / "prefect", service.auth[1]
    files = [it for it in (*home.iterdir(), *service.store.rglob("*")) if it.is_file()]
    assert {it.name for it in files if secret.encode() in it.read_bytes()} == {"tinygpt-password", "tinygpt-server"}
    private = [*home.glob("prefect.db*"), *(home / f"tinygpt-{it}" for it in ("password", "server", "serve.log"))]
    assert {it.stat().st_mode & 0o777 for it in private} == {0o600}
    assert not service.process.descendants(secret) and secret not in service.process.out + service.process.err
    assert str(home / "tinygpt-password") in service.process.out


def test_fill_in_the_form_and_see_the_results(service, page):
    (service.folder / "my text.txt").write_text("to be or not to be, that is the question\n" * 200)
    page.goto(f"/v2/deployments/deployment/{service.api.deployment('sweep/on-demand')['id']}/run")
    page.get_by_role("textbox", name="name (Optional)").fill("contexts")
    page.get_by_role("button", name="Select recipe").click()
    page.get_by_role("option", name="leanexe").click()
    page.get_by_role("textbox", name="seeds").fill("0-3")
    page.get_by_role("button", name="Add item").first.click()
    page.get_by_role("tabpanel", name="Form").get_by_role("textbox").nth(3).fill("my text.txt")
    for row, context in enumerate(("4", "8")):
        page.get_by_role("button", name="Add item").nth(1).click()
        page.get_by_role("spinbutton").nth(row).fill(context)
    page.get_by_role("spinbutton", name="steps").fill("500")
    page.get_by_role("switch").or_(page.get_by_role("checkbox")).first.click()
    page.get_by_role("spinbutton", name="max_seeds").fill("4")
    page.get_by_role("textbox", name="baseline").fill("context=8")
    page.wait_for_timeout(1000)  # The form takes a field's value after a pause.
    screenshot(page, "form")
    flow_run = click(page, "Submit", "**/create_flow_run")["id"]

    assert service.api.final_state(flow_run)["type"] == "COMPLETED"
    assert table(service.store).filter(sweep="contexts", corpus="my text", steps=500).height == 8
    [rule] = [plan.rule for plan in read_plans(Store(service.store)) if plan.sweep == "contexts"]
    assert (rule["max_seeds"], rule["baseline"]) == (4, ["context=8"])
    page.goto(f"/v2/runs/flow-run/{flow_run}")
    expect(page.get_by_text("Completed", exact=True).first).to_be_visible()
    expect(page.get_by_text(re.compile(r"my text context=\d seed=\d \(run")).first).to_contain_text("validation loss")
    with page.expect_popup() as report:
        page.get_by_role("link", name=f"/reports/{flow_run}").first.click()
    expect(report.value.frame_locator("iframe").get_by_role("heading", level=1)).to_contain_text("contexts")
    screenshot(report.value, "report-link")
    page.get_by_role("tab", name="Task Runs").click()
    expect(page.get_by_role("link", name="my text context=8 seed=3")).to_be_visible()
    screenshot(page, "flow-run")

    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text("8 planned: 8 trained, 0 reused")).to_be_visible()
    for key, shown in [
        ("comparison", page.get_by_role("columnheader", name="context").first),
        ("loss-curves", page.locator("img[src^='data:image/svg']")),
        ("results", page.get_by_role("link", name="Open the report")),
    ]:
        page.get_by_role("heading", name=f"contexts-{key}").click()
        expect(shown).to_be_visible()
        screenshot(page, key)
        page.go_back()


def test_a_running_sweep_hinders_no_submission_and_cancel_keeps_its_finished_runs(service, page):
    flow_run, later = midway(service, "cancel"), datetime.now(UTC) + timedelta(365)
    with ThreadPoolExecutor(8) as together:  # With Prefect's own transactions, most of these get a 503.
        assert len(set(together.map(lambda _: service.api.start("report/on-demand", later), range(200)))) == 200

    trainers = service.process.trainers()
    with frozen(trainers):  # An endless run would take a core from the browser.
        choose(page, flow_run, "Cancel")
    click(page, "Cancel Flow Run", "**/set_state")

    assert service.api.final_state(flow_run)["type"] == "CANCELLED"
    assert "Finished in state Running" not in wait_for(
        lambda: "was cancelled" in (log := service.api.log(flow_run)) and log
    )
    wait_for(lambda: trainers and not any(map(is_alive, trainers)) and len(service.process.descendants()) == 2)
    assert table(service.store, "members").filter(sweep="cancel")["status"].to_list() == ["completed", "cancelled"]


@pytest.fixture
def impatient_automation(service):
    """The automation that marks silent runs as crashed, with 15 s of patience."""
    [found] = service.api.call("POST", "/automations/filter")
    ours = {key: found[key] for key in ("name", "description", "trigger", "actions")}
    service.api.call("PUT", f"/automations/{found['id']}", **ours | {"trigger": ours["trigger"] | {"within": 15}})
    yield
    service.api.call("PUT", f"/automations/{found['id']}", **ours)


@pytest.mark.usefixtures("impatient_automation")
def test_pause_frees_the_cores_and_resume_ends_with_the_same_bits(service, page, tinygpt, tmp_path):
    api, steps = service.api, "grid.training.steps=[20, 60000]"
    flow_run = midway(service, "pause", overrides=[steps, "audit.windows=8"])
    trainers = service.process.trainers()
    with frozen(trainers):  # However slow the browser is, the run must not end before the click.
        choose(page, flow_run, "Pause")
    click(page, "Pause Flow Run", "**/set_state")

    wait_for(lambda: trainers and not any(map(is_alive, trainers)) and len(service.process.descendants()) == 2)
    assert list(service.store.glob("runs/*/resume*")), "the unfinished run has saved its state"
    time.sleep(25)  # Longer than the automation waits for a heartbeat.
    state = api.state(flow_run)
    assert state["name"] == "Suspended" and state["state_details"]["pause_timeout"] is None
    assert state["state_details"]["scheduled_time"] > state["timestamp"]

    choose(page, flow_run, "Resume")
    click(page, "Resume", "**/resume")
    assert api.final_state(flow_run)["type"] == "COMPLETED"
    assert [it["type"] for it in api.of_flow_run("artifacts", flow_run)].count("progress") == 1
    assert "Paused. Training has stopped" in api.log(flow_run)
    tinygpt("sweep", "--seeds", "0", "--context", len("pause"), "--set", steps, "--set", "audit.windows=8")
    unpaused = bits(tmp_path / "tinygpt-store")
    assert len(unpaused) == 2 and unpaused.items() <= bits(service.store).items()


def test_forms_work_untouched_and_bad_input_fails_in_the_forms_words(service, page, tinygpt):
    api = service.api
    trained, bad = api.start("train/on-demand"), api.start("sweep/on-demand", seeds="5-1", overrides=["widht=3"])
    assert api.final_state(trained)["type"] == "COMPLETED"
    assert api.final_state(api.start("report/on-demand"))["type"] == "COMPLETED"
    state = api.final_state(bad)
    refusal = tinygpt("sweep", "--seeds", "5-1", "--set", "widht=3", status=2, env={"PREFECT_API_URL": ""}).stderr
    assert (state["type"], f"error: {state['message']}\n") == ("FAILED", refusal.replace("--set", "overrides"))
    assert "overrides: unknown key" in (log := api.log(bad)) and "--set" not in log and "Traceback" not in log
    assert "NoneType" not in log and "\\n" not in log and log.count("2 problems:\n  - ") == 2
    page.goto(f"/v2/runs/flow-run/{bad}")
    expect(page.get_by_text("Failed: 2 problems:", exact=True).first).to_be_visible()
    assert re.search(r"Failed: 2 problems:\n+(.+\n+)?.*overrides: unknown key", page.inner_text("body"))


def test_the_server_gives_out_nothing_but_reports(service, tmp_path):
    (tmp_path / "notes.html").write_text("<!doctype html> private")
    (folder := service.store / "sweeps" / "fake-0123456789ab").mkdir(parents=True)
    (folder / "plan.json").write_text("<!doctype html> private")
    (folder / "report.html").symlink_to(tmp_path / "notes.txt")
    (tmp_path / "notes.txt").write_text("private")
    flow_run = service.api.start("report/on-demand", datetime.now(UTC) + timedelta(365))
    keys = [f"sweeps/{folder.name}/{name}" for name in ("plan.json", "report.html")]
    keys += [os.path.relpath(tmp_path / "notes.html", service.store), str(tmp_path / "notes.html")]
    try:
        for key in keys:
            labels = {"tinygpt.store": str(service.store), "tinygpt.report": key}
            service.api.call("PATCH", f"/flow_runs/{flow_run}/labels", labels)
            assert ask("GET", f"{service.url}/reports/{flow_run}", auth=service.auth).status_code == 404
    finally:
        shutil.rmtree(folder)


def test_a_users_schedule_and_catching_up_after_an_outage(service, tinygpt, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'seeds = 7\ncorpora = ["builtin:code"]\naudit.windows = 8\ngrid.training.steps = [10, 20]'
    )
    api, zone = service.api, "Pacific/Kiritimati"
    refusal = tinygpt("schedule", "add", "mine.toml", "--cron", "61 * * * *", "--timezone", "Paris", status=2).stderr
    assert "is no cron line" in refusal and "Did you mean 'Europe/Paris'" in refusal

    tinygpt("schedule", "add", "mine.toml", "--cron", "0 0 1 1 *", "--timezone", zone, env=service.env)
    tinygpt("schedule", "add", "mine.toml", "--cron", "15 3 1 1 *", env=service.env)
    _, mine = json.loads(tinygpt("schedule", "list", "--json", env=service.env).stdout)
    assert mine.pop("next").endswith("01-01T03:15:00+14:00")
    expected = {"name": "mine", "cron": "15 3 1 1 *", "timezone": zone, "store": str(service.store)}
    assert mine == expected | {"sweep_file": str(tmp_path / "mine.toml")}

    api.call("PATCH", "/work_pools/tinygpt", is_paused=True)
    times = [datetime.now(UTC).replace(hour=12) - timedelta(days) for days in (2, 1)]
    missed = [api.start("nightly/mine", each) for each in times]
    api.call("PATCH", "/work_pools/tinygpt", is_paused=False)
    assert [api.final_state(flow_run)["name"] for flow_run in missed] == ["Skipped", "Completed"]
    night = times[1].astimezone(ZoneInfo(zone)).date()
    rows = table(service.store, "members").filter(sweep="mine").select("night", "seed").unique().rows()
    assert rows == [(night, 7 + 100_000 * (night - date(2020, 1, 1)).days)] and night != times[1].date()
    [shown] = [it["data"] for it in api.of_flow_run("artifacts", missed[1]) if it["description"] == "Comparison"]
    assert "Too few seeds" in shown and "in the sweep file" in shown and not re.search(r"-\\?-[a-z]", shown)


def test_registering_again_undoes_nothing(service, tinygpt, tmp_path):
    (tmp_path / "other.toml").write_text("seeds = 1")
    tinygpt("schedule", "add", "other.toml", "--cron", "0 0 1 1 *", env=service.env)
    api, before = service.api, service.api.deployment("nightly/default")
    path = f"/deployments/{before['id']}"
    api.call("PATCH", f"{path}/schedules/{before['schedules'][0]['id']}", active=False)
    api.call("POST", f"{path}/schedules", [{"schedule": {"cron": "0 5 1 1 *"}}])
    api.call("PATCH", path, paused=True, parameters={"store": str(service.store), "workers": 1})
    before = api.deployment("nightly/default")

    try:
        assert "--pool elsewhere" in tinygpt("deploy", "--pool", "elsewhere", env=service.env).stdout
        after = api.deployment("nightly/default")
        assert after["work_pool_name"] == "elsewhere" and len(after["schedules"]) == 2
        for kept in ("paused", "parameters", "schedules", "tags", "global_concurrency_limit"):
            assert after[kept] == before[kept]
        assert api.deployment("nightly/other")["work_pool_name"] == "elsewhere"
    finally:  # The other tests share this server.
        api.call("PATCH", path, paused=False, parameters={"store": str(service.store)})
        for schedule in api.deployment("nightly/default")["schedules"]:
            is_ours = schedule["slug"] == "tinygpt"
            api.call("PATCH" if is_ours else "DELETE", f"{path}/schedules/{schedule['id']}", active=True)
        tinygpt("deploy", env=service.env | {"PREFECT_API_URL": api.url.replace("127.0.0.1", "localhost")})
    assert "PREFECT_API_URL" in tinygpt("deploy", status=2).stderr

    tinygpt("schedule", "remove", "other", env=service.env)
    assert "other" not in [it["name"] for it in api.call("POST", "/deployments/filter")]


def test_a_run_whose_worker_died_becomes_crashed_and_sigterm_stops_everything_and_strands_no_run(tmp_path, tinygpt):
    (tmp_path / "tiny.toml").write_text('seeds = 7\ncorpora = ["builtin:code"]\ntraining.steps = 5\naudit.windows = 8')
    with serving(tmp_path, TINYGPT_HEARTBEAT_SECONDS="5") as service:
        tinygpt("schedule", "add", "tiny.toml", "--cron", "0 0 1 1 *", env=service.env)
        flow_run = midway(service, "crash")
        # It outlasts the 15 s that the automation waits, on heartbeats that Prefect alone would not send.
        with frozen(service.process.trainers()):
            wait_for(lambda: len(service.api.events("prefect.flow-run.heartbeat")) >= 5, pause=1)
        assert service.api.state(flow_run)["type"] == "RUNNING"

        [server] = service.process.descendants("uvicorn")
        others = [it for it in service.process.descendants() if it != server]
        with frozen([psutil.Process(service.process.pid)]):  # It would notice sooner than the automation.
            signal_all(others, signal.SIGKILL)
            wait_for(lambda: service.api.state(flow_run)["type"] == "CRASHED", seconds=300, pause=1)
        service.process.until(lambda: "the Prefect worker ended; starting it again" in service.process.err)

        midway(service, "stopped")
        night = service.api.start("nightly/tiny")
        wait_for(lambda: service.api.state(night)["name"] == "Submitting", pause=0.02)
        everything = service.process.descendants()
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait(60) == 0
        assert not any(map(is_alive, everything))
        statuses = table(service.store, "members").filter(sweep="stopped")["status"]
        assert statuses.to_list() == ["completed", "cancelled"]

    with serving(tmp_path) as again:
        assert again.password == service.password
        assert again.api.final_state(night)["name"] == "Completed"
        assert again.api.deployment("nightly/tiny")["global_concurrency_limit"]["active_slots"] == 0
