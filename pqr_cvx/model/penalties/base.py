"""The ``Penalty`` base class, sums of penalties, and a user's function as a penalty."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, Self, TypeVar

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError


@dataclass(frozen=True, eq=False)
class Penalty(ABC):
    """``lam * P(effects)``, for a convex P. Subclass it and write ``expression``.

    ``on=`` names another block to take the place of the effects, and the panel's individuals are
    then that block's levels. With ``on="slopes"`` the penalty receives the slopes (terms by
    quantiles, no intercept). Penalties add with ``+`` and scale with ``*``.

    >>> class BySchooling(pq.Penalty):
    ...     def expression(self, effects, panel):
    ...         return cp.norm1(cp.multiply(panel.per_entity("educ") / 12, effects))
    >>> BySchooling(0.5) + pq.L2(0.1)
    BySchooling(0.5) + L2(0.1)
    """

    lam: float = 1.0
    _: KW_ONLY
    on: str = "effects"

    def __post_init__(self) -> None:
        lam = self.lam
        if isinstance(lam, bool) or not isinstance(lam, Real) or not 0 <= lam < math.inf:
            raise PenaltyError(f"λ must be a finite number, zero or more, not {lam!r}.")
        if not isinstance(self.on, str):
            raise PenaltyError(f'on= names a block, such as "slopes" or "firm", not {self.on!r}.')

    @abstractmethod
    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        """P(effects) before λ, as a convex scalar. The effects are in the units of y."""

    def factored(self, panel: Panel) -> tuple["Penalty", Array | None]:
        """This penalty without its weights, and those weights, by level or by entry.

        The unweighted penalty is canonicalized once, and then serves any weights.
        """
        return self, None

    def bound(self, pull: Array, panel: Panel) -> float | None:
        """λ_max, the multiple of this penalty past which the fit stops changing, if it is known.

        ``pull`` bounds the absolute subgradient of the loss in each individual's effect.
        """
        return None

    @property
    def has_steps(self) -> bool:
        """Whether it depends on a pilot estimate, so that no one convex program states it."""
        return False

    @property
    def parts(self) -> tuple["Penalty", ...]:
        """The terms of a sum, or else this penalty alone."""
        return (self,)

    def at_one(self) -> "Penalty":
        """The same terms, with a λ of one in place of any that is zero."""
        if all(part.lam for part in self.parts):
            return self
        return Sum(terms=tuple(with_lam(part, part.lam or 1.0) for part in self.parts))

    def __add__(self, other: "Penalty") -> "Sum":
        if not isinstance(other, Penalty):
            return NotImplemented
        return Sum(terms=self.parts + other.parts)

    def __radd__(self, zero: int) -> Self:
        """So that the built-in ``sum`` adds penalties."""
        return self if zero == 0 else NotImplemented

    def __mul__(self, factor: float) -> Self:
        return with_lam(self, self.lam * factor)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        shown = [f"{self.lam:.6g}"]
        for spec in fields(self)[1:]:
            value = getattr(self, spec.name)
            brief = isinstance(value, str | Real)
            if spec.repr and (value != spec.default if brief else value is not spec.default):
                shown.append(f"{spec.name}={value!r}" if brief else f"{spec.name}=...")
        return f"{type(self).__name__}({', '.join(shown)})"


P = TypeVar("P", bound=Penalty)


def with_lam(penalty: P, lam: float) -> P:
    """A copy with another λ. Unlike ``dataclasses.replace``, it serves any ``__init__``."""
    other = copy.copy(penalty)
    object.__setattr__(other, "lam", lam)
    Penalty.__post_init__(other)
    return other


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Penalty):
    """The result of adding penalties."""

    terms: tuple[Penalty, ...] = field(default=(), kw_only=True)

    @property
    def has_steps(self) -> bool:
        return any(term.has_steps for term in self.terms)

    @property
    def parts(self) -> tuple[Penalty, ...]:
        return tuple(term * self.lam for term in self.terms)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return sum(term.lam * term.expression(effects, panel) for term in self.terms)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Custom(Penalty):
    """``lam * function(effects)``, for any function that returns a convex cvxpy scalar.

    The function must treat individuals alike to be resampled. For per-individual data, subclass
    ``Penalty`` and read the data from the panel.

    >>> pq.Custom(lambda a: cp.sum(cp.huber(a, 0.1)), lam=2.0, name="Huber")
    Huber(2)
    """

    function: Callable[[Any], Any]
    name: str

    def __init__(
        self,
        function: Callable[[Any], Any],
        lam: float = 1.0,
        *,
        on: str = "effects",
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise PenaltyError("Custom takes a function first: Custom(lambda a: cp.norm1(a), 0.5).")
        super().__init__(lam, on=on)
        vars(self).update(function=function, name=name or validation.name_of(function, "Custom"))

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return self.function(effects)

    def __repr__(self) -> str:
        return self.name + super().__repr__().removeprefix("Custom")


def alike(one: Penalty, other: Penalty) -> bool:
    """Whether two penalties have the same type and identical fields, apart from λ."""
    if type(one) is not type(other) or vars(one).keys() != vars(other).keys():
        return False
    return all(value is vars(other)[name] for name, value in vars(one).items() if name != "lam")


def aligned(values: Any, on: str, panel: Panel) -> Array:
    """One value per individual or, for a penalty on the slopes, per slope."""
    if on != "slopes":
        return panel.per_entity(values)
    slopes = panel.terms[panel.source.intercept :]
    if not isinstance(values, dict | pd.Series):
        raise PenaltyError("For a penalty on the slopes, give a dict or Series keyed by term.")
    stated = [(validation.positions(str(term), slopes), value) for term, value in values.items()]
    stated.sort(key=lambda pair: -len(pair[0]))  # one dummy's own value overrides its term's
    found = {j: value for at, value in stated for j in at}
    if missing := [term for j, term in enumerate(slopes) if j not in found]:
        raise PenaltyError(f"The penalty has no value for {validation.listing(missing)}.")
    return np.array([found[j] for j in range(len(slopes))])


def level_positions(on: str, panel: Panel) -> Array:
    """The position in the whole sample of each of a block's levels, or of each slope."""
    if on == "slopes":
        return np.arange(len(panel.terms) - panel.source.intercept)
    return panel.origin
