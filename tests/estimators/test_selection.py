"""Settings of an estimator of one's own, and cross-validation among whole models."""

import inspect

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


class Ridge(pq.Estimator):
    lam: float = 1.0
    seen: list = []  # noqa: RUF012

    def estimate(self, panel):
        return self.solve(panel, pq.L2(self.lam))


def test_annotated_attributes_are_keywords(panel):
    assert inspect.signature(Ridge).parameters["lam"].default == 1.0
    fit = Ridge("y ~ x", panel, "id", quantiles=0.3, lam=2).fit()
    expected = pq.PanelQR("y ~ x", panel, "id", quantiles=0.3).fit(pq.L2(2))
    assert_allclose(fit.params, expected.params)
    with pytest.raises(TypeError, match="lamda"):
        Ridge("y ~ x", panel, "id", lamda=2)


def test_models_are_scored_as_a_models_own_penalties_are(panel):
    lams, model = [0, 0.3, 30], pq.PanelQR("y ~ x", panel, "id")
    expected = model.select(pq.L2(), lams=[0.01, 0.3, 30]).curve.criterion.to_numpy()[1:]
    own = pq.select({lam: Ridge("y ~ x", panel, "id", lam=lam) for lam in lams})
    fits = pq.select({lam: model.fit(pq.L2(lam)) for lam in lams})
    assert_allclose(own.curve.criterion.to_numpy()[1:], expected, rtol=1e-4)
    assert_allclose(fits.curve.criterion.to_numpy()[1:], expected, rtol=1e-4)
    assert own.best == own.lam == 0.3
    assert "choice repeated" in str(own.bootstrap(3).summary())


def test_formulas_that_sort_tied_rows_differently_hold_out_the_same_ones(panel):
    data = panel.assign(y=panel.y.round())
    curve = pq.select({f: pq.QuantReg(f, data, loss=pq.Expectile()) for f in ("y~x+z", "y~z+x")})
    assert np.ptp(curve.curve.criterion) < 1e-6


@pytest.mark.parametrize(
    ("outcome", "read"),
    [
        ("y", lambda panel: panel.y),
        ("y", lambda panel: panel.column("y")),
        ("y", lambda panel: panel.original.column("y")),
        ("y", lambda panel: np.concatenate([one.column("y") for one in panel.individuals()])),
        ("I(y - v)", lambda panel: panel.column("y") - panel.column("v")),
    ],
)
def test_an_estimator_with_its_own_fit_never_sees_a_held_out_outcome(panel, outcome, read):
    class Copy(pq.Estimator):
        def estimate(self, panel):
            return pq.Estimate(self.solve(panel).params, fitted=read(panel))

    formula = f"{outcome} ~ x"
    choice = pq.select({"copy": Copy(formula, panel, "id"), "own": Ridge(formula, panel, "id")})
    assert choice.best == "own"


def test_losses_are_compared_by_their_values(panel):
    def select(*options):
        models = [pq.QuantReg("y ~ x", panel, quantiles=[0.25, 0.5], **each) for each in options]
        return pq.select(dict(zip("ab", models, strict=True)), folds=2)

    check = {"loss": pq.CustomLoss(lambda r, tau: cp.pos(r) + (tau - 1) * r)}
    absolute = {"loss": pq.CustomLoss(lambda r, tau: cp.abs(r))}
    for different in [(check, absolute), ({}, {"quantile_weights": [1, 3]})]:
        with pytest.raises(pq.DataError, match="differ in their loss"):
            select(*different)
    assert np.ptp(select(check, {}).curve.criterion) < 1e-6


def test_a_draw_cannot_repeat_a_choice_among_formulas(panel):
    choice = pq.select({f: pq.PanelQR(f, panel, "id") for f in ("y ~ x", "y ~ x + v")})
    with pytest.raises(pq.InferenceError, match="differ in their formulas"):
        choice.bootstrap(3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda d: pq.PanelQR("y ~ lag(x)", d, "id", "t"), "differ in their rows"),
        (lambda d: pq.PanelQR("v ~ x", d, "id"), "differ in their rows, outcome"),
        (lambda d: pq.PanelQR("y ~ x", d, "id", quantiles=0.3), "their quantiles"),
        (lambda d: pq.UnconditionalQR("y ~ x", d, "id"), "no conditional fit"),
        (lambda d: pq.L1(), "dict of models"),
    ],
)
def test_models_that_cannot_be_compared_are_refused(panel, other, message):
    with pytest.raises(pq.DataError, match=message):
        pq.select({"one": pq.PanelQR("y ~ x", panel, "id"), "other": other(panel)})
