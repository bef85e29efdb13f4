"""Weights in place of pairs, graphs on the individuals, and shocks common to a period."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, panel_qr, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Schemes"
ABOUT = (
    "z is time-invariant. The lattice is 10 × 10 with T = 4, and the other graph joins each "
    "individual to one of four hubs. With common shocks, y = α + x + s_t + u on 25 × 40 at "
    "τ = .25, and m varies only over time. Lasting shocks make s and m AR(1), at 0.5. "
    "Errors by individual are wrong for m, and so are errors by period if shocks last."
)

SIDE = 10
NODES = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
EDGES = np.vstack([np.c_[grid[:-1].ravel(), grid[1:].ravel()] for grid in (NODES, NODES.T)])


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


PLAIN = Design(100, 5, serial=0.6, invariant=True)
LATTICE = Sampler(partial(lattice, 0.3), {"x": 1, "z": 1})
HUBS = np.c_[np.arange(4, 100) % 4, np.arange(4, 100)]
COMMON, LASTING = (Sampler(partial(shocks, 1, serial), {"x": 1, "m": 0}) for serial in (0, 0.5))
WEIGHTS, TWO_WAY = {"scheme": "weights"}, {"cluster": ["id", "t"]}
TAIL = panel_qr("y ~ x + m", quantiles=0.25)
TWO_WAY_FORMULA = partial(pq.Result.asymptotic, cluster=["id", "t"])
CASES = [
    Case("Weights, L1(0.5), 100 × 5", PLAIN, panel_qr("y ~ x + z", pq.L1(0.5)), WEIGHTS),
    Case("Lattice, Fused(10)", LATTICE, panel_qr("y ~ x + z", pq.Fused(10, edges=EDGES))),
    Case("Hubs, Fused(30), 100 × 5", PLAIN, panel_qr("y ~ x + z", pq.Fused(30, edges=HUBS))),
    Case("Common shocks, by individual", COMMON, TAIL),
    Case("Common shocks, two-way", COMMON, TAIL, TWO_WAY),
    Case("Common shocks, least squares, two-way formula", COMMON, _least_squares, TWO_WAY_FORMULA),
    Case("Lasting shocks, by period", LASTING, TAIL, {"cluster": "t"}),
    Case("Lasting shocks, blocks of 5", LASTING, TAIL, {"cluster": "t", "block": 5}),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "schemes", CASES)
