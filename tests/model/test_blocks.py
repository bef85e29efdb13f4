"""Blocks after the bar, against dummies, cvxpy by hand, and closed forms."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pqr_cvx as pq

SOLVERS = ["structured", "clarabel", "highs"]
TAUS = [0.3, 0.75]


def matched(seed=0, workers=30, firms=6, islands=1):
    """Workers seen 3 to 7 times, who move among the firms of their own island."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(3, 8, workers)
    i = np.repeat(np.arange(workers), sizes)
    firm = rng.integers(firms, size=len(i)) + firms * (i % islands)
    x, v, u = rng.normal(size=(3, len(i)))
    y = rng.normal(size=workers)[i] + rng.normal(size=firms * islands)[firm] + x - v / 2 + u
    t = np.concatenate([np.arange(size) for size in sizes])
    columns = {"id": i, "t": t, "firm": [f"f{k}" for k in firm], "state": i % 3, "x": x, "v": v}
    return pd.DataFrame(columns | {"y": y, "w": rng.uniform(0.5, 2, len(i))})


DUMMIES = {
    "firm": "C(firm)",
    "firm + t": "C(firm) + C(t)",
    "state:t": "C(state):C(t)",
    "state^t + firm": "C(state):C(t) + C(firm)",
    "state[x]": "C(state):x",
    "id[x] + firm": "C(id):x + C(firm)",
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("bar", DUMMIES)
def test_a_block_gives_the_fit_of_its_dummies(bar, solver):
    data, options = matched(islands=2), {"quantiles": TAUS, "weights": "w"}
    blocks = pq.PanelQR(f"y ~ x + v | {bar}", data, "id", **options).fit(solver=solver)
    formula = f"y ~ x + v + {DUMMIES[bar]}"
    dummies = pq.PanelQR(formula, data, "id", drop_absorbed=True, **options).fit()
    assert blocks.objective == pytest.approx(dummies.objective, rel=1e-7)
    assert_allclose(blocks.params.loc["v"], dummies.params.loc["v"], atol=1e-4)
    loss = blocks.loss.value(blocks.resids.to_numpy(), data.w.to_numpy())
    assert loss == pytest.approx(blocks.objective, rel=1e-6)


def by_hand(data, penalty, shared_firms):
    worker, firm = (pd.get_dummies(data[name]).to_numpy(float) for name in ("id", "firm"))
    alpha, slope = cp.Variable(worker.shape[1]), cp.Variable((worker.shape[1], 2))
    psi, loss = cp.Variable((firm.shape[1], 1 if shared_firms else 2)), 0
    for k, tau in enumerate(TAUS):
        fit = np.c_[np.ones(len(data)), data.x] @ cp.Variable(2) + worker @ alpha
        fit += firm @ psi[:, k % psi.shape[1]] + cp.multiply(data.x, worker @ slope[:, k])
        r = data.y.to_numpy() - fit
        loss += cp.sum(cp.maximum(tau * r, (tau - 1) * r)) / 2
    return cp.Problem(cp.Minimize(loss + penalty(alpha, psi, slope))).solve("CLARABEL")


def pairs(values):
    i, j = np.triu_indices(values.shape[0], 1)
    return cp.sum(cp.abs(values[i] - values[j])) / values.shape[0]


class BySize(pq.Penalty):
    def expression(self, effects, panel):
        return cp.sum(cp.abs(effects).T @ (1 / panel.sizes))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_any_penalty_goes_on_any_block(solver, shared):
    data = matched()
    sizes = data.firm.value_counts().sort_index().to_numpy()
    effects = {"firm": "shared" if shared else "by_quantile"}
    model = pq.PanelQR("y ~ x | firm + id[x]", data, "id", quantiles=TAUS, effects=effects)
    penalty = pq.L1(0.5, on="id") + BySize(9, on="firm") + pq.Fused(1.5, on="id[x]")
    expected = by_hand(
        data,
        lambda a, psi, s: cp.norm1(a) / 2 + 9 * cp.sum((1 / sizes) @ cp.abs(psi)) + 1.5 * pairs(s),
        shared,
    )
    fit = model.fit(penalty, solver=solver)
    assert fit.objective == pytest.approx(expected, rel=1e-6)
    assert model.problem(penalty).solve("CLARABEL") == pytest.approx(expected, rel=1e-6)
    assert fit.blocks["firm"].shape == ((6,) if shared else (6, 2))
    assert fit.blocks["firm"].index.tolist() == sorted(set(data.firm))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(2, 12))
def test_least_squares_is_the_regression_on_all_the_dummies(seed, islands, firms):
    data = matched(seed, firms=firms, islands=islands)
    fit = pq.PanelLS("y ~ x + v | id + firm + t", data, weights="w").fit()
    D = np.hstack([data[["x", "v"]], *(pd.get_dummies(data[g]) for g in ("id", "firm", "t"))])
    root = np.sqrt(data.w.to_numpy())
    b = np.linalg.lstsq(D.astype(float) * root[:, None], data.y * root)[0]
    assert_allclose(fit.params["mean"][1:], b[:2], atol=1e-6)
    assert_allclose(fit.fitted_values["mean"], D.astype(float) @ b, atol=1e-5)


