"""One table of text cells, rendered as plain text, HTML, Markdown, LaTeX, CSV, Word or Excel."""

import csv
import importlib
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import escaping
from pqr_cvx.report.cells import (
    Cell,
    Layout,
    Row,
    cells,
    is_heading,
    merged,
    unmerged,
    width,
    widths,
)

STAR_LEVELS = (0.1, 0.05, 0.01)
STAR_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."
LEAST_FIXED = 1e-4  # a smaller value's zeros would be hard to count
NOTE_STYLE = r"\footnotesize\raggedright"
EMS_PER_CHARACTER = 0.43  # a little under the average in LaTeX's default font
MIN_NOTE_EMS = 13.0  # in a narrower box, a LaTeX note would wrap after every word
OFFICE_MODULES = {".docx": "word", ".xlsx": "excel"}  # they import the optional packages
HTML_PAGE = """<!DOCTYPE html>
<meta charset="utf-8">
<title>Table</title>
<style>
main { display: table; margin: 2em auto; font-family: "Times New Roman", serif }
table { border-collapse: collapse; border-block: 2px solid; width: 100%; min-width: 25em }
thead { border-bottom: 1px solid }
th, td { padding: 0.1em 0.7em; font-weight: normal }
thead tr:not(:last-child) th:not(:empty) { border-bottom: 1px solid }
tbody th { font-style: italic; border-top: 1px solid }
p { width: 0; min-width: 100% }
table + p { font-size: 85% }
</style>
"""


class Advice(str):
    """A note that tells the user what to type. It shows on the screen, and exports leave it out."""


def number(value: float, digits: int = 4) -> str:
    """Fixed decimals. A value that those would hide gets more, or else scientific notation."""
    if math.isnan(value):
        return "NaN"
    if value == 0 or 10.0**-digits <= abs(value) < 1e9:
        return f"{value + 0.0:.{digits}f}"  # adding zero turns -0.0 into 0.0
    if LEAST_FIXED <= abs(value) < 1:
        return f"{value:#.2g}"
    return f"{value:.2e}"


def stars(pvalue: float) -> str:
    """A star for each significance level that the p-value is under."""
    return "".join("*" for level in STAR_LEVELS if pvalue < level)


