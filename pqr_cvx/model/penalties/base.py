"""The ``Penalty`` base class, sums of penalties, and a user's function as a penalty."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, Self, TypeVar, cast

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalty_targets import On, term_positions


@dataclass(frozen=True, eq=False)
class Penalty(ABC):
    """The base of every penalty, λ P(α) for a convex P. Subclass it and write ``expression``.

    Parameters
    ----------
    lam : float
        λ, zero or more. The loss is a sum over the rows, and not a mean.
    on : str or list of str
        What takes the place of the effects. A block's levels become the panel's individuals. A
        term, or "slopes" for all but the intercept, arrives as coefficients by quantiles. A list
        arrives as a tuple. The built-in penalties take one block, or any terms.
    matrix : bool
        Whether a block such as ``id:t`` arrives as individuals by periods, one quantile at a time,
        with a free variable in each missing cell. In a bootstrap draw each copy has its own row.

    Notes
    -----
    Penalties add with ``+`` and scale with ``*``. They are frozen, so settings of your own need
    ``@dataclass(frozen=True, eq=False, repr=False)``, or an ``__init__`` that calls the base's.

    Examples
    --------
    >>> class BySchooling(pq.Penalty):
    ...     def expression(self, effects, panel):
    ...         return cp.norm1(cp.multiply(panel.per_entity("educ") / 12, effects))
    >>> BySchooling(0.5) + pq.L2(0.1)
    BySchooling(0.5) + L2(0.1)
    """

    lam: float = 1.0
    _: KW_ONLY
    on: On = "effects"
    matrix: bool = False

    def __post_init__(self) -> None:
        lam = self.lam
        if isinstance(lam, bool) or not isinstance(lam, Real) or not 0 <= lam < math.inf:
            raise PenaltyError(f"λ must be a finite number, zero or more, not {lam!r}.")
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        each = self.on if isinstance(self.on, tuple) else [self.on]
        if not each or not all(isinstance(name, str) for name in each):
            raise PenaltyError(
                f'on= names a block or a term, such as "firm", or a list of them, not {self.on!r}.'
            )
        validation.switch("matrix", self.matrix)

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
    def is_adaptive(self) -> bool:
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
            brief = isinstance(value, str | Real) or spec.name == "on"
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
    def is_adaptive(self) -> bool:
        return any(term.is_adaptive for term in self.terms)

    @property
    def parts(self) -> tuple[Penalty, ...]:
        return tuple(term * self.lam for term in self.terms)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return sum(term.lam * term.expression(effects, panel) for term in self.terms)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Custom(Penalty):
    """Your own penalty, ``lam * function(effects)``.

    Parameters
    ----------
    function : callable
        From a cvxpy expression in the units of y, or one for each name in ``on``, to a convex
        scalar. A variable that it creates is minimised over too, and if named is in ``fit.blocks``.
    lam, on, matrix
        As in ``Penalty``.
    name : str, optional
        What summaries and tables call it.

    Notes
    -----
    Slopes, and blocks that vary by quantile, arrive as matrices. Their lasso is ``cp.norm1(a)``,
    since ``cp.norm(a, 1)`` is an operator norm. The bootstrap refuses a function that holds data
    on individuals: subclass ``Penalty``, and read the data from the panel.

    Examples
    --------
    >>> pq.Custom(lambda a: cp.sum(cp.huber(a, 0.1)), lam=2.0, name="Huber")
    Huber(2)
    """

    function: Callable[..., Any]
    name: str

    def __init__(
        self,
        function: Callable[..., Any],
        lam: float = 1.0,
        *,
        on: str | Sequence[str] = "effects",
        matrix: bool = False,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise PenaltyError("Custom takes a function first: Custom(lambda a: cp.norm1(a), 0.5).")
        super().__init__(lam, on=cast(On, on), matrix=matrix)
        vars(self).update(function=function, name=name or validation.name_of(function, "Custom"))

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return self.function(*effects) if isinstance(effects, tuple) else self.function(effects)

    def __repr__(self) -> str:
        return self.name + super().__repr__().removeprefix("Custom")


def equal_up_to_lam(one: Penalty, other: Penalty) -> bool:
    """Whether two penalties have the same type and identical fields, apart from λ."""
    if type(one) is not type(other) or vars(one).keys() != vars(other).keys():
        return False
    return all(value is vars(other)[name] for name, value in vars(one).items() if name != "lam")


def aligned(values: Any, on: On, panel: Panel) -> Array:
    """One value per individual or, for a penalty on terms, per coefficient."""
    slopes = penalized_terms(on, panel)
    if slopes is None:
        return panel.per_entity(values)
    if not isinstance(values, dict | pd.Series):
        raise PenaltyError("For a penalty on the slopes, give a dict or Series keyed by term.")
    stated = [(validation.positions(str(term), slopes), value) for term, value in values.items()]
    stated.sort(key=lambda pair: -len(pair[0]))  # one dummy's own value overrides its term's
    found = {j: value for at, value in stated for j in at}
    if missing := [term for j, term in enumerate(slopes) if j not in found]:
        raise PenaltyError(f"The penalty has no value for {validation.listing(missing)}.")
    return np.array([found[j] for j in range(len(slopes))])


def penalized_terms(on: On, panel: Panel) -> list[str] | None:
    """The names of the coefficients that ``on`` stands for, or None if it names a block."""
    positions = term_positions(on, panel)
    return None if positions is None else [panel.terms[j] for j in positions]


def level_positions(on: On, panel: Panel) -> Array:
    """The position in the whole sample of each of a block's levels, or of each coefficient."""
    terms = penalized_terms(on, panel)
    return panel.origin if terms is None else np.arange(len(terms))


@dataclass(frozen=True, eq=False, repr=False)
class OnLevels(Penalty):
    """A penalty on the levels of one block, or on the coefficients of any terms, taken together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix:
            raise PenaltyError(f"{type(self).__name__} takes no matrix=. Use Custom or Nuclear.")

    def joined(self, effects: Any, panel: Panel) -> cp.Expression:
        """The argument, with the coefficients of several terms stacked."""
        if not isinstance(effects, tuple):
            return effects
        if penalized_terms(self.on, panel) is None:
            raise PenaltyError(f"{self!r} takes one block, or terms. Add a penalty for each block.")
        return cp.vstack(effects)
