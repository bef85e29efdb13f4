"""A new individual's quantiles are those of the mixture, which normal laws give in closed form."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import pqr_cvx as pq

TAUS = [0.9, 0.1, 0.5]
GRID = pd.DataFrame({"x": [0.2, 1.0, 1.8]})


def normal_panel(n, T, scale=0.0, slopes=0.0):
    rng, i = np.random.default_rng(0), np.repeat(np.arange(n), T)
    alpha, beta = norm.ppf((rng.permuted([np.arange(n)] * 2, axis=1) + 0.5) / n)[:, i]
    x, u = rng.uniform(0, 2, n * T), rng.normal(size=n * T)
    y = alpha + (1 + slopes * beta) * x + (1 + scale * x) * u
    return pd.DataFrame({"id": i, "x": x, "y": y})


@pytest.mark.parametrize(
    ("formula", "T", "scale", "slopes"),
    [("y ~ x", 4, 0, 0), ("y ~ x", 25, 1, 0), ("y ~ x | id[x]", 25, 0, 1)],
)
def test_the_populations_quantiles_add_the_variances(formula, T, scale, slopes):
    data = normal_panel(5000 // T, T, scale, slopes)
    fit = pq.PanelQR(formula, data, "id", quantiles=TAUS).fit()
    x = GRID[["x"]].to_numpy()
    sd = np.sqrt(1 + (slopes * x) ** 2 + (1 + scale * x) ** 2)
    errors = (fit.predict(GRID, unseen="population") - x) / sd - norm.ppf(TAUS)
    assert np.abs(errors).max(axis=None) < 0.15


def test_with_no_spread_in_the_effects_they_are_the_fitted_quantiles():
    fit = pq.PanelQR("y ~ x", normal_panel(200, 5, 1), "id", quantiles=TAUS).fit(pq.L1(100))
    assert_allclose(fit.predict(GRID, "population"), fit.predict(GRID, "zero"), atol=0.03)


def test_a_known_individual_keeps_its_own_quantiles(panel):
    fit = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS, correlated=True).fit(pq.L1(0.1))
    assert_allclose(fit.predict(panel, unseen="population"), fit.fitted_values)
    stranger = fit.predict(GRID.assign(id=-1), unseen="population")
    assert_allclose(stranger, fit.predict(GRID, unseen="population"))


def test_an_unconditional_fit_has_no_population_or_interval(panel):
    fit = pq.UnconditionalQR("y ~ x", panel, "id").fit()
    with pytest.raises(pq.DataError, match="needs a model of y given x"):
        fit.predict(GRID, unseen="population")
    with pytest.raises(pq.DataError, match="needs a model of y given x"):
        fit.prediction_interval(GRID)
