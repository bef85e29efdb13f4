"""The columns of a design that the others, and some blocks of effects, explain exactly."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, cg

from pqr_cvx.arrays import Array, columns_of, median, triangular_factor, typical_size
from pqr_cvx.data import scaling
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Panel
from pqr_cvx.least_squares.absorb import Absorber, SweptDesign
from pqr_cvx.model.blocks import Block

FAR_ROW = 100  # typical deviations, past which a row is weighted down
MANY_DUMMIES = 2000  # sparse columns, past which iterating is quicker than a factor
MARGIN = 5  # what is left of a column is rounding error if within this many times that error's size
SAMPLE = 25  # rows for each column that usually show a design to be independent


class Relations(NamedTuple):
    """Column j of ``null`` holds coefficients whose fit the blocks absorb, in the user's units."""

    dependent: Array  # the term that each relation is solved for: its coefficient there is one
    null: Array  # terms by relations, with zeros for the terms that take no part
    exact: Array  # by relation: whether it holds exactly, and not just to the data's precision

    def where(self, chosen: Array) -> "Relations":
        return Relations(self.dependent[chosen], self.null[:, chosen], self.exact[chosen])

    def of(self, terms: Iterable[int]) -> "Relations":
        """Those that are solved for one of these terms."""
        wanted = set(terms)
        return self.where(np.array([j in wanted for j in self.dependent], bool))

    def besides(self, terms: Iterable[int]) -> "Relations":
        """Those that are solved for any other term."""
        return self.of(set(self.dependent).difference(terms))

    @property
    def involved(self) -> Array:
        """By term: whether it takes part in any relation."""
        return np.count_nonzero(self.null, axis=1) > 0


@cache
def _none(terms: int) -> Relations:
    return Relations(np.zeros(0, int), np.zeros((terms, 0)), np.zeros(0, bool))


def relations(panel: Panel, blocks: Sequence[Block], among: Array | None = None) -> Relations:
    """Each term that the blocks and the terms before it explain. ``among`` leaves others out.

    A base category counts as the last term. A block is not taken to absorb its own anchor.
    """
    chosen = None if among is None else among.tobytes()
    key = ("relations", *(block.name for block in blocks), chosen)
    return panel.remembered(key, lambda: _find(panel, blocks, among))


def _find(panel: Panel, blocks: Sequence[Block], among: Array | None) -> Relations:
    p = len(panel.terms)
    terms, anchors = range(p) if among is None else among.tolist(), {b.anchor for b in blocks}
    order = [j for j in terms if j not in anchors or _is_absorbed_anchor(panel, blocks, j)]
    if not order:
        return _none(p)
    is_dense = isinstance(panel.design, np.ndarray)
    if is_dense and among is None and _plainly_independent(panel, blocks, order):
        return _none(p)
    if (
        not is_dense
        and len(order) > MANY_DUMMIES
        and _recovers_any_coefficients(panel, blocks, order)
    ):
        return _none(p)
    order.sort(key=set(panel.source.spare).__contains__)
    found = _by_qr(panel, blocks, order) if is_dense else _by_gram(panel, Absorber(blocks), order)
    null = np.zeros((p, len(found.dependent)))
    null[order] = found.null
    return Relations(np.array(order)[found.dependent], null, found.exact)


def _is_absorbed_anchor(panel: Panel, blocks: Sequence[Block], term: int) -> bool:
    """Whether this is the x of a block g[x], which the remaining blocks absorb by themselves."""
    others = [block for block in blocks if block.anchor != term]
    if panel.terms[term] == INTERCEPT or not others:
        return False
    return len(relations(panel, others, among=np.array([term])).dependent) > 0


