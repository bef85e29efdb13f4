"""Penalties with steps: their closed forms, their invariances, and that nothing leaks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import pqr_cvx as pq
from pqr_cvx.fitting.tie_breaking import midpoints

CONCAVE = [
    pq.AdaptiveL1(0.31),
    pq.SCAD(0.83),
    pq.MCP(0.83),
    pq.Reweighted(lambda size: 1 / (1 + size), 0.83),
]
FUSED = [pq.Fused(0.43, adaptive=1), pq.Fused(2.9, neighbours=2)]
concave = pytest.mark.parametrize("penalty", CONCAVE, ids=repr)
stepped = pytest.mark.parametrize("penalty", CONCAVE + FUSED, ids=repr)


def model(data, formula="y ~ x + v"):
    return pq.PanelQR(formula, data, "id", "t", quantiles=[0.3, 0.6], weights="w")


def scad(z, c, a=3.7):
    """Fan and Li's (2001) thresholding rule."""
    middle = ((a - 1) * z - np.sign(z) * a * c) / (a - 2)
    return np.select([abs(z) <= 2 * c, abs(z) <= a * c], [soft(z, c), middle], z)


def firm(z, c, gamma=3):
    """That of Zhang's (2010) penalty."""
    return np.where(abs(z) <= gamma * c, soft(z, c) / (1 - 1 / gamma), z)


def soft(z, c):
    return np.sign(z) * np.maximum(abs(z) - c, 0)


@pytest.mark.parametrize(("kind", "rule"), [(pq.SCAD, scad), (pq.MCP, firm)])
def test_orthogonal_least_squares_gives_the_thresholding_rule(kind, rule):
    rng, N = np.random.default_rng(0), 60
    X = np.linalg.qr(np.c_[np.ones(N), rng.normal(size=(N, 5))])[0][:, 1:] * np.sqrt(N)
    y = X @ [0.1, 0.7, -1.3, 1.5, 4] + rng.normal(size=N) / 10
    data = pd.DataFrame(X * [1, 10, 100, 1, 0.01], columns=list("abcde")).assign(y=y)
    fit = pq.PooledLS("y ~ a + b + c + d + e", data).fit(kind(N, on="slopes", steps=40))
    standardised = fit.params["mean"][1:] * [1, 10, 100, 1, 0.01]
    assert_allclose(standardised, rule(X.T @ y / N, 0.5), atol=1e-3)
    assert fit.zero_slopes == 1


def test_a_constant_weight_is_the_lasso(panel, lp):
    fit = model(panel).fit(pq.Reweighted(lambda size: 2, 0.3))
    assert fit.objective == pytest.approx(lp(panel, ["x", "v"], [0.3, 0.6], None, 0.6, "w")[0])
    assert "a pilot fit, then 1" in str(fit.summary())


def test_the_adaptive_lasso_weighs_by_the_free_fit():
    data = pq.simulate.Design(n=41, T=9).draw(0)
    median, sizes = pq.PanelQR("y ~ x", data, "id"), []
    median.fit(pq.Reweighted(lambda size: sizes.append(size) or 1, steps=1))
    ratios = sizes[0][:, 0] / median.fit().effects.abs().where(lambda a: a > 0.05)
    assert_allclose(ratios.dropna(), 1, atol=0.15)  # the errors' deviation is one
    weights = pd.Series(1 / (sizes[0][:, 0] + 0.01))
    expected = median.fit(pq.L1(0.4, weights=weights)).objective
    assert median.fit(pq.AdaptiveL1(0.4)).objective == pytest.approx(expected)


@concave
@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_thresholds_follow_the_units_of_y(panel, penalty, unit):
    plain, scaled = (model(panel.assign(y=panel.y * u)).fit(penalty) for u in (1, unit))
    assert_allclose(scaled.params / unit, plain.params, atol=1e-4)
    assert 0 < scaled.zero_effects == plain.zero_effects < 24


@pytest.mark.parametrize("on", ["slopes", "id[x]"])
def test_the_units_of_x_do_not_matter(panel, on):
    plain, scaled = (
        model(panel.assign(x=panel.x * u), "y ~ x + v | id[x]").fit(
            pq.SCAD(0.7, on=on) + pq.AdaptiveL1(0.2, on="id[x]") + pq.L2(0.5)
        )
        for u in (1, 1e4)
    )
    assert_allclose(scaled.fitted_values, plain.fitted_values, atol=1e-4)


@stepped
def test_a_draw_repeats_every_step(panel, penalty, draw):
    fit, copies = model(panel).fit(penalty).bootstrap(2), draw(panel)
    expected = model(copies).fit(penalty).params.to_numpy()
    assert_allclose(fit.draws.iloc[-1][2:], expected.ravel()[2:], atol=1e-4)


