"""Models that are one convex program, and so take any penalty."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import cvxpy as cp
import numpy as np

from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, PenaltyError, PqrWarning
from pqr_cvx.estimators.base import Estimator
from pqr_cvx.fitting.convex import with_centring
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.reweighting import Steps, minimise_in_steps
from pqr_cvx.identification import normalise
from pqr_cvx.model.penalties import Fused, Penalty
from pqr_cvx.model.program import Constraints
from pqr_cvx.results.result import Result
from pqr_cvx.results.sequences import Choice, Path
from pqr_cvx.tuning.candidates import Candidates
from pqr_cvx.tuning.chains import fit_all
from pqr_cvx.tuning.criteria import Curves
from pqr_cvx.tuning.grid import checked_lams, default_grid
from pqr_cvx.tuning.selection import Selection, grid_for, rule_for


class PenalizedModel(Estimator):
    """``Program(loss, [coefficients, effects, ...], penalty)``, solved to a certified optimum."""

    chosen = ""  # how the penalty was chosen, for the summary
    _remedy = ", or shrink the effects with a penalty such as L1(0.5)"

    @property
    def one_step(self) -> bool:  # type: ignore[override]
        """Whether one convex program states the whole fit."""
        return self.penalty is None or not self.penalty.has_steps

    @property
    def weights_are_copies(self) -> bool:  # type: ignore[override]
        """They are, unless a first fit makes a graph, in which each copy would have a node."""
        parts = self.penalty.parts if self.penalty else ()
        return not any(isinstance(part, Fused) and part.has_steps for part in parts)

    def estimate(self, panel: Panel) -> Estimate:
        """The program's optimum on these data, or its last step's if the penalty has steps."""
        return minimise_in_steps(self.program(panel), self.solver, self.start, self.centred)

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """How many steps the penalty took, if it has any."""
        if not isinstance(estimate.details, Steps):
            return {}
        return {"Steps": f"a first fit, then {estimate.details.taken}"}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """How the penalty was chosen, if it was."""
        return [self.chosen] if self.chosen else []

    def _constrain(self, constraints: Constraints | None) -> None:
        if constraints is not None and not callable(constraints):
            raise PenaltyError('constraints is a function, such as lambda v: [v.coef("x") >= 0].')
        self.constraints = constraints

    def problem(self, penalty: Penalty | None = None) -> cp.Problem:
        """The declared ``cvxpy.Problem``, in the user's units, to read, extend or solve by hand.

        Its ``var_dict`` holds "params", "effects" in the order of ``model.panel.entities``, and
        each further block by its name. No one convex problem states a penalty with steps: those
        are run, and the problem is the last one's, with its weights as constants.
        """
        ready = self._ready(penalty)
        program = ready.program(ready.sample.panel)
        if any(part.has_steps for part in program.active):
            program = replace(program, penalty=ready(program.panel).details.last)
        program = normalise.without_rows(program, normalise.seen_once(program))
        return with_centring(program, ready.centred).problem()

    def fit(self, penalty: Penalty | None = None, *, solver: str = "auto") -> Result:
        """Solve to a certified optimum. There is no penalty unless one is given.

        ``solver`` is "auto", "structured", "clarabel" or "highs". "auto" takes the structured
        solver, and Clarabel where that does not apply or cannot certify its answer.
        """
        return self._ready(penalty, solver)._fitted()

    def _fit_all(self, models: Sequence[Self], n_jobs: int | None) -> tuple[Result, ...]:
        """The fits of ready models on one sample, each started from the one before."""
        sample = models[0].sample
        estimates = fit_all(models, sample.panel, n_jobs)
        return tuple(self.result(m, sample, e) for m, e in zip(models, estimates, strict=True))

    def _scalable(self, penalty: Penalty, solver: str) -> Self:
        ready = self._ready(penalty, solver)
        program = ready.program(ready.sample.panel)
        if not program.active:
            raise PenaltyError("λ multiplies the whole penalty, so give one such as pq.L1().")
        program.terms(program.variables())  # a faulty term is named now, at the user's own λ
        return ready

    def path(
        self, penalty: Penalty, lams: Any = None, *, solver: str = "auto", n_jobs: int | None = None
    ) -> Path:
        """Fit ``lam * penalty`` for each of ``lams``: by default 25, from 0 to the plateau."""
        ready = self._scalable(penalty, solver)
        lams = default_grid(ready, ready.sample.panel) if lams is None else checked_lams(lams)
        order = np.argsort(-lams, kind="stable")  # the simplest fit makes the best start
        fits = self._fit_all([ready.replace(penalty=penalty * lam) for lam in lams[order]], n_jobs)
        return Path(tuple(fits[k] for k in order.argsort()), lams)

    def select(
        self,
        penalty: Penalty | Mapping[Any, Penalty | None] | Sequence[Penalty | None],
        by: str = "cv",
        *,
        lams: Any = None,
        folds: int | None = None,
        split: str | None = None,
        reps: int | None = None,
        seed: int = 0,
        solver: str = "auto",
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Choice:
        """Choose the multiple of a penalty, or choose among a dict or list of penalties.

        "cv" aims at predicting an individual's other periods, in 5 ``folds`` that are drawn at
        random or, with ``split="time"``, are runs of consecutive periods. "bic" aims at the few
        effects that matter. "lamarche" aims at the least variance of the slopes: by formula for
        plain ``L1``, and otherwise (or if ``reps`` is given) by 100 bootstrap draws. None of them
        guards against bias: see ``Result.test_shrinkage_bias``.
        """
        if isinstance(penalty, Penalty):
            listed, ready = None, self._scalable(penalty, solver)
        elif lams is None:
            listed = Candidates.listed(penalty)
            ready = self._ready(listed.whole, solver)
        else:
            raise DataError("lams= multiplies one penalty. Candidates are taken as they are.")
        panel = ready.sample.panel
        rule = rule_for(by, ready, panel, folds=folds, split=split, reps=reps, seed=seed)
        if isinstance(penalty, Penalty):
            grid = grid_for(rule, ready, panel) if lams is None else checked_lams(lams)
            listed = Candidates.along(penalty, grid, complete=lams is None)
        assert listed is not None
        selection = Selection(ready, listed, rule)
        return _chosen(ready, by, selection, selection.scores(panel, n_jobs, progress))


def _chosen(model: PenalizedModel, by: str, selection: Selection, curves: Curves) -> Choice:
    candidates = selection.candidates
    best = candidates.least(curves["criterion"])
    note = f"The penalty was chosen by {selection.rule}."
    if edge := candidates.edge(best):
        warning = (
            f"The choice is at the edge of the grid: {edge} tried, and a better may lie beyond."
        )
        warnings.warn(warning, PqrWarning, stacklevel=3)
        note = f"{note} {warning}"
    held = "with λ held fixed (choice.bootstrap() repeats the choice)"
    fit = model.replace(penalty=candidates.penalties[best], chosen=note, in_draws=held)._fitted()
    return Choice(by, selection, best, fit, candidates.labelled(curves))
