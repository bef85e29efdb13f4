"""Random panels with what troubles solvers, and a reference that shares no code with the library.

Each panel is fitted by ``pq.PanelQR(...).fit(...)``, and stated again as a plain matrix problem
for SciPy's ``linprog`` (or for Clarabel, under Huber's loss). Both answers are priced by the same
NumPy function, so a poor reference can leave a fit unchecked but cannot condemn it.

``python tests/solvers/awkward.py FIRST LAST [SOLVER ...]`` counts these outcomes over the seeds:

right       the coefficients reach the reference's objective, and give the reported objective
            and fitted values
wrong       they do not
refused     the library raised one of its errors, or gave NaN for a coefficient
unchecked   the reference found no answer, or a worse one
"""

import argparse
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import clarabel
import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

import pqr_cvx as pq

TROUBLES = ("ties", "once", "extreme", "wild", "weights", "orders", "leverage", "units", "bound")
PENALTIES = ("pooled", "none", "l1", "weighted", "fused", "chain", "slopes")
LOSSES = ("mean", "tube", "huber", "tube-parameter", "huber-parameter")
WRONG = 1e-6  # an excess over the optimum, relative to the objective without outliers
ROUNDING = 1e-13  # of a sum, relative to the sizes of its terms
SAME_FIT = 1e-7  # the largest difference in any residual, where the errors have a scale of one
BASE_YEAR = 2000


@dataclass
class Rows:
    """The objective Σ_j max(lo_j r_j, hi_j r_j) of r = b - Az, with kink j rounded over ±h_j."""

    A: np.ndarray
    b: np.ndarray
    lo: np.ndarray
    hi: np.ndarray
    h: np.ndarray

    @classmethod
    def of(cls, A, b=0.0, lo=0.0, hi=0.0, h=0.0):
        return cls(A, *(np.broadcast_to(part, len(A)) for part in (b, lo, hi, h)))

    def __add__(self, other):
        return Rows(**{name: np.r_[mine, vars(other)[name]] for name, mine in vars(self).items()})

    def scales(self):
        """Row divisors. Dividing by the largest entry itself would lose a row's small entries."""
        return np.sqrt(np.abs(self.A).max(axis=1, initial=1))

    def residuals(self, z):
        r = self.b - self.A @ z
        return np.where(np.abs(r) > ROUNDING * np.abs(self.A) @ (1 + np.abs(z)), r, 0)

    def slopes(self, r):
        return np.where(r > 0, self.hi, self.lo)

    def costs(self, r):
        depth = np.maximum(self.h - np.abs(r), 0)
        rounded = (self.hi - self.lo) * depth**2 / (4 * np.where(self.h > 0, self.h, 1))
        return self.slopes(r) * r + rounded

    def ordinary_size(self, z):
        """The objective at z with wild residuals capped, and room for the rounding of a large z."""
        r = self.residuals(z)
        sizes = np.minimum(np.abs(r), 10) + ROUNDING / WRONG * np.abs(z).max()
        return max(np.abs(self.slopes(r)) @ sizes, np.median(self.hi[self.hi > 0]))

    def excess(self, z, other):
        """By how much z's objective exceeds the other's. No wild row's size enters it."""
        r, s = self.residuals(z), self.residuals(other)
        both_wild = (r * s > 0) & (np.minimum(np.abs(r), np.abs(s)) > 1e3)
        exact = self.slopes(r) * (self.A @ (other - z))
        change = np.where(both_wild, exact, self.costs(r) - self.costs(s))
        return change.sum() / self.ordinary_size(other)


def linear_program(rows, capped):
    """Answers to: minimise hi'u - lo'v over u, v ≥ 0 and z[capped] ≤ 0, where Az + u - v = b."""
    m, n = rows.A.shape
    size = rows.scales()
    A, eye = sparse.csr_array(rows.A / size[:, None]), sparse.eye_array(m)
    bounds = np.array([(-np.inf, np.inf)] * n + [(0, np.inf)] * 2 * m)
    bounds[capped, 1] = 0
    cost = np.r_[np.zeros(n), rows.hi * size, -rows.lo * size]
    stated = {"A_eq": sparse.hstack([A, eye, -eye]), "b_eq": rows.b / size, "bounds": bounds}
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    for method in ("highs-ds", "highs-ipm"):
        answer = linprog(cost, **stated, method=method, options={**tight, "time_limit": 2}).x
        if answer is not None:
            yield answer[:n]


