"""Solving and certifying many programs that differ only in their weights and λs, as arrays.

``fitting.batch`` calls this module, which calls ``structured.batch`` for the iterations. Arrays in
the user's units index the programs by their last axis, and those in canonical form by their first.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import structured, winsorising
from pqr_cvx.solvers.canonicalize.compiler import weighted_rows
from pqr_cvx.solvers.certificate import Certificate, certify_each
from pqr_cvx.solvers.prepare import Prepared
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.scaling import typical_weight


class Solutions(NamedTuple):
    """A batch's canonical forms, and their answers. Only the certified ones may be used."""

    problems: Problem
    answers: Answer
    certificates: Certificate
    is_certified: Array
    units: Array  # each canonical objective times its unit is the objective in the user's units


class BatchSolver:
    """Solves reweightings of one program, whose canonical form it stores with unit row weights."""

    def __init__(self, program: Program, prepared: Prepared) -> None:
        self.program, self.prepared = program, prepared
        problem, self.unit = prepared.problem(program)
        self.problem = replace(problem, weights=np.ones(len(problem.y)))

    @property
    def suits(self) -> bool:
        """Whether ``solve`` can take this program."""
        from pqr_cvx.solvers.structured import batch, precompile  # numba loads on the first solve

        precompile.on_first_solve()
        program, scaled = self.program, self.prepared.scaled
        if program.loss.pieces is None or scaled.weak_directions or scaled.slope_sizes:
            return False
        return batch.suits(self.problem)

    def solve(self, weights: Array, multipliers: dict[str, Array], lam_factors: Array) -> Solutions:
        """Solve and certify one reweighted program for each column of the arguments.

        ``weights`` are the weights of the loss, by observation. ``lam_factors`` scales the λs, by
        term of the penalty. ``multipliers`` holds each block's bootstrap weights, by level, which
        multiply that level's part of the penalty. They are not Lagrange multipliers.
        """
        from pqr_cvx.solvers.structured import batch

        problem, scaled, typical = self.problem, self.prepared.scaled, typical_weight(weights)
        weights, units = np.ascontiguousarray((weights / typical).T), scaled.loss_unit * typical
        lams = lam_factors * self.unit / units
        factors = self.prepared.compiled.row_factors(self.program, lams, multipliers).T
        terms = replace(problem.terms, rows=weighted_rows(problem.terms.rows, factors, 1.0))
        problems = replace(problem, weights=weights, terms=terms)

        # The solver may see outliers winsorised. The certificate sees the data as they are.
        answers = batch.solve(winsorising.winsorised(problem, scaled), weights, factors)
        certificates, is_certified = certify_each(problems, answers, structured.compiled_sums())
        return Solutions(problems, answers, certificates, is_certified, units)
