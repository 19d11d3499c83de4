"""The cache of compiled kernels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tinygpt.engines.fused import loading
from tinygpt.engines.fused.loading import Target, cache_key, machine_code

WORKER = """
import json, resource, sys
import numpy as np
from tinygpt.engines.fused.leanexe import engine

tokens = np.arange(2048).astype(np.uint8)
run = engine.LeanexeKernel(context=1024, batch_size=8, seed=0)
loss = run.advance(tokens, np.full(2, 0.01))[-1]
run.ranges(tokens.reshape(2, 1024))
compiled = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > 0.5
heavy = sorted({"numba", "scipy", "torch"} & set(sys.modules))
print(json.dumps({"loss": loss, "compiled": compiled, "heavy": heavy, "source": engine.__file__}))
"""


def start_worker(folder, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", WORKER], cwd=folder, env=environment, stdout=subprocess.PIPE)


def report_of(worker):
    output, _ = worker.communicate(timeout=300)
    assert worker.returncode == 0
    return json.loads(output)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, and a compiler that records its calls and hands out the real kernel at once."""
    code, calls = machine_code("leanexe", Target.chosen()), []
    monkeypatch.setenv("TINYGPT_CACHE", str(tmp_path))
    monkeypatch.setattr(loading, "compile_kernel", lambda kernel, target: calls.append(target) or code)
    return calls


@pytest.mark.slow
def test_of_processes_that_start_together_one_compiles(tmp_path):
    # Neither Numba's settings nor modules in the working folder may reach the compiler.
    (tmp_path / "numba.py").write_text("raise SystemExit(1)")
    settings = {"TINYGPT_CACHE": tmp_path / "cache", "NUMBA_DISABLE_JIT": 1, "PYTHONSAFEPATH": 1}
    reports = [report_of(worker) for worker in [start_worker(tmp_path, **settings) for _ in range(3)]]
    assert sorted(report["compiled"] for report in reports) == [False, False, True]
    assert len({report["loss"] for report in reports}) == 1
    assert [report["heavy"] for report in reports] == [[], [], []]


@pytest.mark.slow
def test_a_read_only_install_works_without_a_cache(tmp_path):
    install = tmp_path / "install"
    shutil.copytree(Path(loading.__file__).parents[2], install / "tinygpt", ignore=shutil.ignore_patterns("*.pyc"))
    paths = sorted(install.rglob("*"))
    for path in paths:
        path.chmod(0o555)
    (tmp_path / "file").touch()  # not even root can make a folder in this
    worker = start_worker(tmp_path, PYTHONPATH=install, TINYGPT_CACHE=tmp_path / "file" / "cache")
    report = report_of(worker)
    assert report["compiled"]
    assert Path(report["source"]).is_relative_to(install)
    assert [path for path in sorted(install.rglob("*")) if path.suffix != ".pyc"] == paths


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[:-1], id="cut short"),
        pytest.param(lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:], id="one bit"),
    ],
)
def test_a_damaged_file_is_compiled_again_and_mended(compilations, tmp_path, damage):
    code = machine_code("leanexe", Target.chosen())
    (path,) = tmp_path.rglob("*.bin")
    path.write_bytes(damage(path.read_bytes()))
    assert machine_code("leanexe", Target.chosen()) == code
    assert machine_code("leanexe", Target.chosen()) == code
    assert len(compilations) == 2


def test_another_cpus_file_is_never_run(compilations, tmp_path):
    this, other = Target.chosen(), Target("generic", "")
    machine_code("leanexe", other)
    (path,) = tmp_path.rglob("*.bin")
    path.rename(path.with_stem(cache_key("leanexe", this)[:32]))
    machine_code("leanexe", this)
    assert compilations == [other, this]


def test_a_lock_that_is_never_released_only_delays(compilations, tmp_path, monkeypatch):
    from filelock import FileLock

    monkeypatch.setattr(loading, "LOCK_SECONDS", 0.1)
    with FileLock(tmp_path / "kernels" / f"{cache_key('leanexe', Target.chosen())[:32]}.lock"):
        assert machine_code("leanexe", Target.chosen())
    assert len(compilations) == 1


def test_the_key_follows_every_source_file_the_libraries_and_the_target(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(loading.__file__).parent, tmp_path / "fused")
    monkeypatch.setattr(loading, "__file__", str(sources / "loading.py"))
    target = Target("x86-64", "")
    keys = [
        cache_key("leanexe", target),
        cache_key("leanexe", Target("x86-64", "+fma")),
        cache_key("leanexe", Target("znver5", "")),
    ]
    for path in [*sources.glob("*.py"), *sources.glob("leanexe/*.py")]:
        path.write_text(path.read_text() + "\n")
        keys.append(cache_key("leanexe", target))
    (sources / "gpt" / "model.py").write_text("")  # but not the other kernel's
    assert cache_key("leanexe", target) == keys[-1] != cache_key("gpt", target)
    monkeypatch.setattr(loading.llvmlite, "__version__", "0")
    keys.append(cache_key("leanexe", target))
    (tmp_path / "numba").mkdir()
    for name in ("__init__.py", "_version.py"):
        (tmp_path / "numba" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    keys.append(cache_key("leanexe", target))
    assert len(set(keys)) == len(keys) > 10
