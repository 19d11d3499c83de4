"""The torch engine's results belong to its numerics version, which is part of every stored run's id.

If a change moves these losses, raise the version and add its row. The tolerance covers other processors' rounding.
"""

import pytest

import tinygpt
from tinygpt.engines.pytorch.spec import NUMERICS_VERSION

# By version and recipe: the validation loss before and after training.
LOSSES = {
    1: {
        "leanexe": (5.564773, 5.500435),
        "nanogpt-cpu": (2.909428, 2.492654),
        "speedrun": (3.153664, 1.683586),
        "char-gpt-tiny": (2.889436, 2.529766),
        "gpt2-nano": (6.475327, 4.546679),
        "flax-tinygpt": (3.122819, 2.582599),
        "bdh-small": (5.543626, 4.256689),
    },
}
SHORT = {"engine": "torch", "context": 8, "training.batch_size": 4, "training.steps": 12}
SHORT |= {"evaluation.windows": 16, "audit.windows": 2, "generation.enabled": False}
SMALL = {"precision": "float32", "model.width": 16, "model.layers": 2, "model.heads": 2}
SMALL |= {"optimizer.warmup_steps": 2, "optimizer.learning_rate": 0.01}


@pytest.mark.parametrize("recipe", LOSSES[1])
def test_the_losses_are_those_of_the_numerics_version(tmp_path, recipe):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(400)))
    overrides = SHORT if recipe == "leanexe" else SHORT | SMALL
    metrics = tinygpt.train(tmp_path / "text.txt", tmp_path / "model", recipe=recipe, overrides=overrides).figures
    found = metrics.validation_loss_before, metrics.validation_loss
    assert found == pytest.approx(LOSSES[NUMERICS_VERSION][recipe], abs=1e-4)
