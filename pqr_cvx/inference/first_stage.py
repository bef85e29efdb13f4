"""Instrumental variables: the first stage, its strength, and inference robust to its weakness.

The robust confidence set inverts a test, as in Anderson and Rubin (1949) and, for quantiles,
Chernozhukov and Hansen (2008).
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.within import Within
from pqr_cvx.inference import error_density
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.wald import hotelling
from pqr_cvx.tolerances import MACHINE, SINGULAR, SOLVER
from pqr_cvx.validation import listing

# Each value tested costs a fit. More points miss fewer short intervals, and more bisections give
# the ends more digits.
GRID_POINTS, BISECTIONS = 41, 12
DENSITY_FLOOR = 0.01  # of the largest kernel weight, so that every individual keeps some weight
WEAK = 10  # the first-stage F below which instruments are called weak (Staiger and Stock 1997)


class NoInstrumentError(DataError, SolverError):
    """The rank condition fails. In the sample that is a user's error, and in a draw a failure."""


class FirstStage:
    """Least squares of the endogenous d on the instruments z, the other terms x and the effects.

    With x and the effects partialled out, ``partialled`` is d, ``instruments`` is an orthonormal
    basis of z, and ``fitted`` is the projection of the one on the other.
    """

    def __init__(self, panel: Panel, effects: bool) -> None:
        self.panel, self.effects = panel, effects
        endogenous = list(panel.source.endogenous)
        exogenous = [j for j in range(len(panel.terms)) if j not in endogenous]
        self.endogenous_terms, self.exogenous_terms = endogenous, exogenous  # their positions
        X, terms = panel.X, np.array(panel.terms)
        self.names, self.d = terms[endogenous].tolist(), X[:, endogenous]
        self.exogenous = panel.with_design(X[:, exogenous], terms[exogenous].tolist())
        self._weights = panel.weights / panel.weights.sum()

        within = Within(self.exogenous, effects)
        self.partialled = within.residuals(self.d)
        self.instruments = self._orthonormal(within.residuals(standardised_instruments(panel)))
        self._slopes = (self.instruments.T * self._weights) @ self.partialled
        self.fitted = self.instruments @ self._slopes
        self._require_rank_condition()

    def rms(self, columns: Array) -> Array:
        """Each column's weighted root mean square."""
        return np.sqrt(self._weights @ columns**2)

    def projected(self) -> Panel:
        """The panel with ``fitted`` in the place of d."""
        X = self.panel.X
        X[:, self.endogenous_terms] = self.fitted
        return self.panel.with_design(X, self.panel.terms)

    def strength(self) -> pd.DataFrame:
        """By endogenous term: the instruments' F, clustered by individual, and their partial R².

        With two such terms, each F is conditional on the other (Sanderson and Windmeijer 2016), so
        that instruments which move both alike count as weak.
        """
        (L, m), n, rows = self._slopes.shape, self.panel.n_entities, []
        for j in range(m):
            other = np.arange(m) != j
            two_stage = np.linalg.lstsq(self._slopes[:, other], self._slopes[:, j])[0]
            d = self.partialled[:, j] - self.partialled[:, other] @ two_stage
            slopes = self._slopes[:, j] - self._slopes[:, other] @ two_stage
            residuals = d - self.instruments @ slopes
            scores = self.panel.sums(self.instruments * (self._weights * residuals)[:, None])
            ridge = MACHINE**2 * (slopes @ slopes) * np.eye(L)  # in case the fit is exact
            cov = scores.T @ scores + ridge
            wald = slopes @ np.linalg.solve(cov, slopes) * (n - 1) / n if n > L + 1 else np.nan
            rows.append([wald / (L - m + 1), slopes @ slopes / self.rms(d) ** 2])
        return pd.DataFrame(rows, pd.Index(self.names, name="term"), ["F", "partial_r2"])

    def facts(self, instruments: Sequence[str]) -> dict[str, str]:
        """The instruments and their strength, for the head of a summary."""
        each = [f"{F:,.1f} for {term}" for term, F in self.strength().F.items()]
        return {"Instruments": listing(instruments), "First-stage F": listing(each)}

    def notes(self) -> list[str]:
        """A sentence for the foot of a summary, if the instruments are weak."""
        if (self.strength().F >= WEAK).all():
            return []
        return [
            f"The instruments are weak (F under {WEAK}), so the estimates and their standard "
            "errors may mislead."
        ]

    def pvalue(self, purged: Panel, fit: Estimate, clusters: Clusters) -> float:
        """The rank-score test that z adds nothing to ``fit``, of y - d a on x at one quantile.

        z is partialled out under density weights, so that the error in the fit has no first-order
        effect on its scores.
        """
        assert fit.solution is not None
        density = error_density.epanechnikov(
            fit.residuals(purged)[:, 0], purged.weights, fit.tolerance
        )
        density += DENSITY_FLOOR * (density.max() or 1)
        within = Within(purged.with_weights(purged.weights * density), self.effects)
        scores = within.residuals(self.instruments) * fit.solution.scores * purged.weights[:, None]
        return hotelling("", clusters.sums(scores)).pvalue

    def _orthonormal(self, z: Array) -> Array:
        """A basis of z's columns, without the directions that partialling out has removed."""
        _, singular, right = np.linalg.svd(z * np.sqrt(self._weights)[:, None], full_matrices=False)
        kept = singular > SOLVER
        return z @ (right[kept].T / singular[kept])

    def _require_rank_condition(self) -> None:
        sd = self.rms(self.partialled)
        correlations = self._slopes / np.where(sd > 0, sd, np.inf)
        if not correlations.size or np.linalg.matrix_rank(correlations, SINGULAR) < len(sd):
            raise NoInstrumentError(
                f"Given the other terms and any effects, the instruments say nothing about "
                f"{listing(self.names)}. Each endogenous term needs an instrument of its own, "
                "which those do not absorb."
            )


def standardised_instruments(panel: Panel) -> Array:
    """The excluded instruments by row, each of unit size."""
    z = np.asarray(panel.source.instruments)[panel.rows]
    with_constant = np.column_stack([np.ones(len(z)), z])
    return scaling.standardise(with_constant, panel.source.intercept)[0][:, 1:]


def invert_test(
    accepts: Callable[[float], bool], centre: float, step: float, reach: float
) -> list[tuple[float, float]]:
    """The intervals of values that a test accepts. One that extends to ``reach`` is unbounded.

    The grid is ``centre + step tan(θ)`` for evenly spaced θ: dense near the centre, yet long.
    """

    def value(angle: float) -> float:
        return centre + step * np.tan(angle)

    def boundary(inside: float, outside: float) -> float:
        for _ in range(BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if accepts(value(middle)) else (inside, middle)
        return value(outside)

    angles = np.linspace(-1, 1, GRID_POINTS) * np.arctan(reach / step)
    accepted = np.array([False, *(accepts(value(angle)) for angle in angles), False])
    intervals = []
    for first, after in np.flatnonzero(np.diff(accepted)).reshape(-1, 2):
        lower = -np.inf if first == 0 else boundary(angles[first], angles[first - 1])
        upper = np.inf if after == GRID_POINTS else boundary(angles[after - 1], angles[after])
        intervals.append((lower, upper))
    return intervals
