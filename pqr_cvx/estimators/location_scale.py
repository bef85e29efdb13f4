"""Machado and Santos Silva's (2019) quantiles via moments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from pqr_cvx import arrays, tolerances
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import SeparateQuantiles
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Specification
from pqr_cvx.fitting.within import Within
from pqr_cvx.inference.bootstrap import Plan
from pqr_cvx.inference.error_density import bandwidth
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.inference.reference import has_lagged_outcome
from pqr_cvx.model.losses import Squared
from pqr_cvx.report.tables import Table
from pqr_cvx.results import compare
from pqr_cvx.results.labels import Terms
from pqr_cvx.results.result import Result


class Moments(NamedTuple):
    """The three steps' estimates, with the residuals and fitted scales."""

    location: Estimate  # b and a_i
    scale: Estimate  # g and d_i
    q: Array
    sparsity: Array  # 1 / f: the slope of e's quantile function at q
    r: Array  # the residuals
    s: Array  # the fitted scales, exactly zero for a row that its effects fit alone
    within: Within

    def combined(self) -> Estimate:
        """The quantiles' coefficients b + q g, and their effects a_i + q d_i."""
        location, scale, q = self.location, self.scale, self.q
        blocks = {name: a + q * scale.blocks[name] for name, a in location.blocks.items()}
        return Estimate(location.params + q * scale.params, blocks, details=self)


@dataclass(frozen=True, eq=False, repr=False)
class LocationScaleResult(Result):
    """A ``Result`` whose coefficients are ``location + error_quantiles × scale``.

    ``table`` shows the location, the scale and the quantiles side by side.

    Examples
    --------
    >>> fit = pq.LocationScale("lwage ~ union + exper", wages, "nr", quantiles=0.9).fit()
    >>> round(float(fit.location.params.loc["union", "mean"]), 4)
    0.0856
    """

    # The call that added this fit's standard errors, which ``table`` repeats on its parts.
    _inference: Callable[[Result], Result] | None = None

    def resampled(self, method: Method, plan: Plan) -> Self:
        """As for any ``Result``."""
        repeat = methodcaller("bootstrap", **vars(replace(plan, statistic=None)))
        return replace(super().resampled(method, plan), _inference=repeat)

    def asymptotic(self, kind: str | None = None, **options: Any) -> Self:
        """Add the errors of Rios-Avila et al. (2024). The arguments are as for any result."""
        repeat = methodcaller("asymptotic", kind, **options)
        return replace(super().asymptotic(kind, **options), _inference=repeat)

    def table(self, terms: Terms = None, **options: Any) -> Table:
        """The location b, the scale g and the quantiles' coefficients b + q g, side by side.

        The location and scale get standard errors in the way that this fit did. After
        ``bootstrap``, the same draws are therefore fitted again.

        Parameters
        ----------
        terms : str, list or dict, optional
            The rows, as in ``pq.table``.
        **options
            The other arguments of ``pq.table``, such as ``quantiles``, ``digits`` and ``notes``.

        Examples
        --------
        >>> fit = pq.LocationScale("lwage ~ union", wages, "nr", quantiles=[0.25, 0.75]).fit()
        >>> fit.asymptotic().table().header
        [['', 'Location', 'Scale', 'τ = 0.25', 'τ = 0.75']]
        """
        if "panels" in options:
            raise DataError("The location, scale and quantiles share one panel. Leave out panels=.")
        parts = {"Location": self.location, "Scale": self.scale}
        if self._inference:
            parts = {name: self._inference(part) for name, part in parts.items()}
        table = compare.table(parts | {"Quantiles": self}, terms, **options)
        quantiles = table.header[-1][1 + len(parts) :]
        return replace(table, header=[["", *parts, *quantiles]])

    @property
    def tested_quantiles(self) -> list[int]:
        """The outer two. Coefficients lie on a line in q, so the others would repeat them."""
        taus = self.loss.quantiles
        return sorted({int(taus.argmin()), int(taus.argmax())})

    def _part(self, name: str) -> Result:
        if isinstance(self.method, Jackknife):
            part = _Part(self.method.inner, name)
            return Result(Jackknife(part), self.sample, part.of(self.estimate))
        part = _Part(self.method, name)
        return Result(part, self.sample, part.of(self.estimate))

    @property
    def location(self) -> Result:
        """b and a_i, as a result that takes standard errors and enters a table like any other."""
        return self._part("location")

    @property
    def scale(self) -> Result:
        """g and d_i, likewise. Its fitted values are the rows' scales."""
        return self._part("scale")

    @property
    def error_quantiles(self) -> pd.Series:
        """q, the quantiles of the residuals over their fitted scales."""
        return pd.Series(self.estimate.details.q, self.params.columns, name="q", copy=True)

    @property
    def negative_scales(self) -> int:
        """How many rows have a negative fitted scale, and so fitted quantiles that cross."""
        return int((self.estimate.details.s < 0).sum())


