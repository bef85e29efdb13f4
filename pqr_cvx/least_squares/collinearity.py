"""Linear dependencies: the terms that earlier terms and some blocks of effects explain exactly.

The blocks are partialled out first. A dense design is then examined by Gram-Schmidt from left to
right, and a sparse one by a pivoted Cholesky factor of its Gram matrix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, cg

from pqr_cvx.arrays import Array, columns_of, median, triangular_factor
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.scaling import eigenvalues_exceed
from pqr_cvx.least_squares.absorb import Absorber, PartialledDesign
from pqr_cvx.model.blocks import Block
from pqr_cvx.tolerances import ILL_CONDITIONED, MACHINE, SINGULAR, SOLVER, TINY

# A row this many typical deviations from the median is weighted down. One miscoded row would
# otherwise dominate its columns, and make them look collinear.
OUTLYING = 100
# A residual within this multiple of the data's own rounding error counts as zero. More would drop
# genuine terms from single-precision data, and less would keep collinear ones.
ROUNDING_MARGIN = 5
# Past this many sparse columns, conjugate gradients are quicker than a dense factor.
MANY_DUMMIES = 2000
# Subsamples with this many rows for each column are usually enough to confirm full rank.
ROWS_PER_COLUMN = 3, 25
# A Gram matrix squares the columns' errors, so its pivots cannot be trusted down to SINGULAR².
GRAM_PIVOT = 1e-10
# In a dependency among columns of unit size, a smaller coefficient is rounding error.
NEGLIGIBLE = 1e-7


class Dependencies(NamedTuple):
    """A basis for the coefficient vectors b whose fit Xb the blocks absorb, in the user's units."""

    dependent: Array  # by dependency: the term that it is solved for, whose coefficient is one
    vectors: Array  # terms by dependencies, with exact zeros for the terms that take no part
    exact: Array  # by dependency: whether it holds exactly, and not only to the data's precision

    @classmethod
    @cache
    def none(cls, terms: int) -> "Dependencies":
        return cls(np.zeros(0, int), np.zeros((terms, 0)), np.zeros(0, bool))

    @property
    def nullity(self) -> int:
        """The number of linearly independent dependencies."""
        return len(self.dependent)

    @property
    def involved(self) -> Array:
        """By term: whether it takes part in any dependency."""
        return np.count_nonzero(self.vectors, axis=1) > 0

    def where(self, chosen: Array) -> "Dependencies":
        """Those that a mask selects."""
        return Dependencies(self.dependent[chosen], self.vectors[:, chosen], self.exact[chosen])

    def solved_for(self, terms: Iterable[int]) -> "Dependencies":
        """Those that are solved for one of these terms."""
        wanted = set(terms)
        return self.where(np.array([j in wanted for j in self.dependent], bool))

    def besides(self, terms: Iterable[int]) -> "Dependencies":
        """Those that are solved for any other term."""
        return self.solved_for(set(self.dependent).difference(terms))


def dependencies(
    panel: Panel, blocks: Sequence[Block], among: Sequence[int] | None = None
) -> Dependencies:
    """Each term that the blocks and the terms before it explain. ``among`` leaves other terms out.

    A reference level counts as the last term. A block does not absorb its own alias: the
    intercept, or the x of g[x], which stands for the block's mean.
    """
    terms = range(len(panel.terms)) if among is None else tuple(among)
    key = ("dependencies", *(block.name for block in blocks), terms)
    return panel.cached(key, lambda: _find(panel, blocks, terms))


def is_well_conditioned(panel: Panel, blocks: Sequence[Block]) -> bool:
    """A quick test that a dense design has no ``dependencies``. If it fails, there may be some."""
    columns = _candidates(panel, blocks, range(len(panel.terms)))
    return isinstance(panel.design, np.ndarray) and _has_large_eigenvalues(panel, blocks, columns)


def _candidates(panel: Panel, blocks: Sequence[Block], terms: Sequence[int]) -> list[int]:
    """The terms without the aliases."""
    aliases = {block.alias for block in blocks}
    return [j for j in terms if j not in aliases or _other_blocks_absorb(panel, blocks, j)]


