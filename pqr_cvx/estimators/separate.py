"""The arguments of estimators whose quantiles share no effects."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

from pqr_cvx import validation
from pqr_cvx.data.formula import parse
from pqr_cvx.estimators.base import Estimator
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.penalties import Penalty


class SeparateQuantiles(Estimator):
    """A model with effects at each quantile, or a pooled one if no column is named for them."""

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        quantiles: Any = 0.5,
        weights: Hashable | None = None,
        effects: str | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        if effects is None:
            named = entity is not None or (isinstance(formula, str) and parse(formula).bars)
            effects = "by_quantile" if named else "none"
        validation.choice("effects", effects, ["by_quantile", "none"])
        self.effects = effects
        super().__init__(
            formula,
            data,
            entity,
            time,
            quantiles=quantiles,
            weights=weights,
            drop_absorbed=drop_absorbed,
            context=context,
        )
        self._check_sample()

    def _ready(self, penalty: Penalty | None = None, solver: str = "auto") -> Self:
        ready = super()._ready(penalty, solver)
        ready._check_sample()  # again, since absorbed terms may have been dropped
        return ready

    def _check_sample(self) -> None:
        """Refuse a model that this estimator cannot fit."""

    @property
    def has_effects(self) -> bool:
        """Whether each individual has an effect."""
        return EFFECTS in self.sharing