def _plainly_independent(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> bool:
    """The quick answer for a well-conditioned design, which nearly every design is."""
    if len(columns) > len(panel.y):
        return False
    noise = panel.source.noise
    error = 0.0 if noise is None else (noise**2 @ panel.source.basis**2).take(columns).sum()
    least = max(scaling.ILL, MARGIN**2 * error) * panel.weights.sum()

    def is_enough(gram: Array) -> bool:
        return scaling.eigenvalues_exceed(gram.take(columns, axis=0).take(columns, axis=1), least)

    stride = len(panel.y) // (SAMPLE * len(columns))
    if not blocks and stride > 2:  # further rows could only raise the eigenvalues
        some = panel.design[::stride] * np.sqrt(panel.weights[::stride, None])
        if is_enough(some.T @ some):
            return True
    return is_enough(SweptDesign(panel, blocks).gram)


def _recovers_any_coefficients(panel: Panel, blocks: Sequence[Block], columns: list[int]) -> bool:
    """The quick answer for thousands of sparse columns, whose dense factor would take long.

    Least squares on the fit of random coefficients gives them back only if no relation holds.
    """
    Z, absorber = panel.design[:, columns], Absorber(blocks)
    back, size = Z.T.tocsr(), len(columns)
    gram = LinearOperator(
        (size, size), lambda b: back @ (panel.weights * absorber.residuals(Z @ b)), dtype=float
    )
    chosen = np.random.default_rng(0).normal(size=size)
    found, _ = cg(gram, gram @ chosen, rtol=1e-10, maxiter=500)
    return bool(np.abs(found - chosen).max() < 1e-6)


def _balanced(panel: Panel, order: list[int]) -> tuple[Array, Array, Array, Array]:
    """Row weights under which no row dominates, then Z = X T of unit size, T, and X's rounding.

    Dependence does not turn on the rows' weights, so the user's are set aside. One miscoded row
    would make its columns look alike, so rows far from the rest are weighted down.
    """
    X, used = columns_of(panel.X, order), panel.weights > 0
    rows: Any = slice(None) if used.all() else used
    middle, has_intercept = np.zeros(len(order)), panel.source.intercept and order[0] == 0
    if panel.source.intercept:
        first = 1 if has_intercept else 0
        middle[first:] = [median(column[rows]) for column in X.T[first:]]
    Z, farthest = X - middle, np.full(len(X), float(FAR_ROW))
    for column in Z.T:
        np.maximum(farthest, np.abs(column) / typical_size(column[rows]), out=farthest)
    weights = used / farthest**2
    weights /= weights.sum()
    size = np.sqrt(weights @ Z**2)
    size[size <= 1e-14 * np.abs(middle)] = np.inf  # a constant column leaves only rounding error
    T = np.diag(np.where(np.isfinite(size), 1 / size, 1.0))
    if has_intercept:
        T[0] -= middle * T.diagonal()
    noise = np.zeros(len(order)) if panel.source.noise is None else panel.source.noise[order]
    if noise.any():
        noise = noise * np.sqrt(weights @ X**2 / np.maximum((X**2).mean(axis=0), 1e-300))
    Z /= size
    return weights, Z, T, noise


def _by_qr(panel: Panel, blocks: Sequence[Block], order: list[int]) -> Relations:
    """Gram-Schmidt from left to right, on the triangular factor of the columns."""
    weights, Z, T, noise = _balanced(panel, order)
    balanced = replace(panel, weights=weights)
    absorber = Absorber([replace(block, panel=balanced) for block in blocks])
    R = triangular_factor(absorber.residuals(Z), weights)

    Q = np.zeros(R.shape, order="F")  # orthonormal, with Q[:, k] = R @ made[:, k]
    made = np.zeros((len(order), len(R)), order="F")
    rank, dependent, null, exact = 0, [], [], []
    for j in range(len(order)):
        rest, combination = R[:, j].copy(), np.eye(1, len(order), j)[0]
        for _ in range(2):  # a second pass restores the orthogonality that rounding lost
            along = Q[:, :rank].T @ rest
            rest -= Q[:, :rank] @ along
            combination -= made[:, :rank] @ along
        left = np.linalg.norm(rest)
        rounding = MARGIN * np.linalg.norm(noise * (T @ combination))
        if left > max(scaling.SINGULAR, rounding) and rank < len(R):
            Q[:, rank], made[:, rank] = rest / left, combination / left
            rank += 1
            continue
        combination[np.abs(combination) < max(1e-7, 100 * left)] = 0
        combination[j] = 1
        dependent.append(j)
        null.append(_in_user_units(combination, T) / T[j, j])
        exact.append(left <= scaling.SINGULAR)
    vectors = np.array(null).reshape(-1, len(order)).T
    return Relations(np.array(dependent, int), vectors, np.array(exact, bool))


def _in_user_units(combination: Array, T: Any) -> Array:
    """T @ combination, with zero for an intercept that is only the rounding of the centring."""
    user = T @ combination
    user[np.abs(user) <= 1e-9 * (abs(T) @ np.abs(combination))] = 0
    return user


def _by_gram(panel: Panel, absorber: Absorber, order: list[int]) -> Relations:
    """For a sparse design, whose dummies have no rounding error: a pivoted Cholesky factor."""
    Z, T = panel.design[:, order], panel.source.basis[order][:, order]
    gram = absorber.gram(Z, panel.weights)
    gram /= panel.weights.sum()
    gram = gram if gram.flags.f_contiguous else gram.T
    U, pivots, rank, _ = linalg.lapack.dpstrf(gram, tol=1e-10, overwrite_a=True)
    null = np.zeros((len(order), len(order) - rank), order="F")
    null[pivots[rank:] - 1, np.arange(null.shape[1])] = 1
    if null.size:
        head = U[:rank, :rank]
        null[pivots[:rank] - 1] = -linalg.solve_triangular(
            head, U[:rank, rank:], check_finite=False
        )
    dependent = np.zeros(null.shape[1], int)
    for k, vector in enumerate(null.T):  # solve each relation for its last term
        vector[np.abs(vector) < 1e-7 * np.abs(vector).max()] = 0
        dependent[k] = last = np.flatnonzero(vector)[-1]
        vector /= vector[last]
        others = np.setdiff1d(np.flatnonzero(np.abs(null[last]) > 1e-9), k)
        null[:, others] -= np.outer(vector, null[last, others])
    null[np.abs(null) < 1e-7] = 0
    user = _in_user_units(null, T)
    return Relations(dependent, user / T.diagonal()[dependent], np.ones(len(dependent), bool))
