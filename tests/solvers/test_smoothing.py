"""Many pooled quantiles and many dense columns, against Clarabel and the solve on all rows."""

import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers.structured.working_set import smoothing

KINDS = ["heavy tails", "heteroskedastic", "rare dummies", "ties", "censored", "weighted"]


def regression(kind, N, p):
    rng = np.random.default_rng(0)
    X, errors, weights = rng.normal(size=(N, p)), rng.normal(size=N), np.ones(N)
    if kind == "heavy tails":
        X, errors = rng.standard_t(3, (N, p)), rng.standard_cauchy(N)
    if kind == "heteroskedastic":
        errors *= np.exp(X[:, 0])
    if kind == "rare dummies":
        X[:, :3] = rng.random((N, 3)) < [0.005, 0.02, 0.1]
    if kind == "weighted":
        weights = rng.exponential(size=N) * (rng.random(N) > 0.3)
    y = X.sum(axis=1) / np.sqrt(p) + errors
    if kind == "ties":
        X, y = X.round(), y.round()
    if kind == "censored":
        y = y.clip(0)
    data = pd.DataFrame(X).add_prefix("x")
    return f"y ~ {' + '.join(data)}", data.assign(y=y, w=weights)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("N", "p", "K"), [(2000, 4, 24), (4000, 120, 1)])
def test_a_smoothed_pilot_changes_no_optimum(kind, N, p, K, monkeypatch):
    taus = np.arange(1, K + 1) / (K + 1)
    model = pq.QuantReg(*regression(kind, N, p), quantiles=taus, weights="w")
    found = model.fit(solver="structured").objective
    monkeypatch.setattr(smoothing, "suits", lambda _: False)
    assert found == pytest.approx(model.fit(solver="structured").objective, rel=1e-8)


def test_engels_percentiles_are_clarabels(engel):
    model = pq.QuantReg("foodexp ~ income", engel, quantiles=np.arange(1, 100) / 100)
    expected = model.fit(solver="clarabel").params.to_numpy()
    assert model.fit().params.to_numpy() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("N", "p", "K"), [(5000, 5, 19), (10_000, 100, 1)])
def test_the_interior_point_method_sees_few_of_the_rows(N, p, K, paths):
    taus = np.arange(1, K + 1) / (K + 1)
    pq.QuantReg(*regression("Gaussian", N, p), quantiles=taus).fit()
    assert len(paths) <= 3 and max(path.stack.loss_rows for path in paths) < N * K / 8
