"""A program's penalty and constraints, compiled once for all the fits that differ in weights."""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Program, Variables
from pqr_cvx.solvers.canonicalize import affine, algebra, conic, units
from pqr_cvx.solvers.canonicalize.cache import LOCK, fingerprint, kept
from pqr_cvx.solvers.canonicalize.weighting import Compiled
from pqr_cvx.solvers.problem import Terms
from pqr_cvx.solvers.scaling import Scaled


class Statement(NamedTuple):
    """A program's cvxpy expressions, in the user's units."""

    costs: list[cp.Expression]  # the penalty's terms, then the loss if it has no pieces
    constraints: list[cp.Constraint]
    blocks: list[cp.Variable]
    own: list[cp.Variable]  # any other variables in them
    on_params: bool  # whether the coefficients occur, so that their basis matters
    fingerprint: Any


def compiled(program: Program, scaled: Scaled) -> tuple[Compiled, list[str | None]]:
    """The program's compiled terms, and the name, if it was given one, of each own variable."""
    shapes, plain = tuple(program.layout.shapes.items()), [part for part, _ in program.factored]
    key: list[Any] = [shapes, units.rounded(scaled.scale), *scaled.slope_sizes.items()]
    is_stated = program.constraints or program.loss.pieces is None or PARAMS in program.penalized
    with LOCK:
        statement = None
        if is_stated or not all(part.is_plain_norm for part in plain):
            statement = _statement(program, scaled)
            key.append(statement.fingerprint)
        else:  # writing the expressions down would take a tenth of a small fit's time
            key += [(type(part), program.block(part.on).name) for part in plain]
        found = kept(
            tuple(key),
            lambda: _compile(statement or _statement(program, scaled), program, scaled),
            lambda made: sum(part.A.nnz + part.G.nnz + len(part.q) for part in made.stated),
        )
    return found, _names(statement.own) if statement else []


def _statement(program: Program, scaled: Scaled) -> Statement:
    v = Variables(program, _variables(tuple(program.layout.shapes.items())))
    costs, constraints = _costs(program, v), program.restrict(v)
    on_params = PARAMS in program.penalized or program.loss.pieces is None
    on_params |= any(x is v.params for node in constraints for x in node.variables())
    seen = {variable.id: variable for variable in v.blocks.values()}
    basis = [scaled.basis, scaled.centre] if on_params else []
    key = fingerprint([costs, constraints, basis], seen)
    own = list(seen.values())[len(v.blocks) :]
    return Statement(costs, constraints, list(v.blocks.values()), own, on_params, key)


def _costs(program: Program, v: Variables) -> list[cp.Expression]:
    costs = [term.expression for term in program.terms(v)]
    if program.loss.pieces is None:
        used = np.flatnonzero(program.panel.weights)
        costs.append(program.loss.total(program.residuals(v)[used], program.panel.weights[used]))
    return costs


def _names(own: list[cp.Variable]) -> list[str | None]:
    """The name that the user gave each. A second "centre" is "centre (2)"."""
    names: list[str | None] = []
    counts: Counter[str] = Counter()
    for variable in own:
        name = variable.name()
        counts[name] += 1
        if name == f"var{variable.id}":
            names.append(None)
        else:
            names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return names


@lru_cache(maxsize=64)
def _variables(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, cp.Variable]:
    # Sharing them between fits is safe: they are only compiled, and never given values.
    return {name: cp.Variable(shape) for name, shape in shapes}


def _compile(statement: Statement, program: Program, scaled: Scaled) -> Compiled:
    layout, unit = program.layout, units.rounded(scaled.scale)
    parts, sums = _parts(statement)
    starts, declared = {}, 0
    for variable in statement.blocks + statement.own + sums:
        starts[variable.id], declared = declared, declared + variable.size

    # The size of each block's entries in the scaled design, then of all in the user's terms.
    known = np.full(layout.size, unit)
    for name, size in scaled.slope_sizes.items():
        known[layout.slices[name]] /= size
    likely = np.r_[known, np.full(declared - layout.size, unit)]
    if statement.on_params:
        basis = sparse.csr_array(scaled.basis)
        likely[layout.slices[PARAMS]] *= np.tile(
            algebra.unit_rows(basis)[1], len(program.loss.weights)
        )

    by_part = [likely] * len(parts)
    if program.loss.pieces is None and program.panel.source.intercept:
        # A residual has the size of y, however large the terms are that cancel in it.
        by_part[len(statement.costs) - 1] = intercepts = np.zeros(declared)
        intercepts[layout.slices[PARAMS]][:: len(program.panel.terms)] = unit
    pairs = zip(parts, by_part, strict=True)
    stated = _side_by_side(
        [conic.compile_term(*part, starts, own) for part, own in pairs], declared
    )
    width, rebased, sizes = len(stated[0].q), stated, known
    if statement.on_params:
        change = _change_of_basis(basis, scaled.centre, len(program.loss.weights), width)
        rebased = [algebra.substituted(part, change) for part in stated]
    if width > layout.size:
        fallback = np.r_[likely[layout.size :], np.ones(width - declared)]
        sizes = algebra.natural_sizes(algebra.added(rebased), known, fallback)
    return Compiled(
        stated=stated,
        scaled=[algebra.normalised(part, sizes) for part in rebased],
        unit=unit,
        sizes=sizes,
        own=[(slice(starts[x.id], starts[x.id] + x.size), x.shape) for x in statement.own],
        blocks=layout.size,
        declared=declared,
    )


def _parts(statement: Statement) -> tuple[list[tuple[Any, Any]], list[cp.Variable]]:
    """Each part's cost and constraints, and the variables that now name any broadcast sums."""
    parts: list[tuple[Any, Any]] = []
    links: list[cp.Constraint] = []
    for cost in statement.costs:
        first = len(links)
        parts.append((conic.with_names(cost, links), links[first:]))
    first = len(links)
    constraints = [conic.with_names(constraint, links) for constraint in statement.constraints]
    parts.append((None, constraints + links[first:]))
    return parts, [link.args[0] for link in links]


def _change_of_basis(basis: Any, centre: float, quantiles: int, width: int) -> affine.Map:
    """z with the user's coefficients, which come first, from z with the scaled design's."""
    top, shift = affine.repeated(basis, quantiles), np.zeros(width)
    count = top.shape[0]
    shift[: count : basis.shape[0]] = centre
    top.resize(count, width)
    rest = affine.selection(count, width - count, width).M
    return affine.Map(sparse.vstack([top, rest], "csr"), shift)


def _side_by_side(parts: list[Terms], declared: int) -> list[Terms]:
    """The parts in one z, where each has its own stretch for the variables that cvxpy added."""
    gaps = np.cumsum([0, *(len(part.q) - declared for part in parts)]).tolist()
    width = declared + gaps.pop()
    return [algebra.widened(p, declared, gap, width) for p, gap in zip(parts, gaps, strict=True)]
