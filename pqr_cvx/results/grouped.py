"""The result of a grouped-effects fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Groups(NamedTuple):
    """What a search found, beyond the estimate."""

    on: str
    groups: Array  # by level
    lam: float
    curve: list[tuple[float, int, float, float]]  # λ, groups, loss and criterion along a path
    fused: Array  # the penalised values along it, levels by λ
    unknown: int  # how many levels the data say nothing of


@dataclass(frozen=True, eq=False, repr=False)
class GroupedResult(Result):
    """A ``Result`` whose individuals share a few effects.

    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().group_effects.round().tolist()
    [-1.0, 0.0, 1.0]
    """

    @property
    def _found(self) -> Groups:
        return self.estimate.details

    @property
    def groups(self) -> pd.Series:
        """Each individual's (or level's) group, numbered from 0 in increasing order of value."""
        labels = self.block(self._found.on)[0].labels
        return pd.Series(self._found.groups, labels, name="group", copy=True)

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return int(self._found.groups.max()) + 1

    @property
    def group_effects(self) -> pd.Series:
        """Each group's effect, or its slope's deviation from the coefficient in ``params``.

        The median individual's effect is zero, and so is the mean of any other block.
        """
        return self.blocks[self._found.on].groupby(self.groups).first()

    @property
    def lam(self) -> float:
        """The λ of the adaptive ``Fused`` penalty at which the groups were read."""
        return float(self._found.lam)

    @property
    def curve(self) -> pd.DataFrame:
        """By λ: the number of groups, their refitted loss, and the information criterion."""
        if not self._found.curve:
            raise DataError("A fit with n_groups= has no path of λ and no criterion.")
        columns = ["lam", "n_groups", "loss", "criterion"]
        return pd.DataFrame(self._found.curve, columns=columns).set_index("lam")

    def plot_criterion(self, ax: "Axes | None" = None) -> "Axes":
        """The information criterion against λ."""
        return plots.criterion(self.curve.criterion, self.lam, "Information criterion", ax)

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """The effects merging as λ grows, coloured by their final group."""
        found = self._found
        lams, caption = self.curve.index.to_numpy(), self.block(found.on)[0].caption
        ax = plots.effect_paths(lams, found.fused, caption, ax, found.groups)
        plots.mark(ax, self.lam, "upper right")  # free, since the paths have merged there
        return ax
