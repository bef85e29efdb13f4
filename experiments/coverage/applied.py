"""Quantiles via moments, unconditional quantiles and instruments."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, scored
from pqr_cvx.experiments.moments.designs import MomentsDesign
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import frame

TITLE = "Moments, unconditional quantiles and instruments"
ABOUT = (
    "At τ = .25, from the formula clustered by individual unless stated. Cases with a size use "
    "Machado and Santos Silva's design, and the others are 100 × 8. An awkward panel has "
    "individuals seen 1 to 8 times, lognormal weights, and errors that persist. A rounded one has "
    "whole-number outcomes."
)


def panel(
    rng: np.random.Generator,
    *,
    n: int = 100,
    T: int = 8,
    strength: float = 1.0,
    awkward: bool = False,
    rounded: bool = False,
) -> pd.DataFrame:
    """y = α + x + u. Neither v, d nor e has an effect, but d and e share much of α + u."""
    x, v, z, z2, z3, u, noise, other = rng.normal(size=(8, n, T))
    if awkward:
        u, v, z = (series.cumsum(axis=1) / np.sqrt(np.arange(1, T + 1)) for series in (u, v, z))
    error = rng.normal(size=(n, 1)) + u
    y = np.round(x + error) if rounded else x + error
    d, e = strength * z + 0.6 * error + 0.5 * noise, z2 + z / 2 - error / 2 + other
    w = rng.lognormal(0, 0.7 if awkward else 0.0, (n, T))
    data = frame(y, x=x, v=v, d=d, e=e, z=z, z2=z2, z3=z3, w=w)
    return data[data.t <= data.id % T] if awkward else data


def fit(model: Any, formula: str, data: pd.DataFrame, **options: Any) -> pq.Result:
    return model(formula, data, "id", "t", quantiles=0.25, **options).fit()


def _design(term: str, truth: float, **options: Any) -> Sampler:
    return Sampler(partial(panel, **options), {term: truth})


FORMULA = pq.Result.asymptotic
MOMENTS = partial(fit, pq.LocationScale, "y ~ x")
MOMENTS_2, RIF = (
    partial(fit, model, "y ~ x + v | id + t", weights="w")
    for model in (pq.LocationScale, pq.UnconditionalQR)
)
POOLED = partial(fit, pq.InstrumentalQR, "y ~ x + [d ~ z]", weights="w", effects="none")

CASES = [
    Case("Moments, 50 × 50", MomentsDesign(50, 50), MOMENTS, FORMULA),
    Case("Moments, 100 × 10", MomentsDesign(100, 10), MOMENTS, FORMULA),
    Case("Moments, 500 × 10", MomentsDesign(500, 10), MOMENTS, FORMULA),
    Case("Moments, awkward", _design("v", 0, awkward=True), MOMENTS_2, FORMULA),
    Case("Moments, rounded", _design("v", 0, rounded=True), MOMENTS_2, FORMULA),
    Case("Unconditional", _design("x", 1), RIF, FORMULA),
    Case("Unconditional, awkward", _design("x", 1, awkward=True), RIF, FORMULA),
    Case("Unconditional, rounded", _design("v", 0, rounded=True), RIF, FORMULA),
    Case("Instrument, pooled", _design("d", 0), POOLED, FORMULA),
    Case("Instrument, pooled, awkward", _design("d", 0, awkward=True), POOLED, FORMULA),
    Case("Instrument, pooled, rounded", _design("d", 0, rounded=True), POOLED, FORMULA),
    Case("Moments, 500 × 10, bootstrap", MomentsDesign(500, 10), MOMENTS),
    Case("Unconditional, awkward, bootstrap", _design("x", 1, awkward=True), RIF),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "applied", CASES)
