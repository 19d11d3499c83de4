from pathlib import Path

from tinygpt.settings.reference import page
from tinygpt.settings.resolve import fields, recipe_names

DOCS = Path(__file__).parents[2] / "docs"


def test_the_settings_page_is_current():
    fix = "run: python -m tinygpt.settings.reference > docs/settings.md"
    assert (DOCS / "settings.md").read_text("utf-8") == page(), fix


def test_every_setting_is_explained():
    assert all(info.description and f"| `{key}` |" in page() for key, info in fields().items())


def test_every_recipe_is_on_the_recipes_page():
    text = (DOCS / "recipes.md").read_text("utf-8")
    assert [name for name in recipe_names() if f"`{name}`" not in text] == []
