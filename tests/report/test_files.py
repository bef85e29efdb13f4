"""A saved table reads back with its cells and notes, and a user's text stays text."""

import csv
import html
import sys

import docx
import openpyxl
import pandas as pd
import pytest

import pqr_cvx as pq

TABLE = pq.Table(
    header=[["", "Fit", "Fit"], ["", "τ = 0.25", "τ = 0.75"]],
    body=[["1981", "-0.120***", "5.60e-08"], ["", "(0.030)", "007"]],
    footer=[["Observations", "4,360", None]],
    notes=["A note."],
    title="A title",
)


def text_of(path):
    if path.suffix == ".docx":
        document = docx.Document(path)
        cells = [cell for row in document.tables[0].rows for cell in row.cells]
        return "\n".join(part.text for part in (*cells, *document.paragraphs))
    if path.suffix == ".xlsx":
        rows = openpyxl.load_workbook(path).active.values
        return "\n".join(str(value) for row in rows for value in row)
    return html.unescape(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("extension", ["docx", "xlsx", "tex", "html", "md", "csv"])
def test_a_file_keeps_the_notes_but_no_advice_and_no_control_character(wages, tmp_path, extension):
    fit = pq.PanelLS("lwage ~ exper", wages, "nr", "year").fit().asymptotic()
    table = pq.table(fit, {"exper": "a\x00b\x0bc\uffffd\ud800e"}, title="Wages", notes="Mine\x07.")
    table.save(path := tmp_path / f"table.{extension}")
    text = text_of(path)
    for expected in ("a b c d e", "Wages", "Mine .", "545 clusters", "common to a period"):
        assert expected in text
    assert "cluster=" in str(table) and "cluster=" not in text


def test_word_has_the_cells_with_their_spans(tmp_path):
    TABLE.save(path := tmp_path / "table.DOCX")
    rows = docx.Document(path).tables[0].rows
    assert [cell.text for cell in rows[2].cells] == ["1981", "−0.120***", "5.60e−08"]
    assert [row.cells[1].grid_span for row in rows] == [2, 1, 1, 1, 2]


@pytest.mark.parametrize("count", [1, 7, 12, 25])
def test_words_page_holds_the_table(tmp_path, count):
    pq.Table([["a"] * count], [["-0.1234***"] * count]).save(path := tmp_path / "table.docx")
    document = docx.Document(path)
    page, width = document.sections[0], sum(c.width for c in document.tables[0].columns)
    assert width <= page.page_width - page.left_margin - page.right_margin
    assert (page.page_width > page.page_height) == (count > 7)


def test_excel_has_numbers_as_numbers_and_labels_as_text(tmp_path):
    TABLE.save(path := tmp_path / "table.xlsx")
    sheet = openpyxl.load_workbook(path).active
    expected = [("1981", -0.12, 5.6e-8), (None, 0.03, "007"), ("Observations", 4360, None)]
    assert list(sheet.values)[3:6] == expected
    assert '0.000"***"' in sheet["B4"].number_format
    assert sheet["B5"].number_format.startswith('"("0.000")"')


@pytest.mark.parametrize("text", ["=1+1", "#N/A", "-a", "12345678901234567890"])
def test_no_cell_of_a_spreadsheet_is_a_formula(tmp_path, text):
    table = pq.Table([[text, text]], [[text, text]], notes=[text], title=text)
    table.save(path := tmp_path / "table.xlsx")
    cells = [cell for row in openpyxl.load_workbook(path).active for cell in row if cell.value]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s")] * 6
    table.save(path := tmp_path / "table.csv")
    rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
    assert not any(cell.startswith(("=", "-")) for row in rows for cell in row)


def test_pandas_reads_a_csv_file(tmp_path):
    TABLE.save(path := tmp_path / "table.csv")
    assert pd.read_csv(path)["Fit, τ = 0.25"].dropna().tolist()[-1] == "4,360"


def test_what_cannot_be_saved_is_named(tmp_path, monkeypatch):
    with pytest.raises(pq.DataError, match=r"one of '\.docx'.* not '\.doc'"):
        TABLE.save(tmp_path / "table.doc")
    with pytest.raises(pq.DataError, match="64 columns are too wide for Word"):
        pq.Table([["a"] * 64], []).save(tmp_path / "table.docx")
    monkeypatch.delitem(sys.modules, "pqr_cvx.report.word")
    monkeypatch.setitem(sys.modules, "docx", None)
    with pytest.raises(ImportError, match="office extra"):
        TABLE.save(tmp_path / "table.docx")
    assert not list(tmp_path.iterdir())
