"""Eight penalties that a researcher might write, each with λ chosen by cross-validation."""

import warnings
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import stats

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Penalties with a chosen λ"
ABOUT = (
    "The median, with normal errors and λ chosen by cross-validation in each replication. The "
    "draws hold λ fixed."
)
SIDE = 8  # of the square lattice
BORDERS = [(i, i + 1) for i in range(SIDE**2) if (i + 1) % SIDE]
BORDERS += [(i, i + SIDE) for i in range(SIDE**2 - SIDE)]
SLOPES = {"a1": 1.0, "a2": 0.5, "a3": 0.0} | dict.fromkeys(
    ["b1", "b2", "b3", "c1", "c2", "c3"], 0.0
)


def sorted_l1(a: cp.Expression) -> cp.Expression:
    ranks = np.arange(1, a.size + 1) / a.size
    return cp.dotsort(cp.abs(a), stats.norm.isf(0.05 * ranks))


class GroupMeans(pq.Penalty):
    def expression(self, effects: cp.Expression, panel: pq.Panel) -> cp.Expression:
        labels, group = np.unique(panel.per_entity("region"), return_inverse=True)
        return cp.sum_squares(effects - cp.Variable(len(labels), name="means")[group])


class Laplacian(pq.Penalty):
    def expression(self, effects: cp.Expression, panel: pq.Panel) -> cp.Expression:
        i, j = (panel.entities.get_indexer(ends) for ends in zip(*BORDERS, strict=True))
        return cp.sum_squares(effects[i] - effects[j])


def regions(rng: np.random.Generator, n: int = 60, T: int = 5) -> pd.DataFrame:
    region, (x, u), (noise, z) = rng.integers(4, size=(n, 1)), *_normals(rng, n, T)
    return frame(region + noise / 2 + x + z + u, x=x, z=z, region=region)


def lattice(rng: np.random.Generator, T: int = 5) -> pd.DataFrame:
    (x, u), (noise, z) = _normals(rng, SIDE**2, T)
    row, column = np.divmod(np.arange(SIDE**2)[:, None], SIDE)
    return frame(np.sin(row / 2) + np.cos(column / 2) + noise / 4 + x + z + u, x=x, z=z)


def trend(rng: np.random.Generator, n: int = 30, T: int = 12) -> pd.DataFrame:
    (x, u), (alpha, _) = _normals(rng, n, T)
    return frame(alpha + np.abs(np.arange(T) - T / 2) / 3 + x + u, x=x)


def two_slopes(rng: np.random.Generator, n: int = 30, T: int = 12) -> pd.DataFrame:
    (x, u), (alpha, _) = _normals(rng, n, T)
    return frame(alpha + rng.choice([0.5, 1.5], (n, 1)) * x + u, x=x)


def many_slopes(rng: np.random.Generator, n: int = 40, T: int = 6) -> pd.DataFrame:
    columns = {name: rng.normal(size=(n, T)) for name in SLOPES}
    signal = sum(SLOPES[name] * column for name, column in columns.items())
    return frame(rng.normal(size=(n, 1)) + signal + rng.normal(size=(n, T)), **columns)


def _normals(rng: np.random.Generator, n: int, T: int) -> tuple[Any, Any]:
    """Two by row, and two by individual."""
    return rng.normal(size=(2, n, T)), rng.normal(size=(2, n, 1))


def choose(formula: str, candidates: Any, data: pd.DataFrame) -> pq.Choice:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The choice is at the edge")
        return pq.PanelQR(formula, data, "id", "t").select(candidates, n_jobs=1)


def _held(formula: str, candidates: Any) -> Callable[[pd.DataFrame], pq.Result]:
    return lambda data: choose(formula, candidates, data).fit


def _times(penalty: pq.Penalty, least: float, ratio: float = 2) -> list[pq.Penalty]:
    """Five multiples, in a geometric grid."""
    return [penalty * least * ratio**k for k in range(5)]


SPARSE = Design(60, 6, effects="sparse", invariant=True)
XZ, BOTH = "y ~ x + z", {"x": 1.0, "z": 1.0}
LOG = pq.Reweighted(lambda size: 1 / (1 + size), name="Log")
SORTED = _times(pq.Custom(sorted_l1), 0.15, 1.7)
BENDS = pq.Custom(lambda a: cp.norm1(cp.diff(a, 2)), on="t")
GROUPS = {name: name[0] for name in SLOPES}
SPARSE_GROUP = {
    (a, b): pq.L1(a, on="slopes") + pq.GroupLasso(b, groups=GROUPS, on="slopes")
    for a in (1, 3, 9)
    for b in (1, 3, 9)
}
CASES = [
    Case("SCAD", SPARSE, _held(XZ, _times(pq.SCAD(), 0.7, 1.5))),
    Case("Log", SPARSE, _held(XZ, _times(LOG, 0.7, 1.5))),
    Case("Sorted ℓ1", SPARSE, _held(XZ, SORTED)),
    Case("Group means", Sampler(regions, BOTH), _held(XZ, _times(GroupMeans(), 0.2))),
    Case("Laplacian", Sampler(lattice, BOTH), _held(XZ, _times(Laplacian(), 0.1))),
    Case("Trend filter", Sampler(trend, {"x": 1}), _held("y ~ x | t", _times(BENDS, 1, 3))),
    Case(
        "Fused slopes",
        Sampler(two_slopes, {"x": 1}),
        _held("y ~ x | id[x]", _times(pq.Fused(on="id[x]"), 0.2)),
    ),
    Case(
        "Sparse group lasso",
        Sampler(many_slopes, {name: SLOPES[name] for name in ("a1", "a2", "a3", "b1")}),
        _held("y ~ " + " + ".join(SLOPES), SPARSE_GROUP),
    ),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "chosen", CASES)
