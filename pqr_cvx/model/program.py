"""The optimisation problem, stated once:

    minimise    Σ_k w_k Σ_j c_j ℓ_τk(r_jk)  +  Σ_m λ_m P_m(the block that P_m is on)
    where       r_k = y - X β_k - Σ_b Z_b θ_bk
    subject to  the user's constraints

Here k runs over the quantiles, j over the rows, b over the blocks of effects, and m over the terms
of the penalty. The w_k are quantile weights, the c_j are row weights, and ℓ is the loss. With the
check loss, one block of shared effects and P = ‖·‖₁, it is the problem of Koenker (2004), "Quantile
regression for longitudinal data".

A ``Program`` holds the loss, the penalty and the constraints, and ``declare`` states them in cvxpy.
The resulting ``Declaration`` is used in three places:

- ``Program.problem`` assembles it into a ``cvxpy.Problem``;
- ``solvers.canonicalize`` compiles it to the solvers' canonical form;
- ``Program.evaluate_at`` evaluates it at a solver's answer, to check that answer.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError, PqrError
from pqr_cvx.model import blocks as kinds
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.model import expressions, penalty_targets
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block, Layout
from pqr_cvx.model.expressions import ParameterValues, Point
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.penalties.base import equal_up_to_lam
from pqr_cvx.model.penalty_targets import Grid, On, Target

Weights = dict[str, Array]  # by block, and then by level or by level and quantile
Constraints = Callable[["Variables"], Sequence[cp.Constraint]]


@dataclass(frozen=True, eq=False)
class Program:
    """A loss, a penalty and constraints, over blocks of unknowns. The coefficients come first."""

    loss: Loss
    blocks: Sequence[Block]
    penalty: Penalty | None = None
    constraints: Constraints | None = None
    parameters: ParameterValues = field(default_factory=ParameterValues)
    panel: Panel = field(init=False)
    effect_blocks: Sequence[Block] = field(init=False)  # all but the coefficients

    def __post_init__(self) -> None:
        object.__setattr__(self, "panel", self.blocks[0].panel)
        object.__setattr__(self, "effect_blocks", self.blocks[1:])
        # A loss may depend on the number of rows, as a mean does.
        object.__setattr__(self, "loss", self.loss.for_rows(len(self.panel.y), self.parameters))

    # The problem

    def declare(self, fix_parameters: bool = True) -> "Declaration":
        """The program in cvxpy, on new variables. A faulty term is refused by name."""
        v = self.variables()
        penalties = [self._penalty_term(unweighted, v) for unweighted, _ in self.factored]
        return Declaration(v, penalties, self.constraints_on(v), fix_parameters)

    def problem(self) -> cp.Problem:
        """The whole problem in the user's units, to read, extend or solve."""
        declaration = self.declare(fix_parameters=False)
        objective = _exported(cp.sum(declaration.loss)).set_label(self._loss_label())
        for m, (lam, term, weights) in enumerate(self._weighted_terms(declaration), 1):
            name = "lambda" if len(self.active) == 1 else f"lambda_{m}"
            objective += cp.Constant(lam, name=name) * _exported(term.weighted(weights))
        constraints = [_exported(constraint) for constraint in declaration.constraints]
        return expressions.LabelledProblem(cp.Minimize(objective), constraints)

    def evaluate_at(
        self, declaration: "Declaration", values: Mapping[str, Array], own: Sequence[Array] = ()
    ) -> "Evaluation":
        """The declared objective and constraints at an answer, with this program's weights and λs.

        ``values`` holds the value of each block. ``own`` holds those of ``own_variables``, the
        variables that a penalty or a constraint created for itself.
        """
        point = declaration.point(values, own)
        loss = self.loss.value(self.residuals_at(values), self.panel.weights)
        terms = self._weighted_terms(declaration)
        penalty = sum(lam * term.value_at(point, weights) for lam, term, weights in terms)
        return Evaluation(loss, penalty, declaration.violation_at(point))

    def residuals_at(self, values: Mapping[str, Array]) -> Array:
        """y less the fit of these blocks, by row and quantile."""
        residuals = self.panel.y[:, None] - self.blocks[0].fitted(values[PARAMS])
        for block in self.effect_blocks:
            residuals -= block.fitted(values[block.name])
        return residuals

    # The objective of a batch of fits. The last axis of each array indexes the fits.

    def losses_at(self, values: Mapping[str, Array], weights: Array) -> Array:
        """Each fit's loss, under its own row weights."""
        (N, count), K = weights.shape, len(self.loss.weights)
        residuals = np.empty((K, count, N))
        residuals[:] = self.panel.y
        for block in self.blocks:
            fitted = block.fitted(values[block.name].reshape(block.size, -1))
            residuals -= fitted.T.reshape(-1, count, N)
        return self.loss.values(residuals.transpose(1, 2, 0), weights.T)

    def penalties_at(
        self, declaration: "Declaration", values: Weights, multipliers: Weights, lam_factors: Array
    ) -> Array:
        """The value of the penalty in each fit of a batch.

        ``lam_factors`` scales the λs, by term and fit. ``multipliers`` holds each block's bootstrap
        weights, by level and fit.
        """
        totals = np.zeros(lam_factors.shape[1])
        terms = zip(
            self._weighted_terms(declaration), self._active_targets, lam_factors, strict=True
        )
        for (lam, term, own), targets, multiple in terms:
            drawn = [block.name for block, _ in targets if block.name in multipliers]
            for k in range(len(totals)):
                point = declaration.point({name: x[..., k] for name, x in values.items()}, ())
                weights = {b: (np.transpose(own.get(b, 1)) * multipliers[b][:, k]).T for b in drawn}
                totals[k] += lam * multiple[k] * term.value_at(point, own | weights)
        return totals

    # Its parts, as cvxpy expressions

    def variables(self) -> "Variables":
        """New variables in the user's units, each named after its block."""
        shapes = self.layout.shapes
        return Variables(self, {name: cp.Variable(shapes[name], name=name) for name in shapes})

    def residuals(self, v: "Variables") -> cp.Expression:
        """y - X β - Σ_b Z_b θ_b, by row and quantile."""
        fitted = v.fitted
        for block in self.effect_blocks:
            if block.shared:
                at_each_quantile = cp.vstack([v.blocks[block.name]] * fitted.shape[1]).T
                fitted += _design(block) @ at_each_quantile
        y = np.broadcast_to(self.panel.y[:, None], fitted.shape)
        return cp.Constant(y, name="y") - fitted

    def arguments(self, part: Penalty, v: "Variables") -> list[Any]:
        """What a term of the penalty is a function of: the unknowns that its ``on=`` names.

        With ``matrix=True`` there is one argument for each quantile, and the term is summed over
        them. Otherwise the list has one entry.
        """
        found = self.targets(part.on)
        if part.matrix:
            by_quantile = zip(*(v.matrices(block) for block, _ in found), strict=False)
            return [each[0] if isinstance(part.on, str) else each for each in by_quantile]
        each = tuple(v.blocks[b.name] if terms is None else v.params[terms] for b, terms in found)
        return [each[0] if isinstance(part.on, str) else each]

    def expression(self, part: Penalty, v: "Variables") -> cp.Expression:
        """A term of the penalty, before its λ."""
        return self._penalty_term(part, v).expression

    def constraints_on(self, v: "Variables") -> list[cp.Constraint]:
        """The user's constraints on these variables, or an error that names a faulty one."""
        if not self.constraints:
            return []
        try:
            stated: Any = self.constraints(replace(v, blocks=_BlocksByAnyName(self, v.blocks)))
        except NotImplementedError as error:
            raise PenaltyError(f"Write constraints with >=, <= or ==. ({error})") from error
        constraints = list(stated) if isinstance(stated, Iterable) else [stated]
        for k, constraint in enumerate(constraints, 1):
            if not isinstance(constraint, cp.Constraint) or not constraint.is_dcp():
                raise PenaltyError(f"Constraint {k} is not a convex cvxpy constraint.")
            expressions.refuse_nested(constraint, f"Constraint {k}")
        return constraints

    def _penalty_term(self, part: Penalty, v: "Variables") -> "PenaltyTerm":
        (block, terms), *others = self.targets(part.on)
        panel = self.panel.original if part.matrix or others else block.levels
        arguments = self.arguments(part, v)
        first, *rest = (_checked_penalty(part, argument, panel) for argument in arguments)
        return PenaltyTerm(sum(rest, start=first), None if part.matrix else arguments[0], terms)

    def _loss_label(self) -> str:
        """The loss as a printed problem shows it."""
        fitted = ["X @ params[:, k]"]
        for block in self.effect_blocks:
            column = "" if block.shared else "[:, k]"
            fitted.append(f"{_design_name(block)} @ {block.name}{column}")
        name = repr(self.loss).removesuffix("()")
        return f"sum_k w[k] * weights @ {name}(y - {' - '.join(fitted)}, tau[k])"

    # The penalty's terms and their weights

    @cached_property
    def active(self) -> list[Penalty]:
        """The penalty's terms that have a positive λ."""
        return [part for part in self.penalty.parts if part.lam > 0] if self.penalty else []

    @property
    def on_slopes(self) -> list[Penalty]:
        """The active terms that penalize the slopes."""
        return [part for part in self.active if self.block(part.on).name == PARAMS]

    @cached_property
    def factored(self) -> list[tuple[Penalty, Weights]]:
        """Each active term, split into an unweighted penalty and its weights by block.

        The weights are those of ``weights=``, times the levels' weights in a bootstrap draw.
        Keeping them out of the expression lets every draw, and every reweighting of an adaptive
        penalty, reuse one declaration.
        """
        factored = []
        for part, found in zip(self.active, self._active_targets, strict=True):
            block = found[0].block
            unweighted, own = part.factored(block.levels)
            weights = {} if own is None else {block.name: own}
            if own is not None and block.name == PARAMS:  # the other terms get a weight of one
                weights[PARAMS] = np.ones((block.size, *own.shape[1:]))
                weights[PARAMS][penalty_targets.term_positions(part.on, self.panel)] = own
            for block, _ in found:
                if block.multipliers is not None:
                    weights[block.name] = (
                        block.multipliers if own is None else (own.T * block.multipliers).T
                    )
            factored.append((unweighted, weights))
        return factored

    def penalty_at(self, part: Penalty, values: Mapping[str, Array]) -> float:
        """A term with its λ at these blocks. Any variables of its own get arbitrary values."""
        v = Variables(self, {name: cp.Constant(value) for name, value in values.items()})
        expression, rng = self.expression(part, v), np.random.default_rng(0)
        point = {x.id: rng.uniform(1, 2, x.shape) for x in expression.variables()}
        return part.lam * float(np.sum(expressions.value_at(expression, point)))

    def _weighted_terms(
        self, declaration: "Declaration"
    ) -> list[tuple[float, "PenaltyTerm", Weights]]:
        """Each term's λ, declared expression, and weights."""
        terms = zip(self.active, declaration.penalties, self.factored, strict=True)
        return [(part.lam, term, weights) for part, term, (_, weights) in terms]

    # The data and the blocks

    def on(self, panel: Panel) -> "Program":
        """The same program on other data."""
        sharing = {block.name: block.shared for block in self.effect_blocks}
        return replace(self, blocks=kinds.make_blocks(panel, sharing))

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.blocks, len(self.loss.weights))

    def targets(self, on: On) -> list[Target]:
        """What each name in a penalty's ``on=`` stands for."""
        return [penalty_targets.resolve(name, self.blocks) for name in penalty_targets.names(on)]

    @cached_property
    def _active_targets(self) -> list[list[Target]]:
        return [self.targets(part.on) for part in self.active]

    def block(self, on: On) -> Block:
        """The block that ``on=`` names, or the first of several. A term names the coefficients."""
        return self.targets(on)[0].block

    @cached_property
    def penalized(self) -> set[str]:
        """The names of the penalized blocks."""
        return {block.name for found in self._active_targets for block, _ in found}

    @cached_property
    def free(self) -> list[Block]:
        """The blocks of effects that are not penalized."""
        return [block for block in self.effect_blocks if block.name not in self.penalized]

    @property
    def has_free_effects(self) -> bool:
        """Whether each individual has an effect that is not penalized."""
        return any(block.name == EFFECTS for block in self.free)


