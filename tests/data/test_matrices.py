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
        pq.QuantReg(f"y ~ {side}", panel).sample,
        formulaic.model_matrix(side, panel),
    )
    source = sample.panel.source
    assert list(source.terms) == list(expected.columns)
    assert_allclose(dense(source.X), expected.to_numpy(float)[source.positions], atol=1e-12)
    assert_allclose(dense(sample.new_rows(panel, "raise", False).X), expected, atol=1e-12)
    assert_allclose(dense(sample.panel.design), dense(source.X @ source.basis), atol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x, df=5, include_intercept=True)",
        "0 + bs(x, df=5, include_intercept=True) + kind",
        "bs(x, df=4, include_intercept=True) * kind",
        "v + v:bs(x, df=4, include_intercept=True)",
        "0 + hashed(w, levels=2)",
        "0 + C(kind, spans_intercept=False)",
        "C(t, Poly) + C(kind, contr.helmert):x",
        "C(kind, [[1], [0], [-1]])",
        "C(kind, {'a': [1, 0, 0], 'bc': [0, 1, -1]})",
    ],
)
def test_bases_and_codings_have_formulaics_columns_and_full_rank(panel, terms):
    fit, expected = pq.PooledLS(f"y ~ {terms}", panel).fit(), formulaic.model_matrix(terms, panel)
    X = expected.to_numpy(float)
    assert fit.params.index.tolist() == list(expected.columns)
    assert np.linalg.matrix_rank(X) == X.shape[1]
    assert_allclose(fit.params["mean"], np.linalg.lstsq(X, panel.y)[0], atol=1e-7)
    assert_allclose(fit.predict(panel[5:8]), fit.fitted_values[5:8])


def firms(rows, levels):
    rng = np.random.default_rng(0)
    y, x = rng.normal(size=(2, rows))
    who, t = np.divmod(np.arange(rows), 10)
    firm = rng.permutation(rows) % levels
    return pd.DataFrame({"y": y, "x": x, "id": who, "year": 1980 + t, "firm": firm})


def test_thousands_of_dummies_are_never_dense():
    data = firms(50_000, 3000)
    tracemalloc.start()
    panel = pq.PanelQR("y ~ x + C(firm) + C(firm):x", data, entity="id").panel
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # a dense copy takes 2,400 MB
    assert panel.design.shape == (50_000, 6000)
    assert all(m.format == "csr" for m in (panel.design, panel.source.X, panel.source.basis))
    assert isinstance(pq.QuantReg("y ~ C(year)", data).panel.design, np.ndarray)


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
    panel = pq.QuantReg(f"y ~ {' + '.join(names)} + I(x0**2) - x1", data).panel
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
    ("terms", "references"),
    [
        ("C(year) + C(year, Treatment(1983)):black", ["C(year, Treatment(1983))[1983]:black"]),
        ("black:C(year)", ["black:C(year)[1980]"]),
        ("C(year)*black", []),
    ],
)
def test_a_reference_level_that_keeps_its_column_is_marked(wages, terms, references):
    source = pq.PanelQR(f"lwage ~ {terms}", wages, entity="nr").panel.source
    assert [source.terms[j] for j in source.reference_columns] == references
