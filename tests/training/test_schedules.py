import hashlib
import math

import numpy as np
import pytest

from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError
from tinygpt.training.schedules import Length, learning_rates, run_length

RATE, SPAN = 1e-3, 1000


def cosine(k, n, low):
    return low + (RATE - low) * (1 + math.cos(math.pi * min(k, n) / n)) / 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("schedule=constant", lambda k: RATE),
        ("schedule=constant warmup_steps=10", lambda k: RATE * min(1, (k + 1) / 10)),
        ("schedule=cosine final_share=0.1", lambda k: cosine(k, SPAN, 1e-4)),
        ("schedule=cosine decay_steps=300", lambda k: cosine(k, 300, 0)),
        ("schedule=cosine warmup_steps=100", lambda k: RATE * (k + 1) / 100 if k < 100 else cosine(k - 100, 900, 0)),
        ("schedule=linear final_share=0.5 decay_steps=400", lambda k: RATE * (1 - min(k, 400) / 800)),
        ("schedule=linear hold_share=0.75", lambda k: RATE * min(1, (SPAN - k) / 250)),
        ("schedule=exponential gamma=0.99", lambda k: RATE * 0.99**k),
        ("schedule=step decay_steps=300", lambda k: RATE * 0.1 ** (k // 300)),
        ("schedule=noam warmup_steps=40", lambda k: RATE * 4**-0.5 * min((k + 1) ** -0.5, (k + 1) * 40**-1.5)),
        ("schedule=noam", lambda k: RATE * 4**-0.5 * (k + 1) * SPAN**-1.5),
    ],
)
def test_rates_follow_their_formula_however_they_are_asked_for(resolved, changes, expected):
    settings = resolved(" ".join(f"optimizer.{change}" for change in changes.split()))
    rates = learning_rates(settings, SPAN, 0, SPAN)
    np.testing.assert_allclose(rates, [expected(k) for k in range(SPAN)], rtol=1e-12, atol=1e-18)
    assert learning_rates(settings, SPAN, 613, 2).tolist() == rates[613:615].tolist()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("recipe=char-gpt-tiny", Length(1961, 5883, 5883)),
        ("recipe=char-gpt-2m", Length(491, 1473, 1473)),
        ("recipe=char-gpt-10m training.max_steps=100", Length(246, 1230, 100)),
        ("recipe=bdh", Length(123, 3000, 3000)),
        ("recipe=gpt2-nano training.batch_size=16", Length(256, 12800, 12800)),
        ("training.tokens=1025", Length(1961, 3, 3)),
    ],
)
def test_lengths_on_tiny_shakespeare(resolved, changes, expected):
    assert run_length(resolved(changes), 1_003_854) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("optimizer.schedule=exponential", "needs optimizer.gamma"),
        ("optimizer.learning_rate=1", "should be less than 1"),
        ("evaluation.every=0", "positive number of updates"),
    ],
)
def test_impossible_settings_are_refused(resolved, changes, message):
    with pytest.raises(InputError, match=message):
        resolved(changes)


def test_rates_have_these_bits_on_every_cpu():
    shared = {"gamma": 0.997, "warmup_steps": 9, "decay_steps": 700}
    digest = hashlib.sha256()
    for schedule in ("cosine", "linear", "exponential", "step", "noam"):
        rates = learning_rates(Settings(optimizer=shared | {"schedule": schedule}), SPAN, 0, SPAN)
        digest.update(rates.astype("<f8").tobytes())
    assert digest.hexdigest()[:16] == "f81bf242bcef5eef"
