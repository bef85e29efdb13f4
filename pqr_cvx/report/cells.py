"""The rows of a table, in which a cell may span several columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Row = Sequence[str | None]  # None is merged with the cell on its left


class Cell(NamedTuple):
    text: str
    start: int  # its first column
    span: int  # how many columns it covers


class Layout(NamedTuple):
    """A table as a journal sets it."""

    above: list[str]  # the title, and any facts
    head: list[Row]  # a merged cell in any row but the last is underlined
    sections: list[list[Row]]  # with a rule above each, and below the last
    below: list[str]  # paragraphs of notes

    @property
    def rows(self) -> list[Row]:
        return [row for rows in (self.head, *self.sections) for row in rows]

    def widths(self, longest: int) -> list[int]:
        """Each column's width in characters, if a text longer than ``longest`` is wrapped."""
        every = (cell for row in self.rows for cell in cells(row))
        return widths([cell._replace(text=cell.text[:longest]) for cell in every])


def cells(row: Row) -> list[Cell]:
    found: list[Cell] = []
    for k, text in enumerate(row):
        if text is None:
            found[-1] = found[-1]._replace(span=found[-1].span + 1)
        else:
            found.append(Cell(text, k, 1))
    return found


def merged(row: Row) -> Row:
    """The row with each run of equal cells as one."""
    return [None if k and text == row[k - 1] else text for k, text in enumerate(row)]


def unmerged(row: Row) -> list[str]:
    """The row for a format without merged cells: a value is repeated in each of its columns."""
    if is_heading(row):
        return [text or "" for text in row]
    return [text for text, _, span in cells(row) for _ in range(span)]


def is_heading(row: Row) -> bool:
    """Whether the row is a panel's title, whose first cell spans several columns."""
    return len(row) > 1 and row[1] is None


def widths(every: list[Cell]) -> list[int]:
    """The smallest column widths that fit the cells. A merged cell widens its columns equally."""
    columns = [0] * max(cell.start + cell.span for cell in every)
    for cell in sorted(every, key=lambda cell: cell.span):
        if (shortfall := len(cell.text) - width(cell, columns)) > 0:
            for k in range(cell.start, cell.start + cell.span):
                columns[k] += math.ceil(shortfall / cell.span)
    return columns


def width(cell: Cell, columns: list[int]) -> int:
    """The characters in a cell's columns, with the spaces between them."""
    return sum(columns[cell.start : cell.start + cell.span]) + cell.span - 1
