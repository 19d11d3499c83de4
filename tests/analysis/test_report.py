import os
import shutil
from dataclasses import replace
from datetime import date, timedelta
from types import SimpleNamespace
from xml.etree import ElementTree

import altair as alt
import pytest
from playwright.sync_api import sync_playwright

from tinygpt.analysis.verdicts.comparison import compare
from tinygpt.reports.html import charts
from tinygpt.reports.html.figures import write_figures
from tinygpt.reports.html.page import render_report
from tinygpt.reports.html.renderer import Renderer
from tinygpt.reports.text.parts import parts_of
from tinygpt.store.tables.schemas import run_size

NAME = '<script>alert(1)</script> "é" & \\ \x07'
OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def renderer():
    with Renderer() as started:
        yield started


@pytest.fixture
def nightly(sweeps):
    for day in (1, 2, 3):
        common = {"sweep": NAME, "night": date(2026, 1, day), "first": 100 * day, "corpus": NAME}
        common["extra"] = {"sample": f"{NAME}\nend"}
        sweeps.add([3.0, 3.01, 3.02 + day / 100, "diverged"], {"recipe": "plain"}, **common)
        sweeps.add([2.0, 2.02, 2.01, "failed"], {"recipe": NAME}, **common)
    return sweeps.selection()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH; install Debian's package")
    with sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=chromium, args=OFFLINE.split())
        yield started.new_context(offline=True)
        started.close()


def test_in_a_browser_it_is_whole_and_fetches_nothing(browser, renderer, nightly, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render_report(nightly, renderer), encoding="utf-8")
    shown = NAME.replace("\x07", "\\x07")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())

    assert requests == [path.as_uri()]
    assert page.locator("script").count() == 0
    assert page.locator("h1").inner_text() == shown
    assert page.locator("h2").all_inner_texts() == [
        *("Verdicts", "Loss curves", "Every seed", "Night by night", "Activation ranges", "Sample text"),
        *("Failures", "Reproduce it"),
    ]
    assert page.locator(".finding strong").all_inner_texts() == [
        f"recipe={shown} is the best on {shown}, with a mean validation_loss of 2.0100.",
        f"recipe={shown} is better than recipe=plain.",
    ]
    dots = {"verdicts": 1, "curves": 12 + 6 + 12, "seeds": 18, "nights": 6, "ranges": 2}
    assert {name: page.locator(f"#{name} :is(circle, .mark-symbol.role-mark path)").count() for name in dots} == dots
    assert page.locator("#samples pre").first.inner_text() == f"{shown}\nend"
    assert "failed: out of <memory>" in page.locator("#failures").inner_text()
    assert "diverged at step 7" in page.locator("#failures").inner_text()


