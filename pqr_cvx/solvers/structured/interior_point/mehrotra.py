"""Mehrotra's (1992) predictor-corrector method on a stack of rows.

Each iteration factorises the normal equations once, and solves them twice:

    (P + A'WA) dz = A'g - (P z + q)

``boxes`` and ``cones`` supply each row's W and g. ``iterate`` is the method, and ``CentralPath``
starts and stops it. On a small problem Python's calls cost about as much as the arithmetic, so
small fits run the same ``iterate`` compiled.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.interior_point import boxes
from pqr_cvx.solvers.structured.interior_point.boxes import D, E, G, W
from pqr_cvx.solvers.structured.interior_point.cones import ConeRows
from pqr_cvx.solvers.structured.jit import compiled_as, helper, kernel
from pqr_cvx.solvers.structured.linear_systems.envelope_ldl import EnvelopeSystem
from pqr_cvx.solvers.structured.linear_systems.ordering import Ordering, System
from pqr_cvx.solvers.structured.stack import KAPPA, B, Optimum, Stack

MAX_ITERATIONS = 200
MIN_GAP, MAX_GAP = 1e-60, 1e60  # beyond these, the iteration has broken down
GAP = 5e-10  # the duality gap to stop at, relative to the objective
DUAL_RESIDUAL = 5e-8  # and the dual residual, relative to the size of each column's terms
ROUNDING = 1e-15  # what floating point leaves in a residual, relative to the largest unknown

# The share of the way to the boundary that a step goes. Nearer to one is quicker, and less central.
TO_BOUNDARY, TO_CONE_BOUNDARY = 0.9995, 0.99
# W is capped at 1 / (this × μ). With less regularisation, rows of huge weight make the normal
# equations ill-conditioned. With more, their duals move too slowly.
REGULARISATION, MAX_REGULARISATION = 2e-4, 1e-6
MAX_COMPILED_ROWS = 50_000  # with more, Python's overhead is small, and Ctrl-C would have to wait


class State(NamedTuple):
    """The primal-dual point, whose arrays change in place, and the constants that a step needs."""

    z: Array
    x: Array  # the rows' slacks, duals and Newton weights: see the module ``boxes``
    dz: Array  # followed by the augmented system's further unknowns
    boxes: Array  # b, lo, hi and κ, by box row
    q: Array  # the objective's linear term
    first_extra_row: int  # see ``cones``
    pairs: int  # the number of complementary pairs, so that μ = gap / pairs
    is_quadratic: bool  # if so, the primal and dual steps must have one length


def iterate(
    system: System,
    state: State,
    cones: ConeRows | None,
    gap: float,
    target: float,
    limit: int,
) -> tuple[float, int]:
    """Take predictor-corrector steps until the complementarity gap is below the target.

    It takes at least one step and at most ``limit``, and returns the gap and the number of steps.
    """
    x, count, steps = state.x, state.boxes.shape[1], 0
    while steps == 0 or (steps < limit and target <= gap < MAX_GAP):
        mu = gap / state.pairs
        _factorise(system, x[W])

        # The predictor aims at μ = 0. How near it gets sets the centring parameter σ.
        _newton_direction(system, state)
        primal, dual, linear, bilinear = boxes.predictor_ratios(x, count)
        if cones is not None:
            cone_primal, cone_dual, cone_linear, cone_bilinear = cones.ratios()
            primal, dual = max(primal, cone_primal), max(dual, cone_dual)
            linear, bilinear = linear + cone_linear, bilinear + cone_bilinear
        primal, dual = _step_lengths(primal, dual, state.is_quadratic)
        predicted_gap = (1 - primal) * gap + (dual - primal) * linear + primal * dual * bilinear
        sigma = boxes.clip(predicted_gap / gap, 0.0, 1.0) ** 3

        # The corrector aims at σ μ.
        boxes.set_corrector(x, state.boxes, sigma * mu)
        if cones is not None:
            cones.set_corrector(sigma * mu)
        _newton_direction(system, state)
        primal, dual = _corrector_lengths(state, cones)

        _add_multiple(state.z, primal, state.dz)
        boxes.take_step(x, count, primal, dual)
        if cones is not None:
            cones.take_step(primal, dual)
        gap = _set_predictor(state, cones, mu)
        steps += 1
    return gap, steps


def fit_least_squares(system: System, state: State) -> None:
    """Set dz to a weighted least-squares fit of the rows, which is the cold start, and e = A dz."""
    boxes.set_least_squares(state.x, state.boxes)
    _factorise(system, state.x[W])
    _newton_direction(system, state)


compiled_iterate, compiled_fit_least_squares = kernel(iterate), kernel(fit_least_squares)


@helper
def solve_from_cold(system: EnvelopeSystem, state: State, weight: float) -> int:
    """Solve a problem without cones from a cold start, and return the number of iterations.

    This does the work of ``CentralPath.start`` and ``finish`` inside compiled code. ``weight`` is
    the sum of the observations' weights. The dual residual is left for the certificate to test.
    """
    compiled_fit_least_squares(system, state)
    _add_multiple(state.z, 1.0, state.dz)
    gap, steps = _initialise(state, None, False, 0.0), 0
    while steps < MAX_ITERATIONS and MIN_GAP < gap < MAX_GAP:
        if gap < GAP * weight and _duality_gap_test(system, state, None, weight, 0.0)[0]:
            break
        gap, more = compiled_iterate(system, state, None, gap, GAP * weight, MAX_ITERATIONS - steps)
        steps += more
    return steps


@helper
def _initialise(state: State, cones: ConeRows | None, is_warm: bool, mu: float) -> float:
    """Initialise slacks and duals near the central path, given e = A z. Returns their gap."""
    max_dual = boxes.maximum(1.0, _largest(state.q))
    mu = boxes.start(state.x, state.boxes, max_dual, is_warm, mu)
    if cones is not None:
        cones.start(mu, max_dual)
    return _set_predictor(state, cones, 1.0)


@helper
def _duality_gap_test(
    system: System, state: State, cones: ConeRows | None, weight: float, rest: float
) -> tuple[bool, float, float]:
    """Return whether the duality gap of z and d is small, the scale of that gap, and Σ |d|.

    ``rest`` is the part of the objective that is in no row.
    """
    # The allowance for rounding grows with z, but only while z is of the data's size.
    plausible = boxes.maximum(1.0, 100 * _largest(state.boxes[B]))
    rounding = ROUNDING * boxes.minimum(_largest(state.z), plausible)
    matrix.multiply(system.A, state.z, state.x[E])
    objective, gap, dual_norm = boxes.objective_and_gap(state.x, state.boxes, GAP + rounding)
    if cones is not None:
        gap += cones.gap(GAP + rounding)
    # Outliers inflate the objective, and an exact fit leaves none, so its scale is clipped.
    scale = boxes.clip(abs(objective + rest), 1e-5 * weight, weight)
    return gap <= GAP * scale + rounding * (weight + dual_norm), scale, dual_norm


@helper
def _step_lengths(primal: float, dual: float, is_quadratic: bool) -> tuple[float, float]:
    """The primal and dual lengths, at most one, from their ratios."""
    if is_quadratic:
        primal = dual = boxes.maximum(primal, dual)
    return 1 / boxes.maximum(primal, 1.0), 1 / boxes.maximum(dual, 1.0)


@helper
def _corrector_lengths(state: State, cones: ConeRows | None) -> tuple[float, float]:
    """The lengths at which the corrector's step stops just short of the boundary."""
    primal, dual = boxes.corrector_ratios(state.x, state.boxes.shape[1])
    primal, dual = primal / TO_BOUNDARY, dual / TO_BOUNDARY
    if cones is not None:
        cone_primal, cone_dual, _, _ = cones.ratios()
        primal = max(primal, cone_primal / TO_CONE_BOUNDARY)
        dual = max(dual, cone_dual / TO_CONE_BOUNDARY)
    return _step_lengths(primal, dual, state.is_quadratic)


