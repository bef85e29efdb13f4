"""Weights in place of pairs, graphs on the individuals, and shocks common to a period."""

from functools import partial

import cvxpy as cp
import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, panel_qr, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Schemes"
ABOUT = (
    "49 draws in each set. The lattice is 10 × 10 with T = 4, and z is time-invariant. With common "
    "shocks, y = α + x + s_t + u on 25 × 40 at τ = 0.25, and m varies only over time; s and m are "
    "independent over time, or both AR(1) with a coefficient of 0.5."
)

SIDE = 10
NODES = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
EDGES = np.vstack([np.c_[grid[:-1].ravel(), grid[1:].ravel()] for grid in (NODES, NODES.T)])


class Laplacian(pq.Penalty):
    """A user's own graph class: squared differences between neighbours on the lattice."""

    def expression(self, effects: cp.Expression, panel: pq.Panel) -> cp.Expression:
        row, column = np.divmod(panel.entities.to_numpy(), SIDE)
        apart = np.abs(row[:, None] - row) + np.abs(column[:, None] - column)
        i, j = np.nonzero(np.triu(apart == 1))
        return cp.sum_squares(effects[i] - effects[j])


def lattice(noise: float, rng: np.random.Generator) -> pd.DataFrame:
    """The effects rise smoothly across the lattice, with some noise of their own."""
    row, column = np.divmod(NODES.reshape(-1, 1), SIDE)
    z, own = rng.normal(size=(2, NODES.size, 1))
    x, u = rng.normal(size=(2, NODES.size, 4))
    return frame(np.sin(row / 3) + np.cos(column / 3) + noise * own + x + z + u, x=x, z=z)


def shocks(size: float, serial: float, rng: np.random.Generator) -> pd.DataFrame:
    n, T = 25, 40
    series = rng.normal(size=(T, 2))
    for t in range(1, T):
        series[t] = serial * series[t - 1] + np.sqrt(1 - serial**2) * series[t]
    (m, s), (x, u) = series.T, rng.normal(size=(2, n, T))
    return frame(rng.normal(size=(n, 1)) + x + size * s + u, x=x, m=m)


def _least_squares(data: pd.DataFrame) -> pq.Result:
    return pq.PanelLS("y ~ x + m", data, "id", "t").fit()


def _pooled(data: pd.DataFrame) -> pq.Result:
    return pq.QuantReg("y ~ x + m", data, "id", "t", quantiles=0.25).fit()


PLAIN = Design(100, 5, serial=0.6, invariant=True)
LATTICE, ROUGH = (Sampler(partial(lattice, noise), {"x": 1, "z": 1}) for noise in (0.3, 1))
CHAIN = np.c_[np.arange(99), np.arange(1, 100)]
NONE, COMMON, LASTING = (
    Sampler(partial(shocks, size, serial), {"x": 1, "m": 0})
    for size, serial in ((0, 0), (1, 0), (1, 0.5))
)
WEIGHTS, TWO_WAY = {"scheme": "weights"}, {"cluster": ["id", "t"]}
TAIL = panel_qr("y ~ x + m", quantiles=0.25)
TWO_WAY_FORMULA = partial(pq.Result.asymptotic, cluster=["id", "t"])
CASES = [
    Case("Weights, fixed effects", PLAIN, panel_qr("y ~ x"), WEIGHTS),
    Case("Weights, L1(0.5)", PLAIN, panel_qr("y ~ x + z", pq.L1(0.5)), WEIGHTS),
    Case("Lattice, Fused(30)", LATTICE, panel_qr("y ~ x + z", pq.Fused(30, edges=EDGES))),
    Case("Lattice, Fused(10)", LATTICE, panel_qr("y ~ x + z", pq.Fused(10, edges=EDGES))),
    Case("Rough lattice, Fused(100)", ROUGH, panel_qr("y ~ x + z", pq.Fused(100, edges=EDGES))),
    Case("Chain, Fused(30)", PLAIN, panel_qr("y ~ x + z", pq.Fused(30, edges=CHAIN))),
    *(
        Case(f"Lattice, Laplacian({lam})", LATTICE, panel_qr("y ~ x + z", Laplacian(lam)))
        for lam in (0.03, 0.3)
    ),
    Case("Common shocks, by individual", COMMON, TAIL),
    Case("Common shocks, by period", COMMON, TAIL, {"cluster": "t"}),
    Case("Common shocks, two-way", COMMON, TAIL, TWO_WAY),
    Case("Common shocks, pooled, two-way formula", COMMON, _pooled, TWO_WAY_FORMULA),
    Case("Common shocks, least squares, two-way formula", COMMON, _least_squares, TWO_WAY_FORMULA),
    Case("No shocks, two-way", NONE, TAIL, TWO_WAY),
    Case("Lasting shocks, by period", LASTING, TAIL, {"cluster": "t"}),
    Case("Lasting shocks, blocks of 5", LASTING, TAIL, {"cluster": "t", "block": 5}),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "schemes", CASES, reps=300)