def grid(sweeps, groups):
    """Long labels that differ only at their ends. The last group is the best, and among many the first blew up."""
    for place in range(groups):
        varied = {"arm": "an idea with a rather long name", "optimizer.muon_learning_rate": 2 ** (place // 4) / 10**6}
        losses = [3 - place / 200 + seed * place % 5 / 1000 for seed in range(5)]
        losses[0] = 4e9 if place == 1 < groups - 1 else losses[0]
        sizes = {"validation_loss_before": 5.5, "parameters": 9000 << place % 4}
        sweeps.add(losses, varied | {"model.width": 16 << place % 4}, **sizes)
    return sweeps.selection()


LAYOUT = """() => {
    document.querySelectorAll("details").forEach(it => it.open = true);
    const box = it => it.getBoundingClientRect(), all = css => [...document.querySelectorAll(css)];
    const texts = all("svg text").filter(it => it.textContent && it.getAttribute("opacity") != "0");
    const outside = (it, frame) => box(it).left < box(frame).left - 1 || box(it).right > box(frame).right + 1;
    const size = it => parseFloat(it.getAttribute("font-size")) * it.ownerSVGElement.getScreenCTM().a;
    return {
        width: document.documentElement.scrollWidth,
        smallest: Math.min(...texts.map(size)),
        cut: [
            ...texts.filter(it => outside(it, it.ownerSVGElement) || it.textContent.includes("…")),
            ...all("td, .label, .word, .scale span, .legend li").filter(it => outside(it, document.body)),
        ].map(it => it.textContent),
        ticks: all(".role-axis-label text, .scale span").map(it => it.textContent),
    };
}"""


@pytest.mark.parametrize(
    "groups", [pytest.param(2, marks=pytest.mark.slow), 12, pytest.param(100, marks=pytest.mark.slow)]
)
def test_it_is_readable_on_a_desk_and_on_a_phone(browser, renderer, sweeps, groups):
    page = browser.new_page()
    page.set_content(render_report(grid(sweeps, groups), renderer))
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        found = page.evaluate(LAYOUT)
        assert (found["width"], found["cut"]) == (width, [])
        assert found["smallest"] >= 11
    assert not [tick for tick in found["ticks"] if "e+" in tick or "0,000,0" in tick]
    assert page.locator("#axes svg").count() == (1 if groups == 2 else 2)
    assert "Against FLOPs" in page.locator("#curves").text_content()

    best = page.locator("#seeds .label").first.inner_text()
    assert page.locator(".finding strong").first.inner_text().startswith(best)
    assert page.locator(".legend li:first-child").all_inner_texts() == [best, best]
    colour = page.locator("#seeds .plot svg").first.get_attribute("fill")
    assert all(colour in it.get_attribute("style") for it in page.locator(".legend li:first-child .swatch").all())
    assert colour in page.locator("td .swatch").first.get_attribute("style")


def test_every_chart_is_valid_vega_lite(nightly):
    specs = []
    render_report(nightly, SimpleNamespace(draw=specs.append))
    assert len(specs) == 4
    for spec in specs:
        alt.LayerChart.validate(spec)


def test_curves_are_drawn_against_tokens_and_flops_and_a_spike_is_cut_off(sweeps):
    selection = sweeps.add([2.0, 2.1], parameters=2488).selection()
    sweeps.rows["losses"][2]["loss"] = 1e7
    [part] = parts_of(compare(selection))
    by_step, _, by_tokens, by_flops = (it["datasets"]["rows"] for it in charts.curve_charts(sweeps.selection(), part))
    assert (by_step[-1]["step"], by_tokens[-1]["tokens"]) == (100, 1000)
    assert by_flops[-1]["FLOPs"] == pytest.approx(run_size(selection.runs.row(0, named=True)).flops)
    assert max(row["high"] for row in by_step) < 10


@pytest.mark.parametrize(
    ("losses", "words"),
    [([], "no runs"), ([2.0], "nothing to compare"), (["diverged"] * 2, "2 diverged"), (["pending"], "0 of 1 run")],
)
def test_sweeps_with_little_to_show(renderer, sweeps, losses, words):
    selection = sweeps.add(losses).selection()
    assert words in render_report(selection, renderer)
    assert ElementTree.fromstring(renderer.draw(charts.loss_curves_chart(selection))).tag.endswith("svg")


def test_every_chart_becomes_a_figure_with_its_names_as_text(renderer, nightly, tmp_path):
    folder = tmp_path / "figures"
    folder.mkdir()
    (edited := folder / "seeds-script-alert-1-script-e-1.svg").write_text("edited")
    paths = write_figures(nightly, compare(nightly), renderer, folder)
    page = render_report(nightly, SimpleNamespace(draw=lambda chart: "<svg></svg>"))
    assert len(paths) == 2 * (page.count('class="chart"') + page.count('class="rows"'))
    assert edited in paths and (folder / "figures.earlier-1" / edited.name).read_text() == "edited"
    assert write_figures(nightly, compare(nightly), renderer, folder) == paths
    assert len(list(folder.glob("*/*"))) == 1
    for svg, pdf in zip(paths[::2], paths[1::2], strict=True):
        assert svg.parent == folder and pdf.read_bytes().startswith(b"%PDF")
        if not svg.name.startswith("ranges"):
            assert NAME.replace("\x07", "\\x07") in "".join(ElementTree.parse(svg).getroot().itertext())


def test_a_group_that_blew_up_is_named_and_flattens_no_chart(renderer, sweeps):
    for width, loss in [(4, 3.0), (8, 7e37)]:
        sweeps.add([loss, 1.01 * loss, 1.02 * loss], {"model.width": width}, validation_loss_before=5.5)
    page, picture = (
        render_report(sweeps.selection(), renderer),
        renderer.draw(charts.loss_curves_chart(sweeps.selection())),
    )
    assert "<strong>width=8 blew up.</strong>" in page and "told apart" not in page
    assert "over 10 times their first loss: width=8 (3 of 3)" in page
    assert "width=4" in picture and "width=8" not in picture
    assert "model.width = 4 | 8" in page and f"SHA-256 of prose = {sweeps.rows['runs'][0]['corpus_sha256']}" in page


def test_many_groups_are_cut_in_charts_but_all_in_the_table(renderer, sweeps):
    for width in range(1, 61):
        sweeps.add([3 - width / 100 + seed / 1000 for seed in range(4)], {"model.width": width})
    page, picture = (
        render_report(sweeps.selection(), renderer),
        renderer.draw(charts.loss_curves_chart(sweeps.selection())),
    )
    assert all(f'data-heading="width">{width}</td>' in page for width in range(1, 61))
    assert "Showing 40 of 60 groups" in page
    assert "<strong>width=60 leads on prose" in page
    assert "8 of 60 groups" in picture
    assert len(picture) < 50_000


def test_a_nights_report_does_not_grow_with_the_nights(renderer, sweeps):
    def size_after(nights):
        for night in nights:
            for steps in (100, 200):
                losses = [3 - steps / 1000 + (night * 7 + seed * 3) % 11 / 100 for seed in range(4)]
                sweeps.add(
                    losses, {"training.steps": steps}, night=date(2026, 1, 1) + timedelta(night), first=4 * night
                )
        selection = replace(sweeps.selection(), detailed_sweeps=7, commands=[f"sweep {n}" for n in range(nights.stop)])
        assert selection.losses.collect()["run_id"].n_unique() == 7 * 8
        page = render_report(selection, renderer)
        assert "Of the latest 7 nights" in page
        return len(page)

    assert size_after(range(100)) == pytest.approx(size_after(range(100, 365)), rel=0.02)


def test_curves_across_tokenizers_end_at_the_bits_per_byte_that_rank_them(sweeps):
    sweeps.add([2.0], {"data.tokenizer": "bytes"}, bits_per_byte=2.9)
    sweeps.add([4.0], {"data.tokenizer": "characters"}, bits_per_byte=1.9)
    selection = sweeps.selection()
    whole, *_ = charts.curve_charts(selection, *parts_of(compare(selection)))
    ends = [row["mean"] for row in whole["datasets"]["rows"] if row["step"] == 100]
    assert ends == pytest.approx([2.9, 1.9], abs=1e-3) and "bits per byte" in str(whole["layer"])


def test_commands_in_notes_are_set_as_code_and_names_stay_text(sweeps):
    sweeps.add([2.0], corpus="`<b>`").add([3.0], corpus="other")
    page = render_report(sweeps.selection(), SimpleNamespace(draw=lambda chart: None))
    assert "<code>tinygpt evaluate</code>" in page and "&lt;code" not in page and "<b>" not in page
    assert "context=4 on `&lt;b&gt;`" in page


def test_metrics_are_plotted_as_far_as_there_is_room(sweeps, renderer):
    sweeps.add([2.0, 2.1], extra={"final_metrics": {NAME: {"batch": 1.0}}})
    names = [*(f"0{number}" for number in range(19)), NAME]
    sweeps.rows["metrics"] += [
        {"run_id": run["run_id"], "step": step, "split": "batch", "name": name, "value": 10.0**-step}
        for run in sweeps.rows["runs"]
        for name in names
        for step in range(1, 5)
    ]
    found = compare(selection := sweeps.selection(), metric=NAME, maximize=True)
    panels, count = charts.metric_charts(selection, parts_of(found)[0], 2)
    assert count == 20 and [it["title"] for it in panels] == [[NAME.replace("\x07", "\\x07")], ["00"]]
    assert [row["mean"] for row in panels[0]["datasets"]["rows"]] == pytest.approx([0.1, 0.01, 1e-3, 1e-4])
    page = render_report(selection, renderer, found)
    assert "Showing 16 of 20 metrics" in page and "higher is better" in page and "could not be drawn" not in page
    assert "<script" not in page and "\x07" not in page
