"""Drawing charts as SVG and PDF, in a child process.

The renderer is a JavaScript engine. Where it cannot start, as under `ulimit -v`, it aborts its whole process.
"""

import json
import logging
from contextlib import suppress
from typing import Any, Self

from tinygpt.system.calls import CallProcess, ChildLost

Chart = dict[str, Any]
"""A Vega-Lite specification, with its data."""

_log = logging.getLogger(__name__)
_CHART_SECONDS = 120


class Renderer:
    """Use it in a `with` block. After a failure it warns once, and draws nothing more."""

    def __enter__(self) -> Self:
        self._child, self._has_failed = CallProcess({}, "vl_convert", quiet=True), False
        return self

    def __exit__(self, *_: object) -> None:
        self._child.end()

    def draw(self, chart: Chart) -> str | None:
        svg: str | None = self._convert("vegalite_to_svg", json.dumps(chart), allowed_base_urls=[])
        return svg

    def as_pdf(self, svg: str) -> bytes | None:
        pdf: bytes | None = self._convert("svg_to_pdf", svg)
        return pdf

    def _convert(self, function: str, text: str, **options: Any) -> Any:
        if self._has_failed:
            return None
        with suppress(ChildLost, ValueError):
            return self._child.call(f"vl_convert:{function}", text, **options, patience=_CHART_SECONDS)
        self._has_failed = True
        _log.warning(
            "the charts could not be drawn, so the report has only text and tables. If `ulimit -v` limits this "
            "process, run `tinygpt report` without that limit"
        )
        return None
