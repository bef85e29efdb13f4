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
        """Solve to a certified optimum.

        Parameters
        ----------
        penalty : Penalty, optional
            Such as ``L1(0.5)``, or a sum of penalties. By default there is none.
        solver : str
            "auto", "structured", or the name of any solver that cvxpy has installed.

        Examples
        --------
        >>> pq.PanelQR("lwage ~ union", wages, "nr").fit(pq.L2(0.5)).solver_stats.certified
        True
        """
        # 1. Identify: refuse the terms that the effects absorb, or drop them if asked to.
        model = self._identify(penalty, solver)
        # Steps 2 to 4 are a method of their own, since every resample repeats them.
        estimate = model.estimate(model.sample.panel)
        # 5. Label: give the values the names of the user's terms, quantiles and individuals.
        return Result(model, model.sample, estimate)

    def estimate(self, panel: Panel) -> Estimate:
        """Declare, solve and normalise the program on this panel: the sample, or a resample."""
        spec, program = self.spec, self.program(panel)
        if not self.solves_one_program:  # as under SCAD, which repeats the three steps below
            return minimise_in_steps(program, spec.solver, spec.start, spec.centred)
        # 2. Declare: loss + penalty, without singletons. This is what ``problem()`` shows.
        restricted = with_restrictions(program, spec.centred)
        # 3. Solve: scale it, canonicalize it, call a solver, and certify the answer.
        solution = solve(restricted, spec.solver, spec.start.solution if spec.start else None)
        # 4. Normalise: fix what is not identified, such as the location of unpenalized effects.
        return normalised(program, solution, spec.centred)

    def problem(self, penalty: Penalty | None = None) -> cp.Problem:
        """The declared ``cvxpy.Problem``, in the user's units, to read, extend or solve by hand.

        Its ``var_dict`` holds "params", "effects" in the order of ``model.panel.entities``, and
        each further block by its name.

        Parameters
        ----------
        penalty : Penalty, optional
            As in ``fit``.

        Notes
        -----
        An adaptive or concave penalty, such as SCAD, is fitted by a sequence of reweighted convex
        problems. The sequence is run, and its last problem is returned, with constant weights.

        Examples
        --------
        >>> sorted(pq.PanelQR("lwage ~ union", wages, "nr").problem(pq.L1(0.5)).var_dict)
        ['effects', 'params']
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
        """True unless the penalty is adaptive or concave, as SCAD is."""
        return self.spec.penalty is None or not self.spec.penalty.is_adaptive

    @property
    def weights_are_copies(self) -> bool:
        """Whether a weight of two equals two copies. Not if an adaptive penalty couples levels."""
        parts = self.spec.penalty.parts if self.spec.penalty else ()
        return all(p.is_elementwise for p in parts if isinstance(p, Adaptive) and p.is_adaptive)

    @property
    def can_batch(self) -> bool:
        """True if the fit is one convex program and ``estimate`` is not overridden."""
        return self.solves_one_program and type(self).estimate is PenalizedModel.estimate

    def refitter(self, panel: Panel) -> Refitter | None:
        """The draws of a small model are fitted as a batch."""
        batch = Batch.of(self, panel)
        return batch.draws if batch else None

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """The number of reweighted fits, under an adaptive or concave penalty."""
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
        """The identified model, after checking that it has a valid penalty for λ to multiply."""
        model = self._identify(penalty, solver)
        program = model.program(model.sample.panel)
        if not program.active:
            raise PenaltyError("λ multiplies the whole penalty, so give one such as pq.L1().")
        program.declare()  # an invalid term raises here, so the error quotes the user's λ
        return model

    def path(
        self, penalty: Penalty, lams: Any = None, *, solver: str = "auto", n_jobs: int | None = None
    ) -> Path:
        """Fit ``lam * penalty`` for each λ of a grid.

        Parameters
        ----------
        penalty : Penalty
            The penalty that each λ multiplies, such as ``L1()``.
        lams : sequence of float, optional
            By default 25 values, from 0 to the λ past which the fit stops changing.
        solver : str
            As in ``fit``.
        n_jobs : int, optional
            The number of workers, or -1 for every core. The fits do not depend on it.

        Examples
        --------
        >>> len(pq.PanelQR("lwage ~ union", wages, "nr").path(pq.L1(), [0.1, 1, 10]))
        3
        """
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

        Parameters
        ----------
        penalty : Penalty, or a dict or list of them
            One penalty, which each λ multiplies, or the candidates as they are.
        by : {"cv", "bic", "lamarche"}
            "cv" aims at predicting an individual's other periods. "bic" aims at the few effects
            that matter. "lamarche" aims at the least variance of the slopes.
        lams : sequence of float, optional
            The multiples of one penalty to try. By default, a grid is chosen.
        folds : int, optional
            The number of folds under "cv", by default 5.
        split : {"random", "time", "forward"}, optional
            Folds are drawn at random, or with "time" are runs of consecutive periods. "forward"
            scores forecasts of the last ``folds`` periods (by default, the later half) from a
            rolling origin, and returns a ``ForecastChoice``.
        reps : int, optional
            The number of bootstrap draws under "lamarche". By default plain ``L1`` uses a formula,
            and any other penalty 100 draws.
        seed : int
            The seed of the folds, of the draws, or of the BIC's tie-breaking.
        solver, n_jobs
            As in ``path``.
        progress : bool
            Whether a long run shows a progress bar.

        Notes
        -----
        None of the rules guards against bias: see ``Result.test_shrinkage_bias``.

        Examples
        --------
        >>> model = pq.PanelQR("lwage ~ union", wages, "nr")
        >>> model.select(pq.L1(), lams=[0, 0.5, 5]).lam
        0.0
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
    r"""Quantile regression with one effect per individual, shared by the quantiles.

    .. math:: \min_{α, β} \sum_k w_k \sum_{it} ρ_{τ_k}(y_{it} - α_i - x_{it}'β_k) + λ P(α)

    Parameters
    ----------
    formula : str
        A formulaic formula, such as ``"y ~ lag(x) + I(x**2) | firm + state:year + id[x]"``, with
        further blocks of effects after the bar. It runs as Python, so it must be trusted.
    data : DataFrame
        A pandas or polars frame.
    entity, time : str, optional
        The columns or index levels that identify its rows.
    quantiles : float or sequence of float
        τ. The default is the median.
    quantile_weights : sequence or dict, optional
        w. The weights default to equal, and are rescaled to sum to one.
    loss : Loss, optional
        Another loss in place of ρ, such as ``Expectile()`` or ``Smoothed()``.
    weights : str, optional
        A column that multiplies each row's loss, but not the penalty.
    effects : str or dict
        "shared", or "by_quantile" for an effect α_ik at each quantile. A dict, such as
        ``{"firm": "shared"}``, sets it by block. Blocks after the bar vary by quantile by default.
    correlated : bool or list of str
        ``True``, or a list of terms, adds individual means as regressors named ``mean(x)``.
    constraints : callable, optional
        A function from ``Variables`` to a list of cvxpy constraints.
    drop_absorbed : bool
        Drop each column that the effects and the columns to its left explain. Where shared
        effects explain it, only its mean over the quantiles is dropped.
    context : dict, optional
        Any functions or constants of your own that the formula uses.

    References
    ----------
    Koenker (2004), Quantile regression for longitudinal data, *J. Multivariate Analysis* 91.

    Examples
    --------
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
        """Refit under several sets of quantile weights, to see how much they matter.

        Parameters
        ----------
        penalty : Penalty, optional
            As in ``fit``.
        weights : array or DataFrame, optional
            A row of quantile weights for each fit. By default the weight of the quantile nearest
            the median runs from 0.1 to 0.9, and the others share the rest equally.
        solver, n_jobs
            As in ``path``.

        Examples
        --------
        >>> model = pq.PanelQR("lwage ~ union", wages, "nr", quantiles=[0.25, 0.75])
        >>> model.sweep_weights(pq.L1(0.5), [[1, 3], [3, 1]]).coef("union").shape
        (2, 2)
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