@helper
def _set_predictor(state: State, cones: ConeRows | None, mu: float) -> float:
    """Set every row's W and g for the next iteration. Returns the complementarity gap."""
    regularisation = boxes.minimum(REGULARISATION * mu, MAX_REGULARISATION)
    gap = boxes.set_predictor(state.x, state.boxes, regularisation)
    if cones is not None:
        gap += cones.set_predictor()
    return gap


@kernel
def _add_multiple(z: Array, length: float, dz: Array) -> None:
    for i in range(len(z)):
        z[i] += length * dz[i]


@kernel
def _largest(values: Array) -> float:
    """The largest absolute value, or NaN if there is one."""
    largest = 0.0
    for value in values:
        largest = np.maximum(largest, abs(value))
    return largest


@kernel
def _negative_gradient(P: tuple[Array, Array, Array], q: Array, z: Array, out: Array) -> None:
    """out = -(P z + q), followed by zeros."""
    rows, columns, entries = P
    for i in range(len(out)):
        out[i] = -q[i] if i < len(q) else 0.0
    for at in range(len(entries)):
        out[rows[at]] -= entries[at] * z[columns[at]]


# In Python these take any system. Compiled, they take only a small ``EnvelopeSystem`` with no
# augmented rows, and ``compiled_as`` names the function for that case.


