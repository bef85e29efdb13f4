"""Quantile regression with grouped effects, or grouped slopes."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pqr_cvx import validation
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Estimator
from pqr_cvx.estimators.group_searches import alternate, fusion_path
from pqr_cvx.estimators.grouping import Grouping
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.results.grouped import GroupedResult, Groups
from pqr_cvx.tuning.grid import checked_lams

ALL_PAIRS_UP_TO = 100


class GroupedQR(Estimator):
    """Individuals fall into a few unknown groups g(i), each with one effect::

        minimise over g, α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_g(i) - x_it'β_k )

    By default it follows Gu and Volgushev (2019): read groups off an adaptive ``Fused`` path,
    refit each grouping without penalty, and keep the best by their information criterion.
    ``lams`` replaces the automatic grid. ``neighbours`` is a number or "all"; the default fuses
    all pairs up to 100 individuals, and five neighbours above that.

    With ``n_groups`` it alternates between assigning and refitting (Bonhomme and Manresa 2015),
    from 20 ``starts`` drawn with ``seed``. The bootstrap repeats either search in every draw.

    ``on`` groups a block after the formula's bar, such as the slopes ``"id[x]"``, and leaves the
    individuals' effects free. The other arguments are as in ``PanelQR``.

    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().groups.value_counts().tolist()
    [10, 10, 10]
    """

    name = "Grouped-effects quantile regression"
    result = GroupedResult
    workers = "processes"  # the search spends much of its time in Python
    _remedy = ": the search starts from free effects"

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        on: str = EFFECTS,
        quantiles: Any = 0.5,
        quantile_weights: Any = None,
        n_groups: int | None = None,
        starts: int | None = None,
        seed: int = 0,
        neighbours: int | str | None = None,
        lams: Any = None,
        weights: Hashable | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            formula,
            data,
            entity,
            time,
            quantiles=quantiles,
            quantile_weights=quantile_weights,
            weights=weights,
            drop_absorbed=drop_absorbed,
            context=context,
        )
        found = blocks.named(on, list(self.sharing), self.sample.panel)
        if found is None:
            known = validation.listing(map(repr, self.sharing))
            raise DataError(
                f"on= names {on!r}, and the model's blocks are {known}. To group the slopes of x, "
                f"put {self.sample.entity}[x] after the formula's bar."
            )
        self.on, self.sharing = found, {**self.sharing, found: True}
        self.grouped = found
        self._ready()  # a term that the effects absorb is refused now
        path_options = neighbours is not None or lams is not None
        alternating = n_groups is not None
        if (alternating and path_options) or (starts is not None and not alternating):
            raise DataError("starts= goes with n_groups=, and neighbours= and lams= go without it.")
        if neighbours is None:
            size = self.program(self.sample.panel).block(found).size
            neighbours = "all" if size <= ALL_PAIRS_UP_TO else 5
        self._neighbours = (
            None if neighbours == "all" else validation.count("neighbours", neighbours)
        )
        self._lams = None if lams is None else checked_lams(lams)
        self._count = None if n_groups is None else validation.count("n_groups", n_groups)
        self._starts = validation.count("starts", 20 if starts is None else starts)
        self._seed = validation.count("seed", seed, 0)

    def fit(self, penalty: None = None, *, solver: str = "auto") -> GroupedResult:
        """Search for the groups, and refit on them."""
        return cast(GroupedResult, super().fit(penalty, solver=solver))

    def estimate(self, panel: Panel) -> Estimate:
        """The whole search, and the refit on the best grouping."""
        model = Grouping(self.program(panel), self.on, self.solver, self.centred, self.start)
        if not model.copies.any():
            raise DataError(
                f"The individual effects absorb {self.on}, so it has no groups to find."
            )
        steps = []
        if self._count:
            best = alternate(model, self._count, self._starts, self._seed)
        else:
            steps = fusion_path(model, self._neighbours, self._lams)
            best = min(steps, key=lambda step: step.criterion)
        best = model.with_those_seen_once(best)
        details = Groups(
            on=self.on,
            groups=best.groups,
            lam=best.lam,
            curve=[(s.lam, s.count, s.refit.objective, s.criterion) for s in steps],
            fused=np.array([step.fused for step in steps]).T,
            unknown=int((model.copies == 0).sum()),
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
        """Which levels were put in a group without evidence."""
        found = estimate.details
        if self.on == EFFECTS or not isinstance(found, Groups) or not found.unknown:
            return []
        return [
            f"The data say nothing of {found.unknown:,} of the levels of {self.on}, which are "
            "counted in the largest group."
        ]
