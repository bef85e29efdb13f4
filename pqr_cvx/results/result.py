"""A fitted model: its estimates under the user's labels, its inference, and its output.

The methods are thin. The work is done in ``inference``, and in the other modules of this package.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from pqr_cvx import tolerances, validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.identification.null_space import NullSpace
from pqr_cvx.inference import sandwich
from pqr_cvx.inference.bootstrap import Bootstrap, Plan
from pqr_cvx.inference.clusters import Cluster
from pqr_cvx.inference.intervals import CoefficientTable, Uncertainty
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.inference.reference import Reference, failed, reference_fit
from pqr_cvx.inference.wald import TestResult
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block, named
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.penalty_targets import missing_cells
from pqr_cvx.model.program import Program
from pqr_cvx.report.tables import Table
from pqr_cvx.results import (
    conformal,
    contrasts,
    maketables,
    margins,
    plot_data,
    population,
    prediction,
    summary,
    user_statistic,
)
from pqr_cvx.results.labels import Terms
from pqr_cvx.solvers import SolverStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A fitted model. It is frozen: ``bootstrap`` and ``asymptotic`` return new results.

    Examples
    --------
    >>> fit = pq.PanelQR("lwage ~ union + exper", wages, entity="nr").fit(pq.L1(0.5))
    >>> fit.params.shape, fit.nobs
    ((3, 1), 4360)
    >>> fit.bootstrap(reps=20).tidy().columns.tolist()[:4]
    ['term', 'quantile', 'estimate', 'std_error']
    """

    method: Method  # the estimator, with every step that a resample repeats
    sample: Sample
    estimate: Estimate
    uncertainty: Uncertainty | None = None  # set by ``bootstrap`` or ``asymptotic``
    # The reference fit, by which intervals allow for bias. It is set along with ``uncertainty``,
    # unless the inference is conventional.
    bias_correction: Reference | None = None

    # The model and the sample

    @property
    def loss(self) -> Loss:
        """The loss, with its ``quantiles`` and their ``weights``."""
        return self.method.spec.loss

    @property
    def penalty(self) -> Penalty | None:
        """The penalty, at the λ of this fit."""
        return self.method.spec.penalty

    @cached_property
    def program(self) -> Program:
        """The model as declared: its loss, blocks of effects, penalty and constraints."""
        return self.method.program(self.panel)

    @property
    def panel(self) -> Panel:
        """The cleaned data behind this fit."""
        return self.sample.panel

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return len(self.panel.y)

    @property
    def n_entities(self) -> int:
        """The number of individuals used. Without ``entity``, each row is one."""
        return self.panel.n_entities

    @property
    def dropped_rows(self) -> int:
        """The number of rows left out for a missing value or lag, or a zero weight."""
        sample = self.sample
        return sample.missing_rows + sample.lagless_rows + sample.weightless_rows

    # Estimates

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients, terms by quantiles. One that the data do not identify is NaN."""
        return self._wide(self.estimate.reported)

    @property
    def effects(self) -> Any:
        """The effects by entity label: a Series, or a frame if they vary by quantile."""
        return self._by_level(*self.block(EFFECTS))

    @property
    def blocks(self) -> dict[str, Any]:
        """The values of each block of effects, and of each named variable in a penalty.

        A block is a Series by level, or a frame if it varies by quantile. The individual effects
        appear both as "effects" and under the entity's name. A variable with the shape of a
        penalized block takes that block's labels.
        """
        blocks = {name: self._by_level(*self.block(name)) for name in self.estimate.blocks}
        if EFFECTS in blocks:
            blocks[str(self.sample.entity)] = blocks[EFFECTS]
        hidden = {missing_cells(name) for name in blocks}  # ``matrix`` shows those
        for name, values in self.estimate.variables.items():
            if name not in hidden:
                blocks[name] = _labelled_like(self._penalized(blocks), name, values)
        return blocks

    def _penalized(self, blocks: dict[str, Any]) -> list[Any]:
        """The labelled values of each block and set of terms that the penalty is on."""
        targets = (t for term in self.program.active for t in self.program.targets(term.on))
        values = (self.params.iloc[rows] if rows else blocks.get(b.name) for b, rows in targets)
        return [labelled for labelled in values if labelled is not None]

    def matrix(self, name: str, quantile: float | None = None) -> pd.DataFrame:
        """A block such as ``id:t``, as individuals by periods.

        Parameters
        ----------
        name : str
            The block, as written after the formula's bar.
        quantile : float, optional
            Which one to show, if the block varies between quantiles.

        Notes
        -----
        A missing cell has the value that a penalty with ``matrix=True`` gave it, or else NaN.
        """
        block, labels = self.block(name)[0], list(self.loss.labels)
        if quantile is None and (block.shared or len(labels) == 1):
            return self.estimate.matrix(name, self.panel)
        validation.choice("quantile", quantile, labels)
        return self.estimate.matrix(name, self.panel, labels.index(quantile))

    @property
    def extras(self) -> dict[str, Any]:
        """Whatever else the estimator returned by name, such as a rank or groups."""
        return copy.deepcopy(dict(self.estimate.extras))

    def block(self, name: str) -> tuple[Block, Array]:
        """A block of effects, by any name that ``on=`` takes, and its unlabelled values."""
        _, *effects = self.estimate.laid_out(self.panel)
        known = {block.name: (block, values) for block, values in effects}
        if found := named(name, list(known), self.panel):
            return known[found]
        if name == EFFECTS:
            raise DataError("This fit has no individual effects: it is pooled, or keeps none.")
        raise DataError(f"This fit has no block {name!r}. Its blocks are {[*known]}.")

    @property
    def objective(self) -> float:
        """The minimised loss plus penalty."""
        return float(self.estimate.objective)

    @property
    def solver(self) -> str:
        """The solver that gave the answer, or "none" if the estimate is not a solver's."""
        return self.solver_stats.solver if self.solver_stats else "none"

    @property
    def solver_stats(self) -> SolverStats | None:
        """The solvers tried, iterations, duality gap and seconds, or None if no solver ran.

        For an estimator with several steps, they describe the last solve.

        Examples
        --------
        >>> pq.QuantReg("foodexp ~ income", engel).fit().solver_stats.route
        ('structured',)
        """
        return self.estimate.solution.stats if self.estimate.solution else None

    # Fitted values

    @property
    def fitted_values(self) -> pd.DataFrame:
        """x'β plus the effects on the user's rows, by quantile. Dropped rows hold NaN."""
        prediction.require_effects(self)
        return self._by_row(self.estimate.fitted(self.panel))

    @property
    def resids(self) -> pd.DataFrame:
        """y less the fitted values, on the user's rows."""
        prediction.require_effects(self)
        return self._by_row(self.estimate.residuals(self.panel))

    def predict(self, data: Any, unseen: str = "raise", *, monotone: bool = False) -> pd.DataFrame:
        """The fitted quantiles for new rows, as rows by quantiles.

        Parameters
        ----------
        data : DataFrame
            The new rows.
        unseen : {"raise", "population", "zero", "nan"}
            What to do with an individual, level or category that is not in the sample. "population"
            gives the quantiles of a mixture over the sample's effects, and "zero" those at an
            effect of zero. Under either, the rows need no ids. "nan" leaves the row unpredicted.
        monotone : bool
            Whether to sort each row's quantiles, so that they do not cross.

        Notes
        -----
        A row gets NaN if it has a missing value, or if the sample does not identify its fit.

        References
        ----------
        Chernozhukov, Fernández-Val and Galichon (2010), "Quantile and probability curves without
        crossing", Econometrica 78.

        Examples
        --------
        >>> fit = pq.PanelQR("lwage ~ exper", wages, "nr", quantiles=[0.1, 0.9]).fit()
        >>> fit.predict(wages[["exper"]].head(3), unseen="population").shape
        (3, 2)
        """
        rows = prediction.new_rows(self, data, unseen)
        predict = population.predict if unseen == "population" else prediction.predict
        predicted = predict(self, rows)
        if validation.switch("monotone", monotone):
            predicted = prediction.rearranged(self, predicted)
        return pd.DataFrame(predicted, rows.index, self._quantile_index(), copy=False)

    def predictions(
        self, data: Any, level: float = 0.95, method: str = "normal", *, unseen: str = "raise"
    ) -> pd.DataFrame:
        """The fitted quantiles for new rows with their confidence intervals, like ``tidy()``.

        Parameters
        ----------
        data : DataFrame
            A grid of the regressors. Effects whose column it lacks are held at zero, their centre.
        level : float
            The intervals' coverage.
        method : {"normal", "percentile", "uniform"}
            "uniform" gives a band that covers every row and quantile at once.
        unseen : {"raise", "zero", "nan"}
            As in ``predict``.

        Notes
        -----
        The frame also has the model's variables, and each row's label in ``row``. If only one
        variable varies, ``term`` is its value, and ``pq.plot`` draws the curves. A row that names
        a known individual or level includes its effect, and has no standard error.

        Examples
        --------
        >>> fit = pq.QuantReg("foodexp ~ income", engel).fit().asymptotic()
        >>> fit.predictions(engel.head(2)).estimate.round(1).tolist()
        [316.8, 384.8]
        """
        return margins.predictions(self, data, unseen, level, method)

    def prediction_interval(self, data: Any, level: float = 0.9) -> pd.DataFrame:
        """``lower`` and ``upper`` limits for the outcomes of new rows, by conformal prediction.

        The fitted quantiles nearest to (1 ± level) / 2 are widened until they cover this share of
        held-out rows. That takes two more fits for known individuals, and five for new ones.

        Parameters
        ----------
        data : DataFrame
            Rows of known individuals in their next period, or of new ones, who need no id.
        level : float
            The share of outcomes to cover, on average over individuals and rows.

        References
        ----------
        Romano, Patterson and Candès (2019), "Conformalized quantile regression", NeurIPS 32.

        Examples
        --------
        >>> past, future = wages[wages.year < 1987], wages[wages.year == 1987]
        >>> fit = pq.PanelQR("lwage ~ exper", past, "nr", "year", quantiles=[0.05, 0.95]).fit()
        >>> fit.prediction_interval(future).columns.tolist()
        ['lower', 'upper']
        """
        rows = prediction.new_rows(self, data, "population")
        return pd.DataFrame(conformal.interval(self, rows, level), rows.index, ["lower", "upper"])

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        at: margins.At = None,
        *,
        change: tuple[Any, Any] | None = None,
        level: float = 0.95,
        method: str = "normal",
    ) -> pd.DataFrame:
        r"""The derivative of each quantile in a variable, averaged over the rows, like ``tidy()``.

        .. math:: \frac{1}{N} \sum_{it} \frac{\partial Q_\tau(y \mid x_{it})}{\partial x}

        It runs through every term that uses the variable. A binary or categorical variable has
        the discrete change from its reference level to each other level.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data, or lags such as "lag(x)". The default is all that the terms use.
        at : dict, optional
            Values to give variables in every row, such as ``{"exper": [2, 10]}``. There is a result
            for each combination, and the other variables keep their values. ``pq.plot`` draws them
            along the first variable, with a curve for each ``setting`` of the rest.
        change : pair, optional
            Gives the discrete change from the first value to the second.
        level, method
            As in ``predictions``.

        Notes
        -----
        The effects are held at zero, so under slopes such as ``id[x]`` the result is a typical
        individual's. The means that ``correlated=`` adds, and the variable's lags, are held fixed.
        A derivative leaves out jumps, such as that of ``I(x > 5)``, and ``change`` includes them.
        A row at a kink gets the mean of the two slopes. An infinite slope, such as that of
        ``np.sqrt(x)`` at zero, is refused.
        The standard errors take the regressors' values as given.

        Examples
        --------
        >>> fit = pq.QuantReg("foodexp ~ income + I(income**2)", engel).fit()
        >>> fit.marginal_effects("income", at={"income": [500, 2000]}).estimate.round(2).tolist()
        [0.65, 0.44]
        """
        return margins.marginal_effects(self, variables, at, change, level, method)

    def fitted_curve(
        self, variable: str, at: margins.At = None, *, level: float = 0.95, method: str = "normal"
    ) -> pd.DataFrame:
        """The fitted quantiles along one variable, with their band, as a frame for ``pq.plot``.

        The fit is averaged over the sample's values of the other variables, at effects of zero.

        Parameters
        ----------
        variable : str
            As in ``marginal_effects``.
        at : dict, optional
            As in ``marginal_effects``. This variable comes first, and by default spans its range.
        level, method
            As in ``predictions``.

        Examples
        --------
        >>> fit = pq.QuantReg("lwage ~ cr(exper, df=4)", wages, "nr").fit().asymptotic()
        >>> pq.plot(fit.fitted_curve("exper")).get_xlabel()
        'exper'
        """
        return margins.fitted_curve(self, variable, at, level, method)

    # Diagnostics

    @property
    def pseudo_r2(self) -> pd.Series:
        """Koenker and Machado's (1999) 1 - loss / loss of a constant. For least squares, R².

        It is NaN for an estimator that gives no conditional fit for each row.
        """
        return pd.Series(self._pseudo_r2, self._quantile_index(), copy=True)

    @cached_property
    def _pseudo_r2(self) -> Array:
        return prediction.pseudo_r2(self)

    @property
    def crossing_share(self) -> float:
        """The share of rows in which a higher quantile's fit lies below a lower one's."""
        fitted = self.estimate.fitted(self.panel)[:, self.loss.quantiles.argsort()]
        crossed = (np.diff(fitted, axis=1) < -self._tolerance).any(axis=1)
        return float(np.average(crossed, weights=self.panel.counts))

    @property
    def zero_effects(self) -> int:
        """How many individuals' effects are zero, to a millionth of y's typical deviation."""
        return self.zero_levels(EFFECTS) if EFFECTS in self.estimate.blocks else 0

    def zero_levels(self, name: str) -> int:
        """How many levels of this block have an effect of zero at every quantile."""
        block, values = self.block(name)
        is_zero = np.abs(values.reshape(block.size, -1)) <= self._tolerance
        return int(is_zero.all(axis=1).sum())

    @property
    def zero_slopes(self) -> int:
        """How many slopes are exactly zero at every quantile."""
        slopes = self.estimate.reported[int(self.panel.source.intercept) :]
        return int((slopes == 0).all(axis=1).sum())

    @property
    def _tolerance(self) -> float:
        """The size below which an effect, or a gap between two fitted values, counts as zero."""
        y = self.panel.y
        # A closed form reports no tolerance, but has rounding error all the same.
        return self.estimate.tolerance or tolerances.SOLVER * typical_size(y - median(y))

    @property
    def rests_on_penalty(self) -> list[str]:
        """The terms that fixed effects would absorb, so that only the penalty identifies them."""
        program = self.program
        if program.penalized <= {PARAMS}:
            return []
        fixed_effects = replace(program, penalty=Sum(terms=tuple(program.on_slopes)))
        absorbed = NullSpace(fixed_effects).unidentified(self.method.spec.centred)
        absorbed &= ~self.estimate.unreported
        # The intercept trades off against the mean effect in any model, so it is not listed.
        absorbed[[b.alias for b in program.effect_blocks if b.alias is not None]] = False
        return [self.panel.terms[j] for j in np.flatnonzero(absorbed)]

    # Adding inference

    def bootstrap(
        self,
        reps: int = 499,
        *,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: Cluster = None,
        block: int | None = None,
        scheme: str = "auto",
        progress: bool = True,
        conventional: bool = False,
        statistic: "Callable[[Result], Any] | None" = None,
    ) -> Self:
        """Add standard errors from resampling individuals, jointly across the quantiles.

        Intervals and tests also allow for the estimator's bias: see ``reference``.

        Parameters
        ----------
        reps : int
            The number of draws.
        seed : int
            One seed gives the same draws for any ``n_jobs``, joblib backend and row order.
        n_jobs : int, optional
            The number of workers, or -1 for every core.
        cluster : str or pair of str, optional
            A column of other units to resample, or two columns for two-way errors. "a:b" stands
            for the cells of two columns.
        block : int, optional
            How many consecutive periods to keep together.
        scheme : {"auto", "pairs", "weights"}
            "pairs" draws the clusters with replacement, and "weights" gives each an Exp(1) weight.
            "auto" is pairs, unless the clusters split individuals or the penalty has a fixed graph.
        progress : bool
            Whether to show a progress bar.
        conventional : bool
            Gives textbook intervals and tests: no reference fit, and G - 1 degrees of freedom.
        statistic : function, optional
            From a fit to a number, dict, Series, DataFrame or array. It is evaluated on each draw's
            fit, and ``statistics`` has the results.
        """
        plan = Plan(reps, seed, n_jobs, cluster, block, scheme, progress, conventional, statistic)
        return self.resampled(self.method, plan)

    def resampled(self, method: Method, plan: Plan) -> Self:
        """``bootstrap``, with draws that repeat this method, which may have further steps."""
        derived = None
        if plan.statistic is not None:
            derived = user_statistic.FitFunction.of(plan.statistic, self)
        # A statistic may summarise individuals, so it needs copies of them, not counts.
        draws = Bootstrap(method, self.panel, plan, weighted=derived is None)
        uncertainty = draws.of_fit(method, self.estimate, derived)
        if plan.conventional:
            return replace(self, uncertainty=uncertainty.conventional, bias_correction=None)
        correction = reference_fit(self.method, self.sample, self.estimate, plan.seed)
        if correction.changes:
            try:
                reference = Result(correction.method, self.sample, correction.estimate)
                derived = replace(derived, fit=reference) if derived else None
                drawn = draws.of_reference(correction.method, correction.estimate, derived)
                uncertainty = replace(uncertainty, reference=drawn)
            except Exception as error:  # as in ``reference_fit``
                correction = failed(correction, error)
        return replace(self, uncertainty=uncertainty, bias_correction=correction)

    def asymptotic(
        self,
        kind: str | None = None,
        *,
        cluster: Cluster = None,
        independent: bool = False,
        conventional: bool = False,
    ) -> Self:
        """Add standard errors from the asymptotic covariance, where one is known.

        Parameters
        ----------
        kind : str, optional
            "nid", "iid" or "kernel" for pooled quantiles; "iid" or "robust" for least squares;
            "robust" for other smooth losses and estimators; and "cluster" for any of them. The
            default is "cluster" if individuals have several rows, and otherwise the first listed
            ("robust" for weighted least squares).
        cluster : str or pair of str, optional
            One column of clusters, or two. "a:b" stands for the cells of two columns. The default
            is the individuals.
        independent : bool
            States that the errors are independent over time. Quantile regression with fixed effects
            needs this, and a single quantile. Otherwise it needs ``bootstrap``.
        conventional : bool
            As in ``bootstrap``. By default, any reference fit borrows this covariance.
        """
        method, panel, estimate = self.method, self.panel, self.estimate
        uncertainty = sandwich.asymptotic(method, panel, estimate, kind, cluster, independent)
        if validation.switch("conventional", conventional):
            return replace(self, uncertainty=uncertainty.conventional, bias_correction=None)
        correction = reference_fit(method, self.sample, estimate)
        if correction.changes:
            borrowed = correction.asymptotic_uncertainty(uncertainty, self.sample)
            uncertainty = replace(uncertainty, reference=borrowed)
        return replace(self, uncertainty=uncertainty, bias_correction=correction)

    def jackknife(self) -> Self:
        """Correct the bias of order 1/T by the split-panel jackknife, 2b - (b₁ + b₂) / 2.

        Bootstrapping the corrected result repeats the correction. A term that one half does not
        identify, such as a year dummy, is NaN. Individuals with under four rows are left out.
        """
        method = Jackknife.of(self.method, self.panel)
        return type(self)(method, self.sample, method(self.panel))

    # Reading inference

    @property
    def reference(self) -> "Result | None":
        """The fit, free of the estimator's usual biases, that intervals and tests also allow for.

        It is None before ``bootstrap`` or ``asymptotic``, under ``conventional=True``, and for a
        fit that has none of those biases, such as a pooled one.

        Examples
        --------
        >>> fit = pq.PanelQR("lwage ~ union", wages, "nr", "year").fit(pq.L1(1)).bootstrap(20)
        >>> fit.reference.params.shape
        (2, 1)
        """
        if not (self.bias_correction and self.uncertainty and self.uncertainty.reference):
            return None
        method, estimate = self.bias_correction.method, self.bias_correction.estimate
        return Result(method, self.sample, estimate, self.uncertainty.reference)

    @property
    def _coefficients(self) -> CoefficientTable:
        return contrasts.uncertainty_of(self).coefficients

    @property
    def std_errors(self) -> pd.DataFrame:
        """Standard errors, laid out like ``params``. ``withheld`` explains any that is NaN."""
        return self._wide(self._coefficients.std_errors)

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values against zero, laid out like ``params``."""
        return self._wide(self._coefficients.pvalues)

    @property
    def degrees_of_freedom(self) -> pd.DataFrame:
        """The degrees of freedom of each p-value and interval, laid out like ``params``."""
        return self._wide(self._coefficients.df)

    @property
    def withheld(self) -> pd.Series:
        """The reason, by term and quantile, for each standard error that is not given."""
        reasons = self._coefficients.reasons
        return pd.Series(reasons, self._long_index(), name="reason")[reasons != ""]

    @property
    def draws(self) -> pd.DataFrame:
        """The bootstrap's coefficients: one row per draw, and a column per term and quantile."""
        draws = self._coefficients.covariance.draws
        return pd.DataFrame(draws, columns=self._long_index(), copy=True)

    @property
    def failed_draws(self) -> int:
        """How many bootstrap draws no solver could certify. They are left out, not redrawn."""
        return contrasts.uncertainty_of(self).failed

    def cov_params(self) -> pd.DataFrame:
        """The joint covariance over terms and quantiles."""
        return pd.DataFrame(self._coefficients.cov(), self._long_index(), self._long_index())

    def conf_int(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """``lower`` and ``upper`` limits by term and quantile.

        Parameters
        ----------
        level : float
            The coverage.
        method : {"normal", "percentile", "uniform"}
            "percentile" takes the quantiles of the bootstrap's draws, and "uniform" gives a band
            that covers all of a term's quantiles at once.
        """
        lower, upper = self._coefficients.interval(level, method, band=len(self.loss.labels))
        return pd.DataFrame({"lower": lower, "upper": upper}, self._long_index())

    def tidy(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """One row per term and quantile, with its inference if the result carries any.

        Parameters
        ----------
        level, method
            As in ``conf_int``.
        """
        terms, quantiles = self.panel.terms, self.loss.labels
        columns = {
            "term": np.repeat(terms, len(quantiles)),
            "quantile": np.tile(quantiles, len(terms)),
            "estimate": self.estimate.reported.ravel(),
        }
        if contrasts.wants_inference(self, level, method):
            columns |= self._coefficients.columns(level, method, band=len(quantiles))
        return pd.DataFrame(columns)

    @property
    def statistics(self) -> pd.DataFrame:
        """The values of ``bootstrap``'s ``statistic``, as a frame like ``tidy()``'s.

        Examples
        --------
        >>> fit = pq.PanelQR("lwage ~ union", wages, "nr").fit(pq.L2(1))
        >>> spread = fit.bootstrap(20, statistic=lambda fit: {"sd": fit.effects.std()})
        >>> spread.statistics.term.tolist()
        ['sd']
        """
        return user_statistic.frame(self, *contrasts.DEFAULT_INTERVAL)

    def tidy_statistics(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """``statistics``, with other intervals. ``method="uniform"`` covers all rows at once."""
        return user_statistic.frame(self, level, method)

    # Contrasts and tests

    def lincom(
        self, expressions: contrasts.Expressions, level: float = 0.95, method: str = "normal"
    ) -> pd.DataFrame:
        """Linear combinations of the coefficients, as a frame like ``tidy()``'s.

        Parameters
        ----------
        expressions : str, list or dict
            Names are as in ``wald_test``: ``x`` gives a row for each quantile, and ``x[0.25]``
            picks one. A list gives several combinations, and a dict names them.
        level, method
            As in ``conf_int``.

        Notes
        -----
        ``quantile`` is NaN in a row that spans several. The degrees of freedom, and any reason to
        withhold the standard error, are those of each combination as a whole.

        Examples
        --------
        >>> fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5]).fit().asymptotic()
        >>> fit.lincom("Intercept + 1000*income").estimate.round(1).tolist()
        [569.6, 641.7]
        """
        return contrasts.lincom(self, expressions, level, method)

    def nlcom(
        self,
        function: Callable[[Any], Any],
        level: float = 0.95,
        method: str = "normal",
        *,
        across_quantiles: bool = False,
    ) -> pd.DataFrame:
        """A smooth function of the coefficients, as a frame like ``tidy()``'s.

        Standard errors come from applying it to every bootstrap draw or, after ``asymptotic``, from
        the delta method.

        Parameters
        ----------
        function : function
            From one quantile's coefficients, as a Series, to a number or a dict of them.
        level, method
            As in ``conf_int``.
        across_quantiles : bool
            Passes the function all of ``params`` at once.

        Notes
        -----
        A dict's values are matched by name, and a name that a quantile lacks is NaN there. A
        warning says if some draws give no value. A ratio whose denominator may be near zero has
        heavy tails, so prefer ``method="percentile"`` for it.

        Examples
        --------
        >>> fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5]).fit().asymptotic()
        >>> fit.nlcom(lambda b: b["Intercept"] / b["income"]).estimate.round(1).tolist()
        [201.4, 145.5]
        """
        return contrasts.nlcom(self, function, level, method, across_quantiles)

    @property
    def tested_quantiles(self) -> list[int]:
        """The positions of the quantiles that a joint test restricts.

        A subclass leaves out any quantile whose coefficients follow from those of the others.
        """
        return list(range(len(self.loss.labels)))

    def wald_test(self, hypothesis: str) -> TestResult:
        """Test linear equations in the coefficients, separated by commas.

        Parameters
        ----------
        hypothesis : str
            ``"union = 0"`` is tested at all quantiles jointly, and ``"union[0.25] = union[0.75]"``
            names them. ``"C(year) = 0"`` is tested for all of that term's dummies jointly, and
            ``"lead(union, 1:3) = 0"`` for all the leads in that range.
        """
        return contrasts.wald_test(self, hypothesis)

    def test_equal_slopes(self, terms: str | Sequence[str] | None = None) -> TestResult:
        """Test that slopes are the same at every quantile (Koenker and Bassett 1982).

        Parameters
        ----------
        terms : str or list of str, optional
            The default is every slope that can be tested.
        """
        return contrasts.equal_slopes_test(self, terms)

    def test_leads(self, term: str, *, before: Any = None) -> TestResult:
        """Test that an event study's leads are all zero, at every quantile: a test of pre-trends.

        Parameters
        ----------
        term : str
            The dummies' term. "year:treated" will do for ``C(year, Treatment(1983)):treated``.
        before : optional
            The first treated period. By default, the leads are the periods before the base.

        Examples
        --------
        >>> model = pq.PooledLS("lwage ~ C(year, Treatment(1983))*black", wages, "nr")
        >>> model.fit().asymptotic().test_leads("year:black").df[0]
        3
        """
        return contrasts.leads_test(self, term, before)

    def test_shrinkage_bias(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        reps: int = 499,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: Cluster = None,
        progress: bool = True,
    ) -> TestResult:
        """A Hausman test that shrinking the effects leaves the slopes where fixed effects put them.

        A small p-value says that the effects correlate with x. Both fits are repeated on the same
        bootstrap draws, and both leave out any penalty on the slopes.

        Parameters
        ----------
        terms : str or list of str, optional
            The default is every slope that fixed effects identify.
        reps, seed, n_jobs, cluster, progress
            As in ``bootstrap``.
        """
        plan = Plan(reps, seed, n_jobs, cluster=cluster, progress=progress)
        return contrasts.shrinkage_bias_test(self, terms, plan)

    def test_shared_effects(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        reps: int = 199,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: Cluster = None,
        progress: bool = True,
    ) -> TestResult:
        """Test that sharing the effects between quantiles does not bias these slopes, or any.

        A small p-value says that individuals' spreads follow their means of the regressors. The
        fits with and without those means are repeated on the same bootstrap draws.

        Parameters
        ----------
        terms : str or list of str, optional
            The default is every slope that fixed effects identify.
        reps, seed, n_jobs, cluster, progress
            As in ``bootstrap``.
        """
        plan = Plan(reps, seed, n_jobs, cluster=cluster, progress=progress)
        return contrasts.shared_effects_test(self, terms, plan)

    # Tables and plots

    def summary(self, digits: int = 4) -> Table:
        """The estimates and how they were made, as text or, in a notebook, as HTML."""
        return summary.build(self, digits)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def plot(
        self,
        term: Terms = None,
        *,
        level: float = 0.95,
        method: str = "normal",
        ax: Any = None,
    ) -> Any:
        """A coefficient against τ, with its band. ``pq.plot`` overlays fits.

        Without a term, every coefficient is drawn against τ in a grid, and the Figure is returned.
        One coefficient's name returns its Axes. See ``pq.plot`` for the arguments.
        """
        return plot_data.quantile_process({self.method.spec.name: self}, term, (level, method), ax)

    def plot_coefficients(
        self,
        terms: Terms = None,
        *,
        quantiles: Any = None,
        level: float = 0.95,
        method: str = "normal",
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Many coefficients side by side, or an event study: see ``pq.plot_coefficients``."""
        return plot_data.coefficients({"This fit": self}, terms, quantiles, (level, method), ax)

    def plot_effects(
        self, bins: Any = None, ax: "Axes | None" = None, *, on: str = EFFECTS
    ) -> "Axes":
        """A histogram of the individual effects, or of the block named by ``on``.

        Parameters
        ----------
        bins : int or sequence, optional
            Without it, period effects and any block with few levels are drawn level by level.
        ax : Axes, optional
            Where to draw.
        on : str
            The block, as a penalty's ``on=`` names it.
        """
        return plot_data.effects(self, on, bins, ax)

    def to_list(self) -> list[maketables.Column]:
        """One object per quantile, each of which ``maketables.ETable`` accepts.

        Notes
        -----
        Its ``coef_fmt`` may use b, se, t, p, ci95l, ci95u, ci90l and ci90u. A result that is passed
        whole has its quantiles stacked in one column.
        """
        return [maketables.Column(self, k) for k in range(len(self.loss.labels))]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        return maketables.stacked(self.to_list())

    # Labels. Each frame gets indexes of its own, so that editing one leaves the others alone.

    def _term_index(self) -> pd.Index:
        return pd.Index(self.panel.terms, name="term")

    def _quantile_index(self) -> pd.Index:
        return pd.Index(self.loss.labels, name="quantile")

    def _long_index(self) -> pd.MultiIndex:
        """Every (term, quantile). ``from_product`` would sort the levels, and so ``unstack``."""
        codes = np.indices(self.estimate.params.shape).reshape(2, -1)
        levels = [self._term_index(), self._quantile_index()]
        return pd.MultiIndex(levels, list(codes), names=["term", "quantile"])

    def _wide(self, values: Array) -> pd.DataFrame:
        """A value for each coefficient, as terms by quantiles."""
        values = values.reshape(self.estimate.params.shape)
        return pd.DataFrame(values, self._term_index(), self._quantile_index(), copy=True)

    def _by_row(self, values: Array) -> pd.DataFrame:
        """Values on the user's rows. A draw has its own rows, under labels that may repeat."""
        panel, source = self.panel, self.panel.source
        if panel.multipliers is not None:  # a plain summary of them would ignore the draw's weights
            values = np.full_like(values, np.nan)
        if np.array_equal(panel.rows, np.arange(len(source.positions))):
            return self.sample.to_rows(values, self._quantile_index())
        index = source.frame.index[source.positions[panel.rows]]
        return pd.DataFrame(values, index, self._quantile_index())

    def _by_level(self, block: Block, values: Array) -> Any:
        """A block's values: a Series if the quantiles share them, or else levels by quantiles."""
        if values.ndim == 2:
            return pd.DataFrame(values, block.labels, self._quantile_index(), copy=True)
        name = block.name if block.factor else "effect"
        return pd.Series(values, block.labels, name=name, copy=True)


def _labelled_like(blocks: list[Any], name: str, values: Array) -> Any:
    """A penalty's own variable, with the labels of the first of these blocks that has its shape."""
    if np.ndim(values) == 0:
        return float(values)
    if values.ndim > 2:
        return values.copy()
    axes: list[pd.Index] = next((block.axes for block in blocks if block.shape == values.shape), [])
    if values.ndim == 1:
        return pd.Series(values, *axes, name=name, copy=True)
    return pd.DataFrame(values, *axes, copy=True)
