import re

import pytest

import tinygpt
from tests.own_code.conftest import NET
from tests.rigs.stores import sweep_in_process, table
from tinygpt.analysis.verdicts.costs import budget_for
from tinygpt.analysis.verdicts.stored_sweeps import judged_together, select_and_compare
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


def test_a_version_of_a_model_at_the_baselines_flops_is_judged_against_it_and_not_against_a_shorter_sweep(tmp_path):
    (tmp_path / "idea.py").write_text(NET.format(init="pass", body="pass"))
    lines = ARMS.partition("model =")[0], 'engine = "torch"', "evaluation.windows = 8", "training.batch_size = 2"
    (file := tmp_path / "idea.toml").write_text("\n".join([*lines, 'model.kind = "idea.py:Net"']))

    def compared(changes):
        with sweep_in_process(SweepRequest([file], {}, changes | {"seeds": "0"}, tmp_path / "store", 1)) as sweep:
            sweep.work()
        return select_and_compare(sweep.state.store, judged_together(sweep.state.store, sweep.state.plan))[1]

    compared({"training.steps": 2})
    compared({"training.steps": 8})
    [baseline] = table(tmp_path / "store").top_k(1, by="tokens_seen").iter_rows(named=True)
    found = compared({"model.options.width": 10, "training.flops": budget_for(run_size(baseline).flops)})
    assert found.table["config_id"][0] == baseline["config_id"]
    assert found.table["flops_ratio"].to_list() == [None, pytest.approx(5 * 10 / (8 * 6))]
    assert "Sweep with" not in " ".join(found.notes)
