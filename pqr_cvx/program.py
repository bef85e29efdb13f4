"""The optimisation problem, stated once:

minimise over α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_i - x_it'β_k )  +  λ P(α)
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.constraints import Equality, Inequality
from scipy import sparse

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError, PqrError
from pqr_cvx.losses import Loss
from pqr_cvx.penalties import Penalty


@dataclass(frozen=True, eq=False)
class Variables:
    """The unknowns as cvxpy expressions in the user's units, for writing constraints.

    ``effects`` has one entry (or row) per individual, ``params`` is terms by quantiles, ``slopes``
    is the same without the intercept, ``coef(term)`` is one row, and ``fitted`` is x'β by row and
    quantile, without the effects.

    >>> capped = lambda v: [v.coef("income") <= 0.5]
    >>> model = pq.QuantReg("foodexp ~ income", engel, constraints=capped)
    >>> round(float(model.fit().params.loc["income", 0.5]), 6)
    0.5
    """

    panel: Panel
    effects: Any
    unknown: cp.Variable  # the coefficients of ``design``
    design: Array
    to_user: tuple[Array, Array] | None = None  # (T, shift): params = T unknown + shift

    @cached_property
    def params(self) -> cp.Expression:
        if self.to_user is None:
            return self.unknown
        return sparse.csr_array(self.to_user[0]) @ self.unknown + self.to_user[1]

    @property
    def slopes(self) -> cp.Expression:
        """``params`` without the intercept."""
        return self.params[int(self.panel.source.intercept) :]

    def coef(self, term: str) -> cp.Expression:
        """One term's coefficients, by quantile."""
        return self.params[arguments.position(term, self.panel.terms)]

    @property
    def fitted(self) -> cp.Expression:
        """x'β by row and quantile, without the effects."""
        return sparse.csr_array(self.panel.X) @ self.params


Constraints = Callable[[Variables], Sequence[cp.Constraint]]


@dataclass(frozen=True, eq=False)
class Program:
    """Loss + penalty, subject to constraints. ``effects`` is "shared", "by_quantile" or "none"."""

    panel: Panel
    loss: Loss
    effects: str
    penalty: Penalty | None = None
    constraints: Constraints | None = None

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, int]]:
        """The shapes of the effects and of the coefficients."""
        n, K = self.panel.n_entities, len(self.loss.weights)
        effects = {"shared": (n,), "by_quantile": (n, K), "none": (0,)}[self.effects]
        return effects, (len(self.panel.terms), K)

    @cached_property
    def active(self) -> list[Penalty]:
        """The penalty's terms that have a positive λ."""
        return [part for part in self.penalty.parts if part.lam > 0] if self.penalty else []

    @property
    def free_effects(self) -> bool:
        """Whether there are effects, and no penalty holds them."""
        return self.effects != "none" and all(part.on != "effects" for part in self.active)

    def variables(self) -> Variables:
        """New variables in the user's units, named "effects" and "params"."""
        effects, params = self.shapes
        alpha = cp.Variable(effects, name="effects") if self.effects != "none" else None
        return Variables(self.panel, alpha, cp.Variable(params, name="params"), self.panel.X)

    def problem(self) -> cp.Problem:
        v = self.variables()
        objective = _with_sparse_products(self.objective(v, self.panel.y))
        return cp.Problem(cp.Minimize(objective), [*map(_with_sparse_products, self.restrict(v))])

    def objective(self, v: Variables, y: Array) -> cp.Expression:
        fitted = sparse.csr_array(v.design) @ v.unknown
        if self.effects != "none":
            N, K = fitted.shape
            owner = sparse.csr_array((np.ones(N), self.panel.entity, np.arange(N + 1)))
            fitted += owner @ (v.effects if v.effects.ndim == 2 else cp.vstack([v.effects] * K).T)
        residuals = np.broadcast_to(y[:, None], fitted.shape) - fitted
        loss = self.loss.expression(residuals, self.panel.weights)
        return sum((lam * term for lam, term in self.terms(v)), start=loss)

    def terms(self, v: Variables) -> list[tuple[float, cp.Expression]]:
        """Each of the penalty's terms, as λ and the expression that it multiplies."""
        terms = []
        for part in self.active:
            if part.on == "effects" and self.effects == "none":
                raise PenaltyError(f'This model has no effects for {part!r}. Add on="slopes".')
            if part.on == "slopes" and len(self.panel.terms) == self.panel.source.intercept:
                raise PenaltyError(f"This model has no slopes for {part!r}.")
            argument = v.effects if part.on == "effects" else v.slopes
            try:
                term = part.expression(argument, self.panel)
            except PqrError:
                raise
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise PenaltyError(
                    f"{part!r} failed on a cvxpy variable of shape {argument.shape}. Write it with "
                    f"cvxpy's functions, such as cp.abs and cp.sum, not NumPy's. ({error})"
                ) from error
            if not isinstance(term, cp.Expression) or term.size != 1:
                raise PenaltyError(f"{part!r} must return one cvxpy scalar, such as cp.sum(...).")
            if not term.is_convex():
                raise PenaltyError(
                    f"{part!r} is not convex by cvxpy's rules. Rewrite it with convex atoms, such "
                    "as cp.sum_squares(a) for a @ a, or approach it through a sequence of "
                    "weighted L1 penalties."
                )
            terms.append((float(part.lam), term))
        return terms

    def restrict(self, v: Variables) -> list[cp.Constraint]:
        try:
            stated: Any = self.constraints(v) if self.constraints else []
        except NotImplementedError as error:
            raise PenaltyError(f"Write constraints with >=, <= or ==. ({error})") from error
        stated = list(stated) if isinstance(stated, Iterable) else [stated]
        for k, constraint in enumerate(stated, 1):
            if not isinstance(constraint, cp.Constraint) or not constraint.is_dcp():
                raise PenaltyError(f"Constraint {k} is not a convex cvxpy constraint.")
        return stated

    def evaluate(self, effects: Array, params: Array) -> list[Array]:
        """The value of each penalty term, then of each constraint's expression, at a point."""
        alpha = cp.Constant(effects.reshape(self.shapes[0])) if self.effects != "none" else None
        v = Variables(self.panel, alpha, cp.Constant(params), self.panel.design)
        stated = [lam * term for lam, term in self.terms(v)]
        for c in self.restrict(v):
            stated += [c.expr] if isinstance(c, Equality | Inequality) else c.args
        return [_value(expression) for expression in stated]


def _value(node: Any) -> Any:
    """An expression's value, with any variables of its own held at one."""
    if isinstance(node, cp.Variable):
        return np.ones(node.shape)
    if not node.args:
        return node.value
    with np.errstate(all="ignore"):
        return node.numeric([_value(arg) for arg in node.args])


def _with_sparse_products(node: Any) -> Any:
    """The same expression with its dense matrix products made sparse.

    cvxpy infers NaN bounds for a dense matrix times a free variable, and HiGHS then solves a
    different problem and calls it optimal.
    """
    if not node.args:
        return node
    args = [_with_sparse_products(arg) for arg in node.args]
    if type(node) is cp.MulExpression:
        for k, arg in enumerate(args):
            if arg.is_constant() and arg.ndim in (1, 2) and not arg.parameters():
                matrix = arg.value if arg.ndim == 2 else np.expand_dims(arg.value, k)
                args[k] = cp.Constant(sparse.csr_array(matrix))
                return cp.reshape(args[0] @ args[1], node.shape, order="F")
    return node.copy(args)