def _find(panel: Panel, blocks: Sequence[Block], terms: Sequence[int]) -> Dependencies:
    p, columns = len(panel.terms), _candidates(panel, blocks, terms)
    if not columns:
        return Dependencies.none(p)

    # Nearly every design has full rank, which is cheaper to confirm than dependencies are to find.
    if isinstance(panel.design, np.ndarray):
        # The scaled design may mix its columns, so it cannot speak for a subset of the terms.
        full_rank = len(terms) == p and _has_large_eigenvalues(panel, blocks, columns)
        if not full_rank and len(terms) == p and panel.multipliers is not None and blocks:
            # A draw has the sample's dependencies, and usually no others.
            known = dependencies(panel.original, [replace(b, panel=panel.original) for b in blocks])
            if _eigenvalues_clear(panel, blocks, columns) == len(columns) - known.nullity:
                return known
        search = _by_gram_schmidt
    else:
        full_rank = len(columns) > MANY_DUMMIES and _recovers_coefficients(panel, blocks, columns)
        search = _by_pivoted_cholesky
    if full_rank:
        return Dependencies.none(p)

    reference_levels = set(panel.source.reference_columns)
    columns.sort(key=lambda j: j in reference_levels)
    found = search(panel, blocks, columns)
    vectors = np.zeros((p, found.nullity))
    vectors[columns] = found.vectors
    return Dependencies(np.array(columns)[found.dependent], vectors, found.exact)


def _other_blocks_absorb(panel: Panel, blocks: Sequence[Block], alias: int) -> bool:
    """Whether this is the x of a block g[x], and the remaining blocks absorb it by themselves."""
    others = [block for block in blocks if block.alias != alias]
    if panel.terms[alias] == INTERCEPT or not others:
        return False
    return dependencies(panel, others, among=[alias]).nullity > 0


