"""Models that are one convex program, and so take any penalty."""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp

from pqr_cvx import parallel
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.estimators.base import Estimator
from pqr_cvx.fitting.convex import minimise, with_centring
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import identification
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Constraints
from pqr_cvx.results.result import Result
from pqr_cvx.results.sequences import Path
from pqr_cvx.tuning.grid import checked_lams, default_grid


class PenalizedModel(Estimator):
    """``Program(loss, [coefficients, effects, ...], penalty)``, solved to a certified optimum."""

    one_step = True
    _remedy = ", or shrink the effects with a penalty such as L1(0.5)"

    def estimate(self, panel: Panel) -> Estimate:
        """The program's optimum on these data."""
        return minimise(self.program(panel), self.solver, self.start, self.centred)

    def _constrain(self, constraints: Constraints | None) -> None:
        if constraints is not None and not callable(constraints):
            raise PenaltyError('constraints is a function, such as lambda v: [v.coef("x") >= 0].')
        self.constraints = constraints

    def problem(self, penalty: Penalty | None = None) -> cp.Problem:
        """The declared ``cvxpy.Problem``, in the user's units, to read, extend or solve by hand.

        Its ``var_dict`` holds "params", "effects" in the order of ``model.panel.entities``, and
        each further block by its name.
        """
        ready = self._ready(penalty)
        program = ready.program(ready.sample.panel)
        program = identification.without_rows(program, identification.seen_once(program))
        return with_centring(program, ready.centred).problem()

    def fit(self, penalty: Penalty | None = None, *, solver: str = "auto") -> Result:
        """Solve to a certified optimum. There is no penalty unless one is given.

        ``solver`` is "auto", "structured", "clarabel" or "highs". "auto" takes the structured
        solver, and Clarabel where that does not apply or cannot certify its answer.
        """
        return self._ready(penalty, solver)._fitted()

    def _fit_all(self, models: Sequence["PenalizedModel"], n_jobs: int | None) -> tuple[Result, ...]:
        return tuple(parallel.run(PenalizedModel._fitted, models, n_jobs, "fits"))

    def path(
        self, penalty: Penalty, lams: Any = None, *, solver: str = "auto", n_jobs: int | None = None
    ) -> Path:
        """Fit ``lam * penalty`` for each of ``lams``: by default 25, from 0 to the plateau."""
        ready = self._ready(penalty, solver)
        program = ready.program(ready.sample.panel)
        if not program.active:
            raise PenaltyError("λ multiplies the whole penalty, so give one such as pq.L1().")
        program.terms(program.variables())  # a faulty term is named now, at the user's own λ
        lams = default_grid(program, solver) if lams is None else checked_lams(lams)
        return Path(self._fit_all([ready.but(penalty=penalty * x) for x in lams], n_jobs), lams)
