"""Designs are formulaic's, whether they are held dense or sparse."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import pqr_cvx as pq
from pqr_cvx.arrays import dense
from pqr_cvx.data import design
from pqr_cvx.data.sample import build

FACTORS = [
    *("x", "v", "kind", "region", "I(x**2)", "poly(v, 2)", "bs(w, df=4)", "C(x > 0)"),
    *("C(t, Treatment(2))", "C(kind, Sum)", "C(region, levels=['W', 'S', 'N', 'E'])"),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_give_formulaics_columns(panel, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    terms = [
        rng.choice([":", "*", "/"]).join(rng.choice(FACTORS, rng.integers(1, 4), replace=False))
        for _ in range(rng.integers(1, 4))
    ]
    side = rng.choice(["", "0 + ", "-1 + "]) + " + ".join(terms) + rng.choice(["", " - x + z"])
    monkeypatch.setattr(design, "DENSE_COLUMNS", 1 if seed % 2 else np.inf)
    monkeypatch.setattr(design, "SPARSE_SHARE", 2)
    sample, expected = (
        build(f"y ~ {side}", panel, effects=False),
        formulaic.model_matrix(side, panel),
    )
    source = sample.panel.source
    assert list(source.terms) == list(expected.columns)
    assert_allclose(dense(source.X), expected.to_numpy(float)[source.positions], atol=1e-12)
    assert_allclose(dense(sample.new_rows(panel, "raise", False).X), expected, atol=1e-12)
    assert_allclose(dense(sample.panel.design), dense(source.X @ source.basis), atol=1e-6)


def firms(rows, levels):
    rng = np.random.default_rng(0)
    y, x = rng.normal(size=(2, rows))
    who, t = np.divmod(np.arange(rows), 10)
    firm = rng.permutation(rows) % levels
    return pd.DataFrame({"y": y, "x": x, "id": who, "year": 1980 + t, "firm": firm})


def test_thousands_of_dummies_are_never_dense():
    data = firms(50_000, 3000)
    tracemalloc.start()
    panel = build("y ~ x + C(firm) + C(firm):x", data, entity="id", effects=True).panel
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # a dense copy takes 2,400 MB
    assert panel.design.shape == (50_000, 6000)
    assert all(m.format == "csr" for m in (panel.design, panel.source.X, panel.source.basis))
    assert isinstance(build("y ~ C(year)", data, effects=False).panel.design, np.ndarray)


def test_a_sparse_design_fits_and_predicts_as_least_squares_does():
    data = firms(1200, 120)
    fit = pq.PooledLS("y ~ x + year + I(year**2) + C(firm)", data).fit()
    assert sparse.issparse(fit.sample.panel.design)
    t = data.year - 1980
    X = np.column_stack([data.x, t, t**2, pd.get_dummies(data.firm)]).astype(float)
    b = np.linalg.lstsq(X, data.y)[0]
    assert_allclose(fit.params["mean"][["x", "I(year ** 2)"]], b[[0, 2]], atol=1e-7)
    assert_allclose(fit.predict(data.head(5))["mean"], X[:5] @ b, atol=1e-6)


def test_means_of_a_sparse_design_are_those_of_pandas():
    data = firms(1200, 120)
    sample = build("y ~ x + C(firm)", data, entity="id", time="year", effects=True, correlated=True)
    expected = pd.get_dummies(data[["x", "firm"]], columns=["firm"], drop_first=True, dtype=float)
    expected = expected.groupby(data.id).transform("mean")
    assert_allclose(sample.panel.X[:, sample.averaged], expected, atol=1e-12)
    new = sample.new_rows(data.assign(id=data.id.replace(3, -1)), "zero", effects=True)
    assert_allclose(dense(new.X), sample.panel.X, atol=1e-12)


def test_thousands_of_named_columns_may_outnumber_the_rows():
    names = [f"x{j}" for j in range(3000)]
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3001)), columns=["y", *names])
    panel = build(f"y ~ {' + '.join(names)} + I(x0**2) - x1", data, effects=False).panel
    assert panel.terms == ("Intercept", "x0", *names[2:], "I(x0 ** 2)")
    assert_array_equal(panel.X[:, -2], panel.column("x2999"))
    assert_allclose(panel.design, panel.X @ panel.source.basis, atol=1e-12)


@pytest.mark.parametrize("terms", ["C(firm)", "text", "C(id):C(year)"])
def test_too_many_dummies_are_sent_to_the_bar(terms):
    data = firms(22_000, 11_000)
    with pytest.raises(pq.DataError, match=r"makes .* columns.*10,000 dummies.*after a bar"):
        pq.QuantReg(f"y ~ x + {terms}", data.assign(text="f" + data.firm.astype(str)))


@pytest.mark.parametrize("terms", ["x", "C(id):poly(x, 2)"])
def test_a_design_beyond_memory_is_refused_before_it_is_made(monkeypatch, terms):
    monkeypatch.setattr(design, "_memory", lambda: 1e9)
    monkeypatch.setattr(design, "COPIES", 1e6)
    with pytest.raises(pq.DataError, match=r"1,200 rows and \d+ columns needs about .* GB"):
        pq.QuantReg(f"y ~ {terms}", firms(1200, 5))


@pytest.mark.parametrize(
    ("terms", "spare"),
    [
        ("C(year) + C(year, Treatment(1983)):black", ["C(year, Treatment(1983))[1983]:black"]),
        ("black:C(year)", ["black:C(year)[1980]"]),
        ("C(year)*black", []),
    ],
)
def test_a_base_category_that_keeps_its_column_is_spare(wages, terms, spare):
    source = build(f"lwage ~ {terms}", wages, entity="nr", effects=True).panel.source
    assert [source.terms[j] for j in source.spare] == spare