@concave
@pytest.mark.parametrize("on", ["effects", "slopes"])
def test_weights_give_what_copies_give(panel, penalty, on):
    penalty = pq.L2(0.1) + (penalty if on == "effects" else pq.SCAD(penalty.lam * 9, on=on))
    method = model(panel).fit(penalty).method
    sample, counts = model(panel).panel, np.arange(24) % 3
    weighted = method(sample.reweighted(counts[sample.entity].astype(float)))
    copied = method(sample.take(np.repeat(np.arange(24), counts)))
    assert_allclose(weighted.params, copied.params, atol=1e-4)


@stepped
def test_the_problem_is_the_last_step_and_a_path_holds_the_same_fits(panel, penalty):
    objective = model(panel).fit(penalty).objective
    assert model(panel).problem(penalty).solve("CLARABEL") == pytest.approx(objective, rel=1e-6)
    assert model(panel).path(penalty, [0, 1, 3])[1].objective == pytest.approx(objective, rel=1e-5)


def test_cross_validation_keeps_few_false_effects():
    """Weights from the whole sample have seen the held-out rows, and so predict them."""
    honest = leaky = 0
    for seed in range(4):
        data = pq.simulate.Design(n=50, T=5).draw(seed)
        null = pq.PanelQR("y ~ x", data.assign(y=data.y - data.effect), "id")
        fixed = pq.L1(weights=1 / (null.fit().effects.abs() + 0.01))
        honest += 50 - null.select(pq.AdaptiveL1()).fit.zero_effects
        leaky += 50 - null.select(fixed).fit.zero_effects
    assert honest <= 3 and leaky >= 12


@pytest.mark.parametrize("penalty", [*FUSED, pq.SCAD(0.83)], ids=repr)
def test_one_outlier_cannot_move_the_first_step(panel, penalty):
    mild, wild = (
        model(panel.assign(y=panel.y.mask(panel.index == 20, value))).fit(penalty)
        for value in (30, 1e7)
    )
    assert_allclose(wild.params[1:], mild.params[1:], atol=1e-4)


@stepped
def test_a_time_invariant_term_is_no_part_of_the_first_effects(panel, penalty):
    plain, steep = (
        model(panel.assign(y=panel.y + k * panel.z), "y ~ x + z").fit(penalty) for k in (0, 50)
    )
    assert_allclose(steep.params.loc["z"] - 50, plain.params.loc["z"], atol=1e-3)


def test_a_zero_weight_leaves_a_slope_free(panel):
    fit = model(panel).fit(pq.SCAD(1e3, on="slopes", weights={"x": 1, "v": 0}))
    assert_allclose(fit.params.loc["v"], model(panel, "y ~ v").fit().params.loc["v"], atol=1e-5)


@pytest.mark.parametrize("shared", [True, False])
def test_a_midpoint_minimises_its_levels_loss(panel, shared):
    how = {"id[x]": "shared" if shared else "by_quantile"}
    fit = pq.PanelQR("y ~ x | id[x]", panel, "id", "t", quantiles=[0.3, 0.6], effects=how).fit()
    block, values = fit.block("id[x]")
    residuals = np.random.default_rng(0).normal(size=(len(panel), 2))
    found = midpoints(block, fit.loss, 0 * values, residuals).reshape(24, -1)
    for i, own in panel.groupby("id").indices.items():

        def cost(shift, own=own):
            left = residuals[own] - panel.x.to_numpy()[own, None] * shift
            return fit.loss.pointwise(left).sum(axis=0)

        least = optimize.minimize_scalar(lambda t: cost(t).sum() if shared else cost(t)[0]).fun
        reached = cost(found[(i - 100) // 7])
        assert (reached.sum() if shared else reached[0]) <= least + 1e-9


def test_an_even_median_is_taken_at_its_middle():
    data = pd.DataFrame({"id": [0, 0, 1, 1, 1, 1], "y": [1, 5, 0, 2, 3, 9.0]})
    fit = pq.PanelQR("y ~ 1", data, "id").fit()
    block = fit.block("effects")[0]
    assert midpoints(block, fit.loss, np.zeros(2), fit.panel.y[:, None]).tolist() == [3, 2.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pq.Reweighted(0.5), "function first"),
        (lambda: pq.Reweighted(lambda size: -size), "zero or more"),
        (lambda: pq.Reweighted(lambda size: 1 / size), r"weight of inf at a size of 0"),
        (lambda: pq.Reweighted(lambda size: 1 if size < 1 else 0), "np.where"),
        (lambda: pq.SCAD(a=2), "above 2"),
        (lambda: pq.MCP(gamma="3"), "above 1"),
        (lambda: pq.AdaptiveL1(steps=0), "at least 1"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_refused(panel, make, message):
    with pytest.raises(pq.PqrError, match=message):
        model(panel[panel.id > 100]).fit(make())
