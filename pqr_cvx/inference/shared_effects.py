"""Our test of whether individuals differ in spread, which effects shared by quantiles rule out.

The change in the residual between two rows of one individual is free of that individual's effect.
If individuals differ in level only, its size depends on the regressors in those two rows, and on
nothing else about the individual. What they leave of it, e, gives two kinds of zero moment:

    Σ_t e_it m_it                    m is what they leave of the individual's mean of a regressor
    Σ_early e_it × Σ_late e_it       the persistence of its spread, whatever the cause

It is a spread that follows a regressor's mean which biases that regressor's slope. No effect is
estimated, so the moments hold in short panels too.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pqr_cvx import arrays
from pqr_cvx.arrays import Array, dense, rows_of, times_rows
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference.wald import TestResult, hotelling
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.model import blocks

MOST_TERMS = 300
CAP = np.array([0.9])  # sizes are capped at this quantile, so that no outlier decides
SIGNIFICANCE = 0.01  # of the check in a summary, over all the terms together
MATERIAL = 0.02  # the least ``variation`` that it reports


class SpreadMoments(NamedTuple):
    """Each individual's part in the moments. Those with fewer than three rows are left out."""

    terms: Array  # the names of those whose means are looked at
    on_means: Array  # individuals by those terms
    persistence: Array  # by individual
    variation: Array  # by term: the change in spread for one sd of m, as a share of the mean spread

    def suspects(self) -> list[str]:
        """The terms whose means the spread follows, both clearly and by enough to matter."""
        critical = -special.ndtri(SIGNIFICANCE / 2 / max(len(self.terms), 1))
        clear = np.abs(self.on_means.sum(axis=0)) > critical * np.linalg.norm(self.on_means, axis=0)
        return self.terms[clear & (np.abs(self.variation) > MATERIAL)].tolist()

    def test(self) -> TestResult:
        """Hotelling's test that every moment has a mean of zero."""
        # Differences in spread can only raise the persistence, so a fall is no evidence.
        persistence = self.persistence - min(self.persistence.mean(), 0)
        if len(self.terms) > len(persistence) / 2:
            raise InferenceError(
                f"{len(persistence):,} individuals with three or more rows are too few to compare "
                f"their spreads along {len(self.terms)} terms. Name fewer with terms=."
            )
        if persistence.any():
            claim = "Individuals differ in level only"
        elif len(self.terms):
            claim = "Individuals' spreads do not follow the regressors' means"
        else:
            raise InferenceError(
                "Individuals have the same means of every regressor, so this test needs time= and "
                "four or more periods."
            )
        return hotelling(claim, np.column_stack([self.on_means, persistence]))


def moments(panel: Panel, estimate: Estimate, skipped: Collection[str] = ()) -> SpreadMoments:
    """The moments of a fit, without those for the means of the ``skipped`` terms."""
    names, X = _regressors(panel, estimate)
    r = _mean_residuals(panel, estimate)
    pairs, earlier, later = _neighbours(panel, r)
    size = _capped(np.abs(r[later] - r[earlier]), pairs.weights, estimate.tolerance)

    # Blocks that vary by quantile let the spread differ between their levels.
    varying = [f for f in panel.factors if np.ndim(estimate.blocks.get(f.name, 0)) == 2]
    ends = [replace(f.at(earlier), name=f"earlier {f.name}") for f in varying]
    ends += [f.at(later) for f in varying]
    swept = Absorber([blocks.further(pairs, factor) for factor in ends]).residuals

    w, controls = pairs.weights, swept(rows_of(X, earlier) + rows_of(X, later))
    size_left, means = swept(size), swept(rows_of(panel.means(X), panel.entity[later]))
    index = X @ _regression(size_left, controls, w)
    controls = np.hstack([controls, swept(_curvature(index, earlier, later))])
    targets = np.hstack([size_left[:, None], means])
    left = targets - (_regression(targets, controls, w).T @ controls.T).T
    e, m = w * left[:, 0], left[:, 1:]

    spreads = np.sqrt(w @ m**2 / w.sum())
    kept = (spreads > 1e-5) & [name not in skipped for name in names]
    on_means = pairs.sums(e[:, None] * m)[:, kept]
    variation = on_means.sum(axis=0) / spreads[kept] / (w @ size)
    return SpreadMoments(names[kept], on_means, _persistence(pairs, e), variation)


