"""The specification behind the wage study's tables."""

from typing import Any

import pandas as pd

import pqr_cvx as pq

# The terms that the paper prints.
LABELS = {
    "Intercept": "Intercept",
    "black": "Black",
    "exper": "Experience",
    "expersq": "Experience squared",
    "union": "Union",
    "hisp": "Hispanic",
    "poorhlth": "Health disabilities",
    "married": "Married",
    "nrthcen": "Northern Central",
    "rur": "Rural area",
    "educ": "Years of schooling",
}
# The controls that it does not mention. Manufacturing and occupation 5 are the base categories.
CONTROLS = (
    *("hours", "nrtheast"),
    *("agric", "bus", "construc", "ent", "fin", "min", "per", "pro", "pub", "tra", "trad"),
    *(f"occ{k}" for k in (1, 2, 3, 4, 6, 7, 8, 9)),
)
TIME_INVARIANT = ("black", "hisp", "educ")
TIME_VARYING = [term for term in LABELS if term not in ("Intercept", *TIME_INVARIANT)]
FORMULA = "lwage ~ " + " + ".join([*list(LABELS)[1:], *CONTROLS])
WITHIN_FORMULA = "lwage ~ " + " + ".join([*TIME_VARYING, *CONTROLS])

QUARTILE_TAUS = list(pq.simulate.koenker_quartiles()["quantiles"])
PENALTY = pq.L1(0.5)  # the paper's "λ = 1" is on rqpd's scale, twice that of its own equation
PREMIUM = "Union premium (log hourly wage)"


def quartile_model(data: pd.DataFrame, **options: Any) -> pq.PanelQR:
    """Table 1's model: the quartiles, weighted 1:2:1."""
    return pq.PanelQR(FORMULA, data, "nr", "year", **pq.simulate.koenker_quartiles(), **options)
