"""Tables show the right cells, and names stay text in every format."""

import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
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
    assert table.footer[0] == ["Observations", "235", None, "235"]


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
    assert "Identified only by the penalty: Fixed" in table.to_text()
    assert "*" not in table.to_text()
    with pytest.raises(pq.DataError, match="no coefficient 'v'"):
        pq.table(fit, ["v"])


def test_a_tiny_coefficient_is_not_shown_as_zero(engel):
    fit = pq.QuantReg("foodexp ~ income", engel.assign(income=engel.income * 1e7)).fit()
    assert pq.table(fit).body[1] == ["income", "5.60e-08"]
    assert pq.Table.from_frame(pd.DataFrame({"a": [-0.0007]}), 3).body == [["-0.00070"]]


def test_a_frame_becomes_a_table():
    frame = pd.DataFrame({"name": ["a", "b"], "value": [-1.26, None], "n": [3, 4]})
    assert pq.Table.from_frame(frame, digits=1).body == [["a", "-1.3", "3"], ["b", "", "4"]]


def test_a_model_must_be_fitted_first(engel):
    with pytest.raises(pq.DataError, match="fitted results"):
        pq.table([pq.QuantReg("foodexp ~ income", engel)])


def test_long_notes_take_no_more_width_in_latex_than_short_ones():
    rows = [["A label of some length", "1.0000", "2.0000"]]
    short, long = (
        pq.Table([["", "a", "b"]], rows, notes=["Note. " * count]).to_latex() for count in (1, 99)
    )
    assert long.replace("Note. " * 99, "Note. ") == short
    assert "p{17.6em}" in short


def test_latex_spells_out_what_pdflatex_cannot_read():
    latex = pq.Table([["", "Δσ₁ ≥ 2"]], [["a", "-1.50e-08**"], ["", "(2.00e+10)"]]).to_latex()
    assert r"$\Delta$$\sigma$$_1$ $\geq$ 2" in latex
    assert r"\llap{$-$}1.50$\times 10^{-8}$\rlap{$^{**}$}" in latex
    assert r"(2.00$\times 10^{10}$)" in latex


def test_missing_values_of_every_type_are_blank():
    frame = pd.DataFrame(
        {
            "count": pd.array([None, 2], "Int64"),
            "share": pd.array([None, 0.5], "Float32"),
            "text": pd.array([None, "b"], "string"),
            "object": [None, "c"],
            "date": pd.to_datetime([None, None]),
        }
    )
    assert pq.Table.from_frame(frame, 2).body == [[""] * 5, ["2", "0.50", "b", "c", ""]]


def test_fits_whose_names_read_the_same_are_refused(engel):
    fit = pq.QuantReg("foodexp ~ income", engel).fit()
    with pytest.raises(pq.DataError, match="1 and '1' read the same"):
        pq.table({1: fit, "1": fit})


@pytest.mark.parametrize("name", ["=2+3", "+a", "-a", "@a", "\t=a", "\r=a", " =a", "(0.12)"])
def test_no_csv_cell_is_a_formula_and_numbers_stay_numbers(name):
    values = [-1 / 3, -1e-20, 2e22]
    text = pq.Table.from_frame(pd.DataFrame({name: name, "b": values}), digits=None).to_csv()
    header, *rows = csv.reader(io.StringIO(text))
    assert all(row[0].startswith("'") for row in (header, *rows))
    assert [float(row[1]) for row in rows] == values


@pytest.mark.parametrize(
    ("note", "written"),
    [
        ("# of firms", r"\# of firms"),
        ("- less", r"\- less"),
        ("---", r"\---"),
        ("1. first", r"1\. first"),
        ("    code", "code"),
        ("a\r\n# b", "a  # b"),
        ("1.5 times", "1.5 times"),
    ],
)
def test_a_markdown_note_or_title_stays_a_paragraph(note, written):
    lines = pq.Table([["a"]], [["b"]], notes=[note], title=note).to_markdown().splitlines()
    assert lines[0] == lines[-1] == written


def rows_of(table):
    return {row[0]: row[1:] for row in table.footer}


