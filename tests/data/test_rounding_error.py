"""Each column's rounding error is that of the precision which the data really have."""

import io

import formulaic
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq


@pytest.fixture
def spending():
    """Nominal and real log spending, which differ by a function of the year."""
    rng = np.random.default_rng(0)
    who, t = np.divmod(np.arange(1200), 6)
    nominal = 8 + 0.3 * rng.normal(size=200)[who] + 0.05 * rng.normal(size=1200)
    real = nominal - np.log(1.03) * t**1.5
    columns = {"y": rng.normal(size=1200), "nominal": nominal, "real": real}
    return pd.DataFrame(columns | {"id": who, "year": 1990 + t})


def single(data):
    return data.astype({"nominal": "float32", "real": "float32"})


def printed(data, digits=None):
    return pd.read_csv(io.StringIO(single(data).to_csv(float_format=digits)))


ROUNDED = {
    "float32": single,
    "held as float64": lambda d: single(d).astype(float),
    "shortest digits": printed,
    "7 digits": lambda d: printed(d, "%.7g"),
    "9 digits": lambda d: printed(d, "%.9g"),
    "15 digits": lambda d: printed(d, "%.15g"),
}


def source(terms, data):
    return pq.PanelQR(f"y ~ {terms}", data, entity="id", time="year").panel.source


@pytest.mark.parametrize("hold", ROUNDED.values(), ids=ROUNDED)
@pytest.mark.parametrize(
    "term", ["real", "I(real - 8)", "np.exp(real)", "real:year", "diff(real)", "lag(np.log(real))"]
)
def test_the_error_is_near_the_true_one(spending, hold, term):
    rounded = source(term, hold(spending))
    true = np.sqrt(np.mean((rounded.X - source(term, spending).X)[:, 1] ** 2))
    assert rounded.rounding_error[0] == 0
    assert 0.6 < rounded.rounding_error[1] / true < 1.7


def test_exact_numbers_have_none(spending):
    data = spending.assign(
        year=spending.year.astype("float32"),
        eighths=1990 + spending.id / 8,
        price=spending.real.round(2),
        people=(spending.real * 1e6).round(),
        dose=spending.real.astype("float32"),
    )
    terms = "real + year + I(year**2) + eighths + price + people + I(dose > 8) + C(year)"
    assert source(terms, data).rounding_error is None


@pytest.mark.parametrize("hold", ROUNDED.values(), ids=ROUNDED)
@pytest.mark.parametrize("terms", ["real + nominal", "diff(real) + diff(nominal)"])
def test_columns_collinear_up_to_rounding_are_named(spending, hold, terms):
    with pytest.raises(pq.DataError, match="nominal"):
        pq.PanelLS(f"y ~ C(year) + {terms}", hold(spending), "id", "year").fit()


@pytest.mark.parametrize("hold", [lambda t: t.astype("float32"), lambda t: t.round(3)])
def test_a_polynomial_in_a_rounded_calendar_time_is_not_collinear(spending, hold):
    data = spending.assign(t=hold(1990 + spending.id % 24 / 12))
    raw, centred = (pq.PooledLS(f"y ~ t + I({t}**2)", data).fit() for t in ("t", "(t - 1990)"))
    assert raw.params.iloc[2, 0] == pytest.approx(centred.params.iloc[2, 0], rel=1e-5)


@pytest.mark.parametrize("digits", [None, "%.15g", "%.10f", "%.9f", "%.8g", "%.7g"])
def test_a_spline_basis_read_from_a_file_still_sums_to_one(spending, digits):
    basis = formulaic.model_matrix("0 + bs(real, df=5, include_intercept=True)", spending)
    spending[list("abcde")] = basis.to_numpy()
    data = pd.read_csv(io.StringIO(spending.to_csv(float_format=digits)))
    with pytest.raises(pq.DataError, match="involves Intercept, a, b, c, d and e"):
        pq.QuantReg("y ~ a + b + c + d + e", data).fit()


@pytest.mark.parametrize("level", [20_200_100, 1_600_000_000, 1e8 + 0.5])
def test_small_steps_from_a_large_level_are_exact(spending, level):
    data = spending.assign(stamp=level + spending.year - 1989)
    assert source("stamp", data).rounding_error is None
