"""What a penalty with steps is: a rule from one fit to the convex penalty of the next."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.model.penalties.base import Penalty
from pqr_cvx.model.penalties.norms import L1


class Earlier(NamedTuple):
    """What the fit before found in a penalty's block. Matrices are levels by quantiles, or one."""

    levels: Panel
    values: Array
    weights: Array  # of its columns, which sum to one
    copies: Array  # how many times a resample counts each level
    spread: Array  # of the regressor that each level multiplies, or one for a plain effect
    curvature: Array  # of the expected loss in each value, for one copy
    scale: float  # of the first fit's errors


class Stepped(Penalty):
    """A penalty that learns from earlier fits, which ``fitting.reweighting`` runs.

    Its ``expression`` is a convex stand-in that holds the same unknowns. It tells what the penalty
    identifies, and is never minimised.
    """

    steps = 1  # the most fits that follow the first

    @property
    def has_steps(self) -> bool:
        """Whether it learns from a first fit."""
        return True

    def prior(self, panel: Panel) -> Array:
        """The weight of each level before any fit. Zero leaves a level free."""
        return np.ones(len(positions(self.on, panel)))

    def require_room(self, panel: Panel, columns: int) -> None:
        """Refuse a block that is too large, before any work."""

    @abstractmethod
    def after(self, fit: Earlier) -> Penalty:
        """The convex penalty of the next step."""


def positions(on: str, panel: Panel) -> Array:
    """The positions of a block's levels among all that the sample has."""
    if on == "slopes":
        return np.arange(len(panel.terms) - panel.source.intercept)
    return panel.origin


@dataclass(frozen=True, eq=False, repr=False)
class Entrywise(Penalty):
    """``lam * Σ v |θ|``, with v by level and column in the order of one particular panel."""

    v: Array = field(kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        v = np.broadcast_to(self.v, (len(self.v), effects.size // len(self.v)))
        return cp.norm1(cp.multiply(v.reshape(effects.shape), effects))

    def factored(self, panel: Panel) -> tuple[Penalty, Array]:
        return L1(self.lam, on=self.on), self.v[:, 0] if self.v.shape[1] == 1 else self.v
