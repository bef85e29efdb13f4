"""Quantile regression with grouped effects."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pqr_cvx import arguments
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import build
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Estimator as Model
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model.losses import Check as CheckLoss
from pqr_cvx.results.grouped import GroupedResult
from pqr_cvx.tuning import grouping
from pqr_cvx.tuning.grid import checked_lams

ALL_PAIRS_UP_TO = 100


class GroupedQR(Model):
    """Individuals fall into a few unknown groups g(i), each with one effect::

        minimise over g, α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_g(i) - x_it'β_k )

    By default it follows Gu and Volgushev (2019): read groups off an adaptive ``Fused`` path,
    refit each grouping without penalty, and keep the best by their information criterion.
    ``lams`` replaces the automatic grid. ``neighbours`` is a number or "all"; the default fuses
    all pairs up to 100 individuals, and five neighbours above that.

    With ``n_groups`` it alternates between assigning and refitting (Bonhomme and Manresa 2015),
    from 20 ``starts`` drawn with ``seed``. The bootstrap repeats either search in every draw. The
    other arguments are as in ``PanelQR``.

    >>> data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(seed=1)
    >>> pq.GroupedQR("y ~ x", data, entity="id").fit().groups.value_counts().tolist()
    [10, 10, 10]
    """

    name = "Grouped-effects quantile regression"

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable,
        time: Hashable | None = None,
        *,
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
        self._loss = CheckLoss.checked(quantiles, quantile_weights)
        sample = build(formula, data, entity, time, weights, drop_absorbed, context, effects=True)
        super().__init__(sample, self._loss, "shared")
        self._refuse_absorbed(": the search starts from free effects")
        path_options = neighbours is not None or lams is not None
        if path_options if n_groups is not None else starts is not None:
            raise DataError("starts= goes with n_groups=, and neighbours= and lams= go without it.")
        if neighbours is None:
            neighbours = "all" if self.panel.n_entities <= ALL_PAIRS_UP_TO else 5
        self._neighbours = (
            None if neighbours == "all" else arguments.count("neighbours", neighbours)
        )
        self._lams = None if lams is None else checked_lams(lams)
        self._count = None if n_groups is None else arguments.count("n_groups", n_groups)
        self._starts = arguments.count("starts", 20 if starts is None else starts)
        self._seed = arguments.count("seed", seed, 0)

    def fit(self, *, solver: str = "auto") -> GroupedResult:
        """Search for the groups, and refit on them."""
        best, steps = self._search(solver, self.panel)
        parts = (self.name, self._sample, self._program, best.refit, partial(self._refit, solver))
        return GroupedResult(*parts, one_step=False, chosen=best, steps=tuple(steps))

    def _search(self, solver: str, panel: Panel) -> tuple[grouping.Step, list[grouping.Step]]:
        program, loss = replace(self._program, panel=panel), self._loss
        if self._count:
            return grouping.alternate(
                program, loss, self._count, self._starts, self._seed, solver
            ), []
        steps = grouping.fusion_path(program, loss, self._neighbours, self._lams, solver)
        return min(steps, key=lambda step: step.criterion), steps

    def _refit(self, solver: str, panel: Panel) -> Estimate:
        return self._search(solver, panel)[0].refit
