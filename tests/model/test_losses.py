"""One contract for every loss, and each one's own outside values."""

import inspect

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pqr_cvx as pq


def tube(r, tau):
    return tau * cp.pos(r - 0.3) + (1 - tau) * cp.neg(r + 0.3)


PUBLIC = [v for v in vars(pq).values() if inspect.isclass(v) and issubclass(v, pq.Loss)]
LOSSES = [kind() for kind in PUBLIC if kind not in (pq.Loss, pq.CustomLoss)] + [
    pq.CustomLoss(tube),
    pq.CustomLoss(lambda r, tau: cp.huber(r, 0.5) + (tau - 0.5) * r + 1, name="Huber"),
    pq.CustomLoss(lambda r, tau: cp.maximum(cp.square(r - tau), cp.abs(r)), name="Reverse"),
]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=repr)


def model(data, loss):
    quantiles = 0.5 if isinstance(loss, pq.Squared) else [0.3, 0.8]
    return pq.PanelQR("y ~ x + v", data, "id", "t", quantiles=quantiles, loss=loss, weights="w")


def test_the_contract_finds_every_loss():
    assert {type(loss) for loss in LOSSES} == set(PUBLIC) - {pq.Loss}
    assert {pq.Check, pq.Expectile, pq.Smoothed, pq.Squared} <= set(PUBLIC)


@each_loss
@pytest.mark.parametrize("penalty", [None, pq.L1(0.4), pq.L2(0.7)], ids=repr)
def test_the_structured_solver_and_clarabel_reach_the_declared_optimum(panel, loss, penalty):
    declared = model(panel, loss).problem(penalty).solve("CLARABEL")
    for solver in ("auto", "structured", "clarabel"):
        fit = model(panel, loss).fit(penalty, solver=solver)
        assert fit.solver in (("sweeping", "structured") if solver == "auto" else (solver,))
        assert fit.objective == pytest.approx(declared, rel=1e-6)


@each_loss
def test_a_loss_gets_paths_selection_errors_and_a_summary(panel, loss):
    own = model(panel, loss)
    assert own.path(pq.L1(), lams=[0, 1e3])[1].zero_effects == 24
    fit = own.select(pq.L1(), by="cv", lams=[0, 0.5, 2, 1e3], folds=2).fit.bootstrap(9)
    assert (fit.std_errors.loc["x"] > 0.01).all()
    assert fit.pseudo_r2.between(0.1, 1).all()
    assert loss.description.partition("(")[0] in str(fit.summary())


@each_loss
def test_a_constant_has_a_pseudo_r2_of_zero(panel, loss):
    taus = 0.5 if isinstance(loss, pq.Squared) else 0.3
    fit = pq.QuantReg("y ~ 1", panel, quantiles=taus, loss=loss, weights="w").fit()
    assert_allclose(fit.pseudo_r2, 0, atol=1e-7)


ATOMS = [
    lambda u, m: cp.abs(u),
    lambda u, m: cp.pos(u),
    lambda u, m: cp.square(u),
    lambda u, m: cp.square(cp.neg(u)),
    lambda u, m: cp.huber(u, m),
    lambda u, m: cp.maximum(m * u, -u / 2, m),
    lambda u, m: cp.huber(cp.pos(u), m),
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6))
def test_the_pieces_read_from_an_expression_add_up_to_it(seed):
    rng = np.random.default_rng(seed)
    parts = [(ATOMS[k], *rng.uniform(0.2, 2, 3), rng.normal()) for k in rng.integers(7, size=3)]

    def function(r, tau):
        return sum(c * atom(a * r - b * tau, m) for atom, a, c, m, b in parts) + tau * r

    r = np.linspace(-9, 9, 181)
    expected = np.transpose([function(cp.Constant(r), tau).value for tau in (0.2, 0.5)])
    pieces = pq.CustomLoss(function).at([0.2, 0.5]).pieces
    assert_allclose(pieces.value(r[:, None]), expected, atol=1e-9)


def test_expectiles_balance_their_weighted_residuals(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.1, 0.8], loss=pq.Expectile()).fit()
    r = fit.resids.to_numpy()
    score = np.abs(np.array([0.1, 0.8]) - (r < 0)) * r
    assert_allclose(np.c_[np.ones(235), engel.income / 1000].T @ score / 235, 0, atol=1e-4)


