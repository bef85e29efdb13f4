"""Many small convex fits at once: a bootstrap's draws, or the points of a path.

Nine tenths of a small fit's time is spent in Python. So fits that differ only in their weights and
λs take the steps of ``convex.minimise`` together, as arrays with a last axis for the fits:

1. Identify: find the fits whose design has the same rank as the whole panel's.
2. Solve and certify those, in one compiled call.
3. Normalise them.
4. Verify the values that are reported, on the declared problem.

A fit that fails any step is left to the caller, which repeats it on its own.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx import parallel
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Refits
from pqr_cvx.identification.normalise import (
    centre_blocks,
    exact_zeros,
    with_restrictions,
    zero_dependent_terms,
)
from pqr_cvx.identification.null_space import NullSpace
from pqr_cvx.identification.subsample_rank import SubsampleRank
from pqr_cvx.least_squares.absorb import BlockValues
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.penalties.base import equal_up_to_lam
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.batch import BatchSolver, Solutions
from pqr_cvx.solvers.canonicalize.penalty_structure import Structure
from pqr_cvx.solvers.certificate import TOLERANCE
from pqr_cvx.solvers.prepare import prepare
from pqr_cvx.solvers.problem import Answer, Rows
from pqr_cvx.solvers.solution import Solution, SolverStats, zero_tolerance
from pqr_cvx.solvers.verification import MARGIN

# Above this many rows, separate fits with a warm start and preprocessing are faster. Those help a
# path more than a draw, whose optimum is further from its start.
LARGEST_DRAW, LARGEST_ON_PATH = 10_000, 6000
# The most rows and fits in one compiled call. A larger call amortises its fixed cost. A smaller one
# fits in the processor's cache, and responds to Ctrl-C sooner.
MOST_ROWS, MOST_FITS = 100_000, 250
FEWEST_ON_PATH = 3  # fewer fits would not repay that cost


class Fits(NamedTuple):
    """The normalised values of some fits. Only those that are ``checked`` may be used."""

    values: BlockValues
    tolerances: Array
    checked: Array
    solutions: Solutions


class Batch:
    """A program, made ready to be fitted under many weights or λs. Build one with ``of``."""

    def __init__(self, solver: BatchSolver, centred: Collection[int]) -> None:
        self.solver, self.program = solver, solver.program
        structure = Structure(self.program, solver.prepared)
        self.null_space = NullSpace(self.program, structure)
        self.unidentified = self.null_space.unidentified(centred)
        self.rank_test = SubsampleRank(self.program, solver.prepared.scaled.columns[0].matrix)
        aliased = [block for block in self.program.effect_blocks if block.alias is not None]
        self.shifts = {block.name: structure.level_shifts(block).basis for block in aliased}
        self.size = min(MOST_ROWS // solver.problem.height, MOST_FITS)

    @classmethod
    def of(cls, method: Method, panel: Panel, largest: int = LARGEST_DRAW) -> "Batch | None":
        """None unless the method is one small program, without constraints or further variables."""
        spec = method.spec
        if not method.can_batch or spec.solver not in ("auto", "structured") or spec.constraints:
            return None
        if len(panel.y) * len(spec.loss.weights) > largest:
            return None
        program = with_restrictions(method.program(panel), spec.centred)
        start = spec.start.solution if spec.start else None
        prepared = prepare(program, like=start.prepared if start else None)
        solver = BatchSolver(program, prepared)
        has_extras = prepared.declaration.conditions or prepared.compiled.own
        if has_extras or solver.problem.height > largest or not solver.suits:
            return None
        batch = cls(solver, spec.centred)
        return batch if batch._centring_suffices() else None

    def _centring_suffices(self) -> bool:
        """Whether, after rule 1 of ``normalise``, it is enough to centre whole blocks.

        It is unless a penalty lets some quantiles shift and not others, or the free blocks depend
        on each other in more than their levels, as workers and firms in two connected sets do.
        """
        if any(0 < basis.shape[1] < basis.shape[0] for basis in self.shifts.values()):
            return False
        free = self.program.free
        if len(free) < 2:
            return True
        all_shift = all(block.name in self._shifting for block in free)
        return all_shift and self.rank_test.nullity == len(free) + self.null_space.nullity

    @property
    def _shifting(self) -> list[str]:
        """The blocks whose location is not identified."""
        return [name for name, basis in self.shifts.items() if basis.size]

    def draws(self, counts: Array) -> Refits:
        """The coefficients when the sample's weights are multiplied by each column of counts."""
        params = np.full((*self.program.layout.shapes[PARAMS], counts.shape[1]), np.nan)
        done = np.zeros(counts.shape[1], bool)
        for chunk in parallel.batches(len(done), self.size):
            at = np.array(chunk)[self.rank_test.keeps_rank(counts[:, chunk.start : chunk.stop] > 0)]
            if len(at):
                fits = self._fit(counts[:, at], np.ones((len(self.program.active), len(at))))
                params[..., at], done[at] = fits.values[PARAMS], fits.checked
        params[self.unidentified] = np.nan
        return Refits(params, done)

    def path(self, programs: Sequence[Program]) -> list[Estimate | None]:
        """The estimates of programs that differ from this one only in their positive λs."""
        estimates: list[Estimate | None] = []
        own = np.array([part.lam for part in self.program.active])
        for chunk in parallel.batches(len(programs), self.size):
            began, some = time.perf_counter(), programs[chunk.start : chunk.stop]
            lams = np.array([[part.lam for part in program.active] for program in some])
            fits = self._fit(None, (lams / own).T)
            seconds = (time.perf_counter() - began) / len(some)
            for k, program in enumerate(some):
                checked = fits.checked[k]
                estimates.append(self._estimate(program, fits, k, seconds) if checked else None)
        return estimates

    def _fit(self, counts: Array | None, lam_factors: Array) -> Fits:
        """Steps 2 to 4, with each row's weight and each term's λ multiplied by these."""
        program, panel, scaled = self.program, self.program.panel, self.solver.prepared.scaled
        row_counts = np.ones((len(panel.y), lam_factors.shape[1])) if counts is None else counts
        weights = panel.weights[:, None] * row_counts
        # One program whose weights have a column for each fit.
        stacked = program.on(
            replace(panel, weights=weights, multipliers=panel.counts[:, None] * row_counts)
        )
        # An individual who is drawn twice is also penalized twice.
        multipliers = {
            block.name: block.multipliers
            for block in stacked.blocks
            if counts is not None and block.name in program.penalized
            if block.multipliers is not None
        }

        with parallel.interruptible(), np.errstate(all="ignore"):  # a failed solve may overflow
            solutions = self.solver.solve(weights, multipliers, lam_factors)

            values = scaled.values(program, solutions.answers.z.T)
            zero_dependent_terms(self.null_space, values)
            values = centre_blocks(stacked, values, self._shifting)
            tolerances = zero_tolerance(scaled, solutions.certificates)
            values[PARAMS] = exact_zeros(panel, values[PARAMS], tolerances)

            verified = self._verified(values, weights, multipliers, lam_factors, solutions)
        return Fits(values, tolerances, solutions.is_certified & verified, solutions)

    def _verified(
        self,
        values: BlockValues,
        weights: Array,
        multipliers: BlockValues,
        lam_factors: Array,
        solutions: Solutions,
    ) -> Array:
        """By fit: whether the declared objective is the certified one, as in ``verification``."""
        program, certificates = self.program, solutions.certificates
        loss = program.losses_at(values, weights)
        declaration = self.solver.prepared.declaration
        penalty = program.penalties_at(declaration, values, multipliers, lam_factors)
        # Some penalties take a draw's weights only in canonical form. Then the loss is compared.
        errors = np.where(
            np.isnan(penalty),
            loss / solutions.units - certificates.loss,
            (loss + penalty) / solutions.units - certificates.objective,
        )
        return np.abs(errors) <= MARGIN * TOLERANCE * certificates.size

    def _estimate(self, program: Program, fits: Fits, k: int, seconds: float) -> Estimate:
        """The k-th fit, as ``convex.minimise`` would return it."""
        problems, answers, certificates, _, units = fits.solutions
        b, lo, hi, kappa = problems.terms.rows
        terms = replace(problems.terms, rows=Rows(b, lo[k], hi[k], kappa[k]))
        answer = Answer(*(part[k] for part in answers))
        values = {name: by_fit[..., k] for name, by_fit in fits.values.items()}
        gap, objective = float(certificates.gap[k]), float(certificates.objective[k] * units[k])
        stats = SolverStats(
            "structured", ("structured",), int(answer.iterations), gap, seconds, True, TOLERANCE
        )
        solution = Solution(
            program=program,
            values=dict(values),
            variables={},
            objective=objective,
            size=float(certificates.size[k] * units[k]),
            stats=stats,
            tolerance=float(fits.tolerances[k]),
            prepared=self.solver.prepared,
            problem=replace(problems, weights=problems.weights[k], terms=terms),
            answer=answer,
        )
        return Estimate(
            params=values.pop(PARAMS),
            blocks=values,
            unidentified=self.unidentified,
            objective=objective,
            tolerance=solution.tolerance,
            solution=solution,
        )


