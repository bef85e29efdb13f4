"""The result of a fit of quantiles via moments."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.losses import Squared
from pqr_cvx.results.result import Result


class _Part(Method):
    """The location or the scale of a ``LocationScale`` model, as an estimator of its own."""

    def __init__(self, whole: Any, part: str) -> None:
        self.whole, self.part = whole, part
        self.name = f"{whole.name}: the {part}"
        self.loss, self.sharing = Squared().at(0.5), whole.sharing
        self.conditional = part == "location"

    def estimate(self, panel: Panel) -> Estimate:
        return self.of(self.whole(panel))

    def of(self, whole: Estimate) -> Estimate:
        part = getattr(whole.details, self.part)
        return Estimate(
            part.params, part.blocks, unidentified=whole.unidentified, details=whole.details
        )

    def influence(self, panel: Panel, estimate: Estimate) -> Array | None:
        if estimate.details.corrected:
            return None
        return self.whole.influence_of(self.part, panel, estimate.details)


@dataclass(frozen=True, eq=False, repr=False)
class LocationScaleResult(Result):
    """A ``Result`` whose coefficients are ``location + error_quantiles × scale``.

    >>> fit = pq.LocationScale("lwage ~ union + exper", wages, "nr", quantiles=0.9).fit()
    >>> round(float(fit.location.params.loc["union", "mean"]), 4)
    0.0856
    """

    @property
    def tested_quantiles(self) -> list[int]:
        """The outer two. Coefficients lie on a line in q, so the others would repeat them."""
        taus = self.loss.quantiles
        return sorted({int(taus.argmin()), int(taus.argmax())})

    def _part(self, name: str) -> Result:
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