def test_smoothing_tends_to_the_check_loss_and_to_least_squares(engel):
    def slope(bandwidth):
        fit = pq.QuantReg("foodexp ~ income", engel, loss=pq.Smoothed(bandwidth)).fit()
        return fit.params.loc["income", 0.5]

    assert slope(1e-3) == pytest.approx(0.56018055, abs=1e-5)  # quantreg 5.94
    assert slope(1e4) == pytest.approx(0.48517842, abs=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_the_default_bandwidth_follows_the_units_and_ignores_a_wild_outcome(panel, unit):
    plain, rescaled = (model(panel.assign(y=panel.y * u), pq.Smoothed()) for u in (1, unit))
    assert rescaled.loss.bandwidth == pytest.approx(unit * plain.loss.bandwidth)
    assert_allclose(rescaled.fit().params[1:] / unit, plain.fit().params[1:], rtol=1e-5)
    wild = model(panel.assign(y=panel.y.mask(panel.index == 20, 1e9)), pq.Smoothed())
    assert wild.loss.bandwidth == pytest.approx(plain.loss.bandwidth, rel=0.4)


def test_a_loss_with_cones_runs_on_clarabel(panel):
    own = model(panel, pq.CustomLoss(lambda r, tau: cp.logistic(-4 * r) / 4 + tau * r))
    fit = own.fit(pq.L1(0.5))
    assert fit.solver == "clarabel"
    assert fit.objective == pytest.approx(own.problem(pq.L1(0.5)).solve("CLARABEL"), rel=1e-6)
    assert fit.pseudo_r2.between(0.1, 1).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda r, tau: cp.sqrt(cp.abs(r)), "The loss Mine is not convex"),
        (lambda r, tau: cp.sum(cp.abs(r)), "Mine must return one cvxpy value for each residual"),
        (lambda r, tau: np.abs(r), "The loss Mine failed"),
        (lambda r: cp.abs(r), "The loss Mine failed"),
        (lambda r, tau: cp.pos(cp.abs(r) - cp.Variable()), "Mine has a cp.Variable of its own"),
        (lambda r, tau: cp.huber(r, cp.Parameter(nonneg=True)), "has no value"),
    ],
)
def test_a_faulty_loss_is_named(panel, function, message):
    with pytest.raises(pq.PenaltyError, match=message):
        model(panel, pq.CustomLoss(function, name="Mine"))


@pytest.mark.parametrize("power", [1.5, 3, 4])
def test_a_power_loss_does_not_mind_a_regressor_far_from_zero(power):
    data = pq.simulate.Design(n=25, T=6).draw(0).eval("year = t + 1980")
    loss = pq.CustomLoss(lambda r, tau: cp.power(cp.abs(r), power))
    near, far = (pq.PanelQR(f"y ~ x + {t}", data, "id", loss=loss).fit() for t in ("t", "year"))
    assert far.objective == pytest.approx(near.objective, rel=1e-6)
    assert_allclose(far.params[1:], near.params[1:], atol=1e-3)


@pytest.mark.parametrize("parent", [pq.Check, pq.Expectile, pq.Squared])
def test_a_subclass_of_a_built_in_loss_is_its_own_expression(parent):
    class Huber(parent):
        def __init__(self, bend=1.0):
            self.bend = bend

        def expression(self, r, tau):
            return cp.huber(r, self.bend)

    ours, plain = (
        pq.QuantReg("foodexp ~ income", pq.datasets.engel(), loss=loss).fit()
        for loss in (Huber(80.0), pq.CustomLoss(lambda r, tau: cp.huber(r, 80.0)))
    )
    assert_allclose(ours.params, plain.params, rtol=1e-6)
    assert_allclose(ours.pseudo_r2, plain.pseudo_r2, rtol=1e-6)
    assert_allclose(ours.asymptotic().std_errors, plain.asymptotic().std_errors, rtol=1e-5)
    assert "Huber()" in str(ours.summary())


