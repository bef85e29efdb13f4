"""The rows and columns of Koenker's (2004) tables."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from pqr_cvx.estimators.least_squares import PanelLS, PooledLS
from pqr_cvx.estimators.quantile import PanelQR, QuantReg
from pqr_cvx.model.penalties import L1, L2, Penalty
from pqr_cvx.results.result import Result
from pqr_cvx.simulate.designs import LAWS, Design


def koenker_designs(**changes: Any) -> dict[str, Design]:
    """Koenker's six designs. Keywords change them all, as in ``koenker_designs(T=10)``.

    >>> list(pq.simulate.koenker_designs())[:2]
    ['location, normal', 'location, t3']
    """
    return {
        f"{model}, {errors}": Design(model=model, errors=errors, **changes)
        for model in ("location", "scale")
        for errors in LAWS
    }


def _formula(data: pd.DataFrame) -> str:
    return "y ~ x + z" if "z" in data.columns else "y ~ x"


def penalized(penalty: Penalty | None) -> Callable[[pd.DataFrame], Result]:
    """Koenker's PQR (the quartiles, weighted 1:2:1) with this penalty."""
    options: dict[str, Any] = {"quantiles": [0.25, 0.5, 0.75], "quantile_weights": [1, 2, 1]}
    return lambda d: PanelQR(
        _formula(d), d, "id", "t", drop_absorbed=penalty is None and "z" in d.columns, **options
    ).fit(penalty)


def koenker_estimators() -> dict[str, Callable[[pd.DataFrame], Result]]:
    """Koenker's six estimators. PLS and PQR use his designs' true ratio σ_u / σ_α = 1.

    >>> list(pq.simulate.koenker_estimators())
    ['LS', 'PLS', 'LSFE', 'QR', 'PQR', 'QRFE']
    """
    return {
        "LS": lambda d: PooledLS(_formula(d), d, "id", "t").fit(),
        "PLS": lambda d: PanelLS(_formula(d), d, "id", "t").fit(L2(1)),
        "LSFE": lambda d: PanelLS("y ~ x", d, "id", "t").fit(),
        "QR": lambda d: QuantReg(_formula(d), d, "id", "t").fit(),
        "PQR": penalized(L1(0.5)),
        "QRFE": penalized(None),
    }