def test_rows_give_the_effects_weights_and_clusters(panel):
    model = pq.PanelQR("y ~ x + kind | t", panel, "id", quantiles=[0.3, 0.7], weights="w")
    fits = {
        "Free": model.fit().bootstrap(5, cluster="region"),
        "Ridge": pq.PanelQR("y ~ x", panel, "id").fit(pq.L2(2)),
        "Pooled": pq.QuantReg("y ~ x | t", panel, "id").fit(),
    }
    rows = rows_of(pq.table(fits, "x"))
    assert rows["id effects"] == ["Shared", None, "Penalized", "No"]
    assert rows["t effects"] == ["Yes", None, "No", "Yes"]
    assert rows["kind effects"] == ["Yes", None, "No", "No"]
    assert rows["Weights"] == ["w", None, "", ""]
    assert rows["Clusters"] == ["region (4)", None, "", ""]
    assert "kind effects" not in rows_of(pq.table(fits))  # its dummies are shown


def test_notes_say_why_a_term_has_no_stars(panel):
    data = panel.assign(lone=panel.x * (panel.id == 128))
    fit = pq.PanelLS("y ~ v + lone", data, "id").fit()
    fits = {"Drawn": fit.bootstrap(19), "Bare": fit}
    notes = " ".join(pq.table(fits, {"lone": "Treated"}).notes)
    assert "Drawn: no standard error or p-value for Treated, because" in notes
    assert "Bare: no standard errors were computed" in notes
    assert "because" not in " ".join(pq.table(fits, "v").notes)


def test_panels_line_up_their_quantiles_and_share_what_is_common(panel):
    fits = {
        "A": pq.PanelQR("y ~ x", panel, "id", quantiles=[0.25, 0.75]).fit(),
        "B": pq.QuantReg("y ~ x", panel, "id", quantiles=[0.5, 0.75]).fit(),
    }
    table = pq.table(fits, "x", panels=True)
    assert table.header == [["", "τ = 0.25", "τ = 0.5", "τ = 0.75"]]
    a, b = ([f"{value:.4f}" for value in fit.params.loc["x"]] for fit in fits.values())
    assert [row for row in table.body if row[0] == "x"] == [["x", a[0], "", a[1]], ["x", "", *b]]
    assert [row[1] for row in table.body if row[0] == "id effects"] == ["Shared", "No"]
    assert list(rows_of(table)) == ["Observations", "Individuals"]
    assert r"\multicolumn{4}{l}{\textit{B}}" in table.to_latex()
    assert '<th colspan="4" style="text-align:left">B</th>' in table.to_html()
    assert "| **B** |" in table.to_markdown()
    nested = pq.table({"One": fits, "Two": {"B": fits["B"]}}, "x", panels=True)
    assert [row for row in nested.body if row[0] == "x"] == [["x", *a, *b], ["x", "", "", *b]]


def test_quantiles_pick_the_columns_of_fits_and_of_frames(panel):
    fit = pq.QuantReg("y ~ x", panel, "id", quantiles=[0.1, 0.3, 0.7]).fit().asymptotic()
    fewer = pq.QuantReg("y ~ x", panel, "id", quantiles=[0.7, 0.3]).fit().asymptotic()
    mean = pq.PooledLS("y ~ x", panel, "id").fit().asymptotic()
    assert pq.table([fit, mean], quantiles=[0.7, 0.1 + 0.2]) == pq.table([fewer, mean])
    frames = pq.table([fit.tidy(), mean.tidy()], quantiles=[0.7, 0.3])
    assert frames == pq.table([fewer.tidy(), mean.tidy()])
    with pytest.raises(pq.DataError, match=r"one of 0\.1, 0\.3, 0\.7, not 0\.5"):
        pq.table(fit, quantiles=0.5)
    with pytest.raises(pq.DataError, match="B has none of these quantiles"):
        pq.table({"A": fit, "B": fewer}, quantiles=0.1)


def test_notes_state_the_method_once_and_speak_only_of_what_is_shown(wages):
    formula = "lwage ~ union + married + exper + expersq"
    model = pq.LocationScale(formula, wages, "nr", "year", quantiles=[0.25, 0.9])
    fit = model.fit().asymptotic()
    notes = " ".join(pq.table([fit, fit, fit.scale.asymptotic()]).notes)
    assert notes.count("545 clusters") == notes.count("with the jackknife") == 1
    assert "τ = 0.25" in notes
    assert "τ = 0.25" not in str(pq.table(fit, quantiles=0.9))


def test_a_frames_rows_are_named_as_values_of_its_variable():
    frames = {name: pd.DataFrame({"term": [2], "estimate": [1.0]}) for name in ("age", "size")}
    for name, frame in frames.items():
        frame.attrs = {"variable": name, "estimand": "Slope"}
    assert [row[0] for row in pq.table(frames, panels=True).body[1::2]] == ["age = 2", "size = 2"]
    assert pq.table(frames).body[0][0] == "2"
    assert pq.plot(frames["age"]).get_ylabel() == "Slope"


