"""The sample's design under scenarios, in which some variables are set to other values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, dense
from pqr_cvx.data.design import hstack
from pqr_cvx.data.factors import Variables, read_variables, without_unused
from pqr_cvx.data.frame import as_variable
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.tolerances import ROUNDING

Setting = dict[str, Any]  # by variable: one value for all the rows, or an array by row

STEP = 1e-5  # of a finite difference, relative to a variable's spread or, if less, to its value
JUMP = 100  # an outer difference this far from the other two has crossed a jump or a kink
STEEPER = 1.1  # a slope that grows this much in the last steps of a variable's range is unbounded


class Scenarios:
    """The regressors on a panel's rows, recoded with the sample's knots, means and levels.

    A lag is a variable of its own, and Mundlak's means stay as they are. The designs have every
    column of the formula, including any that the fit dropped.
    """

    def __init__(self, sample: Sample) -> None:
        self.coding = coding = sample.coding
        self.panel, source = sample.panel, sample.panel.source
        self.encoders, self.terms = coding.encoders, coding.terms
        lags = coding.lags.columns if coding.lags else {}
        self.read = []  # each encoder's variables
        for encoder in self.encoders:
            read = read_variables(
                encoder.side.factors, source.frame, coding.context, lags, encoder.dtypes
            )
            self.read.append(read.at(source.positions[self.panel.rows]))
        self.variables = {name: x for each in self.read for name, x in each.columns.items()}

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
            validation.choice(name, value, without_unused(like).categories.tolist())
            return like.from_codes(np.full(size, like.categories.get_loc(value)), dtype=like.dtype)
        # A date becomes days since 1970.
        number = np.nan if isinstance(value, str) else as_variable(pd.Series([value], name=name))[0]
        if not np.isfinite(number):
            raise DataError(f"{name} holds numbers or dates, so it cannot be set to {value!r}.")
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
        """The design's mean derivative in a variable, by finite differences.

        Our rule: a row's slope is the mean of those just left and just right of it. That leaves out
        a jump at the row, and at a kink it is the same in every basis of the same functions.
        """
        observed = self.variables[name]
        x = self._column(name, setting.get(name, observed), observed)
        low, high, spread = observed.min(), observed.max(), observed.std()
        step = STEP * np.abs(x).clip(STEP * spread, spread)
        # A B-spline or a logarithm may be undefined beyond the sample's range.
        centre = np.where((low <= x) & (x <= high), x.clip(low + 3 * step, high - 3 * step), x)

        points = [centre + k * step for k in (-2, -1, 1, 2)]
        designs = [self.design(setting | {name: point}) for point in points]
        moved = np.flatnonzero(np.ravel((designs[0] != designs[-1]).sum(axis=0)))
        f = [dense(design[:, moved]).T for design in designs]  # each is columns by rows
        left, middle, right = ((f[k + 1] - f[k]) / (points[k + 1] - points[k]) for k in range(3))

        for at_end, outer, inner in ((x < centre, left, right), (x > centre, right, left)):
            steeper = np.abs(outer[:, at_end]) - STEEPER * np.abs(inner[:, at_end])
            rounding_error = ROUNDING * np.abs(f[0][:, at_end]) / step[at_end]
            if (unbounded := (steeper > rounding_error).any(axis=1)).any():
                raise DataError(
                    f"{self.terms[moved[unbounded][0]]} is infinitely steep, or nearly so, at "
                    f"{name} = {x[at_end][0]:g}. Pass change=(start, end), or other values in at=."
                )

        agreement = np.minimum(np.abs(left - middle), np.abs(right - middle))
        slopes = np.where(np.abs(left - right) > JUMP * agreement, middle, (left + right) / 2)
        mean = np.zeros(len(self.terms))
        mean[moved] = slopes @ self.panel.weights / self.panel.weights.sum()
        return mean

    def recombined(self, rows: Array) -> Array:
        """Rows of these designs, in the columns that the fit kept."""
        for matrix in self.coding.recombinations:
            rows = rows @ matrix
        return rows