@compiled_as(EnvelopeSystem.factorise)
def _factorise(system: System, weights: Array) -> None:
    system.factorise(weights)


@compiled_as(EnvelopeSystem.solve)
def _solve(system: System, right_side: Array) -> None:
    system.solve(right_side)


def _solve_normal_equations(system: System, state: State) -> None:
    _negative_gradient(system.P, state.q, state.z, state.dz)
    matrix.add_transposed(system.A, state.x[G], state.dz)
    _solve(system, state.dz)
    matrix.multiply(system.A, state.dz, state.x[E])


@compiled_as(_solve_normal_equations)
def _newton_direction(system: System, state: State) -> None:
    """Solve for dz, and set e = A dz."""
    if len(state.dz) > len(state.z):
        _solve_augmented_system(system, state)
    else:
        _solve_normal_equations(system, state)


def _solve_augmented_system(system: System, state: State) -> None:
    """The Newton direction when some rows are augmented.

    Such a row has an unknown ν, which is minus its step in d, and the equation
    a'dz - ν / W = (g - d) / W. Its W may be huge, so the right side has its d in place of its g.
    """
    x, dz, (rows,) = state.x, state.dz, (system.augmented >= 0).nonzero()
    unknowns, rows = system.augmented[rows], x.shape[1] - len(system.augmented) + rows
    g, d, weights = x[G, rows], x[D, rows], x[W, rows]
    _negative_gradient(system.P, state.q, state.z, dz)
    x[G, rows], dz[unknowns] = d, (g - d) / weights
    matrix.add_transposed(system.A, x[G], dz)
    system.solve(dz)
    matrix.multiply(system.A, dz, x[E])
    x[G, rows], x[E, rows] = g, (dz[unknowns] + (g - d)) / weights
    # A cone's extra row needs no e, so its step in d is passed on in g, free of cancellation.
    is_extra = rows >= state.first_extra_row
    x[G, rows[is_extra]], x[E, rows[is_extra]] = -dz[unknowns[is_extra]], 0.0