def _mean_residuals(panel: Panel, estimate: Estimate) -> Array:
    """Their mean over the quantiles. A coefficient that is NaN counts as zero."""
    r = panel.y.copy()
    for block, values in estimate.laid_out(panel):
        mean = np.nan_to_num(values).reshape(block.size, -1).mean(axis=1, keepdims=True)
        r -= block.fitted(mean)[:, 0]
    return r


def _regressors(panel: Panel, estimate: Estimate) -> tuple[Array, Array]:
    """The terms' names and standardised columns. Of many, only those in the fit."""
    used: Array = (estimate.params != 0).sum(axis=1) > 0
    used |= len(panel.terms) <= MOST_TERMS
    used[0] = True
    if used.sum() > MOST_TERMS:
        raise InferenceError(f"Spreads are compared in models of up to {MOST_TERMS} terms.")
    X = rows_of(dense(panel.source.X[:, used]), panel.rows)
    return np.array(panel.terms)[used], scaling.standardise(X, intercept=True)[0]


def _neighbours(panel: Panel, r: Array) -> tuple[Panel, Array, Array]:
    """A panel with a row for each two rows in sequence, and the earlier and the later of those."""
    order = np.arange(len(r))
    if not panel.source.chronological:
        # Such rows are sorted by outcome. Shuffle them by a rule that ignores labels and units.
        keys = np.empty(len(r))
        keys[np.lexsort([r, panel.y])] = np.random.default_rng(0).random(len(r))
        order = np.argsort(panel.entity + keys, kind="stable")
    follows = (panel.sizes > 2)[panel.entity]
    follows[panel.starts[:-1]] = False
    if not follows.any():
        raise InferenceError("Comparing spreads needs individuals with three or more rows.")
    earlier, later = np.roll(order, 1)[follows], order[follows]
    weights = (panel.weights[earlier] + panel.weights[later]) / 2
    return replace(panel.keep(follows), weights=weights), earlier, later


def _capped(size: Array, weights: Array, zero: float) -> Array:
    moved = size > zero
    if not moved.any():
        raise InferenceError(
            "The residuals do not vary within individuals, so they have no spread."
        )
    return np.minimum(size, arrays.quantiles(size[moved], weights[moved], CAP))


def _regression(targets: Array, controls: Array, weights: Array) -> Array:
    weighted = times_rows(weights, controls).T
    return np.linalg.lstsq(weighted @ controls, weighted @ targets, rcond=1e-12)[0]


def _curvature(index: Array, earlier: Array, later: Array) -> Array:
    """Functions of two rows' fitted spreads, since the size of a change is not linear in them."""
    centred = index - arrays.median(index)
    bounded = np.tanh(centred / (3 * arrays.typical_size(centred)))
    a, b = bounded[earlier], bounded[later]
    total, product = a + b, a * b
    return np.array([total, total**2, product, total**2 * total, total * product]).T


def _persistence(pairs: Panel, e: Array) -> Array:
    """Each individual's early e times its late e. A change between them keeps their rows apart.

    Without the order of time, serial correlation would pass for it, so it is then left at zero.
    """
    if not pairs.source.chronological or not (long := pairs.sizes > 2).any():
        return np.zeros(pairs.n_entities)
    place = pairs.place
    middle = ((pairs.sizes - 1) // 2)[pairs.entity]
    early, late = pairs.sums(e * (place < middle)), pairs.sums(e * (place > middle))
    products = (early - early[long].mean()) * (late - late[long].mean())
    return np.where(long, products / pairs.sums(pairs.weights), 0)
