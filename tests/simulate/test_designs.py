"""Each design draws from the distribution that it states, and knows its true slopes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pqr_cvx as pq
from pqr_cvx.simulate import CanayDesign, Design

DISTRIBUTIONS = {"normal": stats.norm(), "t3": stats.t(3), "chi2": stats.chi2(3)}
DESIGNS = [
    *pq.simulate.koenker_designs(n=4000, beta=0.5, invariant=True).values(),
    Design(n=4000, model="scale", errors="t3", serial=0.5, gamma=0.4),
    CanayDesign(n=4000),
]


@pytest.mark.parametrize("design", DESIGNS, ids=range(len(DESIGNS)))
def test_the_truth_is_the_slope_of_the_conditional_quantile(design):
    data, terms = design.draw(0), list(design.truth(0.5))
    formula = "I(y - effect) ~ " + " + ".join(terms)
    fit = pq.QuantReg(formula, data, "id", quantiles=[0.25, 0.8]).fit().asymptotic()
    for tau in (0.25, 0.8):
        for term, truth in design.truth(tau).items():
            assert fit.params.loc[term, tau] == pytest.approx(
                truth, abs=3.5 * fit.std_errors.loc[term, tau]
            )


def test_published_truths():
    assert Design(model="scale", errors="chi2").truth(0.5)["x"] == pytest.approx(0.2366, abs=5e-5)
    assert CanayDesign().truth(0.25)["x"] == pytest.approx(1.3255, abs=5e-5)


@pytest.mark.parametrize("serial", [0, 0.6])
@pytest.mark.parametrize("errors", DISTRIBUTIONS)
def test_errors_keep_their_distribution_under_serial_correlation(errors, serial):
    data = Design(n=3000, T=3, errors=errors, serial=serial).draw(1)
    u = (data.y - data.effect).to_numpy().reshape(-1, 3)
    for values in (u[:, 2], data.effect[::3]):
        assert stats.kstest(values, DISTRIBUTIONS[errors].cdf).pvalue > 0.001
    scores = stats.norm.ppf(DISTRIBUTIONS[errors].cdf(u))
    assert_allclose(np.corrcoef(scores.T)[0], [1, serial, serial**2], atol=0.05)


def test_interactive_effects_have_their_rank_and_confound_the_slope():
    design = pq.simulate.InteractiveDesign(n=200, T=150, rank=3)
    data = design.draw(0).rename(columns={"effect: id:t": "L"})
    assert np.linalg.matrix_rank(data.pivot(index="id", columns="t", values="L")) == 3
    assert design.truth(0.25) == {"x": 1, "rank": 3}
    assert np.polyfit(data.x, data.y - data.L, 1)[0] == pytest.approx(1, abs=0.02)
    assert np.polyfit(data.L, data.x, 1)[0] == pytest.approx(0.5, abs=0.02)


def test_kinds_of_effects():
    grouped, sparse = (Design(n=60, T=1, effects=e).draw().effect for e in ("grouped", "sparse"))
    assert grouped.value_counts().to_dict() == {1: 20, 2: 20, 3: 20}
    assert (sparse != 0).sum() == 6
    data = Design(n=5000, rho=0.7).draw()
    assert np.polyfit(data.effect, data.x, 1)[0] == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"errors": "cauchy"},
        {"serial": 1},
        {"gamma": 0.5},
        {"model": "scale", "rho": 1},
        {"rho": "0.5"},
        {"beta": np.nan},
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options):
    with pytest.raises(pq.DataError, match=list(options)[-1]):
        Design(**options)
