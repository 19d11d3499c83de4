"""`tinygpt track`, read back with TensorBoard's own reader and from a real MLflow server."""

import json
import sys

import httpx
import pytest
from typer.testing import CliRunner

from tests.rigs.processes import background, free_port
from tests.rigs.servers import responds
from tests.rigs.stores import sweep_here, table
from tinygpt.cli.main import app
from tinygpt.system.errors import InputError, TinyGPTError


@pytest.fixture
def store(tmp_path):
    sweep_here(tmp_path / "store", "0-1", "study")
    return tmp_path / "store"


def track(store, to, output):
    arguments = ["track", "study", "--to", to, "--output", str(output), "--store", str(store), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def curve(store, run_id):
    return table(store, "losses").filter(run_id=run_id, split="batch").select("step", "loss").rows()


def test_tensorboard_reads_each_run_once(store, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

    assert track(store, "tensorboard", tmp_path / "logs") == {"added": 2, "present": 0}
    sweep_here(store, "0-1", "study", contexts=[4, 8])  # The earlier runs now have other labels.
    assert track(store, "tensorboard", tmp_path / "logs") == {"added": 2, "present": 2}

    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "logs")).Reload()
    names = {name.rpartition("-")[2]: name for name in reader.Runs()}
    assert len(reader.Runs()) == 4
    for run in table(store).iter_rows(named=True):
        name = names[run["run_id"]]
        points = [(it.step, pytest.approx(it.value, rel=1e-6)) for it in reader.Scalars(name, "loss/batch")]
        [final] = reader.Scalars(name, "validation_loss")
        assert curve(store, run["run_id"]) == points and final.value == pytest.approx(run["validation_loss"], rel=1e-6)
        norms = table(store, "metrics").filter(run_id=run["run_id"])["value"].to_list()
        assert [it.value for it in reader.Scalars(name, "metrics/gradient_norm/batch")] == pytest.approx(norms)
        content = reader.GetAccumulator(name).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
        settings = parse_session_start_info_plugin_data(content).hparams
        assert (settings["context"].number_value, settings["corpus"].string_value) == (run["context"], "prose")


def test_mistakes_name_the_fix(store, monkeypatch):
    with pytest.raises(InputError, match="mlflow or tensorboard"):
        track(store, "wandb", "logs")
    with pytest.raises(InputError, match="is a tracking URI"):
        track(store, "mlflow", "logs")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install 'tinygpt\[tensorboard\]'"):
        track(store, "tensorboard", "logs")


@pytest.mark.slow
def test_an_mlflow_server_gets_each_run_once_even_after_an_interruption(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    url = f"http://127.0.0.1:{(port := free_port())}"
    with pytest.raises(TinyGPTError, match="does not answer"):
        track(store, "mlflow", url)
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db"]
    with background(*command, folder=tmp_path, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}) as server:
        server.until(lambda: responds(f"{url}/health"))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("mlflow.MlflowClient.set_terminated", lambda *_: 1 / 0)
            track(store, "mlflow", url)
        assert track(store, "mlflow", url) == {"added": 2, "present": 0}
        assert track(store, "mlflow", url) == {"added": 0, "present": 2}

        api = httpx.Client(base_url=f"{url}/api/2.0/mlflow", trust_env=False, timeout=60)
        experiment = api.get("/experiments/get-by-name", params={"experiment_name": "study"}).json()["experiment"]
        found = api.post("/runs/search", json={"experiment_ids": [experiment["experiment_id"]]}).json()["runs"]
        assert len(found) == 2
        for theirs in found:
            tags, settings, metrics = (
                {it["key"]: it["value"] for it in theirs["data"][part]} for part in ("tags", "params", "metrics")
            )
            [run] = table(store).filter(run_id=tags["tinygpt.run_id"]).to_dicts()
            assert (settings["seed"], metrics["validation_loss"]) == (str(run["seed"]), run["validation_loss"])
            assert metrics["metrics/gradient_norm/batch"] > 0
            asked = {"run_id": theirs["info"]["run_id"], "metric_key": "loss/batch", "max_results": 100}
            history = api.get("/metrics/get-history", params=asked).json()["metrics"]
            assert sorted((it["step"], it["value"]) for it in history) == curve(store, run["run_id"])