def test_least_squares_matches_pyfixest(wages):
    # pyfixest 0.60: feols("lwage ~ union + married + hours | nr + year + job", unbalanced)
    unbalanced = wages[(wages.nr + wages.year) % 5 > 0].copy()
    unbalanced["job"] = unbalanced.filter(regex=r"^occ\d").to_numpy().argmax(axis=1)
    fit = pq.PanelLS("lwage ~ union + married + hours | nr + year + job", unbalanced).fit()
    assert_allclose(
        fit.params["mean"][1:], [0.0872634187, 0.0615042654, -0.000125836911], rtol=1e-6
    )


def test_every_solver_reports_the_same_normalised_values():
    data = matched(islands=3, workers=45)
    model = pq.PanelLS("y ~ x | firm + id[x]", data, "id", weights="w")
    first, second = (model.fit(solver=solver) for solver in SOLVERS[:2])
    assert_allclose(first.params, second.params, atol=1e-6)
    for name in ("id", "firm", "id[x]"):
        assert_allclose(first.blocks[name], second.blocks[name], atol=1e-5)
    firm = first.blocks["firm"]["mean"][data.firm].to_numpy()
    by_island = (data.w * firm).groupby(data.id % 3).sum()
    assert_allclose(by_island, 0, atol=1e-6)


def test_predictions_follow_the_blocks_and_stay_within_connected_sets():
    data = matched(islands=2)
    fit = pq.PanelQR("y ~ x | firm + state[x]", data, "id", quantiles=TAUS).fit()
    assert_allclose(fit.predict(data), fit.fitted_values, atol=1e-9)
    moves = pd.DataFrame({"id": 0, "state": 0, "x": 1.0, "firm": ["f1", "f2", "f7"]})
    predicted, firms = fit.predict(moves), fit.blocks["firm"]
    assert_allclose(predicted.loc[1] - predicted.loc[0], firms.loc["f2"] - firms.loc["f1"])
    assert predicted.loc[2].isna().all()  # worker 0 belongs to the other island
    with pytest.raises(pq.DataError, match="was not in the fitted sample"):
        fit.predict(moves.assign(firm="new"))


def test_a_hundred_thousand_levels_are_no_obstacle():
    rng, n = np.random.default_rng(0), 100_000
    data = pd.DataFrame({"g": np.tile(np.arange(n), 2), "id": rng.integers(50, size=2 * n)})
    data["x"] = rng.normal(size=2 * n)
    data["y"] = 2 * data.x + rng.normal(size=n)[data.g] + rng.normal(size=2 * n)
    fit = pq.PanelLS("y ~ x | g", data, "id").fit(pq.L2(1, on="g"))
    assert fit.params.loc["x", "mean"] == pytest.approx(2, abs=0.02)
    assert len(fit.blocks["g"]) == n


def test_unknown_blocks_are_listed():
    model = pq.PanelQR("y ~ x | firm + state:t", matched(), "id")
    with pytest.raises(pq.PenaltyError, match=r"no block 'frm'.*effects.*firm.*state:t"):
        model.fit(pq.L1(on="frm"))
    with pytest.raises(pq.DataError, match=r"'frm'.*'effects' and 'firm'"):
        pq.PanelQR("y ~ x | firm", matched(), "id", effects={"frm": "shared"})
    assert model.fit(pq.L2(on="state ^ t")).objective > model.fit().objective


def test_a_term_that_a_block_absorbs_is_named_unless_the_block_is_penalized():
    data = matched().assign(size=lambda d: d.firm.str[1:].astype(int) ** 2)
    model = pq.PanelQR("y ~ x + size | firm", data, "id")
    with pytest.raises(pq.DataError, match="size does not vary within firm"):
        model.fit()
    assert model.fit(pq.L2(on="firm")).rests_on_penalty == ["size"]


def test_the_summary_and_the_plot_show_the_blocks():
    model = pq.PanelQR("y ~ x | firm", matched(), "id", quantiles=TAUS)
    fit = model.fit(pq.L1(100, on="firm"))
    text = str(fit.summary())
    assert "id (30, shared), firm (6, by quantile)" in text
    assert dict(fit.summary().facts)["Zeros in firm"] == "6 of 6"
    assert fit.plot_effects(on="firm").get_xlabel() == "firm"
    assert fit.plot_effects(5, on="firm").get_xlabel() == "Effect of firm"


def test_quantiles_with_effects_of_their_own_do_not_cross_under_the_recipe():
    def no_crossing(v):
        return [cp.diff(v.fitted, axis=1) >= 0]

    options = {"quantiles": [0.4, 0.5, 0.6], "effects": "by_quantile"}
    free = pq.PanelQR("y ~ x + v | firm", matched(), "id", **options).fit()
    held = pq.PanelQR("y ~ x + v | firm", matched(), "id", constraints=no_crossing, **options).fit()
    assert free.crossing_share > 0.05
    assert held.crossing_share == 0