def test_own_notes_are_added_or_replace_the_rest(engel):
    fit = pq.QuantReg("foodexp ~ income", engel).fit().asymptotic()
    assert pq.table(fit, notes="Mine.").notes == ["Mine.", *pq.table(fit).notes]
    assert pq.table(fit, notes=["A.", "B."], replace_notes=True).notes == ["A.", "B."]
    with pytest.raises(pq.DataError, match="list of texts"):
        pq.table(fit, notes=False)


def test_a_fit_without_an_r2_leaves_it_blank(panel):
    fit = pq.UnconditionalQR("y ~ x", panel, "id").fit()
    assert np.isnan(fit.pseudo_r2).all()
    assert "nan" not in pq.table([fit, pq.PanelLS("y ~ x", panel, "id").fit()]).to_text().lower()


def test_a_table_tells_apart_fits_that_differ_only_in_method():
    data = pq.simulate.Design(n=12, T=6).draw(0).query("id > 0 or t < 3")
    expectile = pq.PanelQR("y ~ x", data, "id", "t", loss=pq.Expectile()).fit().jackknife()
    grouped = pq.GroupedQR("y ~ x", data, "id", "t", n_groups=2, starts=1).fit()
    table = pq.table({"A": expectile, "B": grouped})
    rows = {row[0]: row[1:] for row in table.footer}
    assert rows["Loss"] == ["Expectile()", ""]
    assert rows["Jackknife"] == ["Yes", "No"]
    assert rows["id effects"] == ["Yes", "Grouped"]
    assert "A: the slopes leave out 1 of the individuals, too short to split." in table.notes
    assert "Expectile()" in str(expectile)


def test_a_table_names_differing_outcomes_and_any_instruments_or_constraints():
    data = pq.simulate.Design(n=30, beta=1).draw(0).eval("z = x + t / 9")
    instrumented = pq.InstrumentalQR("y ~ [x ~ z]", data).fit()
    capped = pq.QuantReg("z ~ x", data, constraints=lambda v: [v.coef("x") <= 0.5]).fit()
    rows = {row[0]: row[1:] for row in pq.table([instrumented, capped]).footer}
    assert rows["Outcome"] == ["y", "z"]
    assert rows["Instruments"] == ["z", ""]
    assert rows["Constraints"] == ["No", "Yes"]
    assert "Outcome" not in str(pq.table([capped, capped]))


def test_terms_relabel_the_rows_below_the_coefficients(panel):
    fit = pq.PanelLS("y ~ x + v | t", panel, "id").fit()
    names = {"id effects": "Firm effects", "Individuals": "Firms"}
    table = pq.table(fit, {"x": "Size"} | names)
    assert [row[0] for row in table.body] == ["Size"]
    assert list(rows_of(table))[:4] == ["Firm effects", "t effects", "Observations", "Firms"]
    assert pq.table(fit, names).body == pq.table(fit).body
    with pytest.raises(pq.DataError, match="no coefficient 'region effects'"):
        pq.table(fit, {"region effects": "Regions"})


def test_a_table_warns_of_weak_instruments():
    data = pq.simulate.Design(n=30, beta=1).draw(0).eval("z = x + 9 * sin(id * t)")
    fits = {
        "IV": pq.InstrumentalQR("y ~ [x ~ z]", data).fit(),
        "QR": pq.QuantReg("y ~ x", data).fit(),
    }
    exported = pq.table(fits).to_markdown()
    assert "IV: the instruments are weak" in exported
    assert "robust" not in exported


def test_a_frames_table_tells_dummies_apart_and_explains_its_stars(panel):
    fit = pq.PanelQR("y ~ x + kind", panel, "id").fit(pq.L1(1)).bootstrap(5)
    table = pq.table(fit.tidy(), {"kind": "Kind"})
    assert table.body == pq.table(fit, {"kind": "Kind"}).body
    assert "reference fit" in str(table)
    assert "reference fit" not in str(pq.table(fit.reference.tidy()))


def test_effects_are_called_shared_only_if_the_estimate_shares_them(panel):
    class Separate(pq.Estimator):
        def estimate(self, panel):
            return self.solve(panel, effects="by_quantile")

    fit = Separate("y ~ x | id + t", panel, quantiles=[0.25, 0.75]).fit()
    assert "Shared" not in str(pq.table({"Separate": fit}))
    assert "id (24, by quantile)" in str(fit.summary())
