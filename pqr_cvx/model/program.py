"""The optimisation problem, stated once:

minimise  Σ_k w_k Σ_rows c ℓ_τk( y - x'β_k - Σ_b (Z_b θ_b)_k )  +  Σ_j λ_j P_j( P_j's block )
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError, PqrError
from pqr_cvx.model import atoms
from pqr_cvx.model import blocks as kinds
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block, Layout
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty

SLOPES = "slopes"


@dataclass(frozen=True, eq=False)
class Variables:
    """The unknowns as cvxpy expressions in the user's units, for writing constraints.

    ``effects`` has one entry (or row) per individual, ``params`` is terms by quantiles, ``slopes``
    is the same without the intercept, ``coef(term)`` is one row, and ``blocks[name]`` is any block.

    >>> capped = lambda v: [v.coef("income") <= 0.5]
    >>> model = pq.QuantReg("foodexp ~ income", engel, constraints=capped)
    >>> round(float(model.fit().params.loc["income", 0.5]), 6)
    0.5
    """

    program: "Program"
    blocks: Mapping[str, Any]

    @property
    def panel(self) -> Panel:
        """The data."""
        return self.program.panel

    @property
    def effects(self) -> Any:
        """The individual effects, or None in a pooled model."""
        return self.blocks.get(EFFECTS)

    @property
    def params(self) -> cp.Expression:
        """The coefficients, terms by quantiles."""
        return self.blocks[PARAMS]

    @property
    def slopes(self) -> cp.Expression:
        """``params`` without the intercept."""
        return self.params[int(self.panel.source.intercept) :]

    def coef(self, term: str) -> cp.Expression:
        """One term's coefficients, by quantile."""
        return self.params[validation.position(term, self.panel.terms)]

    @property
    def fitted(self) -> cp.Expression:
        """The fit by row and quantile, without the blocks that the quantiles share."""
        panel = self.panel
        own = [block for block in self.program.effect_blocks if not block.shared]
        return sum(
            (block.design.tocsr() @ self.blocks[block.name] for block in own),
            start=sparse.csr_array(panel.source.X[panel.rows]) @ self.params,
        )


Constraints = Callable[[Variables], Sequence[cp.Constraint]]


class Term(NamedTuple):
    """λ times a convex expression in one block, whose levels carry the weights ``shares``."""

    penalty: Penalty
    block: str
    expression: cp.Expression
    shares: Array | None  # by level, or by level and quantile


@dataclass(frozen=True, eq=False)
class Program:
    """Loss + penalty over blocks of unknowns, under constraints. The coefficients are first."""

    loss: Loss
    blocks: Sequence[Block]
    penalty: Penalty | None = None
    constraints: Constraints | None = None

    @property
    def panel(self) -> Panel:
        return self.blocks[0].panel

    @property
    def effect_blocks(self) -> Sequence[Block]:
        """The blocks other than the coefficients."""
        return self.blocks[1:]

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.blocks, len(self.loss.weights))

    def on(self, panel: Panel) -> "Program":
        """The same program on other data."""
        sharing = {block.name: block.shared for block in self.effect_blocks}
        return replace(self, blocks=kinds.declared(panel, sharing))

    @cached_property
    def active(self) -> list[Penalty]:
        """The penalty's terms that have a positive λ."""
        return [part for part in self.penalty.parts if part.lam > 0] if self.penalty else []

    def block(self, name: str) -> Block:
        """A block, by any name that ``on=`` takes."""
        if name == SLOPES and len(self.panel.terms) == self.panel.source.intercept:
            raise PenaltyError("This model has no slopes to penalize.")
        named = {SLOPES: self.blocks[0]} | {b.name: b for b in self.effect_blocks}
        if found := kinds.named(name, list(named), self.panel):
            return named[found]
        missing = "no effects" if name == EFFECTS else f"no block {name!r}"
        choices = " or ".join(f'on="{known}"' for known in named)
        raise PenaltyError(f"This model has {missing}. Use {choices}.")

    @cached_property
    def penalized(self) -> set[str]:
        """The names of the blocks that a penalty holds."""
        return {self.block(part.on).name for part in self.active}

    @cached_property
    def free(self) -> list[Block]:
        """The blocks of effects that no penalty holds."""
        return [block for block in self.effect_blocks if block.name not in self.penalized]

    @property
    def has_free_effects(self) -> bool:
        """Whether each individual has an effect that no penalty holds."""
        return any(block.name == EFFECTS for block in self.free)

    @property
    def on_slopes(self) -> list[Penalty]:
        """The active terms that penalize the slopes."""
        return [part for part in self.active if self.block(part.on).name == PARAMS]

    def variables(self) -> Variables:
        """New variables in the user's units, each named after its block."""
        shapes = self.layout.shapes
        return Variables(self, {name: cp.Variable(shapes[name], name=name) for name in shapes})

    def residuals(self, v: Variables) -> cp.Expression:
        fitted = v.fitted
        for block in self.effect_blocks:
            if block.shared:
                copies = cp.vstack([v.blocks[block.name]] * fitted.shape[1]).T
                fitted += block.design.tocsr() @ copies
        return np.broadcast_to(self.panel.y[:, None], fitted.shape) - fitted

    def problem(self) -> cp.Problem:
        """The whole program, for the user to read or solve."""
        v = self.variables()
        objective = self.loss.total(self.residuals(v), self.panel.weights)
        objective += sum(part.lam * self.expression(part, v) for part in self.active)
        constraints = [*map(_with_sparse_products, self.restrict(v))]
        return cp.Problem(cp.Minimize(_with_sparse_products(objective)), constraints)

    def terms(self, v: Variables) -> list[Term]:
        """The penalty's terms, with whatever can be a weight on a level kept apart."""
        return [
            Term(part, self.block(part.on).name, self.expression(plain, v), shares)
            for part, (plain, shares) in zip(self.active, self.factored, strict=True)
        ]

    @cached_property
    def factored(self) -> list[tuple[Penalty, Array | None]]:
        """Each term without its weights, and those weights times the levels' in a resample."""
        found = []
        for part in self.active:
            block = self.block(part.on)
            (plain, own), drawn = part.factored(block.levels), block.shares
            if own is not None and block.name == PARAMS and self.panel.source.intercept:
                own = np.concatenate([np.ones_like(own[:1]), own])
            if own is None or drawn is None:
                found.append((plain, drawn if own is None else own))
            else:
                found.append((plain, (own.T * drawn).T))
        return found

    def expression(self, part: Penalty, v: Variables) -> cp.Expression:
        """One term before its λ, or an error that names it."""
        block = self.block(part.on)
        argument = v.slopes if block.name == PARAMS else v.blocks[block.name]
        try:
            term = part.expression(argument, block.levels)
        except PqrError:
            raise
        except (AttributeError, NameError, RuntimeError, TypeError, ValueError) as error:
            raise PenaltyError(_explained(part, argument.shape, error)) from error
        if not isinstance(term, cp.Expression) or term.size != 1:
            raise PenaltyError(f"{part!r} must return one cvxpy scalar, such as cp.sum(...).")
        _refuse_nested(term, part)
        if not term.is_convex():
            raise PenaltyError(
                f"{part!r} is not convex by cvxpy's rules. Rewrite it with convex atoms, such "
                "as cp.sum_squares(a) for a @ a, or use Reweighted for a concave penalty."
            )
        return term

    def evaluate(self, part: Penalty, values: Mapping[str, Array]) -> float:
        """One term with its λ, at these values of the blocks."""
        v = Variables(self, {name: cp.Constant(value) for name, value in values.items()})
        return part.lam * float(np.sum(value_of(self.expression(part, v))))

    def restrict(self, v: Variables) -> list[cp.Constraint]:
        try:
            by_any_name = replace(v, blocks=_ByAnyName(self, v.blocks))
            stated: Any = self.constraints(by_any_name) if self.constraints else []
        except NotImplementedError as error:
            raise PenaltyError(f"Write constraints with >=, <= or ==. ({error})") from error
        stated = list(stated) if isinstance(stated, Iterable) else [stated]
        for k, constraint in enumerate(stated, 1):
            if not isinstance(constraint, cp.Constraint) or not constraint.is_dcp():
                raise PenaltyError(f"Constraint {k} is not a convex cvxpy constraint.")
            _refuse_nested(constraint, f"Constraint {k}")
        return stated


