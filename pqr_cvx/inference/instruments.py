"""The first stage of an instrumented model, its strength, and a test that does not need it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.within import Within
from pqr_cvx.inference import kernels
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.mean_zero import hotelling
from pqr_cvx.validation import listing

TRIALS, HALVINGS = 41, 12  # of the search for a confidence set, and then for each of its ends


class NoInstrumentError(DataError, SolverError):
    """A fault in the user's data, and in a resample a failed draw."""


class FirstStage:
    """Least squares of the endogenous d on the instruments z, the other terms x and the effects.

    ``left`` is d, ``instruments`` an orthonormal basis of z, and ``fitted`` the fit P. All three
    have x and the effects swept out.
    """

    def __init__(self, panel: Panel, effects: bool) -> None:
        self.panel, self.effects = panel, effects
        self.at = list(panel.source.endogenous)
        self.others = [j for j in range(len(panel.terms)) if j not in self.at]
        X, terms = panel.X, np.array(panel.terms)
        self.names, self.d = terms[self.at].tolist(), X[:, self.at]
        self.exogenous = panel.with_design(X[:, self.others], terms[self.others].tolist())
        self._shares = panel.weights / panel.weights.sum()

        z = np.asarray(panel.source.instruments)[panel.rows]
        z = scaling.standardise(np.column_stack([np.ones(len(z)), z]), panel.source.intercept)[0]
        within = Within(self.exogenous, effects)
        z, self.left = within.residuals(z[:, 1:]), within.residuals(self.d)
        _, sizes, axes = np.linalg.svd(z * np.sqrt(self._shares)[:, None], full_matrices=False)
        self.instruments = z @ (axes[sizes > 1e-6].T / sizes[sizes > 1e-6])
        self._slopes = (self.instruments.T * self._shares) @ self.left
        self.fitted = self.instruments @ self._slopes

        spread = self.size(self.left)
        correlations = self._slopes / np.where(spread > 0, spread, np.inf)
        if not correlations.size or np.linalg.matrix_rank(correlations, 1e-8) < len(self.at):
            raise NoInstrumentError(
                f"Given the other terms and any effects, the instruments say nothing about "
                f"{listing(self.names)}. Each endogenous term needs an instrument of its own, "
                "which those do not absorb."
            )

    def size(self, columns: Array) -> Array:
        """Each column's weighted root mean square."""
        return np.sqrt(self._shares @ columns**2)

    def projected(self) -> Panel:
        """The panel with P in the place of d."""
        X = self.panel.X
        X[:, self.at] = self.fitted
        return self.panel.with_design(X, self.panel.terms)

    def strength(self) -> pd.DataFrame:
        """By endogenous term: the instruments' F, clustered by individual, and their partial R².

        With two such terms, each is first cleared of the other, as in Sanderson and Windmeijer
        (2016), so that instruments which move both alike count as weak.
        """
        (L, m), n, rows = self._slopes.shape, self.panel.n_entities, []
        for j in range(m):
            other = np.arange(m) != j
            two_stage = np.linalg.lstsq(self._slopes[:, other], self._slopes[:, j])[0]
            own = self.left[:, j] - self.left[:, other] @ two_stage
            slopes = self._slopes[:, j] - self._slopes[:, other] @ two_stage
            errors = own - self.instruments @ slopes
            scores = self.panel.sums(self.instruments * (self._shares * errors)[:, None])
            cov = scores.T @ scores + 1e-30 * (slopes @ slopes) * np.eye(L)
            wald = slopes @ np.linalg.solve(cov, slopes) * (n - 1) / n if n > L + 1 else np.nan
            rows.append([wald / (L - m + 1), slopes @ slopes / self.size(own) ** 2])
        return pd.DataFrame(rows, pd.Index(self.names, name="term"), ["F", "partial_r2"])

    def pvalue(self, purged: Panel, fit: Estimate, clusters: Clusters) -> float:
        """The rank-score test that z adds nothing to ``fit``, of y - d a on x at one quantile."""
        assert fit.solution is not None
        density = kernels.epanechnikov(fit.residuals(purged)[:, 0], purged.weights, fit.tolerance)
        floor = 0.01 * (density.max() or 1)  # so that every individual keeps some weight
        near = replace(purged, weights=purged.weights * (density + floor))
        z = Within(near, self.effects).residuals(self.instruments)
        scores = z * fit.solution.scores * purged.weights[:, None]
        return hotelling("", clusters.sums(scores)).pvalue


def accepted(
    accepts: Callable[[float], bool], centre: float, step: float, reach: float
) -> list[tuple[float, float]]:
    """The intervals of values that a test accepts. One that goes as far as ``reach`` has no end.

    The trials are ``centre + step tan(θ)`` for evenly spaced θ, so they cover the whole line.
    """

    def value(angle: float) -> float:
        return centre + step * np.tan(angle)

    def end(inside: float, outside: float) -> float:
        for _ in range(HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if accepts(value(middle)) else (inside, middle)
        return value(outside)

    angles = np.linspace(-1, 1, TRIALS) * np.arctan(reach / step)
    verdicts = np.array([False, *(accepts(value(angle)) for angle in angles), False])
    intervals = []
    for first, after in np.flatnonzero(np.diff(verdicts)).reshape(-1, 2):
        lower = -np.inf if first == 0 else end(angles[first], angles[first - 1])
        upper = np.inf if after == TRIALS else end(angles[after - 1], angles[after])
        intervals.append((lower, upper))
    return intervals
