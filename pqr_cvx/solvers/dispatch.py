"""Choose a solver, guard it against wild outcomes, and turn its answer into an estimate."""

from dataclasses import dataclass, replace

import numpy as np

from pqr_cvx import arguments
from pqr_cvx.arrays import Array, median
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import SolverError
from pqr_cvx.losses import CheckLoss
from pqr_cvx.program import Program
from pqr_cvx.solvers import general, structured
from pqr_cvx.solvers.scaling import Scaled
from pqr_cvx.solvers.terms import Terms, compiled_terms

SOLVERS = ("auto", "structured", "clarabel", "highs")
WILD = 100.0  # typical deviations of y, beyond which an outcome is pulled in


@dataclass(frozen=True, eq=False)
class Estimate:
    """A certified optimum, in the user's units."""

    params: Array  # (terms, quantiles)
    effects: Array  # (individuals, 1 or quantiles); no rows if the model has none
    objective: float
    solver: str
    scale: float  # the typical deviation of y from its median
    tolerance: float  # the one rule for zero: effects, residuals and differences below this
    unidentified: Array  # by term: whether its coefficients are arbitrary

    @property
    def reported(self) -> Array:
        """The coefficients, with NaN for the arbitrary ones."""
        return np.where(self.unidentified[:, None], np.nan, self.params)

    def fitted(self, panel: Panel) -> Array:
        fitted = panel.X @ self.params
        return fitted + self.effects[panel.entity] if len(self.effects) else fitted

    def residuals(self, panel: Panel) -> Array:
        return panel.y[:, None] - self.fitted(panel)


def solve(program: Program, solver: str = "auto") -> Estimate:
    """Solve the program, or raise ``SolverError``."""
    arguments.choice("solver", solver, SOLVERS)
    scaled = Scaled.of(program)
    terms, lam = compiled_terms(scaled)
    if terms.presolved is None and solver in ("structured", "highs"):
        raise SolverError(
            f'solver="{solver}" takes only piecewise-linear and quadratic terms, and the penalty '
            f'({program.penalty}) or a constraint needs cones. Use "clarabel" or "auto".'
        )
    y, panel, loss = scaled.y, program.panel, program.loss
    limit = WILD * scaled.scale if isinstance(loss, CheckLoss) else np.inf
    while True:
        # The check loss sees only the sign of a residual, so a wild outcome can move in for as
        # long as its residuals keep theirs. Left out there, it would swamp the duality gap.
        wild = np.flatnonzero(np.abs(y) > limit)
        pulled = replace(scaled, y=np.clip(y, -limit, limit)) if len(wild) else scaled
        estimate = _estimate(pulled, terms, *_run(pulled, terms, lam, solver))
        if not len(wild):
            return estimate
        true = estimate.residuals(panel)[wild]
        near = true - (y - pulled.y)[wild, None]
        if (near * np.sign(y[wild, None]) > 1e-3 * limit).all():
            weights = panel.weights[wild]
            beyond = loss.value(true, weights) - loss.value(near, weights)
            return replace(estimate, objective=estimate.objective + beyond)
        limit *= WILD


def _run(scaled: Scaled, terms: Terms, lam: float, solver: str) -> tuple[Array, float, str]:
    if terms.presolved is not None and solver in ("auto", "structured"):
        try:
            return *structured.solve(scaled, terms.presolved, lam), "structured"
        except SolverError:
            if solver == "structured":
                raise
    solver = "clarabel" if solver == "auto" else solver
    return *general.solve(scaled, solver), solver


def _estimate(scaled: Scaled, terms: Terms, z: Array, objective: float, solver: str) -> Estimate:
    program = scaled.program
    panel, loss, (shape, (p, K)) = program.panel, program.loss, program.shapes
    columns, z = K if len(shape) == 2 else 1, z * scaled.scale
    n = shape[0] * columns
    effects, beta = z[:n].reshape(columns, -1).T, z[n : n + K * p].reshape(K, p).T
    unidentified = np.zeros(p, bool)
    if program.free_effects and len(panel.absorbed[0]):
        # The fit is flat along absorbed columns. Hand their mean contribution to the effects.
        absorbed, null = panel.absorbed
        unidentified = panel.involved(null)
        unidentified[0] = True
        if not program.active and not program.constraints:
            move = null @ (
                beta[absorbed] if columns > 1 else beta[absorbed] @ loss.weights[:, None]
            )
            beta, effects = beta - move, effects + panel.means(panel.design @ move)
    params = panel.source.basis @ beta
    params[0] += scaled.centre
    if terms.level_free:
        if isinstance(loss, CheckLoss):
            level = np.array([median(column) for column in effects.T])
        else:
            level = np.average(effects, axis=0, weights=panel.sums(panel.weights))
        effects = effects - level
        params[0] += level
    # Zero is a millionth of y's scale, and less where the fit leaves next to none of that scale.
    left = (abs(objective) / scaled.unit / len(panel.y)) ** (1 / loss.degree)
    tolerance = scaled.scale * min(max(1e-4 * left, 1e-10), 1e-6)
    return Estimate(params, effects, objective, solver, scaled.scale, tolerance, unidentified)
