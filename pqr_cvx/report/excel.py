"""A table as an Excel workbook, through openpyxl. No cell is ever a formula."""

import math
import re
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles import Alignment, Border, Font, Side
from openpyxl.utils import get_column_letter

from pqr_cvx.report import escaping
from pqr_cvx.report.cells import Cell, Layout, cells, is_heading

FONT, FONT_SIZE, NOTE_SIZE = "Times New Roman", 11, 10
LONGEST_LINE = 40  # characters, past which a cell's text wraps
LEAST_WIDTH = 50  # characters in all the columns, so that the notes are no narrow strip
CHARACTERS_PER_WIDTH = 1.25  # of prose, in each unit of a column's width, which is a digit's
LINE_HEIGHT, MOST_HEIGHT = 15, 409  # in points: of a line, and of a row as Excel limits it
WHOLE = r"0|[1-9]\d{0,14}|[1-9]\d{0,2}(?:,\d{3}){1,4}"  # up to the 15 digits that Excel keeps
# A printed number, in groups: "(", the number, its decimals, and ")" or the stars.
NUMBER = re.compile(rf"(\()?(-?(?:{WHOLE})(\.\d+)?(?:e[-+]\d\d)?)(\)|\**)", re.ASCII)
ESCAPE_CODE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")  # Excel would read _x0041_ as "A"


def save(layout: Layout, path: Path) -> None:
    """Write one sheet with the title, the ruled table and the notes, which prints a page wide."""
    workbook = openpyxl.Workbook()
    workbook.properties.creator = ""
    sheet = workbook.worksheets[0]
    sheet.title, sheet.sheet_view.showGridLines = "Table", False
    sheet.sheet_properties.pageSetUpPr.fitToPage, sheet.page_setup.fitToHeight = True, 0
    widths = [width + 3 for width in layout.widths(LONGEST_LINE)]
    widths[0] += max(LEAST_WIDTH - sum(widths), 0)
    for k, width in enumerate(widths, 1):
        sheet.column_dimensions[get_column_letter(k)].width = width

    whole = Cell("", 0, len(widths))
    for line, text in enumerate(layout.above, 1):
        _write_row(sheet, line, [whole._replace(text=text)], widths, Font(FONT, FONT_SIZE))
    line = len(layout.above) + 1
    for rows in (layout.head, *layout.sections):
        in_head, rules = rows is layout.head, [whole]
        for row in rows:
            font = Font(FONT, FONT_SIZE, italic=is_heading(row) and not in_head)
            _write_row(sheet, line, cells(row), widths, font, numbers=not in_head)
            _draw_rules(sheet, line, rules)
            rules = [cell for cell in cells(row) if in_head and cell.text]  # under each heading
            line += 1
    for k, text in enumerate(layout.below):
        _write_row(sheet, line + k, [whole._replace(text=text)], widths, Font(FONT, NOTE_SIZE))
    _draw_rules(sheet, line, [whole])
    workbook.save(path)


def _write_row(
    sheet: Any, line: int, row: list[Cell], widths: list[int], font: Font, numbers: bool = False
) -> None:
    """The cells, in a row tall enough for them. Excel does not fit a row to its merged cells."""
    lines = 1
    for text, start, span in row:
        target = sheet.cell(line, start + 1)
        if numbers and start > 0 and (found := NUMBER.fullmatch(text)):
            _write_number(target, *found.groups(default=""))
        elif text:
            target.value = ESCAPE_CODE.sub("_x005F_", escaping.one_line(text))
            # The type stops "=1+1" from running, and the prefix does so once the cell is edited.
            target.data_type, target.quotePrefix = "s", True
        target.font = font
        target.alignment = Alignment("center" if start else "left", "top", wrap_text=True)
        if span > 1:
            sheet.merge_cells(None, line, start + 1, line, start + span)
        per_line = CHARACTERS_PER_WIDTH * sum(widths[start : start + span])
        lines = max(lines, math.ceil(len(text) / per_line))
    sheet.row_dimensions[line].height = min(LINE_HEIGHT * lines, MOST_HEIGHT)


def _write_number(target: Any, before: str, number: str, decimals: str, after: str) -> None:
    """A numeric cell, whose format shows its parentheses or stars."""
    target.value = float(number.replace(",", ""))
    digits = ("#,##0" if "," in number else "0") + re.sub(r"\d", "0", decimals)
    digits += "E+00" if "e" in number else ""
    # "_*" is a space as wide as a star. Such spaces balance the marks, to keep the digits centred.
    left = "_*" * after.count("*") + (f'"{before}"' if before else "")
    right = f'"{after}"' if after else ""
    target.number_format = f"{left}{digits}{right};{left}-{digits}{right}_-"


def _draw_rules(sheet: Any, line: int, spans: list[Cell]) -> None:
    """A rule above this line, across the columns of each of these cells."""
    for _, start, span in spans:
        for k in range(start, start + span):
            sheet.cell(line, k + 1).border = Border(top=Side("thin"))
