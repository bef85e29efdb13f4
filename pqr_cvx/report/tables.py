"""One table of text cells, rendered as plain text, HTML, Markdown, LaTeX or CSV."""

import csv
import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.report import markup
from pqr_cvx.report.numbers import STAR_NOTE, number

SMALL_PRINT = r"\footnotesize\raggedright"
LEAST_NOTE_EMS = 13.0  # a LaTeX note in a narrower box would be a column of single words

Row = Sequence[str | None]  # None extends the cell to its left
Cell = tuple[str, int, int]  # its text, its first column, and how many it spans


def _cells(row: Row) -> list[Cell]:
    cells: list[Cell] = []
    for k, text in enumerate(row):
        if text is None:
            left, start, width = cells[-1]
            cells[-1] = left, start, width + 1
        else:
            cells.append((text, k, 1))
    return cells


def _merged(row: Row) -> Row:
    """With each run of equal cells as one."""
    return [None if k and text == row[k - 1] else text for k, text in enumerate(row)]


def _is_heading(row: Row) -> bool:
    """Whether the first cell is extended, as a panel's title is."""
    return len(row) > 1 and row[1] is None


def _unmerged(row: Row) -> list[str]:
    """For formats without merged cells. A value is repeated under each column that it covers."""
    if _is_heading(row):
        return [text or "" for text in row]
    return [text for text, _, width in _cells(row) for _ in range(width)]


@dataclass(frozen=True, repr=False)
class Table:
    """A finished table. It prints as text, shows as HTML in a notebook, and converts.

    Names are escaped for each format. The LaTeX needs ``\\usepackage{booktabs}``.

    >>> fit = pq.QuantReg("foodexp ~ income", engel).fit()
    >>> pq.table([fit]).to_latex().splitlines()[1]
    '\\\\toprule'
    """

    header: Sequence[Sequence[str]]  # equal neighbours in all but the last row are merged
    body: Sequence[Row]
    footer: Sequence[Row] = ()
    notes: Sequence[str] = ()
    title: str = ""
    facts: Sequence[tuple[str, str]] = ()  # label and value, shown above the table

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, digits: int | None = 4, notes: Sequence[str] = ()
    ) -> "Table":
        """A frame's columns, without its index, as a table. Missing values are blank.

        ``digits=None`` keeps every digit.
        """
        if digits is not None:
            validation.count("digits", digits, 0)

        def cell(value: Any) -> str:
            if pd.isna(value) is True:
                return ""
            if isinstance(value, float | np.floating) and digits is not None:
                return number(float(value), digits)
            return str(value)

        levels = (frame.columns.get_level_values(k) for k in range(frame.columns.nlevels))
        header = [[str(name) for name in level] for level in levels]
        body = [[cell(value) for value in row] for row in frame.itertuples(index=False, name=None)]
        return cls(header, body, notes=[notes] if isinstance(notes, str) else notes)

    @property
    def _head(self) -> list[Row]:
        return [*map(_merged, self.header[:-1]), self.header[-1]]

    @property
    def _sections(self) -> list[list[Row]]:
        """The rows below the header, as rules part them: each panel, and then the footer."""
        sections: list[list[Row]] = [[]]
        for row in self.body:
            if _is_heading(row):
                sections.append([])
            sections[-1].append(row)
        return [section for section in (*sections, list(self.footer)) if section]

    @property
    def _flat(self) -> list[list[str]]:
        """One row of header, and then the others, with nothing merged."""
        header = [", ".join(filter(None, column)) for column in zip(*self.header, strict=True)]
        return [header, *map(_unmerged, (*self.body, *self.footer))]

    @property
    def _preamble(self) -> list[str]:
        return [line for line in (self.title, *(f"{k}: {v}" for k, v in self.facts)) if line]

    def to_text(self) -> str:
        """Plain text, with the decimals in line."""
        sections = [[*map(_text_cells, rows)] for rows in (self._head, *self._sections)]
        widths = _widths([cell for rows in sections for row in rows for cell in row])
        rule = "-" * (sum(widths) + len(widths) - 1)
        pad = max((len(label) for label, _ in self.facts), default=0)
        lines = [self.title] if self.title else []
        lines += [f"{label:<{pad}}  {value}" for label, value in self.facts]
        for rows in sections:
            lines.append(rule)
            lines += [_aligned(row, widths) for row in rows]
        return "\n".join([*lines, rule, *self.notes])

    def to_html(self) -> str:
        """An HTML ``table``, between its title and its notes."""

        def part(name: str, rows: Sequence[Row], tag: str, style: str = "") -> str:
            return f"<{name}{style}>\n{''.join(_html_row(row, tag) for row in rows)}</{name}>\n"

        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>\n" if lines else ""

        table = part("thead", self._head, "th") + part("tbody", self.body, "td")
        table += part("tfoot", self.footer, "td", ' style="border-top:1px solid"')
        return f"{paragraph(self._preamble)}<table>\n{table}</table>\n{paragraph(self.notes)}"

    def to_markdown(self) -> str:
        """A pipe table, between its title and its notes."""
        header, *rows = [[*map(markup.markdown, row)] for row in self._flat]
        for row, stated in zip(rows, self.body, strict=False):
            if _is_heading(stated):
                row[0] = f"**{row[0].strip()}**"
        alignment = [":--"] + ["--:"] * (len(header) - 1)
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))
        above, below = (map(markup.markdown_paragraph, p) for p in (self._preamble, self.notes))
        return "\n\n".join([*above, table, *below])

    def to_csv(self) -> str:
        """The cells as CSV, without the notes. No cell can run as a spreadsheet's formula."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(markup.spreadsheet, r) for r in self._flat
        )
        return text.getvalue()

    def to_latex(self) -> str:
        """A booktabs ``tabular``, to be placed inside your own ``table`` environment."""
        width = len(self.header[0])
        starred = any(text and text.endswith("*") for row in self.body for text in row[1:])
        column = r"c@{\hspace{1.5em}}" if starred else "c"

        box = rf"\multicolumn{{{width}}}{{@{{}}p{{{self._ems(starred):.1f}em}}@{{}}}}"

        def small_print(lines: Sequence[str]) -> list[str]:
            paragraphs = (markup.latex(line) for line in lines if line)
            return [
                rf"{box}{{\parbox[t]{{\linewidth}}{{{SMALL_PRINT} {p}\strut}}}} \\"
                for p in paragraphs
            ]

        lines = [rf"\begin{{tabular}}{{l{column * (width - 1)}}}", *small_print(self._preamble)]
        lines.append(r"\toprule")
        *upper, lowest = self._head
        for row in upper:
            spans = [(start + 1, start + size) for text, start, size in _cells(row) if text]
            rules = " ".join(rf"\cmidrule(lr){{{first}-{last}}}" for first, last in spans)
            lines += [_latex_row(row, column), rules]
        lines.append(_latex_row(lowest, column))
        for rows in self._sections:
            lines += [r"\midrule", *(_latex_row(row, column) for row in rows)]
        remarks = " ".join(note for note in self.notes if note != STAR_NOTE)
        notes = small_print([remarks, STAR_NOTE] if STAR_NOTE in self.notes else [remarks])
        return "\n".join([*lines, r"\bottomrule", *notes, r"\end{tabular}", ""])

    def _ems(self, starred: bool) -> float:
        """A little under the LaTeX table's width, so that notes as wide cannot stretch it."""
        rows = [*self._head, *self.body, *self.footer]
        cells = [
            (text.rstrip("*"), start, size) for row in rows for text, start, size in _cells(row)
        ]
        labels, *values = _widths(cells)
        gaps = 1.0 + (2.0 if starred else 1.0) * len(values)
        return max(0.43 * (labels + sum(values)) + gaps, LEAST_NOTE_EMS)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # These classes stop a notebook from reading "$" in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{self.to_html()}</div>'


