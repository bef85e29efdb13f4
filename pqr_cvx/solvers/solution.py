"""What a solve returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import attempts, design, uniqueness
from pqr_cvx.solvers.canonicalize.weighting import Compiled
from pqr_cvx.solvers.problem import Answer, Guess, Problem
from pqr_cvx.solvers.scaling import Scaled


class Prepared(NamedTuple):
    """The work that a program shares with any that differs only in its weights, λs and shares."""

    scaled: Scaled
    compiled: Compiled
    names: list[str | None]  # of the penalty's own variables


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
    >>> stats = pq.QuantReg("foodexp ~ income", engel).fit().estimate.solution.stats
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
    """A certified optimum, in the user's units.

    ``level_free`` has each block to which a constant can be added, and taken from its anchor, at no
    cost. It maps to each named variable's move for a constant of one. If the block is not shared,
    there is a constant for each quantile, and the move has a last axis for them. For those
    in ``level_shared``, the quantiles' constants must be equal.
    """

    program: Program
    values: dict[str, Array]  # by block
    variables: dict[str, Array]  # the named variables of the penalty and the constraints
    objective: float
    stats: SolverStats
    scale: float  # the typical deviation of y from its median
    tolerance: float  # the one rule for zero: effects, residuals and differences below this
    level_free: dict[str, dict[str, Array]]
    level_shared: set[str]
    prepared: Prepared = field(repr=False)
    problem: Problem = field(repr=False)
    answer: Answer = field(repr=False)

    @property
    def solver(self) -> str:
        return self.stats.solver

    @cached_property
    def not_unique(self) -> Array:
        """By term: whether its coefficient differs between optima that have different fits.

        Beside effects the intercept does not count, since its level is a convention in any case.
        """
        asked = np.ones(len(self.program.panel.terms), bool)
        asked[0] = not self.program.effect_blocks
        answer = self.answer
        if self.solver == "highs":  # a vertex does not show the other optima
            scaled = self.prepared.scaled
            answer, _ = attempts.certified(self.program, self.problem, scaled, "clarabel", None)
        return uniqueness.moving_terms(self.problem, answer, self.prepared.scaled.basis, asked)

    @property
    def scores(self) -> Array:
        """The check loss's rank scores, by row and quantile: τ - 1{r < 0}, and between at r = 0."""
        problem = self.problem
        widths = (problem.pieces.hi - problem.pieces.lo).T * problem.weights[:, None]
        return self.answer.loss_dual[:, 0].T / np.where(widths > 0, widths, np.inf)

    def guess(self, program: Program, prepared: Prepared) -> Guess | None:
        """What this optimum suggests for another program on rows of the same source."""
        own, panel = self.program.panel, program.panel
        if own.source is not panel.source or len(self.answer.loss_dual) != len(
            program.loss.weights
        ):
            return None
        if prepared.scaled is not self.prepared.scaled:
            ratio = self.scale / prepared.scaled.scale
            return Guess(None, None, lambda: self._residuals_by_source.take(panel.rows, 1) * ratio)
        if len(prepared.compiled.sizes) != len(self.answer.z):
            return Guess(None, None, lambda: self._residuals)
        return Guess(self.answer.z, self.answer.loss_dual if panel.weights is own.weights else None)

    @cached_property
    def _residuals(self) -> Array:
        return design.residuals(self.problem, self.answer.z)

    @cached_property
    def _residuals_by_source(self) -> Array:
        """Zero, which promises neither sign, for the rows that this panel does not have."""
        panel = self.program.panel
        residuals = np.zeros((len(self._residuals), len(panel.source.positions)))
        residuals[:, panel.rows] = self._residuals
        return residuals