@dataclass(frozen=True, repr=False)
class Table:
    """A finished table. It prints as text, shows as HTML in a notebook, and saves to a file.

    ``pq.table``, ``fit.summary`` and ``Table.from_frame`` make one. Every cell is plain text, and
    is escaped for each format.

    Parameters
    ----------
    header : list of list of str
        The rows of headings. Equal neighbours in all but the last row are merged.
    body, footer : list of list of str
        The rows above and below a rule. A cell that is None is merged with the one on its left.
    notes : list of str
        The sentences below the table.
    title : str
        The line above it.
    facts : list of (str, str)
        Labels and values, shown under the title.

    Examples
    --------
    >>> fit = pq.QuantReg("foodexp ~ income", engel).fit()
    >>> pq.table([fit]).to_latex().splitlines()[1]
    '\\\\toprule'
    """

    header: Sequence[Sequence[str]]
    body: Sequence[Row]
    footer: Sequence[Row] = ()
    notes: Sequence[str] = ()
    title: str = ""
    facts: Sequence[tuple[str, str]] = ()

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, digits: int | None = 4, notes: Sequence[str] = ()
    ) -> "Table":
        """A frame's columns, without its index, as a table. Missing values are blank.

        Parameters
        ----------
        frame : DataFrame
            The columns.
        digits : int or None
            The number of decimals. None keeps every digit.
        notes : str or list of str
            The sentences below the table.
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
    def _flat(self) -> list[list[str]]:
        """All the rows, for a format with a one-row header and no merged cells."""
        header = [", ".join(filter(None, column)) for column in zip(*self.header, strict=True)]
        return [header, *map(unmerged, (*self.body, *self.footer))]

    @property
    def _preamble(self) -> list[str]:
        return [line for line in (self.title, *(f"{k}: {v}" for k, v in self.facts)) if line]

    @property
    def _exported_notes(self) -> list[str]:
        return [note for note in self.notes if not isinstance(note, Advice)]

    @property
    def _layout(self) -> Layout:
        """The rows, split at each rule. The notes run on, and the key to the stars stands apart."""
        head = [*map(merged, self.header[:-1]), self.header[-1]]
        panels: list[list[Row]] = [[]]
        for row in self.body:
            if is_heading(row):
                panels.append([])
            panels[-1].append(row)
        sections = [rows for rows in (*panels, list(self.footer)) if rows]
        remarks = " ".join(note for note in self._exported_notes if note != STAR_NOTE)
        below = [text for text in (remarks, STAR_NOTE * (STAR_NOTE in self.notes)) if text]
        return Layout(self._preamble, head, sections, below)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table, with its title and notes, in the format that the extension names.

        Parameters
        ----------
        path : str or Path
            A file that ends in .docx, .xlsx, .tex, .html, .md or .csv. Any that exists is replaced.

        Notes
        -----
        Word and Excel need the ``office`` extra. Word's font shrinks as far as 8 points to fit the
        page, which then turns to landscape and widens. A table wider than Word's limit of 22 inches
        is refused. In Excel, numbers are numeric cells whose formats show the stars and
        parentheses. A CSV file has the title and notes in its last rows, and begins with the
        byte-order mark by which Excel recognises UTF-8.
        """
        path = Path(path)
        extension = path.suffix.lower()
        texts = {
            ".tex": self.to_latex,
            ".html": lambda: f"{HTML_PAGE}<main>\n{self.to_html()}</main>\n",
            ".md": lambda: self.to_markdown() + "\n",
            ".csv": lambda: "\N{BYTE ORDER MARK}" + self.to_csv(notes=True),
        }
        validation.choice("The file's extension", extension, [*OFFICE_MODULES, *texts])
        if extension in texts:
            path.write_text(texts[extension](), encoding="utf-8")
            return
        try:
            writer = importlib.import_module(f"pqr_cvx.report.{OFFICE_MODULES[extension]}")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"Saving {extension} needs the office extra: pip install python-docx openpyxl"
            ) from error
        writer.save(self._layout, path)

    def to_text(self) -> str:
        """Plain text as it prints, with the decimal points aligned."""
        layout = self._layout
        sections = [[*map(_padded_cells, rows)] for rows in (layout.head, *layout.sections)]
        columns = widths([cell for rows in sections for row in rows for cell in row])
        rule = "-" * (sum(columns) + len(columns) - 1)
        pad = max((len(label) for label, _ in self.facts), default=0)
        lines = [self.title] if self.title else []
        lines += [f"{label:<{pad}}  {value}" for label, value in self.facts]
        for rows in sections:
            lines.append(rule)
            lines += [_text_row(row, columns) for row in rows]
        return "\n".join([*lines, rule, *self.notes])

    def to_html(self) -> str:
        """An HTML ``table``, between its title and its notes."""
        return self._html(self._exported_notes)

    def _html(self, notes: Sequence[str]) -> str:
        def part(name: str, rows: Sequence[Row], tag: str, style: str = "") -> str:
            return f"<{name}{style}>\n{''.join(_html_row(row, tag) for row in rows)}</{name}>\n"

        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(escaping.html_text, lines))}</p>\n" if lines else ""

        table = part("thead", self._layout.head, "th") + part("tbody", self.body, "td")
        table += part("tfoot", self.footer, "td", ' style="border-top:1px solid"')
        return f"{paragraph(self._preamble)}<table>\n{table}</table>\n{paragraph(notes)}"

    def to_markdown(self) -> str:
        """A pipe table, between its title and its notes."""
        header, *rows = [[*map(escaping.markdown, row)] for row in self._flat]
        for row, original in zip(rows, self.body, strict=False):
            if is_heading(original):
                row[0] = f"**{row[0].strip()}**"
        alignment = [":--"] + ["--:"] * (len(header) - 1)
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))
        above = map(escaping.markdown_paragraph, self._preamble)
        below = map(escaping.markdown_paragraph, self._exported_notes)
        return "\n\n".join([*above, table, *below])

    def to_csv(self, notes: bool = False) -> str:
        """The cells as CSV and, with ``notes``, the title and notes in rows below them.

        An apostrophe goes before any cell that a spreadsheet would run as a formula or misread.
        """
        rows, text = self._flat, io.StringIO()
        if notes:
            blanks = [""] * (len(rows[0]) - 1)
            rows += [[line, *blanks] for line in (*self._preamble, *self._exported_notes)]
        csv.writer(text, lineterminator="\n").writerows(map(escaping.spreadsheet, r) for r in rows)
        return text.getvalue()

    def to_latex(self) -> str:
        """A booktabs ``tabular``, to be placed inside your own ``table`` environment.

        It needs ``\\usepackage{booktabs}``. The notes wrap to about the width of the columns.
        """
        count, layout = len(self.header[0]), self._layout
        starred = any(text and text.endswith("*") for row in self.body for text in row[1:])
        column = r"c@{\hspace{1.5em}}" if starred else "c"  # the stars overhang into that space
        box = rf"\multicolumn{{{count}}}{{@{{}}p{{{self._latex_width(starred):.1f}em}}@{{}}}}"

        def note_rows(lines: Sequence[str]) -> list[str]:
            """Each line as a paragraph that wraps to the table's width."""
            paragraphs = (escaping.latex(line) for line in lines)
            return [
                rf"{box}{{\parbox[t]{{\linewidth}}{{{NOTE_STYLE} {p}\strut}}}} \\"
                for p in paragraphs
            ]

        lines = [rf"\begin{{tabular}}{{l{column * (count - 1)}}}", *note_rows(layout.above)]
        lines.append(r"\toprule")
        *upper, lowest = layout.head
        for row in upper:
            spans = [(start + 1, start + span) for text, start, span in cells(row) if text]
            rules = " ".join(rf"\cmidrule(lr){{{first}-{last}}}" for first, last in spans)
            lines += [_latex_row(row, column), rules]
        lines.append(_latex_row(lowest, column))
        for rows in layout.sections:
            lines += [r"\midrule", *(_latex_row(row, column) for row in rows)]
        return "\n".join([*lines, r"\bottomrule", *note_rows(layout.below), r"\end{tabular}", ""])

    def _latex_width(self, starred: bool) -> float:
        """The table's width in ems, underestimated so that notes of this width never widen it."""
        every = (cell for row in self._layout.rows for cell in cells(row))
        columns = widths([cell._replace(text=cell.text.rstrip("*")) for cell in every])
        gaps = 1.0 + (2.0 if starred else 1.0) * (len(columns) - 1)
        return max(EMS_PER_CHARACTER * sum(columns) + gaps, MIN_NOTE_EMS)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # These classes stop a notebook from reading "$" in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{self._html(self.notes)}</div>'