def along_path(methods: Sequence[Method], panel: Panel) -> list[Estimate | None]:
    """Estimates for the methods that differ from the first only in λ, and None for the rest."""
    first = methods[0]
    alike = [k for k, method in enumerate(methods) if _differs_in_lams_alone(method, first)]
    batch = Batch.of(first, panel, LARGEST_ON_PATH) if len(alike) >= FEWEST_ON_PATH else None
    has_singletons = batch is not None and batch.program.panel is not panel
    if batch is None or has_singletons or not batch.solver.prepared.is_linear_in_lam:
        return [None] * len(methods)
    programs = [replace(batch.program, penalty=methods[k].spec.penalty) for k in alike]
    found = dict(zip(alike, batch.path(programs), strict=True))
    return [found.get(k) for k in range(len(methods))]


def _differs_in_lams_alone(method: Method, other: Method) -> bool:
    """For two methods that may differ in their penalties and losses. Every λ must be positive."""
    if method.spec.loss is not other.spec.loss or not (method.spec.penalty and other.spec.penalty):
        return False
    parts, others = method.spec.penalty.parts, other.spec.penalty.parts
    return len(parts) == len(others) and all(
        one.lam and two.lam and equal_up_to_lam(one, two)
        for one, two in zip(parts, others, strict=True)
    )
