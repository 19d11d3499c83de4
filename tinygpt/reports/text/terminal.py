"""The layout of results. They are a list of passages and tables, which a terminal, Markdown and LaTeX each show.

The report draws the same tables (`html/report_parts.html`). Users' text is escaped here, so callers pass it as it is.
"""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from tinygpt.reports.text.formatting import latex_text, markdown_text, visible

WIDTH = 80
_NARROWEST = 4
_PIECES = re.compile(r"(?<=[_. ])")
"""Where a cell may break."""


class Passage(NamedTuple):
    sentences: Sequence[str] = ()
    """Each starts a line. Markdown sets them in bold."""
    bullets: Sequence[str] = ()

    def as_terminal(self) -> list[str]:
        lines = [line for sentence in self.sentences for line in _wrapped(sentence)]
        for bullet in self.bullets:
            lines += [f"{'  ' if place else '* '}{line}" for place, line in enumerate(_wrapped(bullet, WIDTH - 2))]
        return lines

    def as_markdown(self) -> list[str]:
        lines = [line for sentence in self.sentences for line in (f"**{markdown_text(sentence)}**", "")]
        return lines + [f"- {markdown_text(bullet)}" for bullet in self.bullets]

    def as_latex(self) -> list[str]:
        lines = [line for sentence in self.sentences for line in (latex_text(sentence), "")]
        items = [rf"  \item {latex_text(bullet)}" for bullet in self.bullets]
        return lines + [r"\begin{itemize}", *items, r"\end{itemize}"] * bool(items)


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    """How many of the first columns say what a row is about."""
    words: Collection[str] = ()
    """The headings of the other columns that hold no numbers, and so align left."""
    optional: Sequence[str] = ()
    """The headings of the columns that a terminal drops, in this order, rather than break a name."""
    remark: str = ""
    """What to say below it."""
    colours: Sequence[str] = ()
    """For the report: each row's colour in the charts, if it has one."""
    kept: Collection[str] = ()
    """If one of these optional columns does not fit, all that were dropped follow in a second table."""

    def is_number(self, column: int) -> bool:
        return column >= self.names and self.header[column] not in self.words

    def as_terminal(self, width: int = WIDTH) -> list[str]:
        """To fit the width, optional columns are dropped first, then long headings break, and only then do names."""
        header, *rows = ([visible(cell) for cell in line] for line in (self.header, *self.rows))
        widths = {place: max(map(cell_len, column)) for place, column in enumerate(zip(header, *rows, strict=True))}

        def excess() -> int:
            return sum(widths.values()) + 2 * (len(widths) - 1) - width

        for heading in self.optional:
            if excess() > 0:
                del widths[header.index(heading, self.names)]
        for place in range(self.names):
            least = max(map(cell_len, [*_PIECES.split(header[place]), *(row[place] for row in rows)]))
            widths[place] = max(least, widths[place] - max(0, excess()))
        while excess() > 0 and widths[widest := max(range(self.names), key=widths.__getitem__)] > _NARROWEST:
            widths[widest] -= 1
        lines = _wrapped(self.caption) if self.caption else []
        for row in (header, *rows):
            broken = [_broken(row[place], room) for place, room in widths.items()]
            if row is header:  # A heading stands at the foot of its cell.
                broken = [[""] * (max(map(len, broken)) - len(cell)) + cell for cell in broken]
            for cells in zip_longest(*broken, fillvalue=""):
                gaps = ((at, cell, " " * (widths[at] - cell_len(cell))) for at, cell in zip(widths, cells, strict=True))
                padded = (gap + cell if self.is_number(at) else cell + gap for at, cell, gap in gaps)
                lines.append("  ".join(padded).rstrip())
        rest = [place for place in range(len(header)) if place < self.names or place not in widths]
        if any(self.header[place] in self.kept for place in rest[self.names :]):
            its_header, *its_rows = ([line[place] for place in rest] for line in (self.header, *self.rows))
            lines += ["", *Table("", its_header, its_rows, self.names, self.words).as_terminal(width)]
        return lines + (_wrapped(self.remark) if self.remark else [])

    def as_markdown(self) -> list[str]:
        header, *rows = (f"| {' | '.join(map(markdown_text, line))} |" for line in (self.header, *self.rows))
        rules = "".join("--:|" if self.is_number(place) else "---|" for place in range(len(self.header)))
        remark = ["", markdown_text(self.remark)] if self.remark else []
        return [markdown_text(self.caption), "", header, f"|{rules}", *rows, *remark]

    def as_latex(self) -> list[str]:
        """A floating table, without the ids of runs, which would not fit on a page."""
        places = [place for place, heading in enumerate(self.header) if place < self.names or heading != "best run"]

        def cell(row: Sequence[str], place: int) -> str:
            text = latex_text(row[place])
            return re.sub(r"(?<!\S)-", "$-$", text) if self.is_number(place) else text

        header, *rows = (rf"    {' & '.join(cell(row, at) for at in places)} \\" for row in (self.header, *self.rows))
        return [
            r"\begin{table}[htbp]",
            r"  \centering\small",
            rf"  \caption{{{latex_text('. '.join(filter(None, [self.caption, self.remark])))}}}",
            rf"  \begin{{tabular}}{{{''.join('r' if self.is_number(place) else 'l' for place in places)}}}",
            *(r"    \toprule", header, r"    \midrule", *rows, r"    \bottomrule"),
            r"  \end{tabular}",
            r"\end{table}",
        ]


def terminal_page(blocks: Iterable[Passage | Table]) -> str:
    return "\n\n".join(filter(None, ("\n".join(block.as_terminal()) for block in blocks)))


def markdown_page(blocks: Iterable[Passage | Table]) -> str:
    return "\n\n".join(filter(None, ("\n".join(block.as_markdown()).rstrip() for block in blocks)))


def latex_page(blocks: Iterable[Passage | Table]) -> str:
    parts = ("\n".join(block.as_latex()).rstrip() for block in blocks)
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *filter(None, parts)])


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Collection[str] = ()) -> None:
    """Print a listing with each row on one line, however long. The columns headed by `right` align right."""
    print(*Table("", header, rows, words=set(header) - set(right)).as_terminal(sys.maxsize), sep="\n")


def _wrapped(text: str, width: int = WIDTH) -> list[str]:
    """Lines of at most `width` terminal cells, broken at spaces where possible."""
    lines: list[str] = []
    for word in visible(text).split(" "):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines


def _broken(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for piece in (part for whole in _PIECES.split(text) for part in chop_cells(whole, width)):
        if cell_len(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return lines
