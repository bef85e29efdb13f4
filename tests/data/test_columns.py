"""Columns as users hold them give the numbers of plain floats, or a message."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

FORMULA = "lwage ~ union + exper + I(exper**2) + area"


@pytest.fixture
def men(wages):
    """Plain floats and objects, with a hole in each kind of column."""
    data = wages.head(400)[["nr", "year", "lwage", "union", "exper"]].astype(float)
    data["area"] = pd.Series(np.where(wages.head(400).south, "south", "north"), dtype=object)
    for row, column in enumerate(["nr", "lwage", "union", "exper", "area"]):
        data.loc[11 * row, column] = None
    return data


def fit(data, formula=FORMULA):
    return pq.PanelQR(formula, data, "nr", "year").fit(pq.L2(0.5))


def with_dictionaries(data):
    table = pa.table(data)
    encoded = {name: table[name].dictionary_encode() for name in ("nr", "area")}
    return pa.table({name: encoded.get(name, table[name]) for name in table.column_names})


def with_odd_columns(data):
    return pl.from_pandas(data).with_columns(
        record=pl.struct("year", "union"),
        pair=pl.concat_list("year", "year").list.to_array(2),
        huge=pl.col("year").cast(pl.Int128),
    )


HELD = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "objects with NA": lambda d: d.convert_dtypes().astype(object),
    "decimal": lambda d: d.assign(exper=d.exper.map(Decimal, na_action="ignore")),
    "boolean": lambda d: d.astype({"union": "boolean"}),
    "object booleans": lambda d: d.astype({"union": "boolean"}).astype({"union": object}),
    "string": lambda d: d.astype({"area": "string"}),
    "category": lambda d: d.assign(area=pd.Categorical(d.area, ["east", "north", "south"])),
    "dates": lambda d: d.assign(year=pd.to_datetime(d.year.astype(int).astype(str), format="%Y")),
    "periods": lambda d: d.assign(year=pd.PeriodIndex(d.year.astype(int).astype(str), freq="Y")),
    "index": lambda d: d.set_index(["nr", "year"]),
    "index and columns": lambda d: d.set_index(["nr", "year"], drop=False),
    "polars": lambda d: pl.from_pandas(d.convert_dtypes().astype({"union": "boolean"})),
    "arrow table": lambda d: pa.table(d),
    "arrow table of dictionaries": lambda d: with_dictionaries(d),
    "arrow dictionaries": lambda d: with_dictionaries(d).to_pandas(types_mapper=pd.ArrowDtype),
    "polars categorical": lambda d: pl.from_pandas(d).cast({"area": pl.Categorical}),
    "polars 128-bit ids": lambda d: pl.from_pandas(d.convert_dtypes()).cast({"nr": pl.Int128}),
    "polars with odd columns unused": lambda d: with_odd_columns(d),
    "polars long ids": lambda d: pl.from_pandas(d.assign(nr=d.nr.astype("Int64") + 2**60)),
}


@pytest.mark.parametrize("hold", HELD.values(), ids=HELD)
def test_every_dtype_gives_the_fit_of_plain_pandas(men, hold):
    plain, other = fit(men), fit(hold(men))
    assert (other.dropped_rows, other.n_entities) == (5, 50)
    pd.testing.assert_frame_equal(other.params, plain.params, atol=1e-8)
    assert_allclose(other.predict(hold(men)), plain.predict(men), atol=1e-8)


def test_a_column_outside_the_formula_is_read_later_as_it_was(panel):
    data = pl.from_pandas(panel)
    model = pq.PanelQR("y ~ x", data, "id", "t")
    data[0, "cost"] = -1.0
    data.drop_in_place("v")
    assert_allclose(model.panel.column("cost"), panel.cost)
    assert_allclose(model.panel.column("v"), panel.v)


@pytest.mark.parametrize("formula", ["lwage ~ pair", "lwage ~ C(pair)", "lwage ~ union | pair"])
def test_a_column_of_lists_is_named(men, formula):
    lists = men.assign(pair=[[1, 2]] * len(men))
    for data in (with_odd_columns(men), lists):
        with pytest.raises(pq.DataError, match="pair must hold one value in each row"):
            pq.QuantReg(formula, data)


def test_int8_does_not_overflow(wages):
    assert wages.exper.max() ** 2 > 127
    narrow, wide = (
        fit(wages.astype({"exper": dtype}), "lwage ~ exper + I(exper**2) + exper:educ")
        for dtype in ("int8", float)
    )
    assert_allclose(narrow.params, wide.params)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "datetime64[s]", "date32[pyarrow]", object])
def test_a_date_regressor_counts_days(panel, dtype):
    panel["days"] = 18_000 + 30 * panel.t
    panel["date"] = pd.to_datetime(panel.days, unit="D").astype(dtype)
    dated, counted = (pq.PanelLS(f"y ~ {name}", panel, "id").fit() for name in ("date", "days"))
    assert_allclose(dated.params, counted.params)


def test_the_first_stated_category_is_the_base(panel):
    order = ["c", "a", "b"]
    ours = panel.assign(kind=pd.Categorical(panel.kind, order))
    theirs = pl.from_pandas(panel).with_columns(pl.col("kind").cast(pl.Enum(order)))
    for data in (ours, theirs):
        params = pq.PooledLS("y ~ kind", data).fit().params["mean"]
        assert params.index.tolist() == ["Intercept", "kind[T.a]", "kind[T.b]"]
        assert params.Intercept == pytest.approx(panel.y[panel.kind == "c"].mean())


@pytest.mark.parametrize("value", ["1,5", ".", "$2", "12%", "1.234.567,8", "−3", "n/a"])
@pytest.mark.parametrize("formula", ["y ~ hours", "hours ~ x"])
def test_numbers_as_text_are_refused_with_the_value(panel, formula, value):
    panel["hours"] = panel.t.astype(str).mask(panel.index == 50, value)
    with pytest.raises(pq.DataError, match="hours holds numbers as text") as caught:
        pq.QuantReg(formula, panel)
    assert repr(value) in str(caught.value)


@pytest.mark.parametrize("pattern", ["{},5", " {}", "−{}", "({})", "1.00{}.000", "{} €"])
def test_a_whole_column_of_numbers_as_text_is_refused_unless_categorical(panel, pattern):
    panel["hours"] = panel.t.map(pattern.format)
    with pytest.raises(pq.DataError, match=r"hours holds numbers as text.*C\(hours\)"):
        pq.QuantReg("y ~ hours", panel)
    as_text, as_numbers = (pq.PooledLS(f"y ~ C({c})", panel).fit() for c in ("hours", "t"))
    assert_allclose(as_text.params, as_numbers.params)


def test_age_bands_are_categories(panel):
    panel["age"] = panel.kind.map({"a": "18-24", "b": "25-34", "c": "35+"})
    assert pq.QuantReg("y ~ age", panel).panel.terms[1:] == ("age[T.25-34]", "age[T.35+]")


@pytest.mark.parametrize(
    "twin", ["café ", "Café", "café.", "cafe\u0301", "ｃafé", "café\0", "café\xa0"]
)
@pytest.mark.parametrize("formula", ["y ~ kind", "y ~ C(kind)", "y ~ x | kind"])
@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]"])
def test_one_category_spelt_two_ways_is_refused(panel, formula, twin, dtype):
    panel["kind"] = pd.Series([twin, *panel.kind.replace("b", "café")[1:]], dtype=dtype)
    with pytest.raises(pq.DataError, match="kind holds both"):
        pq.QuantReg(formula, panel)


@pytest.mark.parametrize("twin", ["New  York", "New\tYork", "New\nYork"])
def test_labels_that_differ_only_in_their_inner_spaces_are_refused(panel, twin):
    panel["kind"] = [twin, *panel.kind.replace("b", "New York")[1:]]
    with pytest.raises(pq.DataError, match="kind holds both"):
        pq.QuantReg("y ~ kind", panel)


def test_a_categorical_may_tell_labels_apart_by_case(panel):
    panel["gene"] = panel.kind.map({"a": "AA", "b": "Aa", "c": "aa"}).astype("category")
    by_gene, by_kind = (pq.PooledLS(f"y ~ {name}", panel).fit() for name in ("gene", "kind"))
    assert_allclose(by_gene.params, by_kind.params)


def test_a_file_read_with_the_wrong_separator_shows_its_one_column():
    with pytest.raises(pq.DataError, match=r"no column 'y'\. It has 'id;year;y;x'"):
        pq.QuantReg("y ~ x", pd.DataFrame({"id;year;y;x": ["1;1980;2;3"]}))


def test_a_missing_value_does_not_turn_year_labels_into_floats(panel):
    panel["t"] = panel.t.mask(panel.index == 0)
    assert pq.QuantReg("y ~ C(t)", panel).panel.terms[1] == "C(t)[T.1]"


def test_what_is_not_one_column_of_real_numbers_is_refused(panel):
    with pytest.raises(pq.DataError, match="outcome must be one numeric column"):
        pq.QuantReg("kind ~ x", panel)
    with pytest.raises(pq.DataError, match="x holds complex"):
        pq.QuantReg("y ~ x", panel.assign(x=panel.x + 1j))
    with pytest.raises(pq.DataError, match="several columns named 'x'"):
        pq.QuantReg("y ~ x", panel.rename(columns={"v": "x"}))
    with pytest.raises(pq.DataError, match="DataFrame, not ndarray"):
        pq.QuantReg("y ~ x", panel.to_numpy())


def test_statas_missing_codes_are_missing(men, tmp_path):
    men.to_stata(tmp_path / "men.dta", write_index=False)
    coded = fit(pd.read_stata(tmp_path / "men.dta", convert_missing=True))
    assert coded.dropped_rows == 5
    assert_allclose(coded.params, fit(men).params)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "date32[pyarrow]", object])
@pytest.mark.parametrize(
    "term",
    [
        "I(year >= 1976)",
        "I(year >= '1976-01-01')",
        "np.maximum(year - 1976, 0)",
        "I(year.between(1976, 2050))",
        "I(year.dt.year)",
    ],
)
def test_a_date_is_not_taken_for_a_calendar_year(panel, term, dtype):
    # read_stata makes dates of a %ty year, and day 1976 falls in 1975.
    panel["year"] = pd.to_datetime((1973 + panel.t).astype(str)).astype(dtype)
    with pytest.raises(pq.DataError, match="year holds dates"):
        pq.PanelQR(f"y ~ {term}", panel, "id")


def test_a_numeric_year_can_be_compared(panel):
    fit = pq.PooledLS("y ~ I(year >= 1976)", panel.assign(year=1973 + panel.t)).fit()
    assert fit.params["mean"].Intercept == pytest.approx(panel.y[panel.t < 3].mean())


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "date32[pyarrow]"])
def test_date_dummies_are_named_by_the_day(panel, dtype):
    panel["date"] = pd.to_datetime((1973 + panel.t).astype(str)).astype(dtype)
    panel.loc[0, "date"] = None
    fit = pq.PooledLS("y ~ C(date)", panel).fit()
    assert fit.params.index[1] == "C(date)[T.1974-01-01]"
    for rows in (panel[1:2], pd.DataFrame({"date": ["1974-01-01"]})):
        assert_allclose(fit.predict(rows), panel.y[panel.t == 1].mean())
