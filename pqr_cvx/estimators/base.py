"""What the estimators share: one data entrance, and one way to fit, trace and tune a penalty."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx import arguments, parallel
from pqr_cvx.arguments import listing
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError, PenaltyError
from pqr_cvx.losses import CheckLoss, Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.program import Constraints, Program
from pqr_cvx.results.result import Result, resolve
from pqr_cvx.results.sequences import CRITERIA, Choice, Path
from pqr_cvx.solvers import Estimate, solve
from pqr_cvx.tuning import criteria
from pqr_cvx.tuning.grid import default_grid, multiplied


def checked_lams(lams: Any) -> Array:
    values = arguments.numbers("lams", lams)
    if values.min() < 0:
        raise PenaltyError(f"λ cannot be negative, and lams holds {values.min():g}.")
    return values


class Model:
    """A sample, and the unpenalised program on it."""

    name: str

    def __init__(
        self, sample: Sample, loss: Loss, effects: str, constraints: Constraints | None = None
    ) -> None:
        if constraints is not None and not callable(constraints):
            raise PenaltyError('constraints is a function, such as lambda v: [v.coef("x") >= 0].')
        self._sample = sample
        self._program = Program(sample.panel, loss, effects, None, constraints)

    @property
    def panel(self) -> Panel:
        """The cleaned data, as penalties see it."""
        return self._sample.panel

    def __repr__(self) -> str:
        size = f"{len(self.panel.y):,} rows, {len(self.panel.terms)} terms"
        return f"<{type(self).__name__} of {self._sample.outcome}: {size}>"

    def _refuse_absorbed(self, remedy: str) -> None:
        panel, entity = self.panel, self._sample.entity
        absorbed, null = panel.absorbed
        if not len(absorbed):
            return
        if panel.sizes.max() == 1:
            raise DataError(
                f"Each {entity} has one row, so the effects would fit every row exactly."
            )
        if self._sample.averaged:
            raise DataError(
                "Free effects absorb the means that correlated= adds. Shrink the effects with a "
                "penalty such as L1(0.5), or leave correlated= out."
            )
        terms = np.array(panel.terms)
        fixed = np.abs(panel.within(panel.X[:, absorbed])).max(axis=0) <= 1e-9 * np.ptp(
            panel.X[:, absorbed], axis=0
        )
        causes = []
        if fixed.any():
            verb = "does" if fixed.sum() == 1 else "do"
            causes.append(f"{listing(terms[absorbed[fixed]])} {verb} not vary within {entity}")
        if not fixed.all():
            group = terms[1:][panel.involved(null[:, ~fixed])[1:]]
            causes.append(f"a combination of {listing(group, 12)} does not vary within {entity}")
        raise DataError(
            f"{', and '.join(causes)}, so the individual effects absorb "
            f"{listing(terms[absorbed])}. Remove what is absorbed, or pass "
            f"drop_absorbed=True{remedy}."
        )


class PenalizedModel(Model):
    """A model that is one convex program, and so takes any penalty."""

    def _with(self, penalty: Penalty | None) -> Program:
        if penalty is not None and not isinstance(penalty, Penalty):
            raise PenaltyError(
                f"Expected a penalty such as pq.L1(0.5) or pq.Custom(function), not {penalty!r}."
            )
        program = replace(self._program, penalty=penalty)
        on_effects = penalty is not None and any(part.on == "effects" for part in penalty.parts)
        if program.effects != "none" and not on_effects:
            self._refuse_absorbed(", or shrink the effects with a penalty such as L1(0.5)")
        return program

    def _result(self, program: Program, solver: str, estimate: Estimate) -> Result:
        return Result(self.name, self._sample, program, estimate, partial(resolve, program, solver))

    def _fit_all(
        self, programs: Sequence[Program], solver: str, n_jobs: int | None
    ) -> tuple[Result, ...]:
        estimates = list(parallel.run(partial(solve, solver=solver), programs, n_jobs, "fits"))
        return tuple(self._result(p, solver, e) for p, e in zip(programs, estimates, strict=True))

    def _scalable(self, penalty: Penalty) -> Program:
        if not (program := self._with(penalty)).active:
            raise PenaltyError("λ multiplies the whole penalty, so give one such as pq.L1().")
        program.terms(program.variables())  # a faulty term is named now, at the user's own λ
        return program

    def problem(self, penalty: Penalty | None = None) -> cp.Problem:
        """The declared ``cvxpy.Problem``, in the user's units, to read, extend or solve by hand.

        Its ``var_dict`` holds "effects", in the order of ``model.panel.entities``, and "params".
        """
        return self._with(penalty).problem()

    def fit(self, penalty: Penalty | None = None, *, solver: str = "auto") -> Result:
        """Solve to a certified optimum. There is no penalty unless one is given.

        ``solver`` is "auto", "structured", "clarabel" or "highs". "auto" takes the structured
        solver, and Clarabel where that does not apply or cannot certify its answer.
        """
        program = self._with(penalty)
        return self._result(program, solver, solve(program, solver))

    def path(
        self, penalty: Penalty, lams: Any = None, *, solver: str = "auto", n_jobs: int | None = None
    ) -> Path:
        """Fit ``lam * penalty`` for each of ``lams``: by default 25, from 0 to the plateau."""
        program = self._scalable(penalty)
        lams = default_grid(program, solver) if lams is None else checked_lams(lams)
        return Path(self._fit_all([multiplied(program, lam) for lam in lams], solver, n_jobs), lams)

    def select(
        self,
        penalty: Penalty,
        by: str = "bic",
        *,
        lams: Any = None,
        folds: int | None = None,
        reps: int | None = None,
        seed: int = 0,
        solver: str = "auto",
        n_jobs: int | None = None,
    ) -> Choice:
        """Choose the multiple of the penalty.

        "bic" aims at the few effects that matter. "cv" aims at predicting an individual's other
        periods, in 5 ``folds``. "lamarche" aims at the least variance of the slopes: by formula
        for plain ``L1``, and otherwise (or if ``reps`` is given) by 100 bootstrap draws. None of
        them guards against bias: see ``Result.test_shrinkage_bias``.
        """
        arguments.choice("by", by, list(CRITERIA))
        program, loss = self._scalable(penalty), self._program.loss
        if (folds is not None and by != "cv") or (reps is not None and by != "lamarche"):
            raise DataError('folds= belongs to by="cv", and reps= to by="lamarche".')
        if by == "bic" and not isinstance(loss, CheckLoss):
            raise DataError('The BIC here is for quantiles. For least squares, use by="cv".')
        lams = None if lams is None else np.unique(checked_lams(lams))
        formula = by == "lamarche" and reps is None and criteria.has_plug_in(program)
        if formula and isinstance(loss, CheckLoss):
            lams, columns = criteria.lamarche(program, loss, lams)
        else:
            lams = default_grid(program, solver) if lams is None else lams
            common = (program, lams, solver, arguments.count("seed", seed, 0), n_jobs)
            if by == "bic":
                columns = criteria.bic(*common)
            elif by == "cv":
                folds = arguments.count("folds", 5 if folds is None else folds, 2)
                columns = criteria.cross_validation(*common, folds)
            else:
                columns = criteria.bootstrap_variance(*common, 100 if reps is None else reps)
        curve = pd.DataFrame(columns, pd.Index(lams, name="lam"))
        lam = float(lams[np.argmin(columns["criterion"])])
        return Choice(by, lam, self.fit(penalty * lam, solver=solver), curve)
