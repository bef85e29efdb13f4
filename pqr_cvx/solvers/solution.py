"""What a solve returns: the optimum, and how it was found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import uniqueness
from pqr_cvx.solvers.certificate import TOLERANCE, Certificate, Numbers
from pqr_cvx.solvers.prepare import Prepared
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart
from pqr_cvx.solvers.scaling import Scaled


@dataclass(frozen=True)
class SolverStats:
    """How a fit was solved, and how accurate the answer is known to be.

    Attributes
    ----------
    solver : str
        The solver that gave the answer.
    route : tuple of str
        Every solver that was tried, in order. The last is ``solver``.
    iterations : int
        The iterations of that solver. Zero for a closed form.
    gap : float
        The duality gap, relative to the objective.
    seconds : float
        The wall-clock time of the solve, including canonicalization and checks.
    certified : bool
        Whether the answer passed the certificate, at a tolerance of 1e-7.
    accuracy : float
        The relative tolerance to which the answer was checked: 1e-7 if it is certified.

    Examples
    --------
    >>> stats = pq.QuantReg("foodexp ~ income", engel).fit().solver_stats
    >>> stats.route, stats.certified
    (('structured',), True)
    """

    solver: str
    route: tuple[str, ...]
    iterations: int
    gap: float
    seconds: float
    certified: bool
    accuracy: float


@dataclass(frozen=True, eq=False)
class Solution:
    """A checked optimum, in the user's units."""

    program: Program
    values: dict[str, Array]  # by block
    variables: dict[str, Array]  # the named variables of the penalty and the constraints
    objective: float
    size: float  # the objective with its outliers winsorised, which is the scale of the accuracy
    stats: SolverStats
    tolerance: float  # effects, residuals and differences below this count as zero
    prepared: Prepared = field(repr=False)
    problem: Problem = field(repr=False)
    answer: Answer = field(repr=False)
    # ``not_unique`` needs a point in the relative interior of the optimal set. A simplex or a
    # first-order method can end on its boundary, and then this function solves for such a point.
    interior_answer: Callable[[], Answer | None] | None = field(default=None, repr=False)

    @property
    def solver(self) -> str:
        return self.stats.solver

    @cached_property
    def not_unique(self) -> Array:
        """By term: whether its coefficient is known to differ between optima with different fits.

        In a model with effects the intercept is excluded, since a normalisation sets its value.
        """
        panel = self.program.panel
        candidates = np.ones(len(panel.terms), bool)
        if panel.source.intercept and self.program.effect_blocks:
            candidates[0] = False
        answer = self.interior_answer() if self.interior_answer else self.answer
        if answer is None:
            return np.zeros_like(candidates)
        return uniqueness.not_unique(self.problem, answer, self.prepared.scaled, candidates)

    @property
    def scores(self) -> Array:
        """The check loss's rank scores, by row and quantile: τ - 1{r < 0}, and between at r = 0."""
        problem = self.problem
        widths = (problem.pieces.hi - problem.pieces.lo).T * problem.weights[:, None]
        return self.answer.loss_dual[:, 0].T / np.where(widths > 0, widths, np.inf)

    def warm_start(self, program: Program, scaled: Scaled, problem: Problem) -> WarmStart | None:
        """A warm start for another program, from the parts of this optimum that apply to it."""
        own, other = self.program.panel, program.panel
        same_quantiles = len(self.program.loss.weights) == len(program.loss.weights)
        if own.source is not other.source or not same_quantiles:
            return None
        if scaled is not self.prepared.scaled:  # other rows, as in a fold or a draw
            ratio = self.prepared.scaled.scale / scaled.scale
            return WarmStart(None, None, lambda: self._source_residuals.take(other.rows, 1) * ratio)
        if len(problem.terms.q) != len(self.answer.z):  # other unknowns, under another penalty
            return WarmStart(None, None, lambda: self._residuals)
        same_weights = other.weights is own.weights
        return WarmStart(self.answer.z, self.answer.loss_dual if same_weights else None)

    @cached_property
    def _residuals(self) -> Array:
        return self.problem.residuals(self.answer.z)

    @cached_property
    def _source_residuals(self) -> Array:
        """The residuals by row of the source. A row outside this panel gets zero: no known sign."""
        panel = self.program.panel
        residuals = np.zeros((len(self._residuals), len(panel.source.positions)))
        residuals[:, panel.rows] = self._residuals
        return residuals


def zero_tolerance(scaled: Scaled, certificate: Certificate) -> Numbers:
    """The size below which an effect or a residual counts as zero, in the units of y.

    It is 1e-6 of the scale of y, less if the fit is nearly exact, and more if the answer was
    checked at a looser tolerance.
    """
    typical_residual = (abs(certificate.objective) / len(scaled.y)) ** (1 / scaled.degree)
    relative = np.minimum(np.maximum(1e-4 * typical_residual, 1e-10), 1e-6)
    return scaled.scale * relative * (certificate.tolerance / TOLERANCE)
