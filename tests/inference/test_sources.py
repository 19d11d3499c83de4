import json
import os
import shutil
import subprocess
import sys

import pytest

import tinygpt
from tests.rigs.stores import fill, table
from tinygpt.checkpoints.checkpoint import weights_sha256
from tinygpt.inference.gpt2_export import export_gpt2
from tinygpt.system.errors import InputError
from tinygpt.training.sources import fetch


@pytest.fixture(autouse=True)
def _in_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_file_its_folder_and_its_url_give_the_same_model(shared, tmp_path, served):
    for name in ("checkpoint.json", "abcdef"):  # a file wins over a run id
        shutil.copy(shared / "golden/shakespeare-context4-steps4000.json", tmp_path / name)
    sources = ["checkpoint.json", "abcdef", ".", f"{served}/checkpoint.json?signature=1"]
    assert len({weights_sha256(fetch(source).weights) for source in sources}) == 1


def test_fetching_needs_no_pytorch(shared):
    golden = shared / "golden/names-context4-steps300.json"
    code = "import sys; from tinygpt.training.sources import fetch; fetch(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, golden], text=True) == "False\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is no checkpoint"),
        ("notes.text", "Did you mean 'notes.txt'"),
        ("notes.txt", "notes.txt"),
        ("no/such/model.json", "does not exist"),
        ("x" * 5000, "too long|does not exist"),
        ("empty", "folder with no model.safetensors"),
        ("pickled", "only as a pickle"),
        ("sharded", "does not list the files"),
        ("cut", "damaged or cut short"),
        ("pipe", "not a regular file"),
        ("ftp://127.0.0.1/model.json", "URLs start with"),
        ("0123abcd", "store"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_source_is_explained(random_checkpoint, tmp_path, source, message):
    for folder in ("empty", "pickled", "sharded"):
        (tmp_path / folder).mkdir()
    for file in ("notes.txt", "pickled/pytorch_model.bin", "sharded/model.safetensors.index.json"):
        (tmp_path / file).write_text("no weights")
    os.mkfifo(tmp_path / "pipe")
    export_gpt2(random_checkpoint(), tmp_path / "cut")
    os.truncate("cut/model.safetensors", (tmp_path / "cut/model.safetensors").stat().st_size - 10)
    with pytest.raises(InputError, match=message):
        fetch(source)


def test_a_missing_url_is_explained_without_its_query(served):
    with pytest.raises(InputError, match="cannot download") as refusal:
        fetch(f"{served}/model.json?signature=private")
    assert "private" not in str(refusal.value)


def test_a_swept_bdh_run_gives_its_stored_sample_by_the_start_of_its_id(tmp_path):
    store = str(tmp_path / "store")
    small = {"model.width": 8, "model.neuron_ratio": 4, "model.layers": 2, "evaluation.windows": 4}
    fill(store, "0", recipe="bdh", context=8, **small)
    (run,) = table(store).iter_rows(named=True)
    assert tinygpt.load(run["run_id"][:6], store).generate() == json.loads(run["extra"])["sample"]
    assert {"layer0.active_share", "layer1.active_share"} < set(table(store, "audits")["activation"])