def _text_cells(row: Row) -> list[Cell]:
    """Each value has room for three stars after it, which keeps the decimals in line."""
    cells = []
    for text, start, width in _cells(row):
        room = 3 - (len(text) - len(text.rstrip("*)"))) if start else 0
        cells.append((markup.line(text) + " " * room, start, width))
    return cells


def _widths(cells: list[Cell]) -> list[int]:
    """The least widths of columns that hold these cells. Merged ones widen theirs evenly."""
    widths = [0] * max(start + width for _, start, width in cells)
    for text, start, width in cells:
        if width == 1 and len(text) > widths[start]:
            widths[start] = len(text)
    for text, start, width in sorted((c for c in cells if c[2] > 1), key=lambda cell: cell[2]):
        lacking = len(text) - _room(widths, start, width)
        for k in range(start, start + width):
            widths[k] += max(math.ceil(lacking / width), 0)
    return widths


def _room(widths: list[int], start: int, width: int) -> int:
    """The characters that some columns take, with the spaces between them."""
    return sum(widths[start : start + width]) + width - 1


def _aligned(row: list[Cell], widths: list[int]) -> str:
    (label, _, width), *values = row
    parts = [label.ljust(_room(widths, 0, width))]
    for text, start, width in values:
        parts.append(
            text.rjust(widths[start]) if width == 1 else text.center(_room(widths, start, width))
        )
    return " ".join(parts).rstrip()


def _html_row(row: Row, tag: str) -> str:
    tag, cells = "th" if _is_heading(row) else tag, []
    for text, start, width in _cells(row):
        style = "text-align:center" if start else "text-align:left"
        cells.append(f'<{tag} colspan="{width}" style="{style}">{html.escape(text)}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>\n"


def _latex_row(row: Row, column: str) -> str:
    cells = []
    for text, start, width in _cells(row):
        escaped = markup.latex(text)
        if width == 1:
            cells.append(escaped)
        elif start == 0:
            cells.append(rf"\multicolumn{{{width}}}{{l}}{{\textit{{{escaped}}}}}")
        else:
            cells.append(rf"\multicolumn{{{width}}}{{{column}}}{{{escaped}}}")
    return " & ".join(cells) + r" \\"
