"""What a GPU would meet, on simulated devices."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.conftest import ROOT
from tinygpt.engines.pytorch.engine import deterministic_algorithms
from tinygpt.engines.pytorch.optimizers import Optimizer
from tinygpt.engines.registry import environment, make_engine, numerics_version
from tinygpt.execution.jobs import _why_bits_may_differ
from tinygpt.execution.placement import MemoryNeed, memory_need, place, visible_gpus
from tinygpt.system import hardware
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.training.checks import check_memory

GB = 10**9
DRIVER = """
import os, types
def memory(index):
    if str(index) in os.environ.get("BUSY", ""):
        raise RuntimeError("CUDA error: all CUDA-capable devices are busy\\nadvice on debugging")
    return (70 - index) * 10**9, 80 * 10**9
cuda = types.SimpleNamespace(
    device_count=lambda: 2, set_device=lambda index: None, mem_get_info=memory, is_bf16_supported=lambda **_: True
)
"""


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """Child processes see two 80 GB cards. In this process, whatever would open a CUDA context fails."""
    (tmp_path / "torch.py").write_text(DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-7f")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("_lazy_init", "mem_get_info", "get_device_properties", "is_bf16_supported"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: pytest.fail("the parent asked the driver"))
    hardware.known_gpus.cache_clear()
    yield
    hardware.known_gpus.cache_clear()


def test_a_sweep_is_planned_and_placed_without_a_cuda_context(two_gpus, job):
    settings, dataset = job("nanogpt-gpu", "engine=torch device=auto")
    assert (settings.device, settings.precision) == ("cuda", "bfloat16")
    check_memory(settings, dataset)
    with pytest.raises(InputError, match=r"of GPU memory, and 74\.5 GiB is available"):
        check_memory(*job("bdh", "device=cuda training.batch_size=1000000"))
    assert visible_gpus() == {"3": 70 * GB, "GPU-7f": 69 * GB}


def test_a_gpu_that_cannot_be_opened_is_left_out(two_gpus, monkeypatch):
    monkeypatch.setenv("BUSY", "0")
    assert list(visible_gpus()) == ["GPU-7f"]
    monkeypatch.setenv("BUSY", "01")
    with pytest.raises(InputError, match=r"all CUDA-capable devices are busy\. Check nvidia-smi"):
        visible_gpus()


def test_trainers_per_gpu_are_counted_from_gpu_memory(resolved):
    needed = memory_need(resolved("recipe=bdh device=cuda precision=bfloat16"), 256)
    assert needed.host < 4 * GB < 30 * GB < needed.gpu < 40 * GB
    assert place(16, needed, 128 * GB, {"0": 80 * GB}) == ["0", "0"]
    assert place(16, MemoryNeed(host=5 * GB, gpu=GB), 16 * GB, {"0": 80 * GB}) == ["0"] * 3


def test_clipping_works_on_a_device_without_foreach_kernels(job, monkeypatch):
    """PyTorch's `meta` device has none, like MPS."""
    settings, _ = job("nanogpt-cpu", "engine=torch")
    model = make_engine(settings, 50, 0).model.to("meta")
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    with pytest.raises(RuntimeError, match="foreach"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    monkeypatch.setattr("tinygpt.engines.pytorch.optimizers.adam", lambda *_, **__: None)  # MPS has this; meta has not.
    Optimizer(model, settings.optimizer, torch.float32).step(1e-3)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("wanted", [True, False])
def test_cuda_is_asked_for_deterministic_algorithms_and_the_run_records_it(job, monkeypatch, wanted):
    settings, dataset = job("speedrun", f"engine=torch training.deterministic={wanted}")
    engine, seen = make_engine(settings, dataset.tokenizer.vocabulary, 0), []
    engine._settings = on_cuda = settings.model_copy(update={"device": "cuda"})  # Its tensors stay on the CPU.
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "CUBLAS_WORKSPACE_CONFIG"})
    engine.model.register_forward_hook(lambda *_: seen.append(torch.get_deterministic_debug_mode()))
    inputs = dataset.training[None, :8]
    engine.advance(dataset.training, np.array([1e-3]))
    engine.loss(dataset.training, np.array([0])), engine.logits(inputs), engine.ranges(inputs)
    assert seen == [2 if wanted else 0] * 4
    assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == wanted
    assert not torch.are_deterministic_algorithms_enabled()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    assert environment(on_cuda)["deterministic"] == str(wanted).lower()


def test_an_operation_with_no_deterministic_form_names_the_setting(resolved, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with (
        pytest.raises(TinyGPTError, match=r"put_ is not deterministic on CUDA\. Set training\.deterministic=false"),
        deterministic_algorithms(resolved("recipe=speedrun device=cuda")),
    ):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_dropout_with_a_state_of_its_own_does_not_depend_on_how_a_run_is_divided(job, monkeypatch):
    """As in cuDNN's recurrent layers, that state is seeded from the generator whenever the generator's is set."""
    settings, dataset = job("nanogpt-cpu", "engine=torch")
    own, set_state = [], torch.set_rng_state
    monkeypatch.setattr(torch, "set_rng_state", lambda state: (own.clear(), set_state(state)))

    def drop(_, inputs, output):
        if not own:
            own.append(torch.Generator().manual_seed(torch.randint(2**32, ()).item()))
        return output * (torch.rand(output.shape, generator=own[0]) < 0.9)

    def losses(*lengths):
        engine = make_engine(settings, dataset.tokenizer.vocabulary, 0)
        engine.model.register_forward_hook(drop)
        return [loss for count in lengths for loss in engine.advance(dataset.training, np.full(count, 1e-3)).losses]

    assert losses(3) == losses(1, 2)


def test_a_run_on_mps_is_not_expected_to_repeat_its_bits(resolved, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    settings = resolved("recipe=speedrun engine=torch device=mps precision=float32")
    record = SimpleNamespace(numerics_version=numerics_version(settings), environment=environment(settings))
    assert _why_bits_may_differ(record, settings) == "it was not trained with deterministic algorithms"


def test_a_machine_without_a_gpu_plans_for_one_but_does_not_train(tinygpt_here, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sweep = ("sweep", "--recipe", "speedrun-3", "--device", "cuda")
    assert "1 to train" in tinygpt_here(*sweep, "--dry-run").stdout and "it can only plan" in caplog.text
    assert "device cuda is not available" in tinygpt_here(*sweep, status=2).stderr


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_cpu():
    small = ["--device", "cpu", "--steps", "6", "--runs", "2", "--sweep-steps", "5"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", *small]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"losses within .* the same bits .* the same text twice", done.stdout)) == 6
    assert re.search(r"A sweep of 2 runs.*×", done.stdout)
