"""Random panels with what troubles solvers, and a linear program that shares no code with ours.

Run ``python tests/solvers/awkward.py FIRST LAST [SOLVER ...]`` to count outcomes over many seeds.
"""

import sys
from collections import Counter
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

from pqr_cvx.data.sample import build
from pqr_cvx.errors import SolverError
from pqr_cvx.model import blocks
from pqr_cvx.model.losses import Check
from pqr_cvx.model.penalties import L1, Custom, Fused
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import solve

TROUBLES = ("ties", "once", "extreme", "wild", "weights", "orders", "leverage", "units", "bound")
PENALTIES = ("pooled", "none", "l1", "weighted", "fused", "chain", "slopes")
WRONG = 1e-6  # an excess over the optimum, relative to the objective without outliers


@dataclass
class Case:
    """Σ over rows of max(lo r, hi r), where r = b - Az and z is in the data's natural units."""

    program: Program
    units: np.ndarray  # of the library's values, in the order of z
    A: np.ndarray
    b: np.ndarray
    lo: np.ndarray
    hi: np.ndarray
    capped: np.ndarray  # the entries of z that must be at most zero
    label: str

    def optimum(self):
        """The best of several methods' answers, as none is reliable on such data."""
        size = np.abs(self.A).max(axis=1, initial=1)
        A, eye = sparse.csr_array(self.A / size[:, None]), sparse.eye_array(len(size))
        n, found = A.shape[1], []
        bounds = np.array([(-np.inf, np.inf)] * n + [(0, np.inf)] * 2 * len(size))
        bounds[self.capped, 1] = 0
        cost = np.r_[np.zeros(n), self.hi * size, -self.lo * size]
        tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
        for method in ("highs-ds", "highs-ipm"):
            stated = {"A_eq": sparse.hstack([A, eye, -eye]), "b_eq": self.b / size}
            options = {**tight, "time_limit": 2}
            result = linprog(cost, **stated, bounds=bounds, method=method, options=options)
            if result.x is not None:
                found.append(result.x[:n])
        if len(found) == 2 and self.excess(*found) > 0:
            return found[1]
        return found[0] if found else None

    def excess(self, z, other):
        """By how much z's objective exceeds the other's. No wild row's size enters it."""
        r, s = self._residuals(z), self._residuals(other)
        slope, other_slope = (np.where(v > 0, self.hi, self.lo) for v in (r, s))
        alike = (r * s > 0) & (np.abs(s) > 1e3)
        change = np.where(alike, slope * (self.A @ (other - z)), slope * r - other_slope * s)
        ordinary = np.abs(other_slope) @ (np.minimum(np.abs(s), 10) + 1e-7 * np.abs(other).max())
        return change.sum() / max(ordinary, np.median(self.hi[self.hi > 0]))

    def _residuals(self, z):
        r, rounding = self.b - self.A @ z, 1e-13 * np.abs(self.A) @ (1 + np.abs(z))
        return np.where(np.abs(r) > rounding, r, 0)

    def outcome(self, solver, optimum):
        """One of right, wrong and raised, or unchecked if the reference is the worse."""
        try:
            values = solve(self.program, solver).values
            z = np.concatenate([values[name].ravel("F") for name in self.program.layout.slices])
            z /= self.units
        except SolverError:
            return "raised"
        if (z[self.capped] > 1e-6).any():
            return "wrong"
        excess = -np.inf if optimum is None else self.excess(z, optimum)
        return "wrong" if excess > WRONG else "right" if excess > -WRONG else "unchecked"


def program_of(formula, data, taus, penalty=None, constraints=None, *, effects=True, shared=True):
    """The program as stated, without what an estimator does about identification."""
    weights = "w" if "w" in data else None
    panel = build(formula, data, entity="id", weights=weights, effects=effects).panel
    sharing = {factor.name: False for factor in panel.factors}
    if effects:
        sharing["effects"] = shared
    return Program(Check().at(taus), blocks.declared(panel, sharing), penalty, constraints)


