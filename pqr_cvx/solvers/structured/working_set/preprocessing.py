"""The preprocessing of Portnoy and Koenker (1997), repeated as the optimum comes nearer.

Near the optimum, most residuals are so large that their signs are known. The method is:

1. Find a *pilot* estimate: from a warm start, a subsample, the smoothed loss (``smoothing``), or
   a few iterations on all the rows.
2. Put a band around its fit (``bands``), and glob the rows outside it (``globs``).
3. Solve the reduced problem. Its optimum solves the whole if no globbed row has the wrong sign.
   If some have, repeat from step 2.

Our addition is that a *stage* may stop step 3 after a few iterations, and glob again within the
narrower band that its progress allows.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Columns, Problem, Rows, WarmStart
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.interior_point.mehrotra import CentralPath
from pqr_cvx.solvers.structured.linear_systems.dense import DENSE_RATE
from pqr_cvx.solvers.structured.linear_systems.ordering import (
    CALL_SECONDS,
    Ordering,
    direction_seconds,
    row_seconds,
    stack_and_order,
)
from pqr_cvx.solvers.structured.stack import B, Optimum, Stack
from pqr_cvx.solvers.structured.working_set import smoothing
from pqr_cvx.solvers.structured.working_set.bands import MIN_WIDTH, NARROW, Band, BandRule
from pqr_cvx.solvers.structured.working_set.globs import Globber, Globs

# When preprocessing pays.
MIN_ROWS = 6000  # of the loss
# Where optima tie, preprocessing returns one a little off their centre, while other solvers and
# published tables give the centre. So a single fit is preprocessed only if the gain is large.
MIN_COLD_ROWS = 18_000
MAX_EXPECTED_SHARE = 0.4  # of the rows within a band of ROUGH_WIDTH
MAX_EXPECTED_SHARE_CROSSED = 0.2  # less, since a crossed level with few rows can leave its band

# Widths of the band, in standard errors. Wider ones keep more rows, and give fewer wrong signs.
REWEIGHTED_WIDTH = 4.5  # around the optimum under other weights
NEW_PENALTY_WIDTH = 1.5  # around the optimum under another penalty
SUBSAMPLE_WIDTH, CLUSTER_SAMPLE_WIDTH = 4.0, 6.0  # in the subsample's own standard errors
ROUGH_WIDTH = 2.0  # at which the iterations on all the rows stop
TYPICAL_SUBSAMPLE_WIDTH, SMOOTHED_WIDTH = 16.0, 0.7  # rough values, for choosing a pilot
MIN_REPAIR_WIDTH = 0.4  # around an optimum that has a few wrong signs
DIKIN_WIDTH = 6.0  # the band's least half-width, in multiples of ``CentralPath.random_move``
MANY_COEFFICIENTS = 100  # dense columns × quantiles. With fewer, ``_dikin_band`` does not pay

# The pilot.
MAX_SUBSAMPLE = 0.2  # the share of the observations beyond which a subsample saves too little
MAX_SUBSAMPLE_BAND = 0.18  # and likewise the share of the rows within its band
MAX_ROUGH_SHARE = 0.1  # of the rows within a pilot's band, beyond which smoothing is the quicker
ROWS_PER_EFFECT = 25  # with fewer in the subsample, it draws whole individuals
ROWS_PER_COLUMN = 10  # the fewest in a subsample
ROWS_PER_UNKNOWN = 500  # enough to recover z from residuals

# The stages.
MAX_STAGES = 12
MAX_KEPT_SHARE = 0.45  # of the rows. With more, a stage saves too little
MAX_WASTE = 10  # what failed stages may cost, in iterations on all the rows, before giving up
STAGE_ITERATIONS, LAST_STAGE_ITERATIONS = 5, 25  # a stage that needs more lacks rows that matter
MAX_WRONG_SHARE = 0.03  # wrong signs per kept row, beyond which a stage's point is discarded
MAX_MOVE = 10.0  # and likewise a move in z, which suggests a direction that no kept row resists
NEARLY_DONE = 1e4  # a gap this many times the final one is an iteration or two away from it
START_MU = 0.3  # a stage's first μ, over typical band × box width. Less is quicker, but can stall

# Whether a further stage pays.
CACHED_ROWS = 30_000  # beyond which an iteration waits for memory
STAGE_ROWS_PER_COLUMN = 3  # the fewest in a stage that is worth reducing again
ITERATIONS_LEFT = 7  # about how many a further stage makes cheaper


class Pilot(NamedTuple):
    z: Array
    width: float
    unit_errors: Array | None = None  # as in ``BandRule``, if estimated on a subsample
    has_new_penalty: bool = False  # whether z is an optimum on the same rows and weights
    iterations: int = 0
    bandwidths: Array | None = None  # by group, if z is a fit to the smoothed loss


class Stage(NamedTuple):
    """Where a stage begins."""

    z: Array
    band: Band
    globs: Globs
    path: CentralPath | None = None  # the one that reached z, if the stage can resume it
    sources: Array | None = None  # and each kept row's row on that path, or -1


def solve(
    problem: Problem, stack: Stack, ordering: Ordering, warm_start: WarmStart | None
) -> Optimum | None:
    """The optimum of the problem's stack, or None if preprocessing would not pay or fails."""
    is_smoothable, rows = smoothing.suits(problem), float(stack.loss_rows)
    if is_smoothable and len(stack.A.X) > NARROW:  # a row's cost grows as its columns' square
        rows *= (len(stack.A.X) / NARROW) ** 2
    if rows < (MIN_ROWS if warm_start else MIN_COLD_ROWS):
        return None
    if not np.isfinite(problem.pieces.hi - problem.pieces.lo).all():  # the loss has no linear tail
        return None
    bands = BandRule(problem, stack)
    expected_share = bands.share_within(SMOOTHED_WIDTH if is_smoothable else ROUGH_WIDTH)
    if not _is_worth_preprocessing(stack, ordering, expected_share):
        return None
    preprocessor, pilot = Preprocessor(stack, ordering, bands), None
    try:
        rough_width = REWEIGHTED_WIDTH if warm_start else TYPICAL_SUBSAMPLE_WIDTH
        if is_smoothable and bands.share_within(rough_width) > MAX_ROUGH_SHARE:
            pilot = _smoothed_pilot(problem)
        # Coupled effects move together, by any distance. A cone cannot start near its boundary.
        if not pilot and not preprocessor.globber.is_coupled and not len(stack.h):
            pilot = _warm_pilot(problem, warm_start) if warm_start else _subsample_pilot(problem)
        return preprocessor.solve(pilot)
    except SolverError:
        return None


