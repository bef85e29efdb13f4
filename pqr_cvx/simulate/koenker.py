"""The six designs and six estimators of Koenker's (2004) Monte Carlo study."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.estimators.koenker import PanelQR
from pqr_cvx.estimators.least_squares import PanelLS, PooledLS
from pqr_cvx.estimators.pooled import QuantReg
from pqr_cvx.model import penalty_targets
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.penalties import L1, L2, Penalty
from pqr_cvx.model.penalty_targets import SLOPES
from pqr_cvx.results.result import Result
from pqr_cvx.simulate.designs import DISTRIBUTIONS, Design
from pqr_cvx.validation import LEVEL

Models = dict[tuple[Callable[..., Any], str], Any]  # by constructor and formula


def koenker_quartiles() -> dict[str, Any]:
    """The keywords that make ``PanelQR`` Koenker's PQR: the quartiles, weighted 1:2:1.

    Examples
    --------
    >>> pq.PanelQR("lwage ~ union", wages, "nr", **pq.simulate.koenker_quartiles()).loss.weights
    array([0.25, 0.5 , 0.25])
    """
    return {"quantiles": (0.25, 0.5, 0.75), "quantile_weights": (1, 2, 1)}


def koenker_designs(**changes: Any) -> dict[str, Design]:
    """Koenker's (2004) six designs, by name. Any keyword of ``Design`` changes them all.

    Examples
    --------
    >>> list(pq.simulate.koenker_designs())[:2]
    ['location, normal', 'location, t3']
    """
    return {
        f"{model}, {errors}": Design(model=model, errors=errors, **changes)
        for model in ("location", "scale")
        for errors in DISTRIBUTIONS
    }


@dataclass(frozen=True)
class Regression:
    """An estimator for the runner, which regresses y on the terms in a design's ``truth``."""

    model: Callable[..., Any]  # of a formula, a frame, and the names of its id and time columns
    penalty: Penalty | None = None
    names: tuple[str, ...] = ("x", "z")  # the runner replaces them with those in the truth

    def __call__(self, data: pd.DataFrame, built: Models | None = None) -> Result:
        """The fit. Regressions on one sample share the models and data that they have ``built``."""
        columns, built = data.columns.tolist(), {} if built is None else built
        terms = [
            _formula_term(name, columns) for name in self.names if _is_coefficient(name, columns)
        ]
        formula = f"y ~ {' + '.join(dict.fromkeys(terms))}"
        parts = self.penalty.parts if self.penalty else ()
        named = {name for part in parts for name in penalty_targets.names(part.on)}
        if blocks := named - {EFFECTS, SLOPES, "id", *self.names, *terms}:
            formula += f" | {' + '.join(sorted(blocks))}"
        if (key := (self.model, formula)) not in built:
            sample = next((m.sample for m in built.values() if m.formula == formula), data)
            built[key] = self.model(formula, sample, "id", "t" if "t" in columns else None)
        return built[key].fit(self.penalty)


def _is_coefficient(name: str, columns: list[str]) -> bool:
    """Whether a name is a column or a formula's expression, and not a quantity such as "rank"."""
    return name == INTERCEPT or name in columns or any(sign in name for sign in "(:[")


def _formula_term(coefficient: str, columns: list[str]) -> str:
    """The term of a formula that gives a coefficient: ``C(g)`` for ``C(g)[T.1]``."""
    if coefficient == INTERCEPT:
        return "1"
    return f"`{coefficient}`" if coefficient in columns else LEVEL.sub("", coefficient)


_PQR = partial(PanelQR, **koenker_quartiles())


def penalized(penalty: Penalty) -> Regression:
    """Koenker's PQR with this penalty."""
    return Regression(_PQR, penalty)


def koenker_estimators() -> dict[str, Callable[[pd.DataFrame], Result]]:
    """Koenker's (2004) six estimators, by name: pooled, penalized and with fixed effects.

    LS, PLS and LSFE are least squares, and QR, PQR and QRFE are quantile regressions. PLS has
    ``L2(1)`` and PQR has ``L1(0.5)``, from his designs' true ratio of scales, which is one.

    Examples
    --------
    >>> list(pq.simulate.koenker_estimators())
    ['LS', 'PLS', 'LSFE', 'QR', 'PQR', 'QRFE']
    """
    return {
        "LS": Regression(PooledLS),
        "PLS": Regression(PanelLS, L2(1)),
        "LSFE": Regression(partial(PanelLS, drop_absorbed=True)),
        "QR": Regression(QuantReg),
        "PQR": penalized(L1(0.5)),
        "QRFE": Regression(partial(PanelQR, drop_absorbed=True, **koenker_quartiles())),
    }
