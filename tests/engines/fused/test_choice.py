"""Which engine and precision `auto` takes, on processors that are described and not measured."""

import pytest

from tinygpt.engines.fused import spec as fused_spec
from tinygpt.engines.pytorch import spec as torch_spec
from tinygpt.engines.registry import choose_engine
from tinygpt.settings.layers import parse_assignments
from tinygpt.settings.resolve import resolve
from tinygpt.system import hardware
from tinygpt.system.errors import InputError
from tinygpt.system.hardware import ProcessorFacts

PROCESSORS = {
    "zen3": ProcessorFacts(True, "AuthenticAMD", frozenset({"avx2", "fma"})),
    "zen4": ProcessorFacts(True, "AuthenticAMD", frozenset({"avx2", "fma", "avx512_bf16"})),
    "xeon": ProcessorFacts(True, "GenuineIntel", frozenset({"avx2", "fma", "avx512_bf16"})),
    "xeon-amx": ProcessorFacts(True, "GenuineIntel", frozenset({"avx2", "fma", "avx512_bf16", "amx_bf16"})),
    "no-fma": ProcessorFacts(True, "GenuineIntel", frozenset({"sse2", "avx"})),
    "arm": ProcessorFacts(False, "", frozenset()),
}


def chosen(changes):
    layers = [parse_assignments(text.split()) for text in ("recipe=nanogpt-cpu", changes)]
    return choose_engine(resolve(layers))


@pytest.mark.parametrize(
    ("processor", "changes", "expected"),
    [
        *((name, "", "fused float32") for name in ("zen3", "zen4", "xeon", "xeon-amx", "arm")),
        ("no-fma", "", "torch float32"),
        ("no-fma", "engine=fused", "fused float32"),
        ("arm", "model.width=256", "fused float32"),
        ("xeon", "model.width=384", "fused float32"),
        ("zen3", "model.width=384", "fused float32"),
        ("zen4", "model.width=256", "fused float32"),
        ("zen4", "model.width=384", "torch bfloat16"),
        ("zen4", "model.width=384 precision=float32", "fused float32"),
        ("xeon-amx", "model.width=256", "torch bfloat16"),
        ("xeon", "engine=torch", "torch float32"),
        ("zen4", "engine=torch", "torch bfloat16"),
        ("xeon", "model.width=384 context=8 training.batch_size=1", "torch float32"),
        ("xeon", "model.width=2048", "torch float32"),
        ("xeon", "context=4096", "torch float32"),
        ("xeon", "context=2048 model.layers=2 model.heads=4", "fused float32"),
        ("xeon", "context=2048 model.layers=12 model.heads=16", "torch float32"),
        ("xeon", "precision=bfloat16", "torch bfloat16"),
        ("xeon", "precision=float64", "torch float64"),
        ("xeon", "training.compile=true", "torch float32"),
    ],
)
def test_auto_follows_the_processor_and_the_shape(processor, changes, expected, monkeypatch):
    for module in (hardware, fused_spec):
        monkeypatch.setattr(module, "processor_facts", lambda: PROCESSORS[processor])
    settings = chosen(changes)
    assert f"{settings.engine} {settings.precision}" == expected


def test_an_auto_device_takes_a_gpu_for_a_gpt_but_not_for_the_leanexe_kernel(monkeypatch):
    monkeypatch.setattr(fused_spec, "has_gpu", lambda: True)
    monkeypatch.setattr(torch_spec, "has_device", lambda device: True)
    assert chosen("device=auto precision=float32").device == "cuda"
    assert chosen("device=auto engine=fused").device == "cpu"
    leanexe = choose_engine(resolve([parse_assignments(["device=auto", "optimizer.clip=1"])]))
    assert (leanexe.engine, leanexe.device) == ("fused", "cpu")


def test_asking_for_the_fused_engine_names_what_it_needs():
    with pytest.raises(InputError, match="needs no compilation, float32 precision"):
        chosen("engine=fused precision=bfloat16 training.compile=true")


def test_a_setting_or_a_value_that_is_not_listed_is_traced_or_goes_to_the_torch_engine(monkeypatch):
    monkeypatch.setattr(fused_spec, "processor_facts", lambda: PROCESSORS["zen3"])
    monkeypatch.delitem(fused_spec.SUPPORTED["model"], "qk_norm")
    monkeypatch.setitem(fused_spec.SUPPORTED["optimizer"], "kind", ("adam", "adamw"))
    assert chosen("").engine == "fused"
    assert fused_spec.is_traced(chosen("model.qk_norm=true")) and not fused_spec.is_traced(chosen(""))
    assert chosen("optimizer.kind=muon").engine == "torch"
    with pytest.raises(InputError, match=r"needs optimizer\.kind to be"):
        chosen("optimizer.kind=muon engine=fused")


def test_a_kernel_that_cannot_be_compiled_sends_auto_to_pytorch_with_the_reason(tinygpt, tmp_path):
    (tmp_path / "other/numba").mkdir(parents=True)
    (tmp_path / "other/numba/_version.py").touch()
    (tmp_path / "other/numba/__init__.py").write_text("raise AttributeError('this Numba has no _optimize_functions')")
    env = {"PYTHONPATH": str(tmp_path / "other"), "TINYGPT_CACHE": str(tmp_path / "cache")}
    train = ("train", "--recipe", "speedrun-3", "--corpus", "builtin:prose", "--steps", 2, "--output", "model")
    reason = "the gpt kernel cannot be compiled here (this Numba has no _optimize_functions)"
    assert f"{reason}. Use the torch engine" in tinygpt(*train, "--engine", "fused", env=env, status=2).stderr
    assert f"{reason}, so it trains on the slower torch engine" in tinygpt(*train, env=env).stderr
