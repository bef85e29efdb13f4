"""From a program to a solution: prepare it, try the solvers that suit, and certify the answer."""

import time
from typing import Any

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError, SolverError
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.penalties.base import alike
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import attempts
from pqr_cvx.solvers.canonicalize.null_space import free_shifts, unnoticed
from pqr_cvx.solvers.canonicalize.separability import Reach, Shares
from pqr_cvx.solvers.canonicalize.terms import compiled
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.scaling import Scaled, typical_weight
from pqr_cvx.solvers.solution import Prepared, Solution, SolverStats

SOLVERS = ("auto", "structured", "clarabel", "highs")


def solve(program: Program, solver: str = "auto", start: Solution | None = None) -> Solution:
    """A certified optimum, or a ``SolverError``. A similar program's ``start`` only saves time."""
    began, solver = time.perf_counter(), solver_name(solver)
    prepared = _prepared(program, start)
    problem, unit = _problem(program, prepared)
    guess = start.guess(program, prepared) if start else None
    failures = []
    route = attempts.suitable(program, problem, prepared.scaled, solver)
    for name in route:
        try:
            answer, certificate = attempts.certified(program, problem, prepared.scaled, name, guess)
        except SolverError as failure:
            failures.append(failure)
            continue
        scaled, objective = prepared.scaled, certificate.objective
        # Zero is a millionth of y's scale, and less where the fit leaves next to none of it.
        left = (abs(objective) / len(problem.y)) ** (1 / scaled.degree)
        level_free, level_shared = _level_free(program, prepared)
        return Solution(
            program=program,
            values=scaled.values(program, answer.z),
            variables=_variables(prepared, answer.z),
            objective=objective * unit,
            stats=SolverStats(
                solver=name,
                route=tuple(route[: len(failures) + 1]),
                iterations=answer.iterations,
                gap=certificate.gap,
                seconds=time.perf_counter() - began,
                certified=True,
                accuracy=1e-7,
            ),
            scale=scaled.scale,
            tolerance=scaled.scale * min(max(1e-4 * left, 1e-10), 1e-6),
            level_free=level_free,
            level_shared=level_shared,
            prepared=prepared,
            problem=problem,
            answer=answer,
        )
    raise failures[-1]


def solver_name(solver: str) -> str:
    """The solver's name in lower case, or an error that lists those that can be used."""
    validation.choice("solver", str(solver).lower(), SOLVERS)
    return solver.lower()


def reach(program: Program, block: str) -> Reach:
    """How the penalty and the constraints tie this block's levels together."""
    found = program.block(block)
    summands = _prepared(program, None).compiled.summands
    return summands.reach(program.layout.slices[found.name], found.size)


def costless(program: Program, moves: Array) -> Array:
    """Which combinations of these orthonormal moves, laid out as its blocks, a penalty ignores."""
    return unnoticed(_prepared(program, None).compiled.without_weightless(_shares(program)), moves)


def _prepared(program: Program, start: Solution | None) -> Prepared:
    """The scaled data and the compiled terms, taken from the start wherever they are the same."""
    if start is None or not _same_data(program, start.program):
        scaled = Scaled.of(program)
    elif _same_terms(program, start.program):
        return start.prepared
    else:
        scaled = start.prepared.scaled
    return Prepared(scaled, *compiled(program, scaled))


def _same_data(one: Program, other: Program) -> bool:
    """Whether two programs have one loss and one set of blocks, on reweightings of one panel."""
    same_panel = (one.panel.base or one.panel) is (other.panel.base or other.panel)
    return same_panel and one.loss is other.loss and one.layout.shapes == other.layout.shapes


def _same_terms(one: Program, other: Program) -> bool:
    """Whether two programs on the same data differ only in their λs and shares."""
    if one.constraints != other.constraints or len(one.active) != len(other.active):
        return False
    if one.loss.pieces is None and one.panel is not other.panel:  # it is compiled with its weights
        return False
    pairs = zip(one.factored, other.factored, strict=True)
    return all(alike(first, second) for (first, _), (second, _) in pairs)


def _problem(program: Program, prepared: Prepared) -> tuple[Problem, float]:
    """The scaled problem, and the unit of its objective."""
    scaled, weights = prepared.scaled, program.panel.weights
    weight = typical_weight(weights)
    unit = scaled.loss_unit * weight
    lams = [part.lam / unit for part in program.active]
    if program.loss.pieces is None:
        lams.append(1 / unit)
    terms = prepared.compiled.weighted(lams, _shares(program), scaled.scale)
    problem = Problem(scaled.y, weights / weight, scaled.pieces, scaled.columns, terms, scaled.memo)
    return problem, unit


def _shares(program: Program) -> list[Shares | None]:
    pairs = zip(program.active, program.factored, strict=True)
    return [_placed(program, part, values) for part, (_, values) in pairs]


def _placed(program: Program, part: Penalty, shares: Array | None) -> Shares | None:
    """Where a term's block lies in z, and a share for each of its entries."""
    if shares is None:
        return None
    block = program.block(part.on)
    shape = program.layout.shapes[block.name]
    if shares.shape not in (shape, shape[:1]) or not 0 <= shares.min() <= shares.max() < np.inf:
        raise PenaltyError(
            f"{part!r} needs a finite weight, zero or more, for each of the {shape[0]} levels that "
            "it is on."
        )
    if shares.shape != shape:
        shares = np.broadcast_to(shares[:, None], shape)
    return Shares(program.layout.slices[block.name], shares, block.shares)


def _variables(prepared: Prepared, z: Array) -> dict[str, Array]:
    if not any(prepared.names):
        return {}
    scaled, terms, _ = prepared
    return _named(prepared, z * terms.sizes * (scaled.scale / terms.unit))


def _level_free(
    program: Program, prepared: Prepared
) -> tuple[dict[str, dict[str, Array]], set[str]]:
    even, K = all(shares is None for _, shares in program.factored), len(program.loss.weights)
    free, shared = {}, set()
    for block in program.effect_blocks:
        shifts = free_shifts(program, prepared.compiled, block, even)
        if shifts is None:
            continue
        if not block.shared and shifts.shape[1] < K:
            shared.add(block.name)
            shifts = np.tile(shifts / K, K)
        free[block.name] = _named(prepared, shifts[:, 0] if block.shared else shifts)
    return free, shared


def _named(prepared: Prepared, x: Array) -> dict[str, Any]:
    """The named variables' entries, from a vector or from the rows of a matrix."""
    return {
        name: x[at].reshape(shape + x.shape[1:], order="F")
        for name, (at, shape) in zip(prepared.names, prepared.compiled.own, strict=True)
        if name
    }
