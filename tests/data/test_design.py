"""Absorbed columns, bad scaling, wild outcomes and degenerate data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

SOLVERS = ["auto", "clarabel", "highs"]


def fit(data, solver="auto", formula="y ~ x + v"):
    model = pq.PanelQR(formula, data, "id", quantiles=[0.3, 0.6], weights="w")
    return model.fit(pq.L1(0.37), solver=solver)


@pytest.mark.parametrize(
    ("terms", "named", "dropped"),
    [
        ("educ + black", "educ and black do not vary within nr", ["educ", "black"]),
        ("C(year) + exper", "a combination of C(year)[T.1981]", ["exper"]),
        ("exper + C(year)", "a combination of exper, C(year)[T.1981]", ["C(year)[T.1987]"]),
        ("C(year)*educ", "educ does not vary within nr", ["educ"]),
    ],
)
def test_absorbed_columns_are_named_or_dropped_from_the_right(wages, terms, named, dropped):
    formula, wages = f"lwage ~ union + {terms}", wages.head(800)
    model = pq.PanelQR(formula, wages, "nr")
    with pytest.raises(pq.DataError, match=r"drop_absorbed=True.*L1\(0.5\)") as caught:
        model.fit()
    assert named in str(caught.value)
    kept = pq.PanelQR(formula, wages, "nr", drop_absorbed=True).fit()
    assert kept.params.index.tolist() == [t for t in model.panel.terms if t not in dropped]
    assert kept.objective == pytest.approx(model.fit(pq.L1(0)).objective)
    assert f"Dropped as absorbed or collinear: {' and '.join(dropped)}." in str(kept.summary())


def test_collinear_columns_are_named(panel):
    panel["both"] = panel.x + 2 * panel.v
    with pytest.raises(pq.DataError, match=r"both: .*involves x, v and both"):
        pq.QuantReg("y ~ x + v + z + both", panel).fit()
    dropped = pq.QuantReg("y ~ x + v + both", panel, drop_absorbed=True).fit()
    assert_allclose(dropped.params, pq.QuantReg("y ~ x + v", panel).fit().params)


@pytest.mark.parametrize("value", [0, 3.7, "same"])
def test_a_constant_column_never_vanishes_unremarked(panel, value):
    with pytest.raises(pq.DataError, match=r"flat: .*drop_absorbed=True"):
        pq.QuantReg("y ~ x + flat", panel.assign(flat=value)).fit()
    dropped = pq.QuantReg("y ~ x + flat", panel.assign(flat=value), drop_absorbed=True).fit()
    assert "Dropped as absorbed or collinear: flat." in str(dropped.summary())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-6, 1), (1e9, 1), (1, 1e10), (1, 1e-8)])
def test_estimates_follow_the_units(panel, solver, x_unit, y_unit):
    plain, scaled = fit(panel), fit(panel.assign(x=panel.x * x_unit, y=panel.y * y_unit), solver)
    assert_allclose(scaled.params.mul([1, x_unit, 1], axis=0) / y_unit, plain.params, atol=1e-5)
    assert scaled.objective / y_unit == pytest.approx(plain.objective, rel=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_polynomial_in_the_calendar_year_is_not_singular(panel, solver):
    raw = fit(panel.assign(t=panel.t + 1980), solver, "y ~ x + t + I(t**2)")
    centred = fit(panel, formula="y ~ x + t + I(t**2)")
    assert raw.objective == pytest.approx(centred.objective, rel=1e-7)
    assert_allclose(raw.params.iloc[[1, 3]], centred.params.iloc[[1, 3]], atol=1e-5)


def test_nine_deciles_with_year_dummies(wages):
    taus = np.arange(1, 10) / 10
    result = pq.PanelQR("lwage ~ union + C(year)", wages, "nr", quantiles=taus).fit(pq.L1(0.5))
    # At an optimum with an intercept, a share τ of the residuals is negative.
    assert ((result.resids < -1e-6).mean() <= taus).all()
    assert ((result.resids < 1e-6).mean() >= taus).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("code", [1e9, -999_999_999_999])
def test_a_wild_outcome_counts_as_a_mild_outlier(panel, solver, code):
    wild, mild = (panel.y.mask(panel.index == 22, value) for value in (code, 30 * np.sign(code)))
    assert_allclose(
        fit(panel.assign(y=wild), solver).params, fit(panel.assign(y=mild)).params, atol=1e-5
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("column", ["y", "x"])
def test_a_large_constant_moves_only_the_intercept(panel, solver, column):
    moved = fit(panel.assign(**{column: panel[column] + 1e8}), solver)
    assert_allclose(moved.params[1:], fit(panel).params[1:], atol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_ties_a_constant_outcome_and_an_exact_fit(panel, lp, solver):
    tied = panel.assign(y=(panel.y > 2) * 1, x=panel.x.round(), v=panel.v.round())
    expected = lp(tied, ["x", "v"], [0.3, 0.6], lam=0.37, weights="w")[0]
    assert fit(tied, solver).objective == pytest.approx(expected, rel=1e-7)
    for b in ([5, 0, 0], [1, 2, -3]):
        exact = fit(panel.assign(y=b[0] + b[1] * panel.x + b[2] * panel.v), solver)
        assert_allclose(exact.params, np.c_[b, b], atol=1e-6)
        assert (exact.objective, exact.zero_effects) == (pytest.approx(0, abs=1e-6), 24)
        assert "24 of 24" in str(exact.summary())


def test_an_extreme_quantile_says_how_few_rows_lie_beyond(engel):
    result = pq.QuantReg("foodexp ~ 1", engel.head(20), quantiles=0.99).fit()
    assert result.params.iloc[0, 0] == pytest.approx(engel.foodexp[:20].max())
    assert "Only about 0.2 of 20 rows lie beyond τ = 0.99" in str(result.summary())
