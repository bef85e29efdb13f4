"""Powell's estimator, against its own moment conditions, another estimator and a known truth."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear
from scipy.special import expit

import pqr_cvx as pq

TAUS = [0.25, 0.6]


def nonadditive(n, T, seed=0):
    """y = U (1 + x), where x and the uniform rank U share an effect. The slope at τ is τ."""
    rng, (i, t) = np.random.default_rng(seed), np.divmod(np.arange(n * T), T)
    alpha = rng.random(n)[i]
    x, total = alpha + rng.random((2, n * T))
    rank = np.where(total < 1, total**2 / 2, 1 - (2 - total) ** 2 / 2)
    return pd.DataFrame({"id": i, "t": t, "x": x, "y": rank * (1 + x)})


def within(data, names):
    return data[names] - data.groupby("id")[names].transform("mean")


def test_ten_regressors_meet_the_unsmoothed_moment_conditions():
    data, names = nonadditive(400, 6).sample(frac=0.8, random_state=0), [f"x{j}" for j in range(10)]
    data[names] = np.random.default_rng(1).normal(size=(len(data), 10)) + data[["x"]].to_numpy()
    data["y"] += data[names].sum(axis=1) + data.t
    fit = pq.Powell("y ~ " + " + ".join(names), data, "id", "t", quantiles=TAUS).fit()
    for tau in TAUS:
        gamma = fit.params.loc["Intercept", tau] + fit.blocks["t"][tau][data.t].to_numpy()
        u = data.y - gamma - data[names] @ fit.params.loc[names, tau]
        z = np.c_[within(data, names), pd.get_dummies(data.t)]
        # As in any quantile regression, a row on the fit may count as below it in part.
        on_fit = u.abs() < 10 * fit.extras["bandwidth"][tau] + 1e-6
        moments = z.T @ (tau - ((u < 0) & ~on_fit))
        parts = lsq_linear(z[on_fit].T, moments, (0, 1), method="bvls")
        assert on_fit.sum() <= 2 * z.shape[1]
        assert np.abs(parts.fun).max() < 0.01


def test_it_is_instrumental_quantile_regression_with_demeaned_instruments():
    data = nonadditive(151, 3).iloc[4:]
    data = data.assign(v=np.random.default_rng(1).normal(size=len(data)))
    data[["zx", "zv"]] = within(data, ["x", "v"])
    ours = pq.Powell("y ~ x + v", data, "id", "t", quantiles=0.4).fit().asymptotic()
    formula = "y ~ C(t) + [x + v ~ zx + zv]"
    other = pq.InstrumentalQR(formula, data, "id", effects="none", quantiles=0.4).fit().asymptotic()
    slopes = ["x", "v"]
    assert_allclose(ours.params.loc[slopes], other.params.loc[slopes], atol=1e-5)
    assert_allclose(ours.std_errors.loc[slopes], other.std_errors.loc[slopes], rtol=0.01)


def test_the_slope_is_right_at_two_periods_where_additive_effects_are_not():
    data = nonadditive(20_000, 2)
    fit = pq.Powell("y ~ x", data, "id", "t", quantiles=[0.1, 0.9]).fit()
    assert_allclose(fit.params.loc["x"], [0.1, 0.9], atol=0.05)  # about three standard errors
    additive = pq.Canay("y ~ x", data.head(4000), "id", quantiles=0.1).fit()
    assert additive.params.loc["x", 0.1] > 0.3


def test_instruments_remove_endogeneity():
    rng, data = np.random.default_rng(1), nonadditive(3000, 3)
    z1, z2, shock = rng.normal(size=(3, len(data)))
    d = z1 + z2 + shock
    data = data.assign(z1=z1, z2=z2, d=d, y=2 * d + shock + data.id % 2)
    fit = pq.Powell("y ~ x + [d ~ z1 + z2]", data, "id", "t").fit()
    assert fit.params.loc["d", 0.5] == pytest.approx(2, abs=0.04)
    assert "First-stage F" in str(fit.summary())
    assert pq.Powell("y ~ x + d", data, "id", "t").fit().params.loc["d", 0.5] > 2.2


def test_estimates_ignore_units_row_order_and_one_wild_outcome(panel):
    def slopes(data, **options):
        fit = pq.Powell("y ~ x + v", data, "id", "t", quantiles=TAUS, **options).fit()
        return fit.params.loc[["x", "v"]].to_numpy()

    base, highest = slopes(panel), panel.y == panel.y.max()
    other = panel.assign(y=1e9 * (panel.y + 1e3 * panel.t), x=1e-6 * panel.x + 1)
    assert_allclose(slopes(other.sample(frac=1, random_state=0)) / [[1e15], [1e9]], base, atol=1e-4)
    mild, wild = (panel.assign(y=panel.y.mask(highest, value)) for value in (50, 1e30))
    assert_allclose(slopes(wild), slopes(mild), atol=1e-4)

    copies = pd.concat([panel, panel[panel.region == "N"].eval("id = -id")])
    weighted = panel.assign(w=1 + (panel.region == "N"))
    assert_allclose(slopes(weighted, weights="w"), slopes(copies), atol=1e-4)


def test_tied_outcomes_give_the_exact_root_and_no_formula(panel):
    exact = pq.Powell("y ~ x", panel.eval("y = 2 * x + t"), "id", "t").fit()
    assert exact.params.loc["x", 0.5] == pytest.approx(2)
    data = nonadditive(300, 4)
    data = data.assign(x=data.x > 1, y=(data.x > 1) + (2 * data.y / (1 + data.x)).round())
    fit = pq.Powell("y ~ x", data, "id", "t").fit()
    assert fit.params.loc["x", 0.5] == pytest.approx(1)
    with pytest.raises(pq.InferenceError, match="no density"):
        fit.asymptotic()


def test_a_dummy_with_few_rows_beyond_the_quantile_has_no_formula():
    data = nonadditive(120, 6).eval("treated = (id < 6) & (t > 2)")
    fit = pq.Powell("y ~ x + treated", data, "id", "t", quantiles=[0.1, 0.5]).fit().asymptotic()
    assert fit.withheld.drop("Intercept").index.tolist() == [("treated", 0.1)]


def test_a_root_is_found_where_regressors_vary_little_within_individuals():
    for seed in range(8):
        rng, data = np.random.default_rng(seed), nonadditive(40, 9)
        names = [f"x{j}" for j in range(5)]
        data[names] = 4 * rng.normal(size=(40, 5))[data.id] + rng.normal(size=(360, 5))
        data["y"] = 3 * rng.normal(size=40)[data.id] + rng.normal(size=360)
        fit = pq.Powell("y ~ " + " + ".join(names), data, "id", "t", quantiles=0.2).fit()
        z, smoothed = within(data, names), expit(-fit.resids[0.2] / fit.extras["bandwidth"][0.2])
        assert_allclose(z.T @ smoothed, 0, atol=1e-3)
        assert fit.extras["bandwidth"][0.2] < data.y.std() / np.sqrt(360)


def test_moment_conditions_without_a_root_are_an_error():
    # z raises every outcome but moves d for only 30%, so no slope can even out the medians.
    i, z = np.divmod(np.arange(200), 2)
    data = pd.DataFrame({"id": i, "z": z, "d": z * (i < 30), "y": z + np.linspace(0, 0.1, 200)})
    with pytest.raises(pq.SolverError, match="no solution"):
        pq.Powell("y ~ [d ~ z]", data, "id").fit()


def test_intervals_allow_for_selective_attrition():
    rng, (i, t) = np.random.default_rng(0), np.divmod(np.arange(6000), 6)
    alpha = rng.normal(size=1000)[i]
    x = alpha + t / 2 + rng.normal(size=6000)
    data = pd.DataFrame({"id": i, "t": t, "x": x, "y": x + alpha + rng.normal(size=6000)})
    fit = pq.Powell("y ~ x", data[(alpha > 0) | (t < 3)], "id", "t").fit().asymptotic()
    assert fit.params.loc["x", 0.5] < 0.8
    assert fit.reference.params.loc["x", 0.5] == pytest.approx(1, abs=0.06)
    assert fit.conf_int().upper["x", 0.5] > 1

    balanced = [pq.Powell("y ~ x", data, "id", "t", two_way=b).fit().params for b in (True, False)]
    assert_allclose(*balanced, atol=1e-5)


def test_a_balanced_panel_has_a_reference_fit_only_with_a_lagged_outcome():
    data = nonadditive(120, 8)
    assert pq.Powell("y ~ x", data, "id", "t").fit().asymptotic().reference is None
    assert pq.Powell("y ~ lag(y)", data, "id", "t").fit().asymptotic().reference is not None


def test_it_stands_beside_the_other_estimators(panel):
    estimators = (pq.PanelQR, pq.Canay, pq.LocationScale, pq.Powell)
    fits = {
        each.__name__: each("y ~ x | id + t", panel, "id", "t", quantiles=TAUS).fit().bootstrap(4)
        for each in estimators
    }
    assert f"{fits['Powell'].std_errors.loc['x', 0.6]:.3f}" in str(pq.table(fits, digits=3))
    assert "Powell" in pq.plot(fits, "x").get_legend_handles_labels()[1]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + z", "z does not vary within id"),
        ("y ~ x | kind", "only the periods after the bar"),
        ("y ~ [x ~ z]", "instruments say nothing"),
    ],
)
def test_what_it_cannot_identify_is_refused(panel, formula, message):
    with pytest.raises(pq.DataError, match=message):
        pq.Powell(formula, panel, "id", "t").fit()
