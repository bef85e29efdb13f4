"""One table of text cells, rendered as plain text, HTML, Markdown, LaTeX or CSV."""

import csv
import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import escaping

STAR_LEVELS = (0.1, 0.05, 0.01)
STAR_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."
NOTE_STYLE = r"\footnotesize\raggedright"
EMS_PER_CHARACTER = 0.43  # a little under the average in LaTeX's default font
MIN_NOTE_EMS = 13.0  # in a narrower box, a LaTeX note would wrap after every word

Row = Sequence[str | None]  # None is merged with the cell on its left


def number(value: float, digits: int = 4) -> str:
    """Fixed decimals, or scientific notation where those would hide the value."""
    if math.isnan(value):
        return "NaN"
    if value == 0 or 10.0**-digits <= abs(value) < 1e9:
        return f"{value + 0.0:.{digits}f}"  # adding zero turns -0.0 into 0.0
    return f"{value:.2e}"


def stars(pvalue: float) -> str:
    """A star for each significance level that the p-value is under."""
    return "".join("*" for level in STAR_LEVELS if pvalue < level)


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
        if not isinstance(frame, pd.DataFrame) or frame.columns.empty:
            raise DataError("Give a DataFrame with columns. For a Series, use .reset_index().")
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
        """The header, with its upper rows merged."""
        return [*map(_merged, self.header[:-1]), self.header[-1]]

    @property
    def _sections(self) -> list[list[Row]]:
        """The rows below the header, split at each horizontal rule: the panels, and the footer."""
        sections: list[list[Row]] = [[]]
        for row in self.body:
            if _is_heading(row):
                sections.append([])
            sections[-1].append(row)
        return [section for section in (*sections, list(self.footer)) if section]

    @property
    def _flat(self) -> list[list[str]]:
        """All the rows, for a format with a one-row header and no merged cells."""
        header = [", ".join(filter(None, column)) for column in zip(*self.header, strict=True)]
        return [header, *map(_unmerged, (*self.body, *self.footer))]

    @property
    def _preamble(self) -> list[str]:
        return [line for line in (self.title, *(f"{k}: {v}" for k, v in self.facts)) if line]

    def to_text(self) -> str:
        """Plain text, with the decimal points aligned."""
        sections = [[*map(_padded_cells, rows)] for rows in (self._head, *self._sections)]
        widths = _widths([cell for rows in sections for row in rows for cell in row])
        rule = "-" * (sum(widths) + len(widths) - 1)
        pad = max((len(label) for label, _ in self.facts), default=0)
        lines = [self.title] if self.title else []
        lines += [f"{label:<{pad}}  {value}" for label, value in self.facts]
        for rows in sections:
            lines.append(rule)
            lines += [_text_row(row, widths) for row in rows]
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
        header, *rows = [[*map(escaping.markdown, row)] for row in self._flat]
        for row, original in zip(rows, self.body, strict=False):
            if _is_heading(original):
                row[0] = f"**{row[0].strip()}**"
        alignment = [":--"] + ["--:"] * (len(header) - 1)
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))
        above, below = (map(escaping.markdown_paragraph, p) for p in (self._preamble, self.notes))
        return "\n\n".join([*above, table, *below])

    def to_csv(self) -> str:
        """The cells as CSV, without the notes. No cell can run as a spreadsheet's formula."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(escaping.spreadsheet, r) for r in self._flat
        )
        return text.getvalue()

    def to_latex(self) -> str:
        """A booktabs ``tabular``, to be placed inside your own ``table`` environment."""
        width = len(self.header[0])
        starred = any(text and text.endswith("*") for row in self.body for text in row[1:])
        column = r"c@{\hspace{1.5em}}" if starred else "c"  # the stars overhang into that space
        box = rf"\multicolumn{{{width}}}{{@{{}}p{{{self._latex_width(starred):.1f}em}}@{{}}}}"

        def note_rows(lines: Sequence[str]) -> list[str]:
            """Each line as a paragraph that wraps to the table's width."""
            paragraphs = (escaping.latex(line) for line in lines if line)
            return [
                rf"{box}{{\parbox[t]{{\linewidth}}{{{NOTE_STYLE} {p}\strut}}}} \\"
                for p in paragraphs
            ]

        lines = [rf"\begin{{tabular}}{{l{column * (width - 1)}}}", *note_rows(self._preamble)]
        lines.append(r"\toprule")
        *upper, lowest = self._head
        for row in upper:
            spans = [(start + 1, start + span) for text, start, span in _cells(row) if text]
            rules = " ".join(rf"\cmidrule(lr){{{first}-{last}}}" for first, last in spans)
            lines += [_latex_row(row, column), rules]
        lines.append(_latex_row(lowest, column))
        for rows in self._sections:
            lines += [r"\midrule", *(_latex_row(row, column) for row in rows)]
        remarks = " ".join(note for note in self.notes if note != STAR_NOTE)
        notes = note_rows([remarks, STAR_NOTE] if STAR_NOTE in self.notes else [remarks])
        return "\n".join([*lines, r"\bottomrule", *notes, r"\end{tabular}", ""])

    def _latex_width(self, starred: bool) -> float:
        """The table's width in ems, underestimated so that notes of this width never widen it."""
        cells = [cell for row in (*self._head, *self.body, *self.footer) for cell in _cells(row)]
        widths = _widths([cell._replace(text=cell.text.rstrip("*")) for cell in cells])
        gaps = 1.0 + (2.0 if starred else 1.0) * (len(widths) - 1)
        return max(EMS_PER_CHARACTER * sum(widths) + gaps, MIN_NOTE_EMS)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # These classes stop a notebook from reading "$" in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{self.to_html()}</div>'


