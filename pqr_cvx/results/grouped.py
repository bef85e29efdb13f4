"""The result of a grouped-effects fit."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pqr_cvx.errors import DataError
from pqr_cvx.report import plots
from pqr_cvx.results.result import Result
from pqr_cvx.tuning.grouping import Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class GroupedResult(Result):
    """A ``Result`` whose individuals share a few effects.

    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().group_effects.round().tolist()
    [-1.0, 0.0, 1.0]
    """

    chosen: Step = field(kw_only=True)
    steps: tuple[Step, ...] = field(kw_only=True)

    _prefer = "processes"  # the search spends much of its time in Python

    @property
    def groups(self) -> pd.Series:
        """Each individual's group, numbered from 0 in increasing order of effect."""
        return pd.Series(self.chosen.groups, self.sample.panel.entities, name="group", copy=True)

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return self.chosen.count

    @property
    def group_effects(self) -> pd.Series:
        """Each group's effect. The median individual's is zero."""
        return self.effects.groupby(self.groups).first()

    @property
    def lam(self) -> float:
        """The λ of the adaptive ``Fused`` penalty at which the groups were read."""
        return float(self.chosen.lam)

    @property
    def curve(self) -> pd.DataFrame:
        """By λ: the number of groups, their refitted loss, and the information criterion."""
        if not self.steps:
            raise DataError("A fit with n_groups= has no path of λ and no criterion.")
        rows = [(s.lam, s.count, s.refit.objective, s.criterion) for s in self.steps]
        return pd.DataFrame(rows, columns=["lam", "n_groups", "loss", "criterion"]).set_index("lam")

    def plot_criterion(self, ax: "Axes | None" = None) -> "Axes":
        """The information criterion against λ."""
        return plots.criterion(self.curve.criterion, self.lam, "Information criterion", ax)

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """The effects merging as λ grows, coloured by their final group."""
        lams = self.curve.index.to_numpy()
        effects = np.array([step.fused for step in self.steps]).T
        ax = plots.effect_paths(lams, effects, ax, self.chosen.groups)
        plots.mark(ax, self.lam, "upper right")  # free, since the paths have merged there
        return ax

    def _facts(self) -> list[tuple[str, str]]:
        sizes = ", ".join(f"{size:,}" for size in np.bincount(self.chosen.groups))
        how = f"chosen at λ = {self.lam:.4g}" if self.steps else "by alternation"
        kept = [fact for fact in super()._facts() if fact[0] not in ("Penalty", "Zero effects")]
        return [*kept, ("Groups", f"{self.n_groups}, {how}, of sizes {sizes}")]
