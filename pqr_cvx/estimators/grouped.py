"""Quantile regression with grouped effects or slopes (Gu and Volgushev 2019)."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Model
from pqr_cvx.estimators.group_search import Grouping, alternate, fusion_path
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.report import plots
from pqr_cvx.results.result import Result
from pqr_cvx.tuning.grid import checked_lams

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ALL_PAIRS_UP_TO = 100  # levels, past which each is fused with five neighbours
STARTS = 20


class Groups(NamedTuple):
    """What a search found, beyond the estimate."""

    on: str
    groups: Array  # by level
    lam: float
    curve: list[tuple[float, int, float, float]]  # λ, groups, loss and criterion along a path
    fused: Array  # the penalized values along it, levels by λ
    unidentified: int  # how many levels are not identified


@dataclass(frozen=True, eq=False, repr=False)
class GroupedResult(Result):
    """The ``Result`` of ``GroupedQR``, with the groups and the search that found them.

    Examples
    --------
    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().group_effects.round().tolist()
    [-1.0, 0.0, 1.0]
    """

    @property
    def _search(self) -> Groups:
        return self.estimate.details

    @property
    def groups(self) -> pd.Series:
        """Each individual's (or level's) group, numbered from 0 in increasing order of value."""
        labels = self.block(self._search.on)[0].labels
        return pd.Series(self._search.groups, labels, name="group", copy=True)

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return int(self._search.groups.max()) + 1

    @property
    def group_effects(self) -> pd.Series:
        """Each group's effect, or its slope's deviation from the coefficient in ``params``.

        The median individual's effect is zero, and so is the mean of any other block.
        """
        return self.blocks[self._search.on].groupby(self.groups).first()

    @property
    def lam(self) -> float:
        """The λ of the adaptive ``Fused`` penalty at which the groups were read."""
        return float(self._search.lam)

    @property
    def curve(self) -> pd.DataFrame:
        """By λ: the number of groups, their refitted loss, and the information criterion."""
        if not self._search.curve:
            raise DataError("A fit with n_groups= has no path of λ and no criterion.")
        columns = ["lam", "n_groups", "loss", "criterion"]
        return pd.DataFrame(self._search.curve, columns=columns).set_index("lam")

    def plot_criterion(self, ax: "Axes | None" = None) -> "Axes":
        """The information criterion against λ."""
        return plots.criterion(self.curve.criterion, self.lam, "Information criterion", ax)

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """The effects merging as λ grows, coloured by their final group."""
        found = self._search
        lams, caption = self.curve.index.to_numpy(), self.block(found.on)[0].caption
        ax = plots.effect_paths(lams, found.fused, caption, ax, found.groups)
        plots.mark(ax, self.lam, "upper right")  # free, since the paths have merged there
        return ax


class GroupedQR(Model):
    r"""Quantile regression in which individuals fall into a few unknown groups g(i).

    .. math:: \min_{g, α, β} \sum_k w_k \sum_{it} ρ_{τ_k}(y_{it} - α_{g(i)} - x_{it}'β_k)

    This is not convex. By default, Gu and Volgushev's relaxation reads groupings off the path of
    ``Fused(adaptive=2)``, refits each without penalty, and keeps the one with the least
    :math:`\text{loss} + G \, τ(1 - τ) \, s \, n \, T^{1/4} / 10`. G counts the groups, and s is
    the sparsity at τ under free effects. Their paper has one quantile, and we average over several.

    Parameters
    ----------
    on : str
        A block to group in place of the individuals' effects, such as the slopes ``"id[x]"``.
    lams : sequence of float, optional
        The path's λs. The default grid follows the units of y.
    neighbours : int or "all", optional
        The pairs to fuse. The default is all up to 100 individuals, and five neighbours above that.
    n_groups, starts, seed : int, optional
        With ``n_groups``, it alternates between assigning and refitting, as Bonhomme and Manresa
        do, and keeps the best local optimum from 20 ``starts``. Other arguments are ``PanelQR``'s.

    Notes
    -----
    Either search returns groups even where there are none, and misplaces individuals when T is
    short. The bootstrap repeats it in every draw. Time-invariant regressors are refused. A
    singleton joins the group that fits its row best. An individual whose x never varies is counted
    in the largest group of slopes.

    References
    ----------
    Gu and Volgushev (2019), Panel data quantile regression with grouped fixed effects, *J.
    Econometrics* 213.

    Bonhomme and Manresa (2015), Grouped patterns of heterogeneity in panel data, *Econometrica* 83.

    Examples
    --------
    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().groups.value_counts().tolist()
    [10, 10, 10]
    """

    name = "Grouped-effects quantile regression"
    result_type = GroupedResult
    absorbed_remedy = ": the search starts from free effects"

    on: str = EFFECTS
    quantiles: Any = 0.5
    quantile_weights: Any = None
    n_groups: int | None = None
    starts: int | None = None
    seed: int = 0
    neighbours: int | str | None = None
    lams: Any = None

    def _specification(self, panel: Panel) -> Specification:
        spec = super()._specification(panel)
        on = blocks.named(self.on, list(spec.sharing), panel)
        if on is None:
            known = validation.listing(map(repr, spec.sharing))
            raise DataError(
                f"on= names {self.on!r}, and the model's blocks are {known}. To group the slopes "
                f"of x, put {self.sample.entity}[x] after the formula's bar."
            )
        self.on = on
        return replace(spec, sharing={**spec.sharing, on: True}, grouped=on, prefer="processes")

    def __post_init__(self, data: Any) -> None:
        super().__post_init__(data)
        other_search = [self.neighbours, self.lams] if self.n_groups is not None else [self.starts]
        if any(setting is not None for setting in other_search):
            raise DataError("starts= goes with n_groups=, and neighbours= and lams= go without it.")
        if self.neighbours is None:
            levels = self.program(self.panel).block(self.on).size
            self.neighbours = "all" if levels <= ALL_PAIRS_UP_TO else 5
        self._neighbours = None  # which Fused takes for all pairs
        if self.neighbours != "all":
            self._neighbours = validation.count("neighbours", self.neighbours)
        if self.lams is not None:
            self.lams = checked_lams(self.lams)
        if self.n_groups is not None:
            validation.count("n_groups", self.n_groups)
        self._starts = validation.count("starts", STARTS if self.starts is None else self.starts)
        validation.count("seed", self.seed, 0)

    def fit(self, penalty: None = None, *, solver: str = "auto") -> GroupedResult:
        """Search for the groups, and refit on them."""
        return cast(GroupedResult, super().fit(penalty, solver=solver))

    def estimate(self, panel: Panel) -> Estimate:
        """The whole search, and the refit on the best grouping."""
        model = Grouping(self.program(panel), self.spec, self.on)
        if not model.counts.any():
            raise DataError(
                f"The individual effects absorb {self.on}, so it has no groups to find."
            )
        if self.n_groups:
            path, best = [], alternate(model, self.n_groups, self._starts, self.seed)
        else:
            path = fusion_path(model, self._neighbours, self.lams)
            best = min(path, key=lambda partition: partition.criterion)
        best = model.with_singletons(best)
        details = Groups(
            on=self.on,
            groups=best.groups,
            lam=best.lam,
            curve=[(p.lam, p.n_groups, p.refit.objective, p.criterion) for p in path],
            fused=np.array([partition.fused for partition in path]).T,
            unidentified=int((model.counts == 0).sum()),
        )
        return replace(best.refit, details=details)

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """The groups, and how they were found."""
        if not isinstance(found := estimate.details, Groups):
            return {}
        sizes = np.bincount(found.groups)
        how = f"chosen at λ = {found.lam:.4g}" if found.curve else "by alternation"
        label = "Groups" if self.on == EFFECTS else f"Groups in {self.on}"
        return {label: f"{len(sizes)}, {how}, of sizes {', '.join(f'{n:,}' for n in sizes)}"}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """How many levels were put in a group although they are not identified."""
        found = estimate.details
        if self.on == EFFECTS or not isinstance(found, Groups) or not found.unidentified:
            return []
        return [
            f"The data do not identify {found.unidentified:,} of the levels of {self.on}, which "
            "are counted in the largest group."
        ]