# Merged cells


class Cell(NamedTuple):
    text: str
    start: int  # its first column
    span: int  # how many columns it covers


def _cells(row: Row) -> list[Cell]:
    cells: list[Cell] = []
    for k, text in enumerate(row):
        if text is None:
            cells[-1] = cells[-1]._replace(span=cells[-1].span + 1)
        else:
            cells.append(Cell(text, k, 1))
    return cells


def _merged(row: Row) -> Row:
    """The row with each run of equal cells as one."""
    return [None if k and text == row[k - 1] else text for k, text in enumerate(row)]


def _unmerged(row: Row) -> list[str]:
    """The row for a format without merged cells: a value is repeated in each of its columns."""
    if _is_heading(row):
        return [text or "" for text in row]
    return [text for text, _, span in _cells(row) for _ in range(span)]


def _is_heading(row: Row) -> bool:
    """Whether the row is a panel's title, whose first cell spans several columns."""
    return len(row) > 1 and row[1] is None


# Rows in each format


def _padded_cells(row: Row) -> list[Cell]:
    """Each value with room for three stars after it, which aligns the decimal points."""
    cells = []
    for text, start, span in _cells(row):
        suffix = len(text) - len(text.rstrip("*)"))
        padding = " " * (len(STAR_LEVELS) - suffix) if start else ""
        cells.append(Cell(escaping.one_line(text) + padding, start, span))
    return cells


def _widths(cells: list[Cell]) -> list[int]:
    """The smallest column widths that fit the cells. A merged cell widens its columns equally."""
    widths = [0] * max(cell.start + cell.span for cell in cells)
    for cell in sorted(cells, key=lambda cell: cell.span):
        if (shortfall := len(cell.text) - _width(cell, widths)) > 0:
            for k in range(cell.start, cell.start + cell.span):
                widths[k] += math.ceil(shortfall / cell.span)
    return widths


def _width(cell: Cell, widths: list[int]) -> int:
    """The characters in a cell's columns, with the spaces between them."""
    return sum(widths[cell.start : cell.start + cell.span]) + cell.span - 1


def _text_row(row: list[Cell], widths: list[int]) -> str:
    label, *values = row
    parts = [label.text.ljust(_width(label, widths))]
    for cell in values:
        align = cell.text.rjust if cell.span == 1 else cell.text.center
        parts.append(align(_width(cell, widths)))
    return " ".join(parts).rstrip()


def _html_row(row: Row, tag: str) -> str:
    tag, cells = "th" if _is_heading(row) else tag, []
    for text, start, span in _cells(row):
        style = "text-align:center" if start else "text-align:left"
        cells.append(f'<{tag} colspan="{span}" style="{style}">{html.escape(text)}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>\n"


def _latex_row(row: Row, column: str) -> str:
    cells = []
    for text, start, span in _cells(row):
        escaped = escaping.latex(text)
        if span == 1:
            cells.append(escaped)
        elif start == 0:
            cells.append(rf"\multicolumn{{{span}}}{{l}}{{\textit{{{escaped}}}}}")
        else:
            cells.append(rf"\multicolumn{{{span}}}{{{column}}}{{{escaped}}}")
    return " & ".join(cells) + r" \\"
