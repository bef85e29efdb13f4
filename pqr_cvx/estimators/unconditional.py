"""Firpo, Fortin and Lemieux's (2009) regression of the recentred influence function."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx import arrays, validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import SeparateQuantiles
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.fitting.within import Within
from pqr_cvx.inference.error_density import normal_density, silverman_bandwidth
from pqr_cvx.validation import listing

HEAPED = 0.02  # the share of rows tied at a quantile, beyond which the summary warns of heaping


class _Marginal(NamedTuple):
    """The outcome's distribution around each quantile."""

    q: Array
    h: float
    f: Array


class UnconditionalQR(SeparateQuantiles):
    r"""Unconditional quantile regression: how x moves the τ-quantile q of y in the population.

    With f a Gaussian kernel density of y, it is least squares on x and the effects of

    .. math:: \text{RIF} = q + (τ - 1\{y < q\}) / f(q)

    Parameters
    ----------
    bandwidth : float, optional
        In the units of y. The default is :math:`1.0592 \min(sd, IQR / 1.349) N^{-1/5}`, as in
        Stata's ``rifhdreg``.
    effects : str, optional
        With ``entity``, or a name after the bar, each individual has an effect, unless this is
        "none". The other arguments are as in ``PanelQR``.

    Notes
    -----
    It is a linear approximation for a small change in x, and ``predict`` gives the fitted RIF.
    Standard errors allow for the error in q and f. Where over 2% of the rows are tied at q there
    is no density, so the coefficients' size depends on the bandwidth, and the summary says so.

    References
    ----------
    Firpo, Fortin and Lemieux (2009), Unconditional quantile regressions, *Econometrica* 77.

    Examples
    --------
    >>> model = pq.UnconditionalQR("lwage ~ union + exper", wages, "nr", quantiles=[0.1, 0.9])
    >>> model.fit().params.loc["union"].round(2).tolist()
    [0.08, 0.06]
    """

    name = "Unconditional quantile regression"
    takes_solver = False

    bandwidth: float | None = None

    def _specification(self, panel: Panel) -> Specification:
        validation.bandwidth(self.bandwidth)
        if not np.ptp(panel.y):
            raise DataError(f"{self.sample.outcome} is constant, so it has no density.")
        return replace(super()._specification(panel), conditional=False)

    def estimate(self, panel: Panel) -> Estimate:
        """The quantiles and their densities, then the regression."""
        y, w = panel.y, panel.weights
        # Each q is an outcome itself, so that the density there is never zero.
        q = np.array(
            [y[(y >= x) & (w > 0)].min() for x in arrays.quantiles(y, w, self.loss.quantiles)]
        )
        h = self.bandwidth or silverman_bandwidth(y, w, 1.0592)
        marginal = _Marginal(q, h, w @ normal_density((y[:, None] - q) / h) / (h * w.sum()))
        fit = Within(panel, self.has_effects).fit(self._rif(y, marginal))
        return replace(fit, details=marginal)

    def _rif(self, y: Array, marginal: _Marginal) -> Array:
        return marginal.q + (self.loss.quantiles - (y[:, None] < marginal.q)) / marginal.f

    def influence(self, panel: Panel, estimate: Estimate) -> Array:
        """That of least squares, plus what each row does through q and through f."""
        q, h, f = estimate.details
        within, rif = Within(panel, self.has_effects), self._rif(panel.y, estimate.details)
        proportions, u = panel.weights / panel.weights.sum(), (panel.y[:, None] - q) / h
        kernel = normal_density(u) / h
        of_q = proportions[:, None] * (rif - proportions @ rif)
        of_f = proportions[:, None] * (kernel - f) + (proportions @ (kernel * u) / h) * of_q
        by_q = within.fit(1 - kernel / f).params  # the coefficients' derivatives
        by_f = within.fit((q - rif) / f).params
        given_both = within.influence(rif - estimate.fitted(panel), estimate)
        return given_both + by_q * of_q[:, None] + by_f * of_f[:, None]

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """The quantiles whose movement the coefficients describe, and the bandwidth."""
        q, h, _ = estimate.details
        return {"Its quantiles": ", ".join(f"{x:.4g}" for x in q), "Bandwidth": f"{h:.4g}"}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Quantiles at which the outcome is heaped."""
        tied = panel.y[:, None] == estimate.details.q
        heaped = (tied.sum(axis=0) > 5) & (np.average(tied, 0, panel.weights) > HEAPED)
        if not heaped.any():
            return []
        taus = listing(f"{tau:g}" for tau in self.loss.quantiles[heaped])
        return [
            f"Over {HEAPED:.0%} of the rows are tied at τ = {taus}. The outcome has no density "
            "there, so the coefficients' size depends on the bandwidth."
        ]
