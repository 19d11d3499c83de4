"""A captioned table of text, which a terminal, Markdown and the report each lay out in their own way."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from tinygpt.reports.terminal import WIDTH, room_for_names, table, wrapped
from tinygpt.reports.text import markdown_text


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Collection[str] = ()
    """The headings of the columns that align right."""
    brief_names: Sequence[str] = ()
    """Another first column, heading included, for a terminal that is too narrow for this one."""
    remark: str = ""
    """What to say below it."""

    def as_terminal(self) -> list[str]:
        lines = [self.header, *self.rows]
        room = room_for_names(self.header[1:], [row[1:] for row in self.rows])
        if self.brief_names and max(cell_len(row[0]) for row in self.rows) > room:
            lines = [[name, *line[1:]] for name, line in zip(self.brief_names, lines, strict=True)]
        body = table(lines[0], lines[1:], right=self.numbers, width=WIDTH)
        return [*wrapped(self.caption), *body, *(wrapped(self.remark) if self.remark else ())]

    def as_markdown(self) -> list[str]:
        header, *rows = (f"| {' | '.join(map(markdown_text, line))} |" for line in (self.header, *self.rows))
        rules = "".join("--:|" if heading in self.numbers else "---|" for heading in self.header)
        remark = ["", markdown_text(self.remark)] if self.remark else []
        return [markdown_text(self.caption), "", header, f"|{rules}", *rows, *remark]
