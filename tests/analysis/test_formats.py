import csv
import html
import io
import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from tinygpt.analysis.verdicts.comparison import COLUMNS, compare
from tinygpt.reports.recipe_files import write_recipes
from tinygpt.reports.text.comparison import as_csv, as_json, as_latex, as_markdown, as_terminal
from tinygpt.reports.text.formatting import markdown_text, number_text, visible
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import recipe_names, resolve
from tinygpt.store.store import Store

NAMES = ['=1+1 "a|b", é', "<b>*x*</b> [y](z) `c` _d_", "三國演義" * 30, "two\nlines\x1b[31m", "@x\\"]


def comparison_of(sweeps, name):
    for place, value in enumerate([name, "plain"]):
        sweeps.add([2 + place, 2.1 + place, 2.3 + place, 2.2], {"recipe": value, "model.width": 4 + place}, corpus=name)
    return compare(sweeps.selection())


@pytest.mark.parametrize("name", NAMES)
def test_the_terminal_table_fits_80_columns(sweeps, name):
    text = as_terminal(comparison_of(sweeps, name))
    assert max(map(cell_len, text.split("\n"))) <= 80
    assert "\x1b" not in text
    assert all(word in text for word in ("2.1500", "2.9000", "4/4", "undecided"))


def test_tables_have_a_column_for_each_axis_and_the_best_first(sweeps):
    keys = ("optimizer.kind", "optimizer.muon_learning_rate", "training.batch_size", "training.tokens")
    for place, values in enumerate(product(["adamw", "muon"], [0.001, 0.01], [16], [1000, 2000])):
        sweeps.add(
            [3 - place / 10 + seed / 1000 for seed in range(4)],
            dict(zip(keys, values, strict=True)),
            tokens_seen=values[-1],
        )
    found = compare(sweeps.selection())
    text = as_terminal(found)
    assert text.startswith("kind=muon, muon_learning_rate=0.01, batch_size=16, tokens=2000 is the best")
    rows = [line.split() for line in text.split("\n\n")[1].split("\n")[-8:]]
    assert rows[0][:6] == ["muon", "0.01", "16", "2000", "leader", "2.3015"]
    assert [row[5] for row in rows] == sorted(row[5] for row in rows)
    assert max(map(len, text.split("\n"))) <= 80 and "Set training.tokens" not in " ".join(text.split())
    assert [row["rank"] for row in json.loads(as_json(found))] == list(range(8, 0, -1))


def test_huge_figures_fit_too(sweeps):
    sweeps.add([1e9, -3e12, 5e3], {"context": 4}).add([99999.96, 1e30, 2.0], {"context": 8})
    assert max(map(len, as_terminal(compare(sweeps.selection())).split("\n"))) <= 80
    assert [number_text(value) for value in (2.70684, 123456.7, 1e30, None)] == ["2.7068", "123457", "1.0e+30", "-"]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_markdown(sweeps, name):
    page = MarkdownIt().enable("table").render(as_markdown(comparison_of(sweeps, name)))
    assert f"<td>{html.escape(visible(name))}</td>\n<td>4</td>" in page
    assert f"<strong>recipe={html.escape(visible(name))}, width=4 leads on" in page
    assert page.count("<tr>") == 3 + 2  # The groups, then the verdict.


def test_names_stay_text_in_latex(sweeps):
    text = as_latex(comparison_of(sweeps, r"[a]_b & 5% \input{x} ^5c ~#$ --<|> λΔ"))
    name = (
        r"{[}a{]}\_b \& 5\% \textbackslash{}input\{x\} \textasciicircum{}5c \textasciitilde{}\#\$ "
        r"-{}-\textless{}\textbar{}\textgreater{} $\lambda$$\Delta$"
    )
    assert rf"    {name} & 4 & leader & 2.1500 & " in text
    assert rf"\caption{{validation\_loss on {name} (lower is better)}}" in text
    assert text.isascii() and r"\input" not in text and " & $-$" in text
    tables = re.findall(r"\\begin{tabular}{(\w+)}(.*?)\\end{tabular}", text, re.DOTALL)
    assert [body.count(r"\\") for _, body in tables] == [3, 2]
    for columns, body in tables:
        assert {row.count(" & ") + 1 for row in body.split(r"\\")[:-1]} == {len(columns)}


@given(st.text("\\`*_[]()<>|&~!#$:/;amp w.\n"))
def test_any_text_survives_markdown(text):
    page = MarkdownIt().enable("strikethrough").renderInline(markdown_text(text))
    assert page == html.escape(visible(text))


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1"])
def test_no_name_is_a_formula_in_csv(sweeps, name):
    rows = list(csv.DictReader(io.StringIO(as_csv(comparison_of(sweeps, name)))))
    assert [row["corpus"] for row in rows] == [f"'{visible(name)}"] * 2
    assert float(rows[1]["difference_low"]) < 0


def test_json_has_the_names_exactly_and_null_for_what_is_missing(sweeps):
    first, second = json.loads(as_json(comparison_of(sweeps, NAMES[3])))
    assert list(first) == list(COLUMNS)
    assert (first["corpus"], first["verdict"], first["mean"]) == (NAMES[3], None, pytest.approx(2.15))
    assert second["varied"] == {"recipe": "plain", "model.width": 5}


def test_nothing_to_show(sweeps):
    found = compare(sweeps.selection())
    assert (as_json(found), as_csv(found)) == ("[]", ",".join(COLUMNS))
    assert "no runs" in as_terminal(found)
    assert "no runs" in as_markdown(found)


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_saved_recipe_has_every_setting_of_its_group(sweeps, tmp_path, recipe):
    settings = resolve([Layer({"recipe": recipe, "generation.prompt": 'a "b"\\\n三\x7f'})])
    sweeps.add([2.0])
    [planned] = sweeps.planned["s", None].values()
    planned.settings.update(settings.model_dump(mode="json"))
    [path] = write_recipes(Store(tmp_path), compare(sweeps.selection()), tmp_path)
    again = resolve([Layer({"recipe": str(path)})])
    assert again.model_copy(update={"recipe": recipe, "seed": settings.seed}) == settings
