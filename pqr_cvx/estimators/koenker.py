"""Koenker's (2004) penalized quantile regression for panel data::

    minimise over α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_i - x_it'β_k )  +  λ Σ_i |α_i|

where ρ_τ(r) = r (τ - 1{r < 0}) is the check loss. In cvxpy, on the wage data:

>>> y, X = wages.lwage.values, wages.assign(one=1.0)[["one", "union", "exper"]].values
>>> i, individuals = wages.nr.factorize()
>>> taus, w, lam = [0.25, 0.5, 0.75], [0.25, 0.5, 0.25], 0.5
>>> alpha, beta = cp.Variable(len(individuals)), cp.Variable((3, len(taus)))
>>> loss = 0
>>> for k, tau in enumerate(taus):
...     r = y - alpha[i] - X @ beta[:, k]
...     loss += w[k] * cp.sum(cp.pos(r) + (tau - 1) * r)
>>> problem = cp.Problem(cp.Minimize(loss + lam * cp.norm1(alpha)))
>>> round(float(problem.solve(solver=cp.CLARABEL)), 2)
486.05

``PanelQR`` declares the same problem, for any loss, penalty and blocks of effects:

>>> model = pq.PanelQR("lwage ~ union + exper", wages, "nr", quantiles=taus, quantile_weights=w)
>>> round(model.fit(pq.L1(lam)).objective, 2)
486.05
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, PenaltyError
from pqr_cvx.estimators.base import Effects, Model
from pqr_cvx.estimators.model_selection import choose_penalty
from pqr_cvx.fitting.batch import Batch
from pqr_cvx.fitting.convex import normalised
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Refitter
from pqr_cvx.fitting.reweighted import Steps, minimise_in_steps
from pqr_cvx.identification.normalise import with_restrictions
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.penalties.adaptive import Adaptive
from pqr_cvx.model.program import Constraints
from pqr_cvx.results.paths import Choice, Path, Sweep
from pqr_cvx.results.result import Result
from pqr_cvx.solvers import solve
from pqr_cvx.tuning.grid import checked_lams, default_grid
from pqr_cvx.tuning.select import Candidates, Selection, grid_for, rule_for
from pqr_cvx.tuning.warm_start import fit_path


class PenalizedModel(Model):
    """A model that is one convex problem, loss + penalty, and so takes any penalty."""

    takes_penalty = True
    absorbed_remedy = ", or shrink the effects with a penalty such as L1(0.5)"

    def fit(self, penalty: Penalty | None = None, *, solver: str = "auto") -> Result:
        """Solve to a certified optimum. There is no penalty unless one is given.

        ``solver`` is "auto", "structured", or the name of any solver that cvxpy has installed.
        """
        # 1. Identify: refuse the terms that the effects absorb, or drop them if asked to.
        model = self._identify(penalty, solver)
        # Steps 2 to 4 are a method of their own, since every resample repeats them.
        estimate = model.estimate(model.sample.panel)
        # 5. Label: give the values the names of the user's terms, quantiles and individuals.
        return Result(model, model.sample, estimate)

    def estimate(self, panel: Panel) -> Estimate:
        """The optimum on these data."""
        spec, program = self.spec, self.program(panel)
        if not self.solves_one_program:  # as under SCAD, which repeats the three steps below
            return minimise_in_steps(program, spec.solver, spec.start, spec.centred)
        # 2. Declare: loss + penalty, without singletons. This is what ``problem()`` shows.
        problem = with_restrictions(program, spec.centred)
        # 3. Solve: scale it, canonicalize it, call a solver, and certify the answer.
        solution = solve(problem, spec.solver, spec.start.solution if spec.start else None)
        # 4. Normalise: fix what the optimum leaves open, such as the level of the effects.
        return normalised(program, solution, spec.centred)

    def problem(self, penalty: Penalty | None = None) -> cp.Problem:
        """The declared ``cvxpy.Problem``, in the user's units, to read, extend or solve by hand.

        Its ``var_dict`` holds "params", "effects" in the order of ``model.panel.entities``, and
        each further block by its name. No one convex problem states a penalty with steps: those
        are run, and the problem is the last one's, with its weights as constants.
        """
        model = self._identify(penalty)
        program = model.program(model.sample.panel)
        if any(part.is_adaptive for part in program.active):
            program = dataclasses.replace(program, penalty=model(program.panel).details.last)
        return with_restrictions(program, model.spec.centred).problem()

    @property
    def panel(self) -> Panel:
        """The cleaned data, as penalties see them."""
        return (self._identify() if self.drop_absorbed else self).sample.panel

    @property
    def solves_one_program(self) -> bool:
        """It does, unless the penalty has steps."""
        return self.spec.penalty is None or not self.spec.penalty.is_adaptive

    @property
    def weights_are_copies(self) -> bool:
        """They are, unless a step relates levels to each other, as a graph of neighbours does."""
        parts = self.spec.penalty.parts if self.spec.penalty else ()
        return all(p.is_elementwise for p in parts if isinstance(p, Adaptive) and p.is_adaptive)

    @property
    def can_batch(self) -> bool:
        """It can, unless the penalty has steps or a subclass has added any."""
        return self.solves_one_program and type(self).estimate is PenalizedModel.estimate

    def refitter(self, panel: Panel) -> Refitter | None:
        """The draws of a small model are fitted as a batch."""
        batch = Batch.of(self, panel)
        return batch.draws if batch else None

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """How many steps the penalty took, if it has any."""
        if not isinstance(estimate.details, Steps):
            return {}
        return {"Steps": f"a pilot fit, then {estimate.details.taken}"}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """How the penalty was chosen, if it was."""
        return [self.spec.selection_note] if self.spec.selection_note else []

    def _fit_all(self, models: Sequence[Self], n_jobs: int | None) -> tuple[Result, ...]:
        """The fits of identified models on one sample, each started from the one before."""
        sample = models[0].sample
        estimates = fit_path(models, sample.panel, n_jobs)
        return tuple(Result(m, sample, e) for m, e in zip(models, estimates, strict=True))

    def _scalable(self, penalty: Penalty, solver: str) -> Self:
        model = self._identify(penalty, solver)
        program = model.program(model.sample.panel)
        if not program.active:
            raise PenaltyError("λ multiplies the whole penalty, so give one such as pq.L1().")
        program.declare()  # a faulty term is named now, at the user's own λ
        return model

    def path(
        self, penalty: Penalty, lams: Any = None, *, solver: str = "auto", n_jobs: int | None = None
    ) -> Path:
        """Fit ``lam * penalty`` for each of ``lams``: by default 25, from 0 to the plateau."""
        model = self._scalable(penalty, solver)
        lams = default_grid(model, model.sample.panel) if lams is None else checked_lams(lams)
        order = np.argsort(-lams, kind="stable")  # the simplest fit makes the best start
        fits = self._fit_all([model.replace(penalty=penalty * lam) for lam in lams[order]], n_jobs)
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
            listed, model = None, self._scalable(penalty, solver)
        elif lams is None:
            listed = Candidates.listed(penalty)
            model = self._identify(listed.whole, solver)
        else:
            raise DataError("lams= multiplies one penalty. Candidates are taken as they are.")
        panel = model.sample.panel
        rule = rule_for(by, model, panel, folds=folds, split=split, reps=reps, seed=seed)
        if isinstance(penalty, Penalty):
            grid = grid_for(rule, model, panel) if lams is None else checked_lams(lams)
            listed = Candidates.along(penalty, grid, complete=lams is None)
        assert listed is not None
        return choose_penalty(model, by, Selection(model, listed, rule), n_jobs, progress)


class PanelQR(PenalizedModel):
    """Quantile regression with one effect per individual, shared by the quantiles::

        minimise over α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_i - x_it'β_k )  +  λ P(α)

    formula
        A formulaic formula, such as ``"y ~ lag(x) + I(x**2) | firm + state:year + id[x]"``, with
        further blocks of effects after the bar. It runs as Python, so it must be trusted.
        ``context`` supplies any functions or constants of your own.
    data, entity, time
        A pandas or polars frame, and the columns or index levels that identify its rows.
    quantiles, quantile_weights
        τ and w. The weights default to equal, and are rescaled to sum to one.
    loss
        Another loss in place of ρ, such as ``Expectile()`` or ``Smoothed()``.
    weights
        A column that multiplies each row's loss, but not the penalty.
    effects
        "shared", or "by_quantile" for an effect α_ik at each quantile. A dict, such as
        ``{"firm": "shared"}``, sets it by block. Blocks after the bar vary by quantile by default.
    correlated
        ``True``, or a list of terms, adds individual means as regressors named ``mean(x)``.
    constraints
        A function from ``Variables`` to a list of cvxpy constraints.
    drop_absorbed
        Drop each column that the effects and the columns to its left explain. Where shared
        effects explain it, only its mean over the quantiles is dropped.

    >>> model = pq.PanelQR("lwage ~ union + educ", wages, entity="nr", quantiles=[0.25, 0.75])
    >>> model.fit(pq.L1(0.5)).rests_on_penalty
    ['educ']
    """

    name = "Panel quantile regression"

    quantiles: Any = 0.5
    quantile_weights: Any = None
    loss: Loss | None = None
    effects: Effects = "shared"
    correlated: bool | Sequence[str] = False
    constraints: Constraints | None = None

    def __post_init__(self, data: Any) -> None:
        if isinstance(self.effects, str):
            validation.choice("effects", self.effects, ["shared", "by_quantile"])
        super().__post_init__(data)

    def sweep_weights(
        self,
        penalty: Penalty | None = None,
        weights: Any = None,
        *,
        solver: str = "auto",
        n_jobs: int | None = None,
    ) -> Sweep:
        """Refit under each row of quantile ``weights``, to see how much they matter.

        By default the weight of the quantile nearest the median runs from 0.1 to 0.9, and the
        others share the rest equally.
        """
        model, taus = self._identify(penalty, solver), self.spec.loss.quantiles
        if len(taus) < 2:
            raise DataError("Quantile weights matter only with two or more quantiles.")
        if weights is None:
            own = np.linspace(0.1, 0.9, 17)[:, None]
            middle = np.arange(len(taus)) == np.abs(taus - 0.5).argmin()
            weights = np.where(middle, own, (1 - own) / (len(taus) - 1))
        if isinstance(weights, pd.DataFrame):
            weights = [row for _, row in weights.iterrows()]
        elif isinstance(weights, Iterator):
            weights = list(weights)
        single = not np.iterable(weights) or not any(map(np.iterable, weights))
        losses = [self.spec.loss.at(taus, row) for row in ([weights] if single else weights)]
        return Sweep(self._fit_all([model.replace(loss=loss) for loss in losses], n_jobs))