def quadratic_program(rows, capped):
    """The same, where Az + e + u - v = b and e is the part of a residual within its rounded kink.

    That part costs (lo + hi) e / 2 + (hi - lo) e² / 4h. Clarabel is inaccurate beside wild
    values, so its answer is refined: solved again for a step, from residuals that are clipped.
    Clipping a residual moves no optimum at which it keeps its sign.
    """
    m, n = rows.A.shape
    size, rounded = rows.scales(), rows.h > 0
    scaled, eye = sparse.diags_array(1 / size).tocsc(), sparse.eye_array(m)
    equalities = sparse.hstack([scaled @ rows.A, scaled[:, rounded], eye, -eye])
    select = sparse.eye_array(equalities.shape[1], format="csr")
    A = sparse.vstack([equalities, select[capped], -select[-2 * m :]], format="csc")
    cones = [clarabel.ZeroConeT(m), clarabel.NonnegativeConeT(A.shape[0] - m)]
    lo, hi, h = rows.lo[rounded], rows.hi[rounded], rows.h[rounded]
    P = sparse.diags_array(np.r_[np.zeros(n), (hi - lo) / (2 * h), np.zeros(2 * m)]).tocsc()
    cost = np.r_[np.zeros(n), (lo + hi) / 2, rows.hi * size, -rows.lo * size]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    settings.static_regularization_constant = 1e-12
    settings.tol_infeas_abs = settings.tol_infeas_rel = 1e-30  # the problem is always feasible

    def refined(z, limit):
        residuals = np.clip(rows.b - rows.A @ z, -limit, limit)
        b = np.r_[residuals / size, -z[capped], np.zeros(2 * m)]
        step = clarabel.DefaultSolver(P, cost, A, b, cones, settings).solve().x[:n]
        z = z + np.nan_to_num(step, posinf=0, neginf=0)
        z[capped] = np.minimum(z[capped], 0)
        return z

    yield refined(np.zeros(n), limit=1e3)
    if np.abs(rows.b).max() > 1e3 or np.abs(rows.A).max() > 1e3:
        z = np.zeros(n)
        for limit in (np.inf, 1e6, 1e3, 1e3):
            z = refined(z, limit)
            yield z


