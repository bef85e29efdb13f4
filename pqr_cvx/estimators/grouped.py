"""Quantile regression with grouped effects, or grouped slopes."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from pqr_cvx import validation
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Model
from pqr_cvx.estimators.group_searches import alternate, fusion_path
from pqr_cvx.estimators.grouping import Grouping
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.results.grouped import GroupedResult, Groups
from pqr_cvx.tuning.grid import checked_lams

ALL_PAIRS_UP_TO = 100  # levels, past which each is fused with five neighbours
STARTS = 20


class GroupedQR(Model):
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
        elif self.neighbours != "all":
            validation.count("neighbours", self.neighbours)
        if self.lams is not None:
            self.lams = checked_lams(self.lams)
        if self.n_groups is not None:
            validation.count("n_groups", self.n_groups)
        self.starts = validation.count("starts", STARTS if self.starts is None else self.starts)
        validation.count("seed", self.seed, 0)

    def fit(self, penalty: None = None, *, solver: str = "auto") -> GroupedResult:
        """Search for the groups, and refit on them."""
        return cast(GroupedResult, super().fit(penalty, solver=solver))

    def estimate(self, panel: Panel) -> Estimate:
        """The whole search, and the refit on the best grouping."""
        model = Grouping(
            self.program(panel), self.on, self.spec.solver, self.spec.centred, self.spec.start
        )
        if not model.copies.any():
            raise DataError(
                f"The individual effects absorb {self.on}, so it has no groups to find."
            )
        steps = []
        if self.n_groups:
            best = alternate(model, self.n_groups, self.starts or STARTS, self.seed)
        else:
            neighbours = None if self.neighbours == "all" else self.neighbours
            steps = fusion_path(model, neighbours, self.lams)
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