def awkward(seed):
    rng = np.random.default_rng(seed)
    has = dict(zip(TROUBLES, rng.random(len(TROUBLES)) < 0.3, strict=True))
    n = int(rng.integers(8, 40))
    ids = np.repeat(np.arange(n), rng.integers(1 if has["once"] else 3, 9, n))
    N = len(ids)
    X = np.c_[rng.normal(size=(N, 2)) + rng.normal(size=(n, 2))[ids], np.arange(N) % 3 == 0]
    y = rng.normal(size=n)[ids] + X.sum(axis=1) + rng.standard_t(3, N)
    if has["ties"]:
        X, y = X.round(), y.round()
    if has["wild"]:
        y[rng.choice(N, 2)] = rng.choice([-1e4, 1e6, 1e9], 2)
    if has["leverage"]:
        rows, columns = rng.choice(N, rng.integers(1, 3)), rng.integers(1, 3)
        X[rows, :columns] = rng.choice([1e4, 1e6, 999999999])
    w = rng.exponential(size=N) * (rng.random(N) > 0.1) if has["weights"] else np.ones(N)
    if has["orders"]:
        w *= 10 ** rng.uniform(-6, 6, N)
    w[np.searchsorted(ids, np.arange(n))] += 1e-6  # everyone keeps a row
    unit, x_unit = 10.0 ** rng.integers([-8, -12], [9, 13]) if has["units"] else (1.0, 1.0)
    pool = [0.001, 0.05, 0.5, 0.95, 0.999] if has["extreme"] else [0.2, 0.25, 0.5, 0.6, 0.75]
    taus = np.sort(rng.choice(pool, rng.integers(1, 4), replace=False))
    name, lam = rng.choice(PENALTIES), rng.choice([1e-4, 0.05, 0.5, 1.0, 3.0, 20.0, 1e4])
    v, K, eye = rng.exponential(size=n), len(taus), np.eye(n)

    data = pd.DataFrame(X * [x_unit, 1, 1], columns=["a", "b", "c"])
    data = data.assign(id=ids, y=y * unit, w=w, v=v[ids])
    first, second = np.triu_indices(n, 1)
    on_a = L1(lam, on="slopes", weights={"a": x_unit, "b": 1, "c": 1})
    penalty, D = {
        "pooled": (None, np.zeros((0, 0))),
        "none": (None, np.zeros((0, n))),
        "l1": (L1(lam), eye),
        "weighted": (L1(lam, weights="v"), np.diag(v)),
        "fused": (Fused(lam), (eye[first] - eye[second]) / n),
        "chain": (Custom(lambda a: cp.norm1(cp.diff(a)), lam), np.diff(eye, axis=0)),
        "slopes": (L1(lam) + on_a, eye),
    }[name]
    cap = (lambda v: [v.coef("a") <= 0, v.coef("b") >= -np.inf]) if has["bound"] else None
    program = program_of("y ~ a + b + c", data, taus, penalty, cap, effects=name != "pooled")

    Z = eye[ids][:, : D.shape[1]]
    fit = np.c_[np.kron(np.eye(K), np.c_[np.ones(N), X]), np.tile(Z, (K, 1))]
    kinks = np.c_[np.zeros((len(D), 4 * K)), D]
    if name == "slopes":
        kinks = np.r_[kinks, np.eye(fit.shape[1])[np.flatnonzero(np.arange(4 * K) % 4)]]
    price = np.full(len(kinks), lam)
    return Case(
        program=program,
        units=unit / np.r_[np.tile([1, x_unit, 1, 1], K), np.ones(D.shape[1])],
        A=np.r_[fit, kinks],
        b=np.r_[np.tile(y, K), np.zeros(len(kinks))],
        lo=np.r_[np.outer(taus - 1, w).ravel() / K, -price],
        hi=np.r_[np.outer(taus, w).ravel() / K, price],
        capped=np.arange(1, 4 * K, 4)[: K * has["bound"]],
        label=f"{name} {lam:g} " + " ".join(trouble for trouble in TROUBLES if has[trouble]),
    )


if __name__ == "__main__":
    counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        case = awkward(seed)
        optimum = case.optimum()
        for solver in sys.argv[3:] or ["auto"]:
            outcome = case.outcome(solver, optimum)
            counts[solver, outcome] += 1
            if outcome in ("wrong", "raised"):
                print(seed, solver, outcome, case.label, flush=True)
    print(*sorted(counts.items()), sep="\n")
