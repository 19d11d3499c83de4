"""The built-in tasks, users' own, and how their examples are split."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from tinygpt.own_code.trimming import trimmed
from tinygpt.system.errors import InputError

PARITY = """\
import numpy as np

def make(rng, count, context, bits=8):
    inputs = rng.integers(2, size=(count, bits))
    targets = np.full_like(inputs, -100)
    targets[:, -1] = inputs.sum(1) % 2
    {}
    return inputs, targets
"""


def test_recall_asks_each_key_once_and_nearer_ones_more_often(prepared):
    _, dataset = prepared("task:recall", 32)
    assert dataset.tokenizer.vocabulary == 256
    for inputs, targets in dataset.tokens[:200]:
        pairs, asked = dict(inputs[:8].reshape(4, 2).tolist()), np.flatnonzero(targets >= 0)
        assert dict(zip(inputs[asked], targets[asked], strict=True)) == pairs and len(asked) == len(pairs) == 4
        assert 0 < min(pairs) <= max(pairs) < 128 <= min(pairs.values()) and asked.min() >= 8
    _, dataset = prepared("task:recall", 66, options={"pairs": 1}, examples=20_000)
    shares, expected = (dataset.training[:, 1, 2::2] >= 0).mean(0), np.arange(1, 33) ** -0.99
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.01)
    assert dataset.examples.chance["accuracy"] < 0.02


def test_copying_and_addition_have_the_right_answers(prepared):
    for inputs, targets in prepared("task:copy", 40, options={"length": 32, "tokens": 5})[1].tokens[:200]:
        assert targets.tolist() == [-100] * 27 + inputs[:27][inputs[:27] > 0].tolist() + [-100] * 8
        assert inputs[27:].tolist() == [17] * 5 + [0] * 8
    _, dataset = prepared("task:modular-addition", 3, training_share=0.3, examples=50_000)
    (first, second, sign), (*unscored, answer) = dataset.tokens.transpose(1, 2, 0)
    assert ((first + second) % 113 == answer).all() and set(sign) == {113} and set(np.ravel(unscored)) == {-100}
    assert len(np.unique(dataset.training, axis=0)) / 113**2 == pytest.approx(0.3, abs=0.01)


def test_the_built_in_examples_never_change(prepared):
    """They are named by their task alone, so other examples would be taken for these."""
    tokens = [prepared(f"task:{name}", examples=100)[1].tokens for name in ("recall", "copy", "modular-addition")]
    assert hashlib.sha256(np.stack(tokens).tobytes()).hexdigest()[:16] == "685e5a602deea3cf"


def test_no_validation_example_trains_whatever_the_options_and_the_context(prepared):
    def sums(examples):
        return {tuple(it) for it in examples[:, 0, :2].tolist()}

    small = {"options": {"modulus": 20}}
    _, narrow = prepared("task:modular-addition", 3, **small)
    _, wide = prepared("task:modular-addition", 9, examples=40_000, **small)
    assert sums(narrow.validation) == sums(wide.validation) and narrow.examples.part == wide.examples.part
    assert not sums(wide.training) & sums(narrow.validation) and len(sums(wide.tokens)) == 400

    _, longer = prepared("task:copy", 32, options={"length": 8, "tokens": 2}, validation_options={"length": 32})
    assert [np.flatnonzero((it[:, 1] >= 0).any(0)).tolist() for it in (longer.training, longer.validation)] == [
        [6, 7],
        [30, 31],
    ]


def test_what_follows_the_last_answer_does_not_tell_examples_apart(prepared):
    padded = "inputs, targets = np.hstack([inputs, rng.integers(2, size=inputs.shape)]), np.hstack([targets, 0 * targets - 100])"  # noqa: E501
    Path("parity.py").write_text(PARITY.format(padded))
    _, dataset = prepared("task:parity.py:make")
    training, validation = (
        {it.tobytes() for it in split[:, 0, :8]} for split in (dataset.training, dataset.validation)
    )
    assert not training & validation and len(training | validation) == 256
    assert (dataset.corpus.name, dataset.tokenizer.vocabulary) == ("parity", 2)


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        ("task:recal", {}, "Did you mean 'recall'"),
        ("task:recall", {"options": {"pair": 2}}, "no option 'pair'. Did you mean 'pairs'"),
        ("task:recall", {"options": {"pairs": 9}}, "pairs is 9, but should be a whole number from 1 to 8"),
        ("task:copy", {"validation_options": {"length": 64}}, "length is 64.*the context"),
        ("task:modular-addition", {"context": 2}, "have 3 tokens, but the context is 2"),
        ("task:modular-addition", {"options": {"modulus": 2}, "training_share": 0.9999}, "too few distinct"),
        ("task:recall", {"examples": 10**7}, "over the limit"),
        ("task:recall", {"validation": "builtin:prose"}, "a task cannot have a validation text"),
    ],
)
def test_mistakes_with_a_built_in_task(prepared, source, data, message):
    with pytest.raises(InputError, match=message):
        prepared(source, **data)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 / 0", "line 7: ZeroDivisionError"),
        ("return inputs", "returns array"),
        ("targets = targets[:, -1]", r"Make both \(count, context\)"),
        ("targets = targets / 1", "Make both integers"),
        ("targets[targets < 0] = -1", "mark a target that is not scored with -100"),
        ("targets[:] = -100", "nothing is scored"),
        ("targets[:, -1] = inputs[:, -1]", "Move the targets one position earlier"),
        ("inputs = np.random.default_rng().integers(2, size=inputs.shape)", "other examples when it is asked again"),
        ("open('late' + '.txt').read()", "reads late.txt only late"),
    ],
)
def test_mistakes_in_a_users_task_are_named(prepared, line, message):
    Path("late.txt").touch()
    Path("parity.py").write_text(PARITY.format(line))
    with pytest.raises(InputError, match=message):
        prepared("task:parity.py:make")


def test_a_users_task_is_named_by_what_it_needs_and_a_stored_one_never_runs(prepared):
    def sha256(text):
        Path("idea.py").write_text(text)
        return prepared("task:idea.py:make", examples=10)[1].corpus.sha256

    reading = PARITY.format("targets[:, -1] += int(open('shift.txt').read())")
    Path("shift.txt").write_text("1")
    first = sha256(reading)
    assert sha256(f"import math\nWIDTH = 3\n\nclass Net:\n    width = WIDTH\n{reading}") == first
    assert sha256(reading.replace("bits=8", "bits=7")) != first
    Path("shift.txt").write_text("2")
    assert sha256(reading) != first

    Path("stored.txt").write_bytes(prepared("task:idea.py:make", examples=10)[1].corpus.path.read_bytes())
    with pytest.raises(InputError, match="stored code is never run"):
        prepared("stored.txt", format="bytes")


@pytest.mark.parametrize(
    ("other", "stays"),
    [
        ("def helper(): return 1", True),
        ("SIZE = 3", True),
        ("def unused(): return 1", False),
        ("import unused", False),
        ("if __name__ == '__main__': main()", False),
        ("TABLE = build()", True),
        ("TABLE['a'] = 1", True),
        ("@register\ndef unused(): return 1", True),
        ("def unused(): return globals()", False),
        ("def helper(): return globals()['unused']\ndef unused(): return 1", True),
    ],
)
def test_trimming_keeps_whatever_may_act(other, stays):
    make = "def make(): return helper(SIZE)\n"
    short = trimmed(source := f"{other}\n{make}", "make", keeps_line_numbers=False)
    assert short == (source if stays else make) == trimmed(short, "make", keeps_line_numbers=False)
    assert trimmed(source, "make").split("\n").index(make[:-1]) == source.count("\n") - 1