class LocationScale(SeparateQuantiles):
    r"""Quantiles of a location-scale model, from two regressions (Stata's ``xtqreg``).

    .. math:: y_{it} = a_i + x_{it}'b + (d_i + x_{it}'g) \, e_{it}

    1. Least squares of y on x and the effects gives b, and residuals r.
    2. Least squares of ``|r|`` on the same gives g, and fitted scales s.
    3. q is the τ-quantile of r / s. The slopes are b + q g, and the effects a_i + q d_i.

    Parameters
    ----------
    formula : str
        The outcome and the regressors. Every block of effects after a bar enters both parts.
    data : DataFrame
        One row for each individual and period.
    entity, time : str, optional
        The columns of individuals and of periods. With ``entity``, or a name after the bar, each
        individual has an effect, unless ``effects="none"``.
    quantiles : float or list of float
        The quantiles τ. The other arguments are as in ``PanelQR``.

    Notes
    -----
    Singletons have r / s = 0 / 0, and are left out of q. A panel in which no individual has over
    two rows is refused. A row with a negative fitted scale has quantiles that cross.

    References
    ----------
    Machado, J. A. F. and Santos Silva, J. M. C. (2019). Quantiles via moments. *Journal of
    Econometrics* 213(1), 145-173.

    Examples
    --------
    >>> formula = "lwage ~ union + married + exper + expersq"
    >>> fit = pq.LocationScale(formula, wages, "nr", quantiles=[0.25, 0.75]).fit()
    >>> fit.params.loc["union"].round(4).tolist()
    [0.0784, 0.0858]
    """

    name = "Quantiles via moments"
    takes_solver = False
    result_type = LocationScaleResult

    def __post_init__(self, data: Any) -> None:
        super().__post_init__(data)
        if self.has_effects and self.sample.panel.sizes.max() == 2:
            raise DataError(
                f"No {self.sample.entity} has over two rows. Their residuals are equal and "
                "opposite, and so say nothing of how x moves the scale. Use PanelQR with a penalty."
            )

    def estimate(self, panel: Panel) -> Estimate:
        """The three steps."""
        within, y, w = Within(panel, self.has_effects), panel.y[:, None], panel.weights
        location = within.fit(y)
        r = location.details[:, 0]
        scale = within.fit(np.abs(r)[:, None])
        s = np.abs(r) - scale.details[:, 0]
        # For a singleton, r / s is 0 / 0. That row is left out of q.
        rounding = 10 * (
            tolerances.SINGULAR * (w @ np.abs(r)) / w.sum() + tolerances.MACHINE * np.abs(y).max()
        )
        s[np.abs(s) <= rounding] = 0
        q, sparsity = _quantiles(r, s, w, self.loss.quantiles)
        return Moments(location, scale, q=q, sparsity=sparsity, r=r, s=s, within=within).combined()

    def jackknifed(
        self, whole: Estimate, halves: Sequence[Estimate], extrapolate: Callable[..., Array]
    ) -> Estimate:
        """The paper's correction: g and q each by itself. Only a lagged outcome biases b too."""
        fits = (whole, *halves)
        g = extrapolate(*(fit.details.scale.params for fit in fits))
        q = extrapolate(*(fit.details.q for fit in fits))
        b = whole.details.location.params
        if self._has_lagged_outcome:
            b = extrapolate(*(fit.details.location.params for fit in fits))
        moments = whole.details._replace(location=Estimate(b), scale=Estimate(g), q=q)
        lost = np.isnan([fit.reported for fit in fits]).any(axis=(0, 2))
        return replace(moments.combined(), unidentified=lost)

    @cached_property
    def _has_lagged_outcome(self) -> bool:
        return has_lagged_outcome(self.sample)

    def influence(self, panel: Panel, estimate: Estimate) -> Array:
        """That of b + q g, as in Rios-Avila, Siles and Canavire-Bacarreza (2024)."""
        moments = estimate.details
        errors = moments.r[:, None] + moments.q * _scale_errors(panel, moments)
        influence = moments.within.influence(errors, estimate)  # with q held fixed
        of_q = np.asfortranarray(self._of_q(panel, moments, errors))
        for term, g in enumerate(moments.scale.params):
            influence[:, term] += g * of_q
        return influence

    def _of_q(self, panel: Panel, moments: Moments, errors: Array) -> Array:
        """[ (τ - 1{e ≤ q}) / f - (r + q (v - s)) / mean(s) ] / N, by row and quantile."""
        r, s = moments.r, moments.s
        weights = panel.weights * (s != 0)
        proportions = weights / (weights.sum() or 1)
        below = (r / np.where(s != 0, s, 1))[:, None] <= moments.q
        directly = (self.loss.quantiles - below) * moments.sparsity
        return proportions[:, None] * (directly - errors / (proportions @ s or 1))

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """The errors' quantiles, and the rows at which the model fails."""
        q, s = estimate.details.q, estimate.details.s
        return {
            "Quantiles of e": ", ".join(f"{value:.4f}" for value in q),
            "Negative scales": f"{(s < 0).sum():,} of {len(s):,} rows",
        }


