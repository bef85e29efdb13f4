"""Mehrotra's predictor-corrector method on a stack of rows."""

import itertools
from typing import NamedTuple, Protocol

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import dense, loop, matrix, rows, skyline
from pqr_cvx.solvers.structured.bordered import Bordered
from pqr_cvx.solvers.structured.cones import ConeRows
from pqr_cvx.solvers.structured.stack import Stack

AHEAD = 0.5  # how much longer a step each further corrector aims at
MAX_ITERATIONS = 200
QUICK = 50_000  # rows up to which a step takes no more than a few milliseconds
CONE_DAMPING = 0.99
GAP = 5e-10  # the duality gap to stop at, relative to the objective
FEASIBLE = 5e-8  # the dual residual that goes with it, relative to each column's size
ROUNDING = 1e-15  # what floating point leaves in a residual, relative to the largest unknown
WARM_UP = 60  # plain steps that a process takes in Python, before it loads the compiled loop

_plain_steps = itertools.count()


class System(Protocol):
    """P + A'WA, with a further unknown for each lifted row."""

    size: int

    def factorise(self, W: Array) -> None: ...
    def solve(self, g: Array) -> None: ...


class Optimum(NamedTuple):
    z: Array
    d: Array  # by row of the stack


class CentralPath:
    """The iterate, and the moves that take it along the central path."""

    def __init__(self, stack: Stack, system: System, correctors: int) -> None:
        self.stack, self.system, self.count = stack, system, stack.rows.shape[1]
        self.x = np.empty((rows.LINES, stack.height))
        self.d, self.W, self.g, self.e = self.x[rows.D : rows.E + 1]
        self.cones = ConeRows(stack, self.x) if len(stack.cones[0]) else None
        self.pairs = 2 * self.count + len(stack.cones[1]) - 1
        self.z, self.step = np.zeros(len(stack.q)), np.zeros(system.size)
        self.dz, self.downhill = self.step[: len(self.z)], np.zeros(system.size)
        self.downhill[: len(self.z)] = -stack.q
        (lifted,) = (stack.lifts >= 0).nonzero()
        self.lifted, self.lifts = stack.losses + lifted, stack.lifts[lifted]
        # A quadratic term ties the primal and dual steps.
        self.together = bool(len(stack.P[2]) or np.count_nonzero(stack.rows[rows.KAPPA]))
        self.correctors = 0 if self.cones else correctors
        self.gap, self.least, self.steps = float(self.pairs), GAP * stack.mass * stack.share, 0

    def start(self, z: Array | None, mu: float = 0.0) -> None:
        """Put every row near the central path, at z or else at a least-squares fit.

        A small μ is a gain only if z is about that near the optimum. By default it is ample.
        """
        if z is None:
            rows.weigh_for_least_squares(self.x, self.stack.rows)
            self.system.factorise(self.W)
            self._direction()
        else:
            self.dz[:] = z
            matrix.multiply(self.stack.A, z, self.e)
        self._advance(1.0)
        price = max(1.0, np.abs(self.stack.q).max())
        mu = rows.start(self.x, self.stack.rows, price, z is not None, mu)
        if self.cones:
            self.cones.start(mu, price)
        self._weigh()

    def resume(self, earlier: "CentralPath", sources: Array) -> None:
        """Carry on from another path's point. Each row has its number there, or -1 if it is new."""
        self.dz[:], self.gap = earlier.z, earlier.mu * self.pairs
        state, is_old = self.x[: rows.W, : self.count], sources >= 0
        if not is_old.all():
            matrix.multiply(self.stack.A, earlier.z, self.e)
            rows.start(self.x, self.stack.rows, 1.0, True, earlier.mu)
        np.copyto(state, earlier.x[: rows.W].take(sources, axis=1), where=is_old)
        if self.cones and earlier.cones:
            self.cones.x[:] = earlier.cones.x
        self._advance(1.0)
        self._weigh()

    @property
    def mu(self) -> float:
        return self.gap / self.pairs

    def explain(self, residuals: Array) -> Array:
        """The least-squares z for these residuals. Exact zeros and the penalty barely count."""
        losses, pieces = self.stack.losses, len(self.stack.A.spans) // len(residuals)
        wanted = np.repeat(residuals, pieces, axis=0).ravel()
        rows.weigh_for_least_squares(self.x, self.stack.rows)
        self.W[: self.count], self.g[losses:] = 1e-4, 0.0
        self.W[:losses][wanted != 0] = 1.0
        self.g[:losses] = self.W[:losses] * (self.stack.rows[rows.B, :losses] - wanted)
        self.system.factorise(self.W)
        self._direction()
        return self.dz

    def follow(self, gap: float, patience: int = MAX_ITERATIONS) -> None:
        """Step until the gap is this small, or the point is optimal."""
        with np.errstate(all="ignore"):  # an unbounded problem overflows, and ends in the error
            while not (self.gap < gap or self.converged()):
                if self.steps >= patience or not 1e-60 < self.gap < 1e60:
                    raise SolverError(
                        'The structured solver did not reach an optimum. Try solver="clarabel".'
                    )
                if self.is_plain() and next(_plain_steps) >= WARM_UP:
                    target, most = max(gap, self.least), min(patience - self.steps, 20)
                    self.gap, steps = loop.run(self._state(), self.gap, target, most)
                    self.steps += steps
                else:
                    self.iterate()
                    self.steps += 1

    def is_plain(self) -> bool:
        """Whether the compiled loop takes this problem, and would finish twenty steps at once."""
        system, stack = self.system, self.stack
        if self.cones or self.correctors or len(self.lifted) or len(stack.P[2]):
            return False
        if not isinstance(system, Bordered) or len(system.corner) >= dense.LARGE:
            return False
        return stack.height < QUICK and len(system.L) < 10 * QUICK

    def _state(self) -> loop.State:
        system, stack = self.system, self.stack
        assert isinstance(system, Bordered)
        return loop.State(
            A=stack.A,
            rows=stack.rows,
            lifts=stack.lifts,
            x=self.x,
            W=self.W,
            g=self.g,
            e=self.e,
            z=self.z,
            step=self.step,
            downhill=self.downhill,
            order=system.envelope.order,
            skyline=system.envelope.skyline,
            places=system.places,
            L=system.L,
            diagonals=system.diagonals,
            pivots=system.diagonals[skyline.PIVOT],
            border=system.border,
            span=system.span,
            grams=system.grams,
            products=system.products,
            together=self.together,
        )

    def finish(self) -> Optimum:
        """The optimum, or else the first point with so small a gap, for the certificate to judge.

        At a cone's edge, further steps can lose more of the balance to rounding than they regain.
        """
        self.follow(self.least)
        first = Optimum(self.z.copy(), self.d.copy())
        if self.converged():
            return first
        try:
            self.follow(0.0)
        except SolverError:
            return first
        return Optimum(self.z, self.d.copy())

    def iterate(self) -> None:
        self.system.factorise(self.W)
        self._direction()
        mu = self._shrink() * self.gap / self.pairs
        rows.correct(self.x, self.stack.rows, mu)
        if self.cones:
            self.cones.correct(mu)
        primal, dual = self._reach()
        for _ in range(self.correctors):
            if min(primal, dual) > 0.85:
                break
            saved = self.x[rows.G :].copy(), self.step.copy()
            rows.recentre(self.x, self.count, mu, min(primal + AHEAD, 1.0), min(dual + AHEAD, 1.0))
            longer = self._reach()
            if sum(longer) < primal + dual:
                self.x[rows.G :], self.step[:] = saved
                break
            primal, dual = longer
        rows.move(self.x, self.count, primal, dual)
        if self.cones:
            self.cones.move(primal, dual)
        self._advance(primal)
        self._weigh()

    def converged(self) -> bool:
        """Whether z and d, taken by themselves, are optimal.

        The gap is held to the loss's mass when outliers inflate the objective, since the slopes
        would otherwise drift.
        """
        stack, z, mass = self.stack, self.z, self.stack.mass
        if not self.gap < self.least:
            return False
        reach = max(1.0, 100 * np.abs(stack.rows[rows.B]).max())  # no allowance far beyond the data
        rounding = ROUNDING * min(np.abs(z).max(), reach)
        matrix.multiply(stack.A, z, self.e)
        objective, gap, force = rows.measure(self.x, stack.rows, GAP + rounding)
        objective += stack.offset + (stack.q - self.downhill[: len(z)]) @ z / 2
        if self.cones:
            gap += self.cones.gap(GAP + rounding)
        size = min(mass, max(abs(objective), 1e-5 * mass))
        if not gap <= GAP * size + rounding * (mass + force):
            return False
        self.step[:] = self.downhill
        matrix.add_transposed(stack.A, self.d, self.step)
        imbalance = np.abs(self.dz)
        if imbalance.max() <= FEASIBLE * min(size, 1.0):
            return True
        forces = np.zeros(len(z))
        matrix.add_transposed(stack.A, np.abs(self.d), forces)
        forces = min(size, 1.0) + np.abs(forces) + np.abs(stack.q)
        forces[stack.A.dense] += force / mass**0.5  # their entries are near one, of either sign
        return bool((imbalance <= FEASIBLE * forces).all())

    def _weigh(self) -> None:
        floor = loop.floor.py_func(self.mu)
        self.gap = rows.weigh(self.x, self.stack.rows, floor)
        if self.cones:
            self.gap += self.cones.weigh()

    def _direction(self) -> None:
        """Solve for dz, and set e = A dz.

        A lifted row's unknown is minus its step in d. Its huge W must multiply nothing on the way.
        """
        A, step, lifted = self.stack.A, self.step, self.lifted
        step[:] = self.downhill
        if len(lifted):
            g, W = self.g[lifted], self.W[lifted]
            wanted = g - self.d[lifted]
            self.g[lifted], step[self.lifts] = self.d[lifted], wanted / W
        matrix.add_transposed(A, self.g, step)
        self.system.solve(step)
        matrix.multiply(A, step, self.e)
        if len(lifted):
            self.g[lifted], self.e[lifted] = g, (step[self.lifts] + wanted) / W
            # A cone's extra rows have no residual to follow, so their step in d is kept unrounded.
            extra = lifted >= self.count + len(self.stack.cones[0])
            self.g[lifted[extra]], self.e[lifted[extra]] = -step[self.lifts[extra]], 0.0

    def _reach(self) -> tuple[float, float]:
        """Solve for the corrector's direction. Returns the primal and dual lengths to take."""
        self._direction()
        primal, dual = rows.reach(self.x, self.count)
        primal, dual = primal / loop.DAMPING, dual / loop.DAMPING
        if self.cones:
            on_slack, on_dual, _, _ = self.cones.reach()
            primal, dual = max(primal, on_slack / CONE_DAMPING), max(dual, on_dual / CONE_DAMPING)
        return loop.lengths.py_func(primal, dual, self.together)

    def _shrink(self) -> float:
        """The factor for μ, from the predictor's direction."""
        primal, dual, on_dual, on_both = rows.predict(self.x, self.count)
        if self.cones:
            cone = self.cones.reach()
            primal, dual = max(primal, cone[0]), max(dual, cone[1])
            on_dual, on_both = on_dual + cone[2], on_both + cone[3]
        primal, dual = loop.lengths.py_func(primal, dual, self.together)
        return loop.shrink.py_func(self.gap, primal, dual, on_dual, on_both)

    def _advance(self, length: float) -> None:
        """Move z, and keep ``downhill`` at -(P z + q)."""
        self.dz *= length
        self.z += self.dz
        row, column, data = self.stack.P
        if len(data):
            curved = np.bincount(row, data * self.z[column], len(self.z))
            self.downhill[: len(self.z)] = -(curved + self.stack.q)
