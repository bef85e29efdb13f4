"""Unconditional quantiles against R's rifreg, and the shift that they are meant to measure."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pqr_cvx as pq

WAGES = "lwage ~ union + married + exper + expersq"


def test_the_union_premium_is_that_of_rifreg(wages):
    """rifreg 1.1.0 at its own bandwidth. It takes y ≤ q, which is our y < q for -y.

    It also interpolates q between two outcomes and bins the density, which moves the third digit.
    """
    model = pq.UnconditionalQR(
        WAGES, wages.assign(lwage=-wages.lwage), "nr", quantiles=[0.9, 0.5, 0.1], bandwidth=0.080477
    )
    assert_allclose(-model.fit().params.loc["union"], [0.074253, 0.106445, 0.057120], rtol=5e-3)


def test_it_is_least_squares_of_the_influence_function(panel):
    y, N = panel.y, len(panel)
    q = np.quantile(y, 0.3, method="inverted_cdf")
    iqr = stats.iqr(y, interpolation="averaged_inverted_cdf")
    h = 1.0592 * min(y.std(), iqr / 1.349) * N**-0.2
    rif = q + (0.3 - (y < q)) / stats.norm.pdf(y, q, h).mean()
    fit = pq.UnconditionalQR("y ~ x + v | id + t", panel, quantiles=0.3).fit()
    by_hand = pq.PanelLS("y ~ x + v + C(t)", panel.assign(y=rif), "id").fit()
    assert_allclose(fit.params[0.3][1:], by_hand.params["mean"][1:3], rtol=1e-6)
    assert "Pseudo" not in str(fit)


def test_a_wild_outcome_is_as_a_mild_one(wages):
    mild, wild = (
        pq.UnconditionalQR(WAGES, wages.assign(lwage=wages.lwage.mask(wages.index == 5, y)), "nr")
        for y in (10, 1e12)
    )
    assert_allclose(wild.fit().params, mild.fit().params)


def test_it_measures_how_a_shift_in_x_moves_the_quantile():
    rng = np.random.default_rng(0)
    x, u = rng.normal(1, 0.5, 100_000), rng.normal(size=100_000)
    taus = [0.1, 0.9]
    up, down = (np.quantile(x + h + (1 + x + h) * u, taus) for h in (0.2, -0.2))
    data = pd.DataFrame({"x": x, "y": x + (1 + x) * u})
    fit = pq.UnconditionalQR("y ~ x", data, quantiles=taus).fit()
    assert_allclose(fit.params.loc["x"], (up - down) / 0.4, atol=0.1)


def test_the_formula_allows_for_the_quantile_and_the_density():
    """With a strong regressor, least squares' own errors would be far off."""
    rng = np.random.default_rng(0)
    who, fits = np.repeat(np.arange(150), 4), []
    for _ in range(300):
        x, u = rng.normal(size=(2, len(who)))
        y, w = rng.normal(size=150)[who] + 3 * x + u, rng.uniform(0.5, 2, len(who))
        data = pd.DataFrame({"id": who, "x": x, "y": y, "w": w})
        fit = pq.UnconditionalQR("y ~ x", data, "id", quantiles=[0.2, 0.5], weights="w").fit()
        fits.append([fit.params, fit.asymptotic().std_errors])
    estimates, errors = np.array(fits).swapaxes(0, 1)
    assert_allclose(errors.mean(axis=0), estimates.std(axis=0), rtol=0.15)


def test_ties_are_remarked_on_and_bad_input_is_refused(wages):
    assert "are tied at τ = 0.5" in str(pq.UnconditionalQR("educ ~ black", wages).fit())
    assert "tied" not in str(pq.UnconditionalQR("lwage ~ black", wages).fit())
    with pytest.raises(pq.DataError, match="bandwidth must be a positive"):
        pq.UnconditionalQR("lwage ~ union", wages, bandwidth=0)
    with pytest.raises(pq.DataError, match="constant"):
        pq.UnconditionalQR("lwage ~ union", wages.assign(lwage=1.0))
