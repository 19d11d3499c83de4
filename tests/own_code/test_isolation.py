"""Nothing but a run's id determines it, and a trained model is checked again."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import tinygpt as package
from tests.rigs.processes import is_alive, wait_for
from tests.rigs.stores import TINY, bits, fill, sweep_here, sweep_in_process, table
from tinygpt.api.load import TrainedModel
from tinygpt.checkpoints.checkpoint import Responses
from tinygpt.checkpoints.formats import checkpoint_bytes, read_checkpoint
from tinygpt.errors import InputError, TinyGPTError
from tinygpt.own_code.inputs import _is_installed
from tinygpt.sweeps.preparing import prepare
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.state import preview
from tinygpt.training.own_code import check_own_code
from tinygpt.training.responses import _summaries

OWN = {"recipe": "speedrun-2", "context": 8, "model.kind": "idea.py:Net"}
PATCH = "F.linear = lambda x, w, b=None, linear=F.linear: 2 * linear(x, w, b)"
OPENS_LATE = (
    "self.register_buffer('calls', torch.tensor(0))",
    "self.calls += self.training; x = x + x.flip(1) * (self.calls > 70)",
)


def train(text_file, steps=4, **settings):
    return package.train(text_file, "out", overrides=OWN | TINY | {"training.steps": steps} | settings)


def test_each_run_has_the_bits_that_it_has_alone(write, tmp_path):
    write(), write("patch.py", init=f"if not hasattr(F, 'done'): F.done = {PATCH}")
    write(
        "counts.py",
        init="pass",
        body="Net.n = getattr(Net, 'n', 0) + self.training; x = x * Net.n if self.training else x",
    )
    kinds = ["patch.py:Net", "idea.py:Net", "counts.py:Net", "gpt"]
    small = OWN | TINY | {"engine": "torch"}
    assert fill(together := str(tmp_path / "together"), **small, **{"grid.model.kind": kinds}).trained == 8
    sweep_here(alone := str(tmp_path / "alone"), "1", **small, **{"grid.model.kind": kinds[:0:-1]})
    assert len(bits(alone)) == 3 and bits(alone).items() <= bits(together).items()


def test_training_from_python_leaves_the_caller_as_it_was_and_no_process_running(write, text_file, tmp_path, capfd):
    import torch

    child = "__import__('subprocess').Popen(['sleep', '600']).pid"
    loader = "list(torch.utils.data.DataLoader(range(2), num_workers=1))"
    write(init=f"torch.tanh = None; print('hello'); {loader}; print({child}, file=open('pids', 'a'))")
    assert train(text_file).status == "completed" and torch.tanh
    assert capfd.readouterr().out == ""
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        wait_for(lambda pid=pid: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)), seconds=20)


@pytest.mark.parametrize(
    ("init", "body", "reason"),
    [
        (*OPENS_LATE, "can see the future"),
        ("self.n = 0", "self.n += self.training; x = x * (1 + (self.n > 70))", r"lacks self\.n\."),
        ("pass", "Net.n = getattr(Net, 'n', 0) + self.training; x = x * (1 + (Net.n > 70))", r"lacks Net\.n\."),
    ],
)
def test_a_model_that_goes_wrong_in_training_gets_no_score(write, text_file, tmp_path, init, body, reason):
    write(init=init, body=body)
    with pytest.raises(TinyGPTError, match=f"rejected after training: idea.py, line .*{reason}"):
        train(text_file, 80)
    assert not (tmp_path / "out").exists()


def test_a_rejected_run_is_not_tried_again_even_by_another_submission(write, tmp_path):
    init, body = OPENS_LATE
    write(init=init, body=f"{body}; self.calls == 79 and print('.', file=open('trained', 'a'))")
    for _ in range(2):
        assert fill(store := str(tmp_path / "store"), "0", **OWN | TINY | {"training.steps": 80}).failed == 1
    assert (tmp_path / "trained").read_text() == ".\n" and table(store).is_empty()
    assert "can see the future" in table(store, "members")["error"].item()


def test_data_is_noticed_however_it_is_read_and_wherever_it_lies(write, settings_of, monkeypatch):
    files = [write(name, "1\n") for name in ("computed.csv", "in-thread", "my-packages/scale", "scale.csv")]
    monkeypatch.setenv("SCALE", "1"), monkeypatch.setenv("EXP_RATE", "1")
    reading = [
        "import os, pathlib, polars, pyarrow.csv, concurrent.futures as futures",
        "open('my-packages/sca' + 'le').read(), pyarrow.csv.read_csv('scale.csv')",
        "polars.read_csv(pathlib.Path('computed').with_suffix('.csv'))",
        "list(futures.ThreadPoolExecutor().map(open, map('in-{}'.format, ['thread'])))",
        "os.environ['SCALE'], [it for it in os.environ if it.startswith('EXP_')]",
        "os.environ['OMP_NUM_THREADS'] = os.environ['ONLY_SET'] = '2'",
    ]
    write(init="; ".join(reading)), write("head", "a file that only shares the name of a layer")
    assert check_own_code(settings_of(), 11) == ["$EXP_RATE", "$SCALE", *map(str, files)]
    assert not any(map(_is_installed, ["/usr/src/app/table.npy", "/dev/shm/table.npy", f"{sys.prefix}/table.npy"]))


def test_the_files_of_a_folder_or_a_glob_that_a_library_reads_are_inputs(write, settings_of):
    files = [write("shards/a.csv", "x\n1\n"), write("years/2030.csv", "x\n1\n")]
    write("years/notes.txt", "not read")
    write(init="import polars; polars.scan_csv('shards').collect(), polars.read_csv('years/*.csv')")
    assert check_own_code(settings_of(), 11) == list(map(str, files))


def test_other_data_makes_other_runs_which_are_not_pooled(write, tmp_path, monkeypatch):
    write(init="self.scale = float(open('scale.csv').read()) * float(__import__('os').environ.pop('SCALE', 1))")
    store, trained = str(tmp_path / "store"), []
    for in_file, in_variable in ("11", "21", "12", "11"):
        write("scale.csv", in_file), monkeypatch.setenv("SCALE", in_variable)
        trained.append(sweep_here(store, "0", **OWN).trained)
    assert trained == [1, 1, 1, 0]
    assert package.results(store).compare("sweep")["completed"].to_list() == [1, 1, 1]


@pytest.mark.parametrize(("name", "failed"), [("SCALE", 1), ("SLURM_JOB_ID", 0)])
def test_a_variable_that_only_the_worker_has_fails_the_run(write, tmp_path, monkeypatch, name, failed):
    write(init=f"self.scale = __import__('os').environ.get('{name}')")
    with sweep_in_process(SweepRequest([], {"corpora": "builtin:prose"}, OWN | TINY, tmp_path / "store", 1)) as sweep:
        sweep.planning.run()
        monkeypatch.setenv(name, "2")
        sweep.work()
    assert sum("$SCALE, which is set here but" in it.detail for it in sweep.state.results.values()) == failed
    assert sweep.state.summary().trained == 1 - failed


@pytest.mark.parametrize(
    "reading", ["os.getenv(name)", "os.environ.get(name)", "name in os.environ and os.environ[name]"]
)
def test_a_variable_with_a_computed_name_is_an_input(write, settings_of, monkeypatch, reading):
    write(init=f"import os; name = 'scale'.upper(); self.scale = {reading}; os.environ.copy()")
    monkeypatch.setenv("SCALE", "2")
    assert check_own_code(settings_of(), 11) == ["$SCALE"]


def test_a_cache_that_the_check_fills_stands_in_for_its_source(write, text_file):
    write("SOURCE", "1")
    write(init="import os, shutil; a, b = map(str.upper, ['source', 'cache']); os.path.exists(b) or shutil.copy(a, b)")
    assert train(text_file).status == "completed"


GLOB = "sum(float(open(it).read()) for it in __import__('glob').glob('scales/*'))"


def test_a_file_that_the_worker_lacks_fails_the_run(write, tmp_path):
    write("scales/a", "1"), write(init=f"self.scale = {GLOB}")
    file = write("scales/b", "2")
    with sweep_in_process(SweepRequest([], {"corpora": "builtin:prose"}, OWN | TINY, tmp_path / "store", 1)) as sweep:
        sweep.planning.run()
        file.unlink()
        sweep.work()
    [result] = sweep.state.results.values()
    assert "reads b, which has changed or gone" in result.detail and not sweep.state.summary().trained


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_trained_model_is_refused_where_it_would_compute_otherwise(
    write, text_file, monkeypatch, tinygpt_here, engine
):
    write("scales/a", "1")
    file = write("scales/b", "0.1")
    write(init=f"self.scale = {GLOB} * float(__import__('os').getenv('scale'.upper(), 1))", body="x = x * self.scale")
    train(text_file, engine=engine)
    monkeypatch.setenv("SCALE", "3")
    continuing = ("train", "--from", "out", "--corpus", text_file, "--output", "more")
    for command in (("evaluate", "out", "--corpus", text_file), ("sample", "out"), ("audit", "out"), continuing):
        assert "gives other logits here" in tinygpt_here(*command, "--trust-code", status=2).stderr
    monkeypatch.setenv("SCALE", "1.0")
    assert package.load("out", trust_code=True).model.scale == 1.1
    file.unlink()
    with pytest.raises(InputError, match=r"It read a, b\.$"):
        package.load("out", trust_code=True)


@pytest.mark.parametrize(
    "change",
    [
        "logits.roll(OTHER, -1)",
        "logits + OTHER * (tokens == logits.argmax(-1).roll(1, 1))[..., None] * torch.arange(logits.shape[-1])",
    ],
    ids=["in the order of the logits", "only where the text is likely"],
)
def test_a_change_is_seen(write, text_file, monkeypatch, change):
    change = change.replace("OTHER", "int(__import__('os').getenv('OTHER', 0))")
    write(body=f"logits = self.head(x); return {change}")
    train(text_file, engine="torch", **{"data.tokenizer": "bytes"})
    monkeypatch.setenv("OTHER", "1")
    with pytest.raises(InputError, match="gives other logits here"):
        package.load("out", trust_code=True)


@pytest.mark.parametrize(
    "wrong", [Responses([], []), Responses([[0] * 8], [[0.0]]), Responses([[999] * 8], [[0.0] * 8])]
)
def test_damaged_responses_are_named(wrong):
    checkpoint = read_checkpoint(Path(__file__).parents[1] / "promises/checkpoints/0.3.0.safetensors", "")
    with pytest.raises(InputError, match="its responses do not fit"):
        read_checkpoint(checkpoint_bytes(replace(checkpoint, responses=wrong)), "")


def test_coarse_rounding_on_another_processor_is_not_taken_for_another_model(write, text_file, monkeypatch):
    # The sine stands for rounding: it is small, and changes with the last bits of its input.
    write(body="x = x * float(__import__('os').getenv('SCALE', 1)); x = x + 0.05 * (1e6 * x.detach()).sin()")
    train(text_file, engine="torch", context=64)
    checkpoint = replace(read_checkpoint(Path("out"), ""), is_trusted=True)
    monkeypatch.setenv("SCALE", "1.000003")
    model = TrainedModel(checkpoint).model
    now = _summaries(lambda it: model(torch.tensor(it)).detach().numpy(), np.array(checkpoint.responses.windows))
    assert np.abs(now - checkpoint.responses.summaries).mean() > 0.002
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(InputError, match="gives other logits here"):
        TrainedModel(checkpoint)


def test_data_that_changes_under_a_run_fails_it(write, text_file):
    write("scale", "1"), write(init="self.scale = float(open('scale').read())")
    with pytest.raises(TinyGPTError, match="reads scale, which has changed"):
        package.train(text_file, "out", overrides=OWN | TINY, callback=lambda event: write("scale", "2"))


def test_a_built_in_run_that_once_shared_a_process_with_users_code_is_trained_again(write, tmp_path):
    write()
    store, small = str(tmp_path / "store"), OWN | {"engine": "torch"}
    with mock.patch("tinygpt.engines.pytorch.spec.OWN_CODE_NUMERICS_VERSION", 1):
        sweep_here(store, "0", "old", **small, **{"grid.model.kind": ["gpt", "idea.py:Net"]})
    again = SweepRequest([], {"seeds": "0", "corpora": "builtin:prose"}, TINY | small | {"model.kind": "gpt"}, store)
    with prepare(again) as submission:
        assert preview(submission).missing() == submission.plan.run_ids()
    assert [sweep_here(store, "0", **small | {"model.kind": "gpt"}).trained for _ in range(2)] == [1, 0]
    assert sorted(json.loads(it)["model"]["kind"] for it in table(store)["settings"]) == ["gpt", "idea.py:Net"]


def test_runs_that_were_never_checked_have_a_note_and_then_give_way(write, tmp_path, caplog):
    write()
    with mock.patch("tinygpt.engines.pytorch.spec.OWN_CODE_NUMERICS_VERSION", 1):
        old = sweep_here(tmp_path, "0-1", engine="torch", **OWN)
    sweep_here(tmp_path, "0", **OWN)
    assert package.results(tmp_path).compare("sweep")["completed"].to_list() == [1] and "0.2.0" not in caplog.text
    assert package.results(tmp_path).compare(old.sweep_id)["completed"].to_list() == [2] and "0.2.0" in caplog.text
