"""A table as a Word document, through python-docx."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docx
from docx.enum.section import WD_ORIENT
from docx.enum.table import WD_TABLE_ALIGNMENT
from docx.enum.text import WD_ALIGN_PARAGRAPH, WD_TAB_ALIGNMENT
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Pt

from pqr_cvx.errors import DataError
from pqr_cvx.report import escaping
from pqr_cvx.report.cells import Cell, Layout, Row, cells, is_heading

# Lengths are in points.
FONT, FONT_SIZE, LEAST_FONT_SIZE = "Times New Roman", 11, 8
PAGE, MARGIN, WIDEST_PAGE = (612, 792), 72, 1584  # US letter, and the limit that Word sets
PADDING = 11  # of each cell, in Word's default style
THICK, THIN = 1.0, 0.5  # rules
EMS_PER_CHARACTER = 0.5  # a digit's width in this font
LONGEST_LINE = 30  # characters, past which a cell's text wraps


def save(layout: Layout, path: Path) -> None:
    """Write the title, the table with horizontal rules only, and the notes in smaller type."""
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    ems = [EMS_PER_CHARACTER * max(width, 3) for width in layout.widths(LONGEST_LINE)]
    ems[0] += 1  # as letters can be wider than digits
    size, widths, indent = _fit_to_page(document.sections[0], ems)
    style = document.styles["Normal"]
    style.font.name, style.font.size = FONT, Pt(size)
    style.paragraph_format.line_spacing = 1
    style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(1)

    def add_paragraph(text: str, font_size: float) -> Any:
        paragraph = document.add_paragraph()
        paragraph.add_run(escaping.one_line(text)).font.size = Pt(font_size)
        form = paragraph.paragraph_format
        form.left_indent = form.right_indent = Pt(indent)
        form.space_before = form.space_after = Pt(3)
        return form

    for line in layout.above:
        add_paragraph(line, size).keep_with_next = True
    _add_table(document, layout, widths, size)
    for note in layout.below:
        add_paragraph(note, size - 1.5)
    document.save(str(path))


def _fit_to_page(page: Any, ems: list[float]) -> tuple[float, list[float], float]:
    """Shrink the font, then turn the page, then widen it, until columns of these widths fit.

    It returns the font's size, the columns' widths, and the space on each side of the table.
    """
    padding, (width, height) = PADDING * len(ems), PAGE
    needed = LEAST_FONT_SIZE * sum(ems) + padding + 2 * MARGIN
    if needed > WIDEST_PAGE:
        raise DataError(
            f"These {len(ems)} columns are too wide for Word. Pick some with quantiles=, stack "
            "the fits with panels=True, or save an .xlsx file."
        )
    if needed > width:
        page.orientation = WD_ORIENT.LANDSCAPE
        width, height = max(height, int(needed) + 1), width
    page.page_width, page.page_height = Pt(width), Pt(height)
    page.left_margin = page.right_margin = Pt(MARGIN)

    available = width - 2 * MARGIN
    size = min(int((available - padding) / sum(ems)), FONT_SIZE)
    widths = [size * em + PADDING for em in ems]
    stretch = max(0.6 * available / sum(widths), 1)  # so that the notes are no narrow strip
    return size, [stretch * w for w in widths], (available - stretch * sum(widths)) / 2


def _add_table(document: Any, layout: Layout, widths: list[float], size: float) -> None:
    table = document.add_table(0, len(widths))
    table.alignment, table.autofit = WD_TABLE_ALIGNMENT.CENTER, False
    for column, width in zip(table.columns, widths, strict=True):
        column.width = Pt(width)
    offsets = _decimal_offsets(layout, size)

    sections = [layout.head, *layout.sections]
    for rows in sections:
        in_head = rows is layout.head
        for k, row in enumerate(rows, 1):
            rules = {"top": THICK} if in_head and k == 1 else {}
            if k == len(rows):
                rules["bottom"] = THICK if rows is sections[-1] else THIN
            for cell, target in _add_row(table, row, in_head):
                target._tc.get_or_add_tcPr().append(_borders("w:tcBorders", rules))
                if in_head and k < len(rows) and cell.text:
                    # A paragraph's rule is shorter than its cell's, which parts the groups.
                    underline = _borders("w:pBdr", {"bottom": THIN})
                    target.paragraphs[0]._p.get_or_add_pPr().append(underline)
                if not in_head and _is_decimal(cell):
                    _write_number(target, cell.text, offsets[cell.start])
                else:
                    _write_text(target, cell, italic=is_heading(row) and not in_head)


def _add_row(table: Any, row: Row, in_head: bool) -> Iterator[tuple[Cell, Any]]:
    """Each of the row's cells, with the empty one in the document that is to hold it."""
    added = table.add_row()
    if in_head:  # it is repeated on each page
        added._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
    targets = added.cells
    for cell in cells(row):
        first, last = targets[cell.start], targets[cell.start + cell.span - 1]
        yield cell, first.merge(last) if cell.span > 1 else first


def _is_decimal(cell: Cell) -> bool:
    """Whether it is a number with a decimal point, and no label."""
    return cell.start > 0 and "." in cell.text and bool(escaping.NUMBER.fullmatch(cell.text))


def _decimal_offsets(layout: Layout, size: float) -> dict[int, float]:
    """By column: how far right of its centre the decimal points go, to centre the numbers."""
    left, right = defaultdict[int, int](int), defaultdict[int, int](int)
    for cell in filter(_is_decimal, (cell for row in layout.rows for cell in cells(row))):
        before, after = cell.text.split(".")
        left[cell.start] = max(left[cell.start], len(before))
        right[cell.start] = max(right[cell.start], len(after.rstrip("*")))
    return {k: size * EMS_PER_CHARACTER * (left[k] - right[k] - 0.5) / 2 for k in left}


def _write_number(target: Any, text: str, offset: float) -> None:
    """With a true minus sign and raised stars. In a cell, a decimal tab needs no tab character."""
    paragraph, digits = target.paragraphs[0], text.rstrip("*")
    paragraph.add_run(digits.replace("-", "−"))
    paragraph.add_run(text.removeprefix(digits)).font.superscript = True
    position = Pt((target.width.pt - PADDING) / 2 + offset)
    paragraph.paragraph_format.tab_stops.add_tab_stop(position, WD_TAB_ALIGNMENT.DECIMAL)


def _write_text(target: Any, cell: Cell, italic: bool) -> None:
    paragraph = target.paragraphs[0]
    paragraph.add_run(escaping.one_line(cell.text)).italic = italic
    paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER if cell.start else WD_ALIGN_PARAGRAPH.LEFT


def _borders(tag: str, rules: dict[str, float]) -> Any:
    """The XML for rules of these thicknesses, by side. python-docx has no call for them."""
    borders = OxmlElement(tag)
    for side, points in rules.items():
        attributes = {qn("w:val"): "single", qn("w:sz"): str(int(8 * points))}
        borders.append(OxmlElement(f"w:{side}", attributes))
    return borders
