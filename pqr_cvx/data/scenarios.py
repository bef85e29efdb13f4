"""The sample's design under scenarios, in which some variables are set to other values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, dense
from pqr_cvx.data.design import hstack
from pqr_cvx.data.factors import Variables, read_variables
from pqr_cvx.data.frame import as_variable
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError

Setting = dict[str, Any]  # by variable: one value for all the rows, or an array by row

STEP = 1e-5  # of a central difference, relative to a variable's spread or, if less, to its value
JUMP = 100  # a difference this many times that on the other side has crossed a jump or a kink


class Scenarios:
    """The regressors on a panel's rows, recoded with the sample's knots, means and levels.

    A lag is a variable of its own, and Mundlak's means stay as they are. The designs have every
    column of the formula, including any that the fit dropped.
    """

    def __init__(self, sample: Sample) -> None:
        self.coding = coding = sample.coding
        self.panel, source = sample.panel, sample.panel.source
        self.encoders = [encoder for encoder in (coding.regressors, coding.endogenous) if encoder]
        lags = coding.lags.columns if coding.lags else {}
        positions = source.positions[self.panel.rows]
        self.read = [
            read_variables(e.side.factors, source.frame, coding.context, lags, e.dtypes).at(
                positions
            )
            for e in self.encoders
        ]
        self.variables = {name: x for each in self.read for name, x in each.columns.items()}
        exogenous, *endogenous = (encoder.terms for encoder in self.encoders)
        means = tuple(f"mean({exogenous[j]})" for j in coding.averaged)
        self.terms = sum(endogenous, start=exogenous + means)

    def name(self, variable: str) -> str:
        """A variable's name as the formula spells it."""
        names = {name.replace(" ", ""): name for name in self.variables}
        if (found := names.get(str(variable).replace(" ", ""))) is None:
            known = validation.listing(self.variables) if self.variables else "none"
            raise DataError(f"The regressors use no variable {variable!r}. They use {known}.")
        return found

    # A variable's values

    def is_discrete(self, name: str) -> bool:
        """Whether the formula reads it as categories, or it takes only two values."""
        x = self.variables[name]
        factors = (factor for encoder in self.encoders for factor in encoder.side.factors)
        inside_C = any(name in factor.categorical for factor in factors)
        return isinstance(x, pd.Categorical) or inside_C or len(np.unique(x)) <= 2

    def levels(self, name: str) -> list[Any]:
        """The values that a discrete variable takes, with its reference level first."""
        levels = pd.Series(self.variables[name]).drop_duplicates().sort_values().tolist()
        for encoder in self.encoders:
            for (text, reduced), coding in encoder.contrasts.items():
                if reduced and encoder.transforms[text].factor.subject == name:
                    omitted = encoder.levels[text][np.diff(coding.table.indptr) == 0]
                    return sorted(levels, key=lambda level: level not in omitted)
        return levels

    def grid(self, name: str, points: int) -> list[Any]:
        """Its values in the sample if they are few, and otherwise points across their range."""
        x = self.variables[name]
        values = pd.Series(x).drop_duplicates().sort_values().tolist()
        if self.is_discrete(name) or len(values) <= points:
            return values
        return np.linspace(x.min(), x.max(), points).tolist()

    def _column(self, name: str, value: Any, like: Any) -> Any:
        """A value for all the rows, held as the variable ``like`` is."""
        size = len(self.panel.y)
        if isinstance(value, np.ndarray):
            return value
        if isinstance(like, pd.Categorical):
            validation.choice(name, value, like.categories.tolist())
            return like.from_codes(np.full(size, like.categories.get_loc(value)), dtype=like.dtype)
        number = as_variable(pd.Series([value], name=name))[0]  # a date becomes days since 1970
        if not isinstance(number, float) or not np.isfinite(number):
            raise DataError(f"{name} holds numbers, so it cannot be set to {value!r}.")
        return np.full(size, number)

    # Designs

    def design(self, setting: Mapping[str, Any]) -> Any:
        """The design with these variables replaced."""
        blocks, size = [], len(self.panel.y)
        for encoder, own in zip(self.encoders, self.read, strict=True):
            columns = {
                name: self._column(name, setting[name], x) if name in setting else x
                for name, x in own.columns.items()
            }
            blocks.append(encoder.apply(Variables(columns, size), np.arange(size), strict=True)[0])
        if self.coding.averaged:
            blocks.insert(1, self.coding.means[self.panel.source.entity[self.panel.rows]])
        return hstack(blocks)

    def mean(self, setting: Setting) -> Array:
        """The design's weighted mean over the rows."""
        return self.panel.weights @ self.design(setting) / self.panel.weights.sum()

    def derivative(self, name: str, setting: Setting) -> Array:
        """The mean derivative of the design in a variable, by central differences.

        A row that lies at a jump or a kink gets the slope on its flatter side.
        """
        observed = self.variables[name]
        x = self._column(name, setting.get(name, observed), observed)
        low, high, spread = observed.min(), observed.max(), observed.std()
        step = STEP * np.abs(x).clip(STEP * spread, spread)
        # A B-spline or a logarithm may be undefined beyond the sample's range.
        x = np.where((low <= x) & (x <= high), x.clip(low + 2 * step, high - 2 * step), x)

        below, middle, above = (self.design(setting | {name: x + h}) for h in (-step, 0, step))
        moved = np.flatnonzero(np.ravel((above != below).sum(axis=0)))
        left = dense((middle - below)[:, moved]) / (x - (x - step))[:, None]  # the step as rounded
        right = dense((above - middle)[:, moved]) / ((x + step) - x)[:, None]
        slopes = np.select(
            [np.abs(right) > JUMP * np.abs(left), np.abs(left) > JUMP * np.abs(right)],
            [left, right],
            (left + right) / 2,
        )
        mean = np.zeros(len(self.terms))
        mean[moved] = np.average(slopes, axis=0, weights=self.panel.weights)
        return mean

    def recombined(self, rows: Array) -> Array:
        """Rows of these designs, in the columns that the fit kept."""
        for matrix in self.coding.recombinations:
            rows = rows @ matrix
        return rows
