"""The report's charts as files for a paper.

On the page, legends and charts of rows are HTML. Here they are drawn too, so that each file stands alone. Users' text
enters a chart only as data, and a file's name only as a slug.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.reports.html.charts import INK, STYLE
from tinygpt.reports.html.page import page_contents
from tinygpt.reports.html.renderer import Chart, Renderer
from tinygpt.reports.html.row_charts import RowChart
from tinygpt.reports.text.formatting import visible
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import EarlierFiles, write_whole
from tinygpt.system.store_paths import slug

_WIDTH, _ROW, _LINE = 360, 26, 17
"""In pixels: a chart of rows, one of its rows, and a line of text."""


def write_figures(selection: Selection, comparison: Comparison, renderer: Renderer, folder: Path) -> list[Path]:
    """Write each chart as SVG and PDF, and return the paths. A file that would change is kept, as it may be edited."""
    files, uses = dict[Path, tuple[bytes, bytes]](), Counter[str]()
    for title, chart in _charts(page_contents(selection, comparison)):
        uses[name := slug(title).lower()] += 1
        if not (svg := renderer.draw(chart)) or not (pdf := renderer.as_pdf(svg)):
            raise TinyGPTError("--figures: the charts could not be drawn, so nothing was written.")
        files[folder / f"{name}-{uses[name]}.svg"] = svg.encode(), pdf
    if not files:
        raise InputError(f"--figures: {comparison.title} has no completed run to draw.")
    earlier = EarlierFiles(folder / "figures")
    try:
        for path, (drawing, document) in files.items():
            # A PDF's bytes differ each time, so the SVG says whether the chart has changed.
            if not (path.is_file() and path.read_bytes() == drawing and path.with_suffix(".pdf").is_file()):
                write_whole(path.with_suffix(".pdf"), document, earlier=earlier)
                write_whole(path, drawing, earlier=earlier)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Give --figures another folder.") from None
    return [path.with_suffix(suffix) for path in files for suffix in (".svg", ".pdf")]


def _charts(page: Mapping[str, Any]) -> Iterator[tuple[str, Chart]]:
    """Each chart, with the words that its file is named by."""
    for section, figures in page.items():
        for figure in figures if isinstance(figures, list) else ():
            if isinstance(figure, dict) and (chart := figure.get("chart")):
                title, remark = f"{section} {figure['text']}", [(figure["cut"], "transparent")] * bool(figure["cut"])
                if isinstance(chart, RowChart):
                    yield title, _with_legend(_rows(chart), remark)
                else:
                    yield from ((title, _with_legend(panel, figure["legend"] + remark)) for panel in chart)
    for name, _, panels in page["searches"]:
        yield from ((f"tuning {name}", panel) for panel in panels)
    for fit in page["scaling"]["fits"] if page["scaling"] else ():
        yield from ((f"scaling {fit['name']}", panel) for panel in fit["charts"])
    if page["ranges_chart"]:
        yield "ranges", _rows(page["ranges_chart"])


def _marks(kind: str, channels: str, rows: Sequence[Sequence[Any]], **style: Any) -> Chart:
    """A layer with a mark for each row. A row has a value for each channel, in pixels or as a colour or text."""
    names = channels.split()
    encoding: dict[str, Any] = {name: {"field": name} for name in names}
    for name in encoding.keys() & {"x", "y", "color"}:
        encoding[name] |= {"type": "nominal" if name == "color" else "quantitative", "scale": None}
    mark = {"type": kind, "color": INK, "opacity": 1, **({"fontSize": 12} if kind == "text" else {}), **style}
    return {
        "data": {"values": [dict(zip(names, row, strict=True)) for row in rows]},
        "mark": mark,
        "encoding": encoding,
    }


def _with_legend(chart: Chart, legend: Sequence[tuple[str, str]]) -> Chart:
    if not legend:
        return chart
    layers = [
        _marks("square", "x y color", [(0, _LINE * at, colour) for at, (_, colour) in enumerate(legend)], size=110),
        _marks("text", "x y text", [(12, _LINE * at, visible(it)) for at, (it, _) in enumerate(legend)], align="left"),
    ]
    outer = {key: chart[key] for key in ("config", "datasets") if key in chart}
    inner = {key: value for key, value in chart.items() if key not in (*outer, "$schema", "autosize")}
    return outer | {"vconcat": [inner, {"layer": layers, "width": 1, "height": _LINE * (len(legend) - 1) + 1}]}


def _rows(chart: RowChart) -> Chart:
    """What the macro `row_chart` draws on the page. Its positions are percentages."""
    x, height = _WIDTH / 100, _ROW * len(chart.lines)
    lines = [(_ROW * (place + 0.5), line) for place, line in enumerate(chart.lines)]
    band = [(x * chart.band[0], x * chart.band[1], 0, height)] if chart.band else []
    spans = [(x * it.span[0], x * it.span[1], y, it.colour) for y, it in lines if it.span]
    dots = [(x * at, y + _ROW * (down - 50) / 100, it.colour) for y, it in lines for at, down in it.dots]
    bars = [(x * it.bar, y - 0.35 * _ROW, y + 0.35 * _ROW) for y, it in lines if it.bar is not None]
    scales = [
        *((x * at, height + _LINE - 5, text) for text, at in chart.ticks.items()),
        *((x * at, -8, text) for text, at in chart.rules.items() if text),
        (_WIDTH / 2, height + 2 * _LINE, visible(chart.title)),
    ]
    layers = [
        _marks("rect", "x x2 y y2", band, color="#e4edf7"),
        _marks("rule", "x y y2", [(x * at, 0, height) for at in chart.ticks.values()], color="#dfe3e8"),
        _marks("rule", "x y y2", [(x * at, 0, height) for at in chart.rules.values()], strokeDash=[4, 3]),
        _marks("rule", "x x2 y color", spans, strokeWidth=2.5),
        _marks("circle", "x y color", dots, size=50, opacity=0.8),
        _marks("rule", "x y y2", bars, strokeWidth=2),
        _marks("text", "x y text", [(-8, y, visible(it.label)) for y, it in lines], align="right"),
        _marks("text", "x y text", [(_WIDTH + 8, y, it.word) for y, it in lines if it.word], align="left"),
        _marks("text", "x y text", scales),
    ]
    return {"layer": layers, "width": _WIDTH, "height": height, "config": STYLE}