@pytest.mark.parametrize("loss", [pq.Check(), pq.Expectile(), pq.Smoothed(0.5)], ids=repr)
def test_an_individual_seen_once_gets_the_effect_of_least_loss(loss):
    data = pq.simulate.Design(n=20, T=6).draw(1).query("id > 0 or t == 0")
    fit = pq.PanelQR("y ~ x", data, "id", quantiles=[0.1, 0.6, 0.7], loss=loss).fit()
    own = fit.resids.to_numpy()[0]
    costs = fit.loss.pointwise(own - np.linspace(-2, 2, 4001)[:, None]) @ fit.loss.weights
    assert costs[2000] <= costs.min() + 1e-10


def test_quantiles_that_differ_only_by_rounding_are_a_repeat():
    with pytest.raises(pq.DataError, match="repeats a value"):
        pq.QuantReg("foodexp ~ income", pq.datasets.engel(), quantiles=[0.3, 0.1 + 0.2])


def check(r, tau):
    return cp.abs(r) / 2 + (tau - 0.5) * r


def huber(r, tau, h):
    return (tau - 0.5) * r + cp.huber(r, h) / (4 * h)


def logistic(r, tau, h):
    return tau * r + h * cp.logistic(-r / h)


def worst_fifth(r, tau):
    return cp.sum_largest(cp.abs(r), r.size // 5) / r.size + 0 * r


def fading(r, tau):
    return cp.multiply(np.linspace(2, 0.5, r.size), check(r, tau))


MEAN_CHECK = pq.CustomLoss(lambda r, tau: check(r, tau) / r.size)


@pytest.fixture(scope="module")
def balanced():
    return pq.simulate.Design(n=30, T=6, beta=1.0).draw(1)


@pytest.fixture(scope="module")
def unbalanced(balanced):
    """Three individuals are singletons, and others have lost a period or two."""
    return balanced.query("(id > 2 or t == 0) and t + id % 3 < 6")


def by_hand(data, function, taus, lam):
    """The objective and the first quantile's slope under a lasso, straight from cvxpy."""
    ids = np.unique(data.id, return_inverse=True)[1]
    a, b = cp.Variable(ids.max() + 1), cp.Variable((2, len(taus)))
    residuals = [data.y.values - a[ids] - b0 - b1 * data.x.values for b0, b1 in b.T]
    loss = sum(cp.sum(function(r, tau)) for r, tau in zip(residuals, taus, strict=True))
    objective = cp.Problem(cp.Minimize(loss / len(taus) + lam * cp.norm1(a))).solve("CLARABEL")
    return objective, b.value[1, 0]


def test_a_mean_loss_is_solved_as_written(balanced):
    fit = pq.PanelQR("y ~ x", balanced, "id", loss=MEAN_CHECK).fit(pq.L1(0.02))
    assert fit.solver == "structured"
    assert (round(fit.objective, 4), fit.zero_effects) == (0.4823, 30)


@pytest.mark.parametrize(
    "function",
    [
        MEAN_CHECK.function,
        lambda r, tau: huber(r, tau, r.size**-0.4),
        lambda r, tau: logistic(r, tau, r.size**-0.2) / r.size,
        lambda r, tau: cp.abs(r) + cp.square(r - cp.mean(r)),
        lambda r, tau: cp.abs(np.full((r.size, r.size), 0.01) @ r) + cp.abs(r),
        worst_fifth,
        fading,
    ],
)
def test_a_loss_that_reads_the_rows_agrees_with_cvxpy(unbalanced, function):
    loss, taus = pq.CustomLoss(function), [0.3, 0.6]
    declared = pq.PanelQR("y ~ x", unbalanced, "id", "t", quantiles=taus, loss=loss)
    expected, _ = by_hand(unbalanced, function, taus, 0.004)
    assert declared.fit(pq.L1(0.004)).objective == pytest.approx(expected, rel=1e-6)
    assert declared.problem(pq.L1(0.004)).solve("CLARABEL") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("form", [huber, logistic])
def test_a_bandwidth_in_the_size_gives_the_same_singletons_and_pseudo_r2(unbalanced, form):
    rule, number = (
        pq.PanelQR("y ~ x", unbalanced, "id", quantiles=[0.2, 0.6], loss=pq.CustomLoss(f)).fit()
        for f in (
            lambda r, tau: form(r, tau, r.size**-0.2) / r.size,
            lambda r, tau: form(r, tau, len(unbalanced) ** -0.2),
        )
    )
    assert rule.objective * len(unbalanced) == pytest.approx(number.objective, rel=1e-6)
    assert_allclose(rule.fitted_values, number.fitted_values, atol=2e-3)
    assert_allclose(rule.pseudo_r2, number.pseudo_r2, rtol=1e-4)


def test_a_mean_loss_is_cross_validated_like_the_sum(balanced):
    lams = np.array([0.1, 0.5, 2.0])  # each of three folds trains on 120 of the 180 rows
    mean, total = (
        pq.PanelQR("y ~ x", balanced, "id", loss=pq.CustomLoss(f)).select(
            pq.L2(), lams=lams / rows, folds=3
        )
        for f, rows in [
            (lambda r, tau: huber(r, tau, 0.3) / r.size, 120),
            (lambda r, tau: huber(r, tau, 0.3), 1),
        ]
    )
    assert_allclose(mean.curve["criterion"] * 180, total.curve["criterion"], rtol=1e-5)


@pytest.mark.parametrize("function", [lambda r, tau: cp.huber(r) / r.size, worst_fifth])
def test_a_draw_is_the_fit_on_the_resampled_rows(unbalanced, function):
    samples = []

    class Recorder(pq.Estimator):
        def estimate(self, panel):
            samples.append(pd.DataFrame({"id": panel.entity, "x": panel.X[:, 1], "y": panel.y}))
            return self.solve(panel)

    Recorder("y ~ x", unbalanced, "id", "t").fit().bootstrap(4, n_jobs=1, conventional=True)
    declared = pq.PanelQR("y ~ x", unbalanced, "id", "t", loss=pq.CustomLoss(function))
    draws = declared.fit(pq.L1(0.01)).bootstrap(4, n_jobs=1, conventional=True).draws
    expected = [by_hand(sample, function, [0.5], 0.01)[1] for sample in samples[1:]]
    assert_allclose(draws.to_numpy()[:, 1], expected, atol=1e-3)


@pytest.mark.parametrize("function", [worst_fifth, fading])
def test_the_pseudo_r2_of_a_loss_that_is_not_elementwise(balanced, function):
    loss = pq.CustomLoss(function)
    full, null = (
        pq.QuantReg(formula, balanced, "id", "t", loss=loss).fit() for formula in ("y ~ x", "y ~ 1")
    )
    assert full.pseudo_r2.item() == pytest.approx(1 - full.objective / null.objective, rel=1e-5)


def test_a_parameter_in_a_loss_is_read_at_every_fit(wages):
    bend = cp.Parameter(nonneg=True, value=0.01)
    loss = pq.CustomLoss(lambda r, tau: cp.huber(r, bend))
    declared = pq.QuantReg("lwage ~ union + exper", wages, loss=loss)
    narrow = declared.fit()
    bend.value = 5.0
    for fit, value in [(narrow, 0.01), (declared.fit(), 5.0)]:
        fixed = pq.CustomLoss(lambda r, tau, value=value: cp.huber(r, value))
        expected = pq.QuantReg("lwage ~ union + exper", wages, loss=fixed).fit()
        assert fit.objective == pytest.approx(expected.objective)
        assert_allclose(fit.pseudo_r2, expected.pseudo_r2)


@pytest.mark.parametrize(
    ("function", "elementwise", "ignores_size", "exchangeable"),
    [
        (check, True, True, True),
        (lambda r, tau: cp.norm(cp.vstack([r, np.ones(r.size)]), axis=0), True, True, True),
        (MEAN_CHECK.function, True, False, True),
        (lambda r, tau: logistic(r, tau, r.size**-0.4), True, False, True),
        (lambda r, tau: cp.multiply(np.ones(40), cp.abs(r)), True, False, True),
        (worst_fifth, False, False, True),
        (lambda r, tau: cp.abs(r) + cp.max(r), False, False, True),
        (fading, False, False, False),
    ],
)
def test_how_a_loss_treats_the_rows(function, elementwise, ignores_size, exchangeable):
    loss = pq.CustomLoss(function).at([0.3, 0.5]).for_rows(40)
    assert loss.is_elementwise == elementwise
    assert (loss.ignores_size, loss.is_exchangeable) == (ignores_size, exchangeable)
