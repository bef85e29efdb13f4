"""Data, and an independent linear program, for every test."""

import signal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import pqr_cvx as pq
from pqr_cvx import parallel
from pqr_cvx.inference.clusters import by_individual
from pqr_cvx.inference.resampling import Pairs


@pytest.fixture
def wages():
    return pq.datasets.wagepan()


@pytest.fixture
def engel():
    return pq.datasets.engel()


@pytest.fixture
def panel():
    """24 individuals, seen 3 to 7 times. Everything is continuous, so optima are seldom tied.

    ``x``, ``v``, ``kind`` and the weight ``w`` vary over time, unlike ``z``, ``cost``, ``region``.
    """
    rng, n = np.random.default_rng(0), 24
    sizes = 3 + np.arange(n) % 5
    i = np.repeat(np.arange(n), sizes)
    x, v, u = rng.normal(size=(3, len(i)))
    alpha, z = rng.normal(size=(2, n))[:, i]
    return pd.DataFrame(
        {
            "id": 100 + 7 * i,
            "t": np.concatenate([np.arange(size) for size in sizes]),
            "y": 1 + alpha + x - 0.5 * v + z + u,
            "x": x,
            "v": v,
            "z": z,
            "kind": rng.choice(["a", "b", "c"], len(i)),
            "w": rng.uniform(0.5, 2, len(i)),
            "cost": rng.uniform(0.5, 2, n)[i],
            "region": np.array(list("NNNESW"))[i % 6],
        }
    )


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a process that starts in the background does not have."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def lp():
    """Equation 7 as a textbook linear program, sharing no code with the library.

    ``lam`` is the ℓ1 penalty on each effect, or None for a pooled fit. It returns the objective
    and the coefficients, intercept first, by quantile.
    """

    def solve(data, names, taus, tau_weights=None, lam=None, weights=None, slope_lam=0, cap=None):
        K, N, p = len(taus), len(data), len(names) + 1
        w = np.ones(K) / K if tau_weights is None else np.divide(tau_weights, sum(tau_weights))
        c = np.outer(w, np.ones(N) if weights is None else data[weights])
        X = np.kron(np.eye(K), np.c_[np.ones(N), data[names]])
        Z = np.zeros((N, 0)) if lam is None else pd.get_dummies(data.id).to_numpy(float)
        A = np.hstack([X, np.tile(Z, (K, 1)), np.eye(K * N)])
        price = np.r_[np.tile([0] + [slope_lam] * (p - 1), K), np.full(Z.shape[1], lam, float)]
        tau = np.array(taus)[:, None]
        cost = np.r_[price, (c * tau).ravel(), price, (c * (1 - tau)).ravel()]
        upper = np.full(len(cost), np.inf)
        if cap is not None:  # on the first slope
            upper[1 : K * p : p] = cap
        bounds = np.c_[np.zeros(len(cost)), upper]
        found = linprog(cost, A_eq=np.hstack([A, -A]), b_eq=np.tile(data.y, K), bounds=bounds)
        assert found.status == 0
        return found.fun, np.subtract(*np.split(found.x, 2))[: K * p].reshape(K, p).T

    return solve


@pytest.fixture(scope="session")
def draw():
    """The last of ``bootstrap(2)``'s draws from a frame, as a frame with a new id for each copy."""

    def copies(data):
        sample = pq.QuantReg("y ~ 1", data, "id", "t").panel
        ids = Pairs(sample, by_individual(sample)).draw(parallel.generator(0, 1)).entities
        drawn = [data[data.id == i].assign(id=k) for k, i in enumerate(ids)]
        return pd.concat(drawn, ignore_index=True)

    return copies