class Preprocessor:
    """The stages on one stack."""

    def __init__(self, stack: Stack, ordering: Ordering, bands: BandRule) -> None:
        self.stack, self.ordering, self.bands = stack, ordering, bands
        self.globber = Globber(stack, bands.box_width)
        self.iterations = 0

    def solve(self, pilot: Pilot | None) -> Optimum:
        """Start from the pilot. Failing that, start from a few iterations on all the rows."""
        self.iterations += pilot.iterations if pilot else 0
        is_accurate = pilot and self.bands.share_within(pilot.width) < MAX_KEPT_SHARE
        if pilot and is_accurate and (optimum := self._run(self._stage_at_pilot(pilot))):
            return optimum
        path = CentralPath(self.stack, self.ordering).start()
        for width in ROUGH_WIDTH, ROUGH_WIDTH / 3:
            fit = _follow_to_width(path, self.bands, width)
            if path.gap < NEARLY_DONE * path.final_gap:  # as happens with ties
                break
            if optimum := self._run(self._stage_on_path(path, None, path.z, fit)):
                return optimum._replace(iterations=self.iterations + path.iterations)
        optimum = path.finish()
        return optimum._replace(iterations=self.iterations + path.iterations)

    def _run(self, stage: Stage) -> Optimum | None:
        """The optimum, or None if too many rows stay in doubt or too many stages fail."""
        waste, loss_rows = 0.0, self.stack.loss_rows
        for _ in range(MAX_STAGES):
            globs, band = stage.globs, stage.band
            if not 0 < globs.kept.searchsorted(loss_rows) < MAX_KEPT_SHARE * loss_rows:
                break
            path = self._solve_reduced(stage, is_trusted=not waste)
            z, fit = self.globber.postsolve(globs, path.z)
            wrong_share = self.globber.wrong_signs(globs, fit) / path.stack.box_rows
            if not wrong_share and path.is_optimal():
                return Optimum(z, globs.all_duals(path.d), self.iterations)

            move = np.abs(z - globs.z).max()
            is_stalled = path.iterations >= LAST_STAGE_ITERATIONS
            has_strayed = wrong_share > MAX_WRONG_SHARE or move > MAX_MOVE or is_stalled
            if wrong_share or has_strayed:
                waste += self._relative_cost(path)
            if waste > MAX_WASTE or not np.isfinite(move):
                break
            if has_strayed:  # go back, with a wider band
                band = band.widened(self._moves(globs, fit))
                stage = self._stage_at(stage.z, self.stack.times(stage.z), band)
            elif wrong_share:  # go on from z, but on a new path
                band = self._repair_band(band, wrong_share).widened(self._moves(globs, fit))
                stage = self._stage_at(z, fit, band)
            else:  # go on along this path, with a narrower band
                del stage, band  # these are as long as the data, so they are freed first
                globs = globs._replace(duals=np.zeros(0))
                stage = self._stage_on_path(path, globs, z, fit)
            del fit
        return None

    def _solve_reduced(self, stage: Stage, is_trusted: bool) -> CentralPath:
        """A path on the kept rows, followed to the optimum or until another stage would pay."""
        globs, bands = stage.globs, self.bands
        ordering = self.ordering.without(globs.singletons.effects)
        reduced = self.stack.reduced(globs.kept, globs.duals)
        width = stage.band.typical / bands.typical_error
        is_last = width < 3 * MIN_WIDTH or not self._is_worth_another_stage(reduced, ordering)
        path = CentralPath(reduced, ordering)
        if stage.path and stage.sources is not None:
            path.resume(stage.path, stage.sources)
            is_last |= reduced.loss_rows > 0.8 * stage.path.stack.loss_rows  # it barely shrank
        elif is_trusted:  # z is then about as near the optimum as the band says
            path.start(globs.z, START_MU * stage.band.typical * bands.box_width)
        else:
            path.start(globs.z)
        mu = path.mu / 10
        if not is_last:  # far enough for the next band to be a third as wide
            mu = min(mu, bands.mu_for_width(min(width / 3, 1.0)))
        with suppress(SolverError):  # the caller sees that the path is not optimal
            path.follow(mu * path.pairs, STAGE_ITERATIONS)
            if is_last:
                path.follow(0.0, LAST_STAGE_ITERATIONS)
        self.iterations += path.iterations
        return path

    def _stage_at(self, z: Array, fit: Array, band: Band) -> Stage:
        return Stage(z, band, self.globber.glob(z, fit, band, move_effects=True))

    def _stage_at_pilot(self, pilot: Pilot) -> Stage:
        fit, bands = self.stack.times(pilot.z), self.bands
        if pilot.unit_errors is None:
            bands.estimate_errors(fit)
        else:
            bands.unit_errors = pilot.unit_errors
        if pilot.bandwidths is not None:
            return self._stage_at(pilot.z, fit, bands.around_smoothed(pilot.bandwidths))
        band = bands.of_width(pilot.width)
        stage = self._stage_at(pilot.z, fit, band)
        moves = stage.globs.least_moves
        if not pilot.has_new_penalty or not len(moves):
            return stage

        # A new penalty moves the effects, so the band must allow for the coefficients to follow:
        # the intercepts by the mean move, and the slopes by its chance correlation with X.
        by_chance = np.linalg.norm(moves) / len(moves) * len(self.stack.A.X) ** 0.5
        shift = float(moves.mean() / 2 + 2 * by_chance)
        wider = Band(band.by_row, band.typical + shift)
        if shift < band.typical / 2:  # too little to glob again for
            return stage._replace(band=wider)
        return self._stage_at(pilot.z, fit, wider._replace(by_row=band.by_row + shift))

    def _stage_on_path(self, path: CentralPath, old: Globs | None, z: Array, fit: Array) -> Stage:
        """The stage that resumes a path on the rows that the old globs kept, or on all."""
        band = self.bands.on_path(path.mu)
        if path.iterations and self.stack.A.dense.size > MANY_COEFFICIENTS:
            np.maximum(band.by_row, self._dikin_band(path), out=band.by_row)
        globs = self.globber.glob(z, fit, band, move_effects=False)
        sources = globs.kept
        if old:
            sources = np.where(old.is_kept[sources], old.kept.searchsorted(sources), -1)
        return Stage(z, band, globs, path, sources)

    def _dikin_band(self, path: CentralPath) -> Array:
        """How far each residual may yet move, if it depends on an imprecise coefficient.

        Few rows determine the coefficient of a rare dummy at an extreme quantile, for example. If
        all of them were globbed, the reduced problem would be unbounded. The rule is ours.
        """
        move = path.random_move()
        move[self.stack.A.effects] = 0.0  # the globber finds how far each effect may move
        # The more coefficients, the likelier that one moves little by chance, so lengthen the move.
        # The exponent is empirical.
        length = DIKIN_WIDTH * (self.stack.A.dense.size / MANY_COEFFICIENTS) ** 0.4
        return length * np.abs(self.stack.times(move)[: self.stack.loss_rows])

    def _moves(self, globs: Globs, fit: Array) -> Array:
        """How far a stage has moved the loss's rows."""
        return (fit - self.stack.times(globs.z))[: self.stack.loss_rows]

    def _repair_band(self, band: Band, wrong_share: float) -> Band:
        """The band around an optimum with wrong signs, whose error grows as their number's root."""
        width = band.typical / self.bands.typical_error
        width *= min(wrong_share / MAX_WRONG_SHARE, 0.5) ** 0.5
        return self.bands.of_width(max(width, MIN_REPAIR_WIDTH))

    def _relative_cost(self, path: CentralPath) -> float:
        """A stage's cost, in iterations on all the rows. Globbing them takes about two."""
        own, whole = (self.ordering.seconds + row_seconds(s) for s in (path.stack, self.stack))
        return 2 + path.iterations * own / whole

    def _is_worth_another_stage(self, reduced: Stack, ordering: Ordering) -> bool:
        """Whether globbing again would cost less than it saves in this stack's iterations."""
        fewest = STAGE_ROWS_PER_COLUMN * reduced.A.dense.size
        if not ordering.envelope or reduced.loss_rows < fewest:
            return False
        saved = (row_seconds(reduced) - 3 * CALL_SECONDS) * reduced.loss_rows / reduced.height
        if reduced.height > CACHED_ROWS:
            saved *= 2.5
        if self.globber.is_coupled:  # no effect will be a singleton, and each keeps several rows
            saved /= 3
        else:  # singletons take away all of the factorisation but the Schur complement's
            saved += ordering.seconds - ordering.envelope.border**3 / 6 / DENSE_RATE
        globbing = 2.5e-4 + 5 * direction_seconds(self.stack)
        return ITERATIONS_LEFT * saved > globbing