class Case:
    """One seed's panel and model.

    The reference's unknowns z are each quantile's coefficients, then the effects, then each
    quantile's linear and quadratic trends. They are in natural units, while the library gets y
    times ``y_unit`` and the regressor a times ``a_unit``.
    """

    def __init__(self, seed, plain=False):
        # Levels, years and losses have their own generator, so they leave the rest as it was.
        rng, second = np.random.default_rng(seed), np.random.default_rng([seed, 1])
        self.has = dict(zip(TROUBLES, rng.random(len(TROUBLES)) < 0.3, strict=True))
        self.level, self.time, self.loss_name = 0.0, "", ""
        if not plain:
            self.level = second.choice([0, 1e4, 1e6, 1e7, 1e8], p=[0.72, 0.07, 0.07, 0.07, 0.07])
            self.time = second.choice(["", "calendar", "trends"], p=[0.7, 0.15, 0.15])
            self.loss_name = second.choice(["", *LOSSES], p=[0.6] + [0.08] * 5)
        self.width = second.choice([0.05, 0.5, 2.0])  # of the tube, or of Huber's rounded kink
        self._draw_data(rng, second)
        self._draw_model(rng, second)

    def _draw_data(self, rng, second):
        has, n = self.has, int(rng.integers(8, 40))
        periods = rng.integers(1 if has["once"] else 3, 9, n) + 3 * (self.time == "trends")
        ids = np.repeat(np.arange(n), periods)
        N, first_rows = len(ids), np.searchsorted(ids, np.arange(n))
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
        w[first_rows] += 1e-6  # everyone keeps a row
        self.levels = self.level * second.normal(size=n)
        X[:, 1] += self.levels[ids]
        year = BASE_YEAR + second.integers(-3, 4, n)[ids] + np.arange(N) - first_rows[ids]
        self.n = n
        self.data = pd.DataFrame(X, columns=["a", "b", "c"]).assign(id=ids, year=year, y=y, w=w)

    def _draw_model(self, rng, second):
        self.y_unit, self.a_unit = 1.0, 1.0
        if self.has["units"]:
            self.y_unit, self.a_unit = 10.0 ** rng.integers([-8, -12], [9, 13])
        extreme, central = [0.001, 0.05, 0.5, 0.95, 0.999], [0.2, 0.25, 0.5, 0.6, 0.75]
        pool = extreme if self.has["extreme"] else central
        self.taus = np.sort(rng.choice(pool, rng.integers(1, 4), replace=False))
        self.penalty_name = rng.choice(PENALTIES)
        self.lam = rng.choice([1e-4, 0.05, 0.5, 1.0, 3.0, 20.0, 1e4])
        if self.loss_name == "mean":
            self.lam /= len(self.data)
        self.penalty_weights = rng.exponential(size=self.n)
        if (self.level or self.time == "trends") and second.random() < 0.4:
            self.penalty_name = "none"  # both are hardest when free effects must cancel them
        if self.penalty_name == "pooled" and self.time == "trends":
            self.time = "calendar"

    @property
    def label(self):
        words = [self.penalty_name, f"{self.lam:g}", self.loss_name, self.time]
        words += [f"level={self.level:g}"] * bool(self.level)
        return " ".join(filter(None, words + [name for name in TROUBLES if self.has[name]]))

    # The model, as a user gives it to the library

    def fit(self, solver="auto"):
        data = self.data.assign(y=self.data.y * self.y_unit, a=self.data.a * self.a_unit)
        data["v"] = self.penalty_weights[data.id]
        time = {"calendar": "+ year + I(year**2)", "trends": "| id + id[year] + id[I(year**2)]"}
        width = self.width * self.y_unit
        parameter = cp.Parameter(pos=True, value=5 * width)
        model = (pq.QuantReg if self.penalty_name == "pooled" else pq.PanelQR)(
            "y ~ a + b + c " + time.get(self.time, ""),
            data,
            "id",
            quantiles=self.taus,
            weights="w",
            loss=self._loss(parameter if "parameter" in self.loss_name else width),
            constraints=self._constraints if self.has["bound"] else None,
        )
        if "parameter" in self.loss_name:  # a fit at another value must leave no trace
            model.fit(self._penalty(), solver=solver)
            parameter.value = width
        return model.fit(self._penalty(), solver=solver)

    def _loss(self, h):
        functions = {
            "mean": lambda r, tau: (cp.abs(r) / 2 + (tau - 0.5) * r) / r.size,
            "tube": lambda r, tau: tau * cp.pos(r - h) + (1 - tau) * cp.neg(r + h),
            "huber": lambda r, tau: (tau - 0.5) * r + cp.huber(r, h) / (4 * h) + h / 4,
        }
        kind = self.loss_name.removesuffix("-parameter")
        return pq.CustomLoss(functions[kind]) if kind else None

    def _penalty(self):
        lam = self.lam
        weights = {"a": self.a_unit, "b": 1, "c": 1}
        if self.time == "calendar":
            weights |= {"year": 1, "I(year ** 2)": 1}
        return {
            "l1": pq.L1(lam),
            "weighted": pq.L1(lam, weights="v"),
            "fused": pq.Fused(lam),
            "chain": pq.Custom(lambda a: cp.norm1(cp.diff(a)), lam),
            "slopes": pq.L1(lam) + pq.L1(lam, on="slopes", weights=weights),
        }.get(self.penalty_name)

    @staticmethod
    def _constraints(v):
        return [v.coef("a") <= 0, v.coef("b") >= -np.inf]

    def unknowns(self, fit):
        """The fit's coefficients, effects and trends, as z."""
        params = fit.params.copy()
        params.loc["a"] *= self.a_unit
        parts = [params] if self.penalty_name == "pooled" else [params, fit.effects]
        if self.time == "trends":
            parts += [fit.blocks["id[year]"], fit.blocks["id[I(year**2)]"]]
        return np.concatenate([part.to_numpy().ravel("F") for part in parts]) / self.y_unit

    # The same model, as matrices

    @cached_property
    def _positions(self):
        """Where z holds the coefficients, the effects, and the linear and quadratic trends."""
        K, p = len(self.taus), 6 if self.time == "calendar" else 4
        n_effects = self.n * (self.penalty_name != "pooled")
        n_trends = self.n * (self.time == "trends")
        sizes = np.cumsum([K * p, n_effects, K * n_trends, K * n_trends])
        beta, alpha, linear, quadratic = np.split(np.arange(sizes[-1]), sizes[:-1])
        return beta.reshape(K, p), alpha, linear.reshape(K, -1), quadratic.reshape(K, -1)

    @cached_property
    def design(self):
        """The matrix that takes z to the fitted values, one quantile after another."""
        data, K = self.data, len(self.taus)
        dummies, year = np.eye(self.n)[data.id], data[["year"]].to_numpy(float)
        X = np.c_[np.ones(len(data)), data[["a", "b", "c"]]]
        if self.time == "calendar":
            X = np.c_[X, year, year**2]
        columns = [np.kron(np.eye(K), X)]
        if self.penalty_name != "pooled":
            columns.append(np.tile(dummies, (K, 1)))
        if self.time == "trends":
            columns += [np.kron(np.eye(K), dummies * year**power) for power in (1, 2)]
        return np.hstack(columns)

    @cached_property
    def rows(self):
        return self._loss_rows() + self._penalty_rows()

    def _loss_rows(self):
        data, K = self.data, len(self.taus)
        w = data.w.to_numpy()
        if self.loss_name == "mean":  # over the rows of positive weight, singletons included
            w = w / np.count_nonzero(w)
        if self.penalty_name == "none" and K > 1:  # singletons would pull the quantiles together
            w = w * (np.bincount(data.id, w > 0)[data.id] > 1)
        A, y = self.design, np.tile(data.y, K)
        lo, hi = np.outer(self.taus - 1, w).ravel() / K, np.outer(self.taus, w).ravel() / K
        if "tube" in self.loss_name:
            return Rows.of(A, y - self.width, hi=hi) + Rows.of(A, y + self.width, lo=lo)
        return Rows.of(A, y, lo, hi, h=self.width if "huber" in self.loss_name else 0.0)

    def _penalty_rows(self):
        beta, alpha, _, _ = self._positions
        eye = np.eye(self.design.shape[1])
        effects, slopes = eye[alpha], eye[beta[:, 1:].ravel()]
        first, second = np.triu_indices(len(alpha), 1)
        D = {
            "l1": lambda: effects,
            "weighted": lambda: self.penalty_weights[:, None] * effects,
            "fused": lambda: (effects[first] - effects[second]) / self.n,
            "chain": lambda: np.diff(effects, axis=0),
            "slopes": lambda: np.r_[effects, slopes],
        }.get(self.penalty_name, lambda: eye[:0])()
        return Rows.of(D, lo=-self.lam, hi=self.lam)

    @property
    def capped(self):
        """The entries of z that must be at most zero."""
        return self._positions[0][:, 1] if self.has["bound"] else np.array([], int)

    def _basis(self):
        """An invertible B for which ``design @ B`` is well conditioned, so that z = Bu.

        Each column of B is a direction in z. Below, t is the year less ``BASE_YEAR``.
        """
        beta, alpha, linear, quadratic = self._positions
        B, free = np.eye(self.design.shape[1]), self.penalty_name == "none"
        if self.level:
            b = beta[:, 2]
            B[b, b] = 1 / self.level
            if free:  # all quantiles' slopes together, on b less its individual's level
                B[b, b[0]], B[alpha, b[0]] = 1, -self.levels
        if self.time == "calendar":  # t and t²
            intercept, year, square = beta[:, 0], beta[:, 4], beta[:, 5]
            B[intercept, year] = -BASE_YEAR
            B[intercept, square], B[year, square] = BASE_YEAR**2, -2 * BASE_YEAR
        if self.time == "trends":  # year and year × t, both over the base year
            B[linear, linear] = B[quadratic, quadratic] = 1 / BASE_YEAR
            B[linear, quadratic] = -1
            for constant in [beta[:, :1], alpha] if free else [beta[:, :1]]:  # each becomes t²
                B[constant, constant] = BASE_YEAR**2
                B[linear, constant], B[quadratic, constant] = -2 * BASE_YEAR, 1
        return B

    def optimum(self):
        """The best of several methods' answers, as none is reliable on such data, or None."""
        rows, B = self.rows, self._basis()
        conditioned = Rows(rows.A @ B, rows.b, rows.lo, rows.hi, rows.h)
        method = quadratic_program if rows.h.any() else linear_program
        best = None
        for u in method(conditioned, self.capped):
            if best is None or rows.excess(best, B @ u) > 0:
                best = B @ u
        return best

    # The comparison

    def excess(self, z, other):
        return self.rows.excess(z, other)

    def outcome(self, solver, optimum):
        """One of right, wrong, refused and unchecked."""
        return self.verdict(solver, optimum)[0]

    def verdict(self, solver, optimum):
        """The outcome, and the reason for it."""
        try:
            fit = self.fit(solver)
        except pq.PqrError as error:
            return "refused", f"{type(error).__name__}: {error}"
        z = self.unknowns(fit)
        if np.isnan(z).any():
            return "refused", "NaN among the coefficients"
        if (z[self.capped] > WRONG).any():
            return "wrong", "the constraint is broken"
        if not self._gives_fitted_values(z, fit):
            return "wrong", "the fitted values are not those of the coefficients"
        if optimum is not None and np.abs(self.rows.A @ (z - optimum)).max() < SAME_FIT:
            z = optimum  # a row weight of 1e6 would otherwise magnify the last digits
        if not self._gives_objective(z, fit):
            return "wrong", f"the reported objective is not that of {fit.solver}'s coefficients"
        excess = -np.inf if optimum is None else self.excess(z, optimum)
        outcome = "wrong" if excess > WRONG else "right" if excess > -WRONG else "unchecked"
        return outcome, f"{fit.solver} exceeds the reference by {excess:.1e}"

    def _gives_fitted_values(self, z, fit):
        fitted = fit.fitted_values.reindex(self.data.index).to_numpy().ravel("F") / self.y_unit
        rounding = ROUNDING * (np.abs(self.design) @ np.abs(z) + np.abs(z).max())
        close = np.abs(fitted - self.design @ z) <= WRONG + rounding
        return close[np.tile(self.data.w > 0, len(self.taus))].all()

    def _gives_objective(self, z, fit):
        rows = self.rows
        objective = rows.costs(rows.residuals(z)).sum()
        rounding = ROUNDING * (rows.hi - rows.lo) @ np.abs(rows.A) @ (1 + np.abs(z))
        allowed = WRONG * (objective + rows.ordinary_size(z)) + rounding
        return abs(fit.objective / self.y_unit - objective) <= allowed


def awkward(seed, plain=False):
    """The case of a seed. A ``plain`` one has the check loss, no large level and no years."""
    return Case(seed, plain)


def main():
    parser = argparse.ArgumentParser(description="Count outcomes on seeds FIRST to LAST - 1.")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("solvers", nargs="*", default=["auto"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pq.PqrWarning)
    counts = {solver: Counter() for solver in arguments.solvers}
    for seed in range(arguments.first, arguments.last):
        case = awkward(seed)
        optimum = case.optimum()
        for solver in arguments.solvers:
            try:
                outcome, reason = case.verdict(solver, optimum)
            except Exception as error:  # one crash should not end a long run
                outcome, reason = "wrong", f"crashed with {error!r}"
            counts[solver][outcome] += 1
            if outcome != "right":
                print(f"{seed} {solver} {outcome} [{case.label}] {reason[:150]}", flush=True)
    for solver, count in counts.items():
        outcomes = ("right", "wrong", "refused", "unchecked")
        print(f"{solver}:", ", ".join(f"{count[outcome]} {outcome}" for outcome in outcomes))


if __name__ == "__main__":
    main()