# Rows in each format


def _padded_cells(row: Row) -> list[Cell]:
    """Each value with room for three stars after it, which aligns the decimal points."""
    parts = []
    for text, start, span in cells(row):
        suffix = len(text) - len(text.rstrip("*)"))
        padding = " " * (len(STAR_LEVELS) - suffix) if start else ""
        parts.append(Cell(escaping.one_line(text) + padding, start, span))
    return parts


def _text_row(row: list[Cell], columns: list[int]) -> str:
    label, *values = row
    parts = [label.text.ljust(width(label, columns))]
    for cell in values:
        align = cell.text.rjust if cell.span == 1 else cell.text.center
        parts.append(align(width(cell, columns)))
    return " ".join(parts).rstrip()


def _html_row(row: Row, tag: str) -> str:
    tag, parts = "th" if is_heading(row) else tag, []
    for text, start, span in cells(row):
        style = "text-align:center" if start else "text-align:left"
        parts.append(f'<{tag} colspan="{span}" style="{style}">{escaping.html_text(text)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>\n"


def _latex_row(row: Row, column: str) -> str:
    parts = []
    for text, start, span in cells(row):
        escaped = escaping.latex(text)
        if span == 1:
            parts.append(escaped)
        elif start == 0:
            parts.append(rf"\multicolumn{{{span}}}{{l}}{{\textit{{{escaped}}}}}")
        else:
            parts.append(rf"\multicolumn{{{span}}}{{{column}}}{{{escaped}}}")
    return " & ".join(parts) + r" \\"
