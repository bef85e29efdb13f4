"""Tables show the right cells, and names stay text in every format."""

import re
from html.parser import HTMLParser

import pandas as pd
import pytest

import pqr_cvx as pq

NAME = "a_b%c&d$e<i>#|"


@pytest.fixture
def table(engel):
    data = engel.rename(columns={"income": NAME})
    fit = pq.QuantReg(f"foodexp ~ `{NAME}`", data, quantiles=[0.25, 0.5]).fit().asymptotic()
    return pq.table({NAME: fit, "Mean": pq.PooledLS("foodexp ~ 1", data).fit()})


def test_cells_hold_r_s_numbers_and_gaps_stay_blank(table):
    assert table.body[2:] == [
        [NAME, "0.4741***", "0.5602***", ""],
        ["", "(0.0291)", "(0.0283)", ""],
    ]
    assert table.footer[0] == ["Observations", "235", "235", "235"]


def test_latex_escapes_names_and_keeps_its_columns(table):
    latex = table.to_latex()
    assert latex.count(r"a\_b\%c\&d\$e\textless{}i\textgreater{}\#\textbar{}") == 3
    assert latex.isascii()
    rows = [
        line for line in latex.splitlines() if line.endswith(r"\\") and "multicolumn" not in line
    ]
    assert {len(re.split(r"(?<!\\)&", row)) for row in rows} == {4}


def test_html_parses_back_to_the_names(table):
    texts, tags, parser = [], set(), HTMLParser()
    parser.handle_data, parser.handle_starttag = texts.append, lambda tag, _: tags.add(tag)
    parser.feed(table._repr_html_())
    assert texts.count(NAME) == 2
    assert "i" not in tags


def test_markdown_escapes_names_and_keeps_its_columns(table):
    markdown = table.to_markdown()
    assert markdown.count(r"a\_b%c&amp;d\$e&lt;i&gt;#\|") == 4
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {len(re.split(r"(?<!\\)\|", row)) for row in rows} == {6}


def test_terms_pick_order_and_relabel_rows(panel):
    fit = pq.PanelQR("y ~ x + z + I(x**2)", panel, "id").fit(pq.L1(0.5)).bootstrap(5)
    table = pq.table(fit, {"I(x**2)": "Square", "z": "Fixed"}, digits=2, stars=False)
    assert [row[0] for row in table.body] == ["Square", "", "Fixed", ""]
    assert table.body[2][1] == f"{fit.params.loc['z', 0.5]:.2f}"
    assert "identified only by the penalty: Fixed" in table.to_text()
    assert "*" not in table.to_text()
    with pytest.raises(pq.DataError, match="no coefficient 'v'"):
        pq.table(fit, ["v"])


def test_a_tiny_coefficient_is_not_shown_as_zero(engel):
    fit = pq.QuantReg("foodexp ~ income", engel.assign(income=engel.income * 1e7)).fit()
    assert pq.table(fit).body[1] == ["income", "5.60e-08"]


def test_a_frame_becomes_a_table():
    frame = pd.DataFrame({"name": ["a", "b"], "value": [-1.26, None], "n": [3, 4]})
    assert pq.Table.from_frame(frame, digits=1).body == [["a", "-1.3", "3"], ["b", "", "4"]]


def test_a_model_must_be_fitted_first(engel):
    with pytest.raises(pq.DataError, match="fitted results"):
        pq.table([pq.QuantReg("foodexp ~ income", engel)])


def test_latex_spells_out_what_pdflatex_cannot_read():
    latex = pq.Table([["", "Δσ₁ ≥ 2"]], [["a", "-1.50e-08**"], ["", "(2.00e+10)"]]).to_latex()
    assert r"$\Delta$$\sigma$$_1$ $\geq$ 2" in latex
    assert r"\llap{$-$}1.50$\times 10^{-8}$\rlap{$^{**}$}" in latex
    assert r"(2.00$\times 10^{10}$)" in latex
