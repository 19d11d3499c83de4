import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygpt.settings.layers import Layer, parse_assignments
from tinygpt.settings.resolve import fields, resolve
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

VALUES = st.text() | st.text('0123456789e.-+_"[]{}=, truefalsninf') | st.floats().map(str) | st.integers().map(str)


@given(st.lists(st.text() | st.builds("{}={}".format, st.sampled_from(sorted(fields())), VALUES), max_size=3))
def test_any_assignments_give_settings_or_a_clear_error(assignments):
    try:
        assert isinstance(resolve([parse_assignments(assignments)]), Settings)
    except InputError as error:
        assert error.problems and all(error.problems)


def test_a_value_is_toml_or_else_plain_text():
    given = ["optimizer.learning_rate = 3e-3", "generation.prompt=a=b c", "engine=Torch", "training.tokens=1e6"]
    settings = resolve([parse_assignments(given)])
    assert (settings.optimizer.learning_rate, settings.generation.prompt, settings.engine) == (3e-3, "a=b c", "torch")
    assert (settings.training.tokens, settings.training.steps) == (1_000_000, None)


def test_a_users_recipe_is_a_file_that_may_build_on_another(tmp_path):
    (tmp_path / "wide.toml").write_text('recipe = "leanexe"\n[model]\nwidth = 8\n')
    (tmp_path / "loop.toml").write_text('recipe = "loop.toml"\n')
    settings = resolve([Layer({"recipe": "wide.toml"}, folder=tmp_path)])
    assert (settings.recipe, settings.model.width, settings.context) == ("wide", 8, 4)
    with pytest.raises(InputError, match="builds on itself"):
        resolve([Layer({"recipe": "loop.toml"}, folder=tmp_path)])
