"""Several sweeps are compared by the rule that they share."""

import tinygpt
from tests.rigs.stores import sweep_here

RULE = {"grid.context": [4, 8], "baseline": "context=8", "metric": "training_loss", "margin": 50}


def test_pooled_sweeps_keep_what_they_agree_on_and_say_where_they_differ(tmp_path, caplog):
    sweep_here(tmp_path, "0-2", "a", **RULE)
    sweep_here(tmp_path, "3-5", "b", **RULE)
    sweep_here(tmp_path, "0-5", "c", **RULE | {"margin": 0.001})
    results = tinygpt.results(tmp_path)
    options = {"baseline": "context=8", "metric": "training_loss"}

    assert results.compare(["a", "b"]).equals(results.compare(["a", "b"], **options, margin=50))
    assert "equivalent" in results.compare(["a", "b"])["verdict"] and not caplog.text
    assert results.compare(["a", "c"]).equals(results.compare(["a", "c"], **options, margin=0.01))
    assert caplog.text.count("do not agree on their margin") == 1