class CentralPath:
    """One run of the method. Call ``start`` or ``resume``, and then ``follow`` or ``finish``."""

    def __init__(self, stack: Stack, ordering: Ordering) -> None:
        self.stack, self.system = stack, ordering.system(stack)
        self.z, self.x = np.zeros(len(stack.q)), np.empty((boxes.LINES, stack.height))
        self.cones = ConeRows(stack, self.x) if len(stack.h) else None
        self.pairs = 2 * stack.box_rows + len(stack.cone_starts) - 1
        self.state = State(
            z=self.z,
            x=self.x,
            dz=np.zeros(self.system.size),
            boxes=stack.boxes,
            q=stack.q,
            first_extra_row=stack.box_rows + len(stack.h),
            pairs=self.pairs,
            is_quadratic=bool(len(stack.P[2]) or np.count_nonzero(stack.boxes[KAPPA])),
        )
        self.gap, self.iterations = float(self.pairs), 0
        self.final_gap = GAP * stack.total_weight * stack.kept_share

    @property
    def mu(self) -> float:
        return self.gap / self.pairs

    @property
    def d(self) -> Array:
        return self.x[D]

    @property
    def is_compiled(self) -> bool:
        """Whether to run ``compiled_iterate``, which Ctrl-C cannot interrupt."""
        system = self.system
        if self.cones or system.size > len(self.z) or self.stack.height > MAX_COMPILED_ROWS:
            return False
        return isinstance(system, EnvelopeSystem) and system.is_small

    def start(self, z: Array | None = None, mu: float = 0.0) -> "CentralPath":
        """Put every row near the central path, at z or else at a least-squares fit.

        Give a small μ only if z is that near the optimum. By default it is set from the residuals.
        """
        if z is None:
            fit = compiled_fit_least_squares if self.is_compiled else fit_least_squares
            fit(self.system, self.state)
            self.z[:] = self.state.dz[: len(self.z)]
        else:
            self.z[:] = z
            matrix.multiply(self.stack.A, self.z, self.x[E])
        self.gap = _initialise(self.state, self.cones, z is not None, mu)
        return self

    def resume(self, earlier: "CentralPath", sources: Array) -> "CentralPath":
        """Carry on from another path's state. ``sources`` has each box row's row there, or -1."""
        self.z[:], is_old = earlier.z, sources >= 0
        if not is_old.all():
            matrix.multiply(self.stack.A, self.z, self.x[E])
            boxes.start(self.x, self.stack.boxes, 1.0, True, earlier.mu)
        variables = slice(boxes.R, D + 1)
        old = earlier.x[variables].take(sources, axis=1)
        np.copyto(self.x[variables, : len(sources)], old, where=is_old)
        if self.cones and earlier.cones:
            self.cones.x[:] = earlier.cones.x
        self.gap = _set_predictor(self.state, self.cones, earlier.mu)
        return self

    def least_squares(self, weights: Array, targets: Array) -> Array:
        """The z that fits A z to targets by box row, with these weights. It replaces ``start``."""
        count = self.stack.box_rows
        self.x[W, :count], self.x[G, :count], self.x[D] = weights, weights * targets, 0.0
        self.system.factorise(self.x[W])
        _newton_direction(self.system, self.state)
        return self.state.dz[: len(self.z)]

    def random_move(self) -> Array:
        """A random move in z whose covariance is about μ inv(A'WA), from the last factorisation.

        It has the shape of Dikin's ellipsoid, so it is longest where few rows determine z.
        """
        signs = 2 * np.random.default_rng(0).integers(2, size=self.stack.height, dtype=np.int8) - 1
        move = np.zeros(self.system.size)
        matrix.add_transposed(self.stack.A, signs * np.sqrt(self.mu * np.abs(self.x[W])), move)
        self.system.solve(move)
        return move[: len(self.z)]

    def follow(self, target: float, limit: int = MAX_ITERATIONS) -> None:
        """Iterate until the gap is below the target, or the point is optimal."""
        run = compiled_iterate if self.is_compiled else iterate
        arguments = self.system, self.state, self.cones
        with np.errstate(all="ignore"):  # an unbounded problem overflows, and ends in the error
            while not (self.gap < target or self.is_optimal()):
                if self.iterations >= limit or not MIN_GAP < self.gap < MAX_GAP:
                    raise SolverError(
                        'The structured solver did not reach an optimum. Try solver="clarabel".'
                    )
                until = float(max(target, self.final_gap))
                self.gap, steps = run(*arguments, self.gap, until, limit - self.iterations)
                self.iterations += steps

    def finish(self) -> Optimum:
        """Follow the path to the optimum.

        At a cone's boundary, the last steps can lose dual feasibility to rounding and never regain
        it. Then this returns the first point within the final gap, for the certificate to judge.
        """
        self.follow(self.final_gap)
        z, d = self.z.copy(), self.d.copy()
        if not self.is_optimal():
            with suppress(SolverError):
                self.follow(0.0)
                z, d = self.z, self.d.copy()
        return Optimum(z, d, self.iterations)

    def is_optimal(self) -> bool:
        """Whether z and d by themselves have a small duality gap and a small dual residual."""
        if not self.gap < self.final_gap:
            return False
        stack, z, weight = self.stack, self.z, self.stack.total_weight
        residual = np.empty(len(z))
        _negative_gradient(stack.P, stack.q, z, residual)
        rest = stack.offset + (stack.q - residual) @ z / 2
        is_small, scale, dual_norm = _duality_gap_test(
            self.system, self.state, self.cones, weight, rest
        )
        if not is_small:
            return False

        matrix.add_transposed(stack.A, self.d, residual)
        if _largest(residual) <= DUAL_RESIDUAL * min(scale, 1.0):
            return True
        sizes = np.zeros(len(z))
        matrix.add_transposed(stack.A, np.abs(self.d), sizes)
        sizes = min(scale, 1.0) + np.abs(sizes) + np.abs(stack.q)
        sizes[stack.A.dense] += dual_norm / weight**0.5  # X has both signs, which cancel in A'|d|
        return bool((np.abs(residual) <= DUAL_RESIDUAL * sizes).all())
