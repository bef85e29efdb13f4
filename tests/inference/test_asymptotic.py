"""Closed-form standard errors, against R's quantreg 5.94 (see quantreg_values.R)."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

R = pd.read_csv(Path(__file__).with_name("quantreg_values.csv"))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["iid", "nid", "kernel"])
def test_engel_matches_quantreg(engel, kind, weighted):
    engel["w"] = 1 + np.arange(235) % 7 / 2
    r = R[(R.kind == kind) & (R.weighted == weighted)].sort_values(["term", "quantile"])
    options = {"quantiles": r["quantile"].unique(), "weights": "w" if weighted else None}
    ours = pq.QuantReg("foodexp ~ income", engel, **options).fit().asymptotic(kind).tidy()
    assert_allclose(ours.estimate, r.estimate, rtol=1e-6)
    assert_allclose(ours.std_error, r.std_error, rtol=1e-5)
    assert_allclose(ours.p_value, r.p_value, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("kind", ["iid", "nid", "kernel"])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_standard_errors_follow_the_units_of_y(engel, kind, unit):
    plain, scaled = (
        pq.QuantReg("foodexp ~ income", data).fit().asymptotic(kind).std_errors
        for data in (engel, engel.assign(foodexp=engel.foodexp * unit))
    )
    assert_allclose(scaled / unit, plain, rtol=1e-5)


def test_individuals_are_clusters_by_default_and_agree_with_the_bootstrap(wages):
    fit = pq.QuantReg("lwage ~ educ + exper", wages, "nr").fit()
    clustered = fit.asymptotic()
    assert "545 clusters" in str(clustered.summary())
    assert_allclose(clustered.std_errors, fit.bootstrap(200).std_errors, rtol=0.2)
    assert_allclose(clustered.std_errors, fit.asymptotic(cluster="nr").std_errors)
    assert (
        clustered.std_errors.loc["educ", 0.5]
        > 1.5 * fit.asymptotic("nid").std_errors.loc["educ", 0.5]
    )


def test_the_fixed_effects_sandwich_approaches_its_limit():
    n, T = 100, 100
    fit = pq.PanelQR("y ~ x", pq.simulate.Design(n=n, T=T).draw(0), "id").fit()
    limit = 0.5 * np.sqrt(2 * np.pi) / np.sqrt(n * T)  # √(τ(1-τ)) / f(0), with unit within variance
    assert fit.asymptotic(independent=True).std_errors.loc["x", 0.5] == pytest.approx(
        limit, rel=0.1
    )


def test_where_no_formula_holds_it_points_to_the_bootstrap(panel):
    one, two = (pq.PanelQR("y ~ x", panel, "id", quantiles=q) for q in (0.5, [0.3, 0.6]))
    for fit, independent in ((one.fit(), False), (two.fit(), True), (one.fit(pq.L1()), True)):
        with pytest.raises(pq.InferenceError, match=r"fit\.bootstrap\(\)"):
            fit.asymptotic(independent=independent)


def test_too_few_rows_for_a_density_is_said(engel):
    fit = pq.QuantReg("foodexp ~ income", engel.head(20), quantiles=0.99).fit()
    with pytest.raises(pq.InferenceError, match="too few rows"):
        fit.asymptotic()