def _has_large_eigenvalues(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> bool:
    """Whether the least eigenvalue of X̃'WX̃ is well clear of the data's rounding error."""
    if not 0 < len(columns) <= len(panel.y):
        return False
    least = _least_eigenvalue(panel, columns)

    def passes(gram: Array) -> bool:
        if len(columns) < len(gram):
            gram = gram.take(columns, 0).take(columns, 1)
        return eigenvalues_exceed(gram, least)

    if blocks:
        return passes(PartialledDesign(panel, blocks).gram)
    # Try a subsample first, since more rows can only raise the eigenvalues.
    X, root = panel.design, np.sqrt(panel.weights)[:, None]
    strides = dict.fromkeys([*(len(X) // (n * len(columns)) or 1 for n in ROWS_PER_COLUMN), 1])
    subsamples = (X[::s] * root[::s] for s in strides)
    return any(passes(rows.T @ rows) for rows in subsamples)


def _eigenvalues_clear(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> int:
    """How many of those eigenvalues are well clear of it: a lower bound on the rank."""
    gram = PartialledDesign(panel, blocks).gram[np.ix_(columns, columns)]
    return int(np.count_nonzero(np.linalg.eigvalsh(gram) > _least_eigenvalue(panel, columns)))


def _least_eigenvalue(panel: Panel, columns: list[int]) -> float:
    source, least = panel.source, ILL_CONDITIONED
    if source.rounding_error is not None:
        variances = source.rounding_error**2 @ source.basis**2
        least = max(least, ROUNDING_MARGIN**2 * variances[columns].sum())
    return float(least * panel.weights.sum())


def _recovers_coefficients(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> bool:
    """Whether regressing Xb on X gives a random b back, which it does only if X has full rank."""
    X, absorber = panel.design[:, columns], Absorber(blocks)
    transposed = X.T.tocsr()

    def gram_times(b: Array) -> Array:
        return transposed @ (panel.weights * absorber.residuals(X @ b))

    gram = LinearOperator((len(columns), len(columns)), gram_times, dtype=float)
    b = np.random.default_rng(0).normal(size=len(columns))
    recovered, _ = cg(gram, gram @ b, rtol=GRAM_PIVOT, maxiter=500)
    return bool(np.abs(recovered - b).max() < SOLVER)


class _Standardised(NamedTuple):
    """Z = X T, whose columns have unit size under row weights that no outlier can dominate."""

    Z: Array
    T: Array
    weights: Array
    rounding_error: Array  # of each column of X, under those weights


def _standardise(panel: Panel, columns: list[int]) -> _Standardised:
    """Dependence is the same under any positive row weights, so the user's are set aside."""
    source, X, used = panel.source, columns_of(panel.X, columns), panel.weights > 0
    centre = np.zeros(len(columns))
    if source.intercept:
        centre[:] = [
            median(column[used]) if j else 0 for j, column in zip(columns, X.T, strict=True)
        ]
    Z = X - centre

    distance = np.full(len(X), float(OUTLYING))
    for column in Z.T:
        # The upper quartile, since a B-spline is almost zero on half of the rows.
        deviations = np.abs(column[used & (column != 0)])
        spread = np.quantile(deviations, 0.75, method="lower") if len(deviations) else 1.0
        np.maximum(distance, np.abs(column) / spread, out=distance)
    weights = used / distance**2
    weights /= weights.sum()

    size = np.sqrt(weights @ Z**2)
    constant = size <= MACHINE * np.abs(centre)
    Z[:, constant], size[constant] = 0, 1
    Z /= size
    T = np.diag(1 / size)
    if source.intercept and columns[0] == 0:
        T[0] -= centre / size

    precision = np.full(len(columns), np.finfo(float).eps)
    if source.rounding_error is not None:
        precision += source.rounding_error[columns] / np.sqrt((X**2).mean(axis=0)).clip(TINY)
    return _Standardised(Z, T, weights, precision * np.sqrt(weights @ X**2))


def _by_gram_schmidt(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> Dependencies:
    """For a dense design. It works on the columns' triangular factor R, which has few rows."""
    Z, T, weights, rounding_error = _standardise(panel, columns)
    reweighted = panel.with_weights(weights)
    absorber = Absorber([replace(block, panel=reweighted) for block in blocks])
    R = triangular_factor(absorber.residuals(Z), weights)

    Q = np.zeros(R.shape, order="F")  # an orthonormal basis for the independent columns so far
    C = np.zeros((len(columns), len(R)), order="F")  # its coefficients: Q = R C
    rank, dependent, vectors, exact = 0, [], [], []
    for j in range(len(columns)):
        residual, combination = R[:, j].copy(), np.eye(1, len(columns), j)[0]
        for _ in range(2):  # a second pass restores the orthogonality that rounding lost
            projection = Q[:, :rank].T @ residual
            residual -= Q[:, :rank] @ projection
            combination -= C[:, :rank] @ projection
        norm = np.linalg.norm(residual)
        error = np.linalg.norm(rounding_error * (T @ combination))
        if norm > max(SINGULAR, ROUNDING_MARGIN * error) and rank < len(R):
            Q[:, rank], C[:, rank] = residual / norm, combination / norm
            rank += 1
        else:
            # The coefficients of an inexact dependency are known only to a multiple of its norm.
            combination[np.abs(combination) < max(NEGLIGIBLE, 100 * norm)] = 0
            combination[j] = 1
            dependent.append(j)
            vectors.append(_in_user_units(combination, T) / T[j, j])
            exact.append(norm <= SINGULAR)
    by_column = np.array(vectors).reshape(-1, len(columns)).T
    return Dependencies(np.array(dependent, int), by_column, np.array(exact, bool))


def _by_pivoted_cholesky(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> Dependencies:
    """For a sparse design. Its dummies have no rounding error, so its Gram matrix will do."""
    gram = Absorber(blocks).gram(panel.design[:, columns], panel.weights)
    gram /= panel.weights.sum()
    gram = gram if gram.flags.f_contiguous else gram.T  # so that LAPACK needs no copy
    U, pivots, rank, _ = linalg.lapack.dpstrf(gram, tol=GRAM_PIVOT, overwrite_a=True)

    # In the pivots' order U = [U₁ U₂], and the columns of [-U₁⁻¹U₂; I] span the null space.
    independent, others = pivots[:rank] - 1, pivots[rank:] - 1
    vectors = np.zeros((len(columns), len(others)), order="F")
    vectors[others, np.arange(len(others))] = 1
    if len(others):
        U1, U2 = U[:rank, :rank], U[:rank, rank:]
        vectors[independent] = -linalg.solve_triangular(U1, U2, check_finite=False)
    dependent = _solve_for_last_terms(vectors)
    T = panel.source.basis[columns][:, columns]
    vectors = _in_user_units(vectors, T) / T.diagonal()[dependent]
    return Dependencies(dependent, vectors, np.ones(len(dependent), bool))


def _solve_for_last_terms(vectors: Array) -> Array:
    """Gauss-Jordan elimination in place, pivoting on each vector's last term. Return the pivots."""
    pivots = np.zeros(vectors.shape[1], int)
    for k, vector in enumerate(vectors.T):
        vector[np.abs(vector) < NEGLIGIBLE * np.abs(vector).max()] = 0
        pivots[k] = last = np.flatnonzero(vector)[-1]
        vector /= vector[last]
        others = np.setdiff1d(np.flatnonzero(np.abs(vectors[last]) > SINGULAR), k)
        vectors[:, others] -= np.outer(vector, vectors[last, others])
    vectors[np.abs(vectors) < NEGLIGIBLE] = 0
    return pivots


def _in_user_units(combination: Array, T: Any) -> Array:
    """T @ combination, with an exact zero where its terms cancel, as in the intercept they may."""
    user = T @ combination
    user[np.abs(user) <= SINGULAR * (abs(T) @ np.abs(combination))] = 0
    return user