class _Part(Method):
    """The location or the scale of a ``LocationScale`` fit, as an estimator of its own."""

    def __init__(self, whole: Method, part: str) -> None:
        self.whole, self.part = whole, part
        self.spec = Specification(
            name=f"{whole.spec.name}: the {part}",
            loss=Squared().at(0.5),
            sharing=whole.spec.sharing,
            conditional=part == "location",
        )

    def estimate(self, panel: Panel) -> Estimate:
        return self.of(self.whole(panel))

    def of(self, whole: Estimate) -> Estimate:
        part = getattr(whole.details, self.part)
        return replace(part, unidentified=whole.unidentified, details=whole.details)

    def jackknifed(
        self, whole: Estimate, halves: Sequence[Estimate], extrapolate: Callable[..., Array]
    ) -> Estimate:
        return self.of(self.whole.jackknifed(whole, halves, extrapolate))

    def influence(self, panel: Panel, estimate: Estimate) -> Array:
        moments = estimate.details
        errors = moments.r[:, None] if self.part == "location" else _scale_errors(panel, moments)
        return moments.within.influence(errors, getattr(moments, self.part))


def _quantiles(r: Array, s: Array, weights: Array, taus: Array) -> tuple[Array, Array]:
    """The quantiles of e = r / s, and their slopes in τ over Hall and Sheather's bandwidth."""
    used = (s != 0) & (weights > 0)
    if not used.any():  # the fit is exact
        return np.zeros(len(taus)), np.zeros(len(taus))
    if not used.all():
        r, s, weights = r[used], s[used], weights[used]
    h = np.array([bandwidth(tau, len(r)) for tau in taus])
    low, q, high = arrays.quantiles(r / s, weights, np.array([taus - h, taus, taus + h]))
    return q, (high - low) / (2 * h)


def _scale_errors(panel: Panel, moments: Moments) -> Array:
    """v - s, as a column. v = 2r (1{r ≥ 0} - its mean) is |r|, allowing for the error in b."""
    r, s = moments.r, moments.s
    weights = panel.weights * (s != 0)
    positive = weights @ (r >= 0) / (weights.sum() or 1)
    return (2 * r * ((r >= 0) - positive) - s)[:, None]