def _follow_to_width(path: CentralPath, bands: BandRule, width: float) -> Array:
    """Follow a path until its band has about this width. Returns A z."""
    while True:
        path.follow(bands.mu_for_width(width) * path.pairs)
        fit = path.stack.times(path.z)
        bands.estimate_errors(fit)
        if path.mu < 2 * bands.mu_for_width(width) or path.is_optimal():
            return fit


def _is_worth_preprocessing(stack: Stack, ordering: Ordering, expected_share: float) -> bool:
    if not ordering.envelope:
        return expected_share < MAX_EXPECTED_SHARE_CROSSED
    return expected_share < MAX_EXPECTED_SHARE and row_seconds(stack) > ordering.seconds / 2


# Pilot estimates


def _warm_pilot(problem: Problem, warm_start: WarmStart) -> Pilot:
    z, loss_dual, residuals = warm_start
    if z is None:
        assert residuals
        return Pilot(_with_residuals(problem, residuals()), REWEIGHTED_WIDTH)
    if loss_dual is None:
        return Pilot(z, REWEIGHTED_WIDTH)
    return Pilot(z, NEW_PENALTY_WIDTH, has_new_penalty=True)


def _with_residuals(problem: Problem, residuals: Array) -> Array:
    """A z with about these residuals, which are by quantile and observation."""
    (used,) = problem.weights.nonzero()
    observations = used[:: max(len(used) // (ROWS_PER_UNKNOWN * len(problem.terms.q)), 1)]
    stack, ordering = stack_and_order(problem, observations)
    wanted = residuals[:, observations].repeat(problem.pieces.lo.shape[1], axis=0).ravel()
    # The penalty and any residuals of exactly zero count only where nothing else determines z.
    weights, targets = np.full(stack.box_rows, 1e-4), np.zeros(stack.box_rows)
    weights[: stack.loss_rows][wanted != 0] = 1.0
    targets[: stack.loss_rows] = stack.boxes[B, : stack.loss_rows] - wanted
    return CentralPath(stack._replace(q=0 * stack.q), ordering).least_squares(weights, targets)


def _smoothed_pilot(problem: Problem) -> Pilot | None:
    z, h, is_near = smoothing.minimise(problem)
    return Pilot(z.ravel(), SMOOTHED_WIDTH, bandwidths=h) if is_near.all() else None


def _subsample_pilot(problem: Problem) -> Pilot | None:
    """A rough optimum on a subsample, if the problem is large and its penalty can be divided."""
    terms, N = problem.terms, np.count_nonzero(problem.weights)
    individuals = matrix.individual_effects(problem)
    p = sum(block.matrix.shape[1] for block in problem.columns if block is not individuals)
    share, width = 0.8 * np.sqrt(p) / N ** (1 / 3), SUBSAMPLE_WIDTH  # Portnoy and Koenker's rate
    clusters = None
    if individuals is not None and share * N < ROWS_PER_EFFECT * individuals.matrix.size:
        clusters, share, width = individuals, 2 * share, CLUSTER_SAMPLE_WIDTH
    width /= np.sqrt(share)  # in the whole problem's standard errors
    if share > MAX_SUBSAMPLE or width * np.sqrt(p / N) > MAX_SUBSAMPLE_BAND or terms.P.nnz:
        return None

    observations, row_weights = _draw_subsample(problem, share, clusters)
    if len(observations) < ROWS_PER_COLUMN * p:
        return None
    b, lo, hi, kappa = terms.rows
    lo, hi = (np.where(row_weights > 0, side, 0.0) * row_weights for side in (lo, hi))
    rows = Rows(b, lo, hi, kappa / np.where(row_weights > 0, row_weights, 1.0))
    subsample = replace(problem, terms=replace(terms, rows=rows, q=terms.q * share))

    stack, ordering = stack_and_order(subsample, observations)
    path, bands = CentralPath(stack, ordering).start(), BandRule(subsample, stack)
    _follow_to_width(path, bands, ROUGH_WIDTH)
    return Pilot(path.z, width, bands.unit_errors, iterations=path.iterations)


def _draw_subsample(
    problem: Problem, share: float, clusters: Columns | None
) -> tuple[Array, Array]:
    """Observations, drawn singly or by individual, and a weight for each of the penalty's rows.

    That weight is the share, which keeps the penalty in proportion to the loss. But a row on one
    individual's effect counts in full if that individual is drawn, and otherwise not at all.
    """
    rng = np.random.default_rng(0)  # steers the work, not the answer
    A, N = problem.terms.A, len(problem.y)
    row_weights = np.full(A.shape[0], share)
    if clusters is None:
        observations = np.sort(rng.choice(N, int(share * N), replace=False, shuffle=False))
    else:
        n, sets = clusters.matrix.size, 1 if clusters.shared else len(problem.pieces.lo)
        is_drawn = rng.random(n) < share
        observations = np.flatnonzero(is_drawn[clusters.matrix.codes])
        effect = A.indices - clusters.start
        (entries,) = ((effect >= 0) & (effect < sets * n)).nonzero()
        rows = A.indptr.searchsorted(entries, side="right") - 1
        row_weights[rows] = is_drawn[effect[entries] % n]
    return observations[problem.weights[observations] > 0], row_weights
