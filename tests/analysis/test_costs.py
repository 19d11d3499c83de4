import re

import pytest

import tinygpt
from tests.rigs.stores import sweep_in_process, table
from tinygpt.store.tables.schemas import run_size
from tinygpt.sweeps.spec.request import SweepRequest

ARMS = """
recipe = "speedrun-2"
context = 8
corpora = ["builtin:prose"]
seeds = "0-1"
model = { width = 8, layers = 1, heads = 2 }
training = { steps = 150, batch_size = 2 }
evaluation.windows = 8
[arms.narrow]
[arms.wide]
model.width = 16
training.max_steps = 140
"""


def test_a_verdict_gives_the_ratios_and_options_that_really_even_the_flops(tmp_path, tinygpt_here):
    (file := tmp_path / "arms.toml").write_text(ARMS)
    with sweep_in_process(SweepRequest([file], {}, {}, store := tmp_path / "store", 1)) as sweep:
        sweep.work()
    narrow, wide = table(store).unique("parameters").sort("parameters").iter_rows(named=True)
    flops, size = run_size(wide).flops / run_size(narrow).flops, wide["parameters"] / narrow["parameters"]
    found = tinygpt.results(store).compare()
    assert found.select("flops_ratio", "parameters_ratio").rows() == [(None, None), pytest.approx((flops, size))]
    text = " ".join(tinygpt_here("compare", "--store", store).stdout.split())
    assert f"×{flops:.3g}" in text and f"{flops:.3g} times the FLOPs and {size:.3g} times the parameters" in text

    options = re.findall(r"--set (\S+)=(\S+)", text)
    with sweep_in_process(SweepRequest([file], {}, dict(options), store, 1)) as sweep:
        sweep.work()
    assert tinygpt.results(store).compare()["flops_ratio"][1] == pytest.approx(1, abs=0.03)
    assert "Sweep with" not in tinygpt_here("compare", "--store", store).stdout