@dataclass(frozen=True, eq=False)
class Variables:
    """The unknowns as cvxpy expressions in the user's units, for writing constraints.

    ``effects`` has one entry (or row) per individual, ``params`` is terms by quantiles, ``slopes``
    is the same without the intercept, ``coef(term)`` is one row, and ``blocks[name]`` is any block.

    Examples
    --------
    >>> capped = lambda v: [v.coef("income") <= 0.5]
    >>> model = pq.QuantReg("foodexp ~ income", engel, constraints=capped)
    >>> round(float(model.fit().params.loc["income", 0.5]), 6)
    0.5
    """

    program: Program
    blocks: Mapping[str, Any]
    _matrices: dict[str, list[cp.Expression]] = field(default_factory=dict)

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

    def matrices(self, block: Block) -> list[cp.Expression]:
        """A block a:b as a matrix, for each of its columns. Missing cells are free variables."""
        if block.name not in self._matrices:
            grid, values = Grid.of(block), self.blocks[block.name]
            levels = cp.reshape(values, (block.size, values.size // block.size), order="F")
            shape = len(grid.missing), levels.shape[1]
            free = (
                cp.Variable(shape, name=penalty_targets.missing_cells(block.name))
                if shape[0]
                else None
            )
            self._matrices[block.name] = [
                grid.matrix(levels[:, k], None if free is None else free[:, k])
                for k in range(shape[1])
            ]
        return self._matrices[block.name]

    @property
    def fitted(self) -> cp.Expression:
        """The fit by row and quantile, without the blocks that the quantiles share."""
        by_quantile = [block for block in self.program.blocks if not block.shared]
        first, *rest = (_design(block) @ self.blocks[block.name] for block in by_quantile)
        return sum(rest, start=first)


class Declaration:
    """A program's cvxpy expressions, apart from the λs and the penalty's weights.

    Building them takes longer than solving a small problem, so a path or a bootstrap declares its
    program once. ``serves`` tests whether another program can reuse the declaration.
    """

    def __init__(
        self,
        v: Variables,
        penalties: list["PenaltyTerm"],
        constraints: list[cp.Constraint],
        fix_parameters: bool,
    ) -> None:
        self.program = v.program
        self.variables = v
        self._fix_parameters = fix_parameters
        self.penalties = [replace(t, expression=self._fixed(t.expression)) for t in penalties]
        self.constraints = [self._fixed(constraint) for constraint in constraints]
        # The variables that a penalty or a constraint created, such as m in ‖α - m‖₁.
        nodes = [term.expression for term in penalties] + constraints
        blocks = {x.id for x in v.blocks.values()}
        own = {x.id: x for node in nodes for x in node.variables() if x.id not in blocks}
        self.own_variables: list[cp.Variable] = list(own.values())

    @cached_property
    def loss(self) -> cp.Expression:
        """Σ_k w_k Σ_j c_j ℓ_τk(r_jk).

        It is built on first use. A piecewise loss reaches the solvers as ``Loss.pieces``, which is
        read off the same ``Loss.expression``, so most fits never put the design into cvxpy.
        """
        residuals = self.program.residuals(self.variables)
        return self._fixed(self.program.loss.total(residuals, self.program.panel.weights))

    def _fixed(self, node: Any) -> Any:
        return self.program.parameters.fixed_in(node) if self._fix_parameters else node

    def serves(self, program: Program) -> bool:
        """Whether a program on a reweighting of the same data has the same expressions."""
        declared = self.program
        if program.loss is not declared.loss or program.constraints != declared.constraints:
            return False
        if program.loss.pieces is None and program.panel is not declared.panel:
            return False  # such a loss is compiled together with the rows' weights
        if not program.parameters.agree_with(declared.parameters):
            return False
        if len(program.active) != len(declared.active):
            return False
        pairs = zip(program.factored, declared.factored, strict=True)
        return all(equal_up_to_lam(one, other) for (one, _), (other, _) in pairs)

    def by_name(self, own: Sequence[Array]) -> dict[str, Array]:
        """The values of the named ``own_variables``. A repeated name "t" becomes "t (2)"."""
        named: dict[str, Array] = {}
        names = [internals.given_name(x) for x in self.own_variables]
        for k, (name, value) in enumerate(zip(names, own, strict=True)):
            if name:
                count = names[: k + 1].count(name)
                named[f"{name} ({count})" if count > 1 else name] = value
        return named

    def point(self, values: Mapping[str, Array], own: Sequence[Array]) -> Point:
        """The values of the blocks and of the own variables, by variable."""
        point = {x.id: values[name] for name, x in self.variables.blocks.items()}
        return point | {x.id: value for x, value in zip(self.own_variables, own, strict=True)}

    def violation_at(self, point: Point) -> float:
        """The largest violation of a constraint, or of the domain of a penalty.

        Each violation is divided by the change in that constraint under a perturbation of typical
        size, so that it does not depend on the units.
        """
        violations = ((c, expressions.violation(c, point)) for c in self.conditions)
        violated = [(constraint, amount) for constraint, amount in violations if amount != 0]
        if not violated:
            return 0.0
        moved = self._typical_move_from(point)
        relative = [amount / expressions.largest_change(c, point, moved) for c, amount in violated]
        return float(np.max(relative))

    @cached_property
    def conditions(self) -> list[cp.Constraint]:
        """The constraints, and those that define the penalties' domains."""
        domains = [constraint for term in self.penalties for constraint in term.expression.domain]
        return self.constraints + [constraint for constraint in domains if constraint.variables()]

    def _typical_move_from(self, point: Point) -> Point:
        """A point at which each unknown has moved by its own size, and by the scale of y."""
        panel, rng = self.variables.panel, np.random.default_rng(0)
        steps = dict.fromkeys(point, typical_size(panel.y - median(panel.y)))
        # The basis takes a coefficient from the units of y to its own.
        steps[self.variables.params.id] *= abs(panel.source.basis) @ np.ones((len(panel.terms), 1))
        return {
            key: value + (np.abs(value) + steps[key]) * rng.uniform(0.5, 1.5, np.shape(value))
            for key, value in point.items()
        }


@dataclass(frozen=True, eq=False)
class PenaltyTerm:
    """A term of the penalty, P(argument), before its λ and its weights.

    Weights by level can be written into Σ|a_i| and Σa_i². Any other expression takes a bootstrap
    draw's weights only in its compiled form, where ``solvers.canonicalize`` finds its summands.
    """

    expression: cp.Expression
    argument: Any
    terms: list[int] | None  # its rows among the coefficients, if it is on those

    @cached_property
    def power(self) -> int | None:
        """The p for which the term is Σ|a_i|^p, if that is 1 or 2."""
        node = self.expression
        if isinstance(node, cp.norm1) and node.args[0] is self.argument:
            return 1
        if expressions.is_sum_of_squares(node) and node.args[0] is self.argument:
            return 2
        return None

    def weighted(self, weights: Weights) -> cp.Expression:
        """The term with its weights: Σ v_i |a_i|^p."""
        if not weights:
            return self.expression
        if self.power is None:
            raise PenaltyError("Only a lasso or a ridge can be stated with a draw's weights.")
        by_entry = np.broadcast_to(self._aligned(weights), self.argument.shape)
        v = cp.Constant(by_entry ** (1 / self.power), name="v" if self.power == 1 else "sqrt(v)")
        norm = cp.norm1 if self.power == 1 else cp.sum_squares
        return norm(cp.multiply(v, self.argument))

    def value_at(self, point: Point, weights: Weights) -> float:
        """The value of ``weighted``, or NaN if there is no such expression."""
        if not weights:
            return float(np.asarray(expressions.value_at(self.expression, point)).item())
        if self.power is None:
            return np.nan
        a = expressions.value_at(self.argument, point)
        return float((self._aligned(weights) * np.abs(a) ** self.power).sum())

    def _aligned(self, by_block: Weights) -> Array:
        """The block's weights, shaped to multiply the argument."""
        (weights,), levels = by_block.values(), self.argument.shape[0]
        weights = weights if self.terms is None else weights[self.terms]
        return weights.reshape(levels, -1) if self.argument.ndim == 2 else weights.ravel()


class Evaluation(NamedTuple):
    """A program's value at an answer, from the user's own expressions."""

    loss: float
    penalty: float  # NaN if a term cannot take a draw's weights: see ``PenaltyTerm``
    violation: float  # of the constraints, as in ``Declaration.violation_at``

    @property
    def objective(self) -> float:
        return self.loss + self.penalty


def _design_name(block: Block) -> str:
    return {PARAMS: "X", EFFECTS: "Z"}.get(block.name, f"Z_{block.name}")


def _design(block: Block) -> cp.Constant:
    """A block's design in the user's units, as a named sparse constant."""
    panel = block.panel
    matrix = panel.source.X[panel.rows] if block.name == PARAMS else block.design.tocsr()
    return cp.Constant(sparse.csr_array(matrix), name=_design_name(block))


def _exported(node: Any) -> Any:
    """An expression or a constraint, made safe for any of cvxpy's solvers, and short to print."""
    return expressions.with_short_labels(expressions.with_sparse_products(node))


class _BlocksByAnyName(dict[str, Any]):
    """Variables by block, where the entity's own name stands for the effects, as in ``on=``."""

    def __init__(self, program: Program, blocks: Mapping[str, Any]) -> None:
        super().__init__(blocks)
        self.program = program

    def __missing__(self, name: str) -> Any:
        found = kinds.named(name, list(self), self.program.panel)
        if found is None:
            raise PenaltyError(f"This model has no block {name!r}. Its blocks are {[*self]}.")
        return self[found]


def _checked_penalty(part: Penalty, argument: Any, levels: Panel) -> cp.Expression:
    """A penalty's expression, or an error that names the penalty."""
    try:
        expression = part.expression(argument, levels)
    except PqrError:
        raise
    except (AttributeError, NameError, RuntimeError, TypeError, ValueError) as error:
        raise PenaltyError(_diagnosis(part, _shape(argument), error)) from error
    if not isinstance(expression, cp.Expression) or expression.size != 1:
        raise PenaltyError(f"{part!r} must return one cvxpy scalar, such as cp.sum(...).")
    expressions.refuse_nested(expression, part)
    if not expression.is_convex():
        raise PenaltyError(
            f"{part!r} is not convex by cvxpy's rules. Rewrite it with convex atoms, such "
            "as cp.sum_squares(a) for a @ a, or use Reweighted for a concave penalty."
        )
    return expression


def _shape(argument: Any) -> tuple[Any, ...]:
    return tuple(each.shape for each in argument) if isinstance(argument, tuple) else argument.shape


def _diagnosis(part: Penalty, shape: tuple[int, ...], error: Exception) -> str:
    """Why a penalty raised: a misspelt name, a matrix taken for a vector, or NumPy for cvxpy."""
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
