"""Inverse quantile regression against its defining equation, known truths and known variances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pqr_cvx as pq

ONE, TWO = "y ~ x + [d ~ z]", "y ~ x + [d + e ~ z + z2]"


def sample(n=60, T=5, strength=1.0, effect=0.0, seed=0):
    """y = α + d + x + u, where d and e share much of u. The coefficient of e is zero."""
    rng, who = np.random.default_rng(seed), np.repeat(np.arange(n), T)
    x, z, z2, u, noise, noise2 = rng.normal(size=(6, n * T))
    alpha = effect * rng.normal(size=n)[who]
    d = strength * z + alpha + 0.8 * u + 0.6 * noise
    e = z2 + 0.5 * z - 0.5 * u + noise2
    columns = {"x": x, "z": z + alpha, "z2": z2, "d": d, "e": e, "w": rng.uniform(0.5, 2, n * T)}
    keys = {"id": who, "t": np.tile(np.arange(T), n)}
    return pd.DataFrame(keys | columns | {"y": alpha + d + x + u})


@pytest.mark.parametrize("entity", [None, "id"])
@pytest.mark.parametrize(("formula", "instruments"), [(ONE, ["z"]), (TWO, ["z", "z2"])])
def test_the_instruments_have_no_effect_at_the_estimate(lp, entity, formula, instruments):
    data = sample(n=30)
    fit = pq.InstrumentalQR(formula, data, entity, quantiles=0.37, weights="w").fit()
    a = fit.params[0.37][2:]
    purged = data.assign(y=data.y - data[a.index] @ a)
    lam = 0 if entity else None
    _, params = lp(purged, ["x", *instruments], [0.37], lam=lam, weights="w")
    assert_allclose(params[1:, 0], [fit.params.loc["x", 0.37], *[0] * len(a)], atol=1e-4)


def test_a_regressor_that_is_its_own_instrument_gives_ordinary_quantiles():
    data = sample().eval("z = 3 * d")
    fit = pq.InstrumentalQR(ONE, data, quantiles=[0.31, 0.77]).fit()
    plain = pq.QuantReg("y ~ x + d", data, quantiles=[0.31, 0.77]).fit()
    assert_allclose(fit.params, plain.params, atol=1e-5)
    assert_allclose(fit.predict(data), plain.fitted_values, atol=1e-4)


def test_it_recovers_slopes_that_differ_by_quantile():
    data = sample(n=1000, T=10, effect=1)
    u = data.y - data.d - data.x - (data.z - sample(n=1000, T=10).z)
    data["d"] = stats.norm.cdf(data.d / 2) * 4
    data["y"] = data.groupby("id").z.transform("mean") + data.d + (1 + data.d / 2) * u
    fit = pq.InstrumentalQR(ONE, data, "id", quantiles=[0.25, 0.75]).fit()
    assert_allclose(fit.params.loc["d"], 1 + stats.norm.ppf([0.25, 0.75]) / 2, atol=0.15)


def test_estimates_follow_the_units_and_ignore_a_wild_outcome():
    data = sample()
    data.loc[0, "y"] = 50
    other = data.assign(y=1e-6 * (data.y + 2 * data.d), d=1e5 * data.d, z=7 - 1e8 * data.z)
    other.loc[0, "y"] = 1e3
    one, two = (pq.InstrumentalQR(ONE, d, quantiles=0.41).fit().params[0.41] for d in (data, other))
    assert_allclose([two.x * 1e6, two.d * 1e11 - 2], [one.x, one.d], atol=1e-4)


def test_the_first_stage_is_the_clustered_wald_test():
    data = sample()
    fit = pq.InstrumentalQR("y ~ x + [d ~ z + z2]", data, "id", weights="w").fit()
    first = pq.PanelLS("d ~ x + z + z2", data, "id", weights="w").fit().asymptotic()
    b, cov = first.params["mean"][2:].to_numpy(), first.cov_params().to_numpy()[2:, 2:]
    assert fit.first_stage.F["d"] == pytest.approx(b @ np.linalg.solve(cov, b) / 2, rel=0.02)
    assert "weak" not in str(fit)


def test_instruments_that_move_two_terms_alike_are_weak():
    data = sample().assign(e=lambda data: data.d + np.random.default_rng(1).normal(size=len(data)))
    model = pq.InstrumentalQR(TWO, data)
    assert (model.first_stage.F < 10).all()
    assert pq.InstrumentalQR("y ~ x + [e ~ z + z2]", data).first_stage.F["e"] > 10
    assert "instruments are weak" in str(pq.InstrumentalQR(ONE, sample(strength=0.15)).fit())
    with pytest.raises(pq.InferenceError, match="one endogenous"):
        model.robust_set()


def test_the_formula_has_the_known_variance_and_the_robust_set_agrees():
    fit = pq.InstrumentalQR(ONE, sample(n=1000), quantiles=0.25).fit().asymptotic()
    known = np.sqrt(0.25 * 0.75 / 5000) / stats.norm.pdf(stats.norm.ppf(0.25))
    assert_allclose(fit.std_errors.loc[["x", "d"], 0.25], known, rtol=0.12)
    assert_allclose(fit.robust_set(), fit.conf_int().loc[["d"]], atol=known)


@pytest.mark.parametrize("entity", [None, "id"])
def test_the_robust_set_covers_and_is_unbounded_without_an_instrument(entity):
    sets = [
        pq.InstrumentalQR(ONE, sample(n=30, strength=0, seed=seed), entity).robust_set(0.9)
        for seed in range(12)
    ]
    assert sum(((s.lower < 1) & (s.upper > 1)).any() for s in sets) >= 9
    assert sum(np.isinf(s.to_numpy()).any() for s in sets) >= 9


def test_instruments_that_disagree_give_an_empty_set():
    data = sample(n=200).eval("y = y + z2")
    assert pq.InstrumentalQR("y ~ x + [d ~ z + z2]", data).robust_set().isna().all(axis=None)


def test_no_solution_is_an_error():
    """The offer raises y by 5 and one in ten takes it up: no effect of take-up moves the median."""
    rng = np.random.default_rng(0)
    z = np.arange(400) % 2
    data = pd.DataFrame({"z": z, "d": z * (rng.random(400) < 0.1), "y": 5 * z + rng.random(400)})
    model = pq.InstrumentalQR("y ~ [d ~ z]", data)
    with pytest.raises(pq.SolverError, match=r"At τ = 0.5, no coefficient of d"):
        model.fit()
    assert model.robust_set().isna().all(axis=None)


def test_models_that_it_cannot_fit_are_refused():
    data = sample().eval("fixed = id % 3")
    with pytest.raises(pq.DataError, match="one or two endogenous"):
        pq.InstrumentalQR("y ~ x + d", data)
    with pytest.raises(pq.DataError, match="instruments say nothing about d"):
        pq.InstrumentalQR("y ~ x + [d ~ fixed]", data, "id").fit()
    with pytest.raises(pq.DataError, match="absorb every endogenous"):
        pq.InstrumentalQR("y ~ x + [fixed ~ z]", data, "id", drop_absorbed=True).fit()
    with pytest.raises(pq.InferenceError, match="bootstrap"):
        pq.InstrumentalQR(ONE, data, "id").fit().asymptotic()


@pytest.mark.parametrize(
    ("formula", "remark"),
    [
        ("y ~ x + [lag(y) ~ lag(y, 2)]", "valid instrument only in long panels"),
        ("y ~ x + [lag(y) ~ lag(x)]", None),
    ],
)
def test_the_summary_says_when_a_dynamic_model_is_biased(formula, remark):
    text = " ".join(str(pq.InstrumentalQR(formula, sample(T=8), "id", "t").fit()).split())
    assert remark in text if remark else "1/T" not in text