class _ByAnyName(dict[str, Any]):
    """Variables by block, where the entity's own name stands for the effects, as in ``on=``."""

    def __init__(self, program: Program, blocks: Mapping[str, Any]) -> None:
        super().__init__(blocks)
        self.program = program

    def __missing__(self, name: str) -> Any:
        found = kinds.named(name, list(self), self.program.panel)
        if found is None:
            raise PenaltyError(f"This model has no block {name!r}. Its blocks are {[*self]}.")
        return self[found]


def _refuse_nested(node: Any, owner: object) -> None:
    """Refuse the atoms that hold a problem of their own, whose variables no solver here can see."""
    if name := atoms.NESTED.get(type(node).__module__):
        raise PenaltyError(
            f"{owner} uses {name}, which is not supported. Write the inner problem out: a penalty "
            "may have its own cp.Variable, and restrictions go in constraints=."
        )
    for arg in node.args:
        _refuse_nested(arg, owner)


def value_of(node: Any) -> Any:
    """An expression's value, with any variables of its own held at fixed, unequal values."""
    if isinstance(node, cp.Variable):
        return np.random.default_rng(0).uniform(1, 2, node.shape)
    if not node.args:
        return node.value
    with np.errstate(all="ignore"):
        return atoms.applied(node, [value_of(arg) for arg in node.args])


def _explained(part: Penalty, shape: tuple[int, ...], error: Exception) -> str:
    """Why a penalty raised. A misspelt name is told apart from NumPy used on a cvxpy variable."""
    owner = getattr(error, "obj", None)
    if isinstance(error, NameError) or not isinstance(owner, cp.Expression | None):
        known = [name for name in dir(owner) if not name.startswith("_")]
        return f"{part!r} failed: {error}.{validation.nearest(getattr(error, 'name', ''), known)}"
    if len(shape) == 2 and re.search("shape|dimension", str(error), re.IGNORECASE):
        return (
            f"{part!r} failed on a cvxpy variable of shape {shape}, which has a column for each "
            f"quantile. Treat it as a matrix, or sum over its columns a[:, k]. ({error})"
        )
    return (
        f"{part!r} failed on a cvxpy variable of shape {shape}. Write it with cvxpy's functions, "
        f"such as cp.abs and cp.sum, not NumPy's. ({error})"
    )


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
                if sparse.issparse(arg.value):
                    break
                matrix = arg.value if arg.ndim == 2 else np.expand_dims(arg.value, k)
                args[k] = cp.Constant(sparse.csr_array(matrix))
                return cp.reshape(args[0] @ args[1], node.shape, order="F")
    return atoms.rebuilt(node, args)
