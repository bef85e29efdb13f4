"""An affine cvxpy expression as a sparse matrix, without a call to cvxpy's compiler.

A penalty's data (a graph, weights, the design) lie in its affine parts. With those read here, what
is left for cvxpy holds no data, and is compiled once.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.model import atoms

PRODUCTS = (cp.multiply, cp.MulExpression, atoms.Quotient)
KNOWN = (*atoms.REARRANGEMENTS, *PRODUCTS, atoms.Addition, atoms.Negation, atoms.Sum)


class Map(NamedTuple):
    """M z + c: an expression's entries, column by column."""

    M: sparse.csr_array
    c: Array
    start: int | None = None  # if these are just consecutive entries of z, the first one's place

    def rows(self, at: Array) -> "Map":
        if len(at) == len(self.c) and (at == np.arange(len(at))).all():
            return self
        return Map(self.M[at], self.c[at])

    def times(self, matrix: Any) -> "Map":
        c = matrix @ self.c if self.c.any() else np.zeros(matrix.shape[0])
        if self.start is None:
            return Map(sparse.csr_array(matrix @ self.M), c)
        stored = matrix.data.copy(), matrix.indices + self.start, matrix.indptr.copy()
        return Map(sparse.csr_array(stored, (len(c), self.M.shape[1])), c)


def selection(start: int, count: int, width: int) -> Map:
    """``count`` consecutive entries of z."""
    at = np.arange(count + 1)
    M = sparse.csr_array((np.ones(count), start + at[:-1], at), (count, width))
    return Map(M, np.zeros(count), start)


def joined(maps: list[Map]) -> Map:
    if len(maps) == 1:
        return maps[0]
    return Map(sparse.vstack([m.M for m in maps], "csr"), np.concatenate([m.c for m in maps]))


def is_plain(variable: cp.Variable) -> bool:
    """Whether it has no attribute, such as nonneg=True, that only cvxpy can honour."""
    return all(value is None or value is False for value in variable.attributes.values())


def is_readable(node: Any) -> bool:
    """Whether ``read`` takes this expression."""
    if isinstance(node, cp.Variable):
        return is_plain(node)
    if node.is_constant() and not node.variables():
        return True
    if not isinstance(node, KNOWN) or not node.is_affine():
        return False
    if type(node) is cp.MulExpression and any(arg.ndim not in (1, 2) for arg in node.args):
        return False
    return all(map(is_readable, node.args))


def read(expression: Any, starts: Mapping[int, int], width: int) -> Map:
    """The expression, for a z of this width in which each variable, by its id, has its start."""
    known: dict[int, Map] = {}  # a difference of the fitted values meets their product twice

    def of(node: Any) -> Map:
        if isinstance(node, cp.Variable):
            return selection(starts[node.id], node.size, width)
        if not node.variables():
            return Map(sparse.csr_array((node.size, width)), _flat(node.value, node.shape))
        if not isinstance(node, PRODUCTS):
            return _combined(node, [of(arg) for arg in node.args])
        if id(node) not in known:
            side = 0 if node.args[0].variables() else 1
            known[id(node)] = _product(node, side, of(node.args[side]))
        return known[id(node)]

    found = of(expression)
    known.clear()  # the function refers to itself, and would hold these until the next collection
    return found


def _combined(node: Any, maps: list[Map]) -> Map:
    """An atom other than a product, from its arguments' maps."""
    if isinstance(node, atoms.Negation):
        return Map(-maps[0].M, -maps[0].c)
    if isinstance(node, atoms.Addition):
        full = [_spread(m, arg.shape, node.shape) for m, arg in zip(maps, node.args, strict=True)]
        first, *rest = [m.M for m in full if m.M.nnz] or [full[0].M]
        return Map(sum(rest, start=first), np.sum([m.c for m in full], axis=0))
    if isinstance(node, atoms.Sum):
        return maps[0].times(_adder(node.args[0].shape, node.axis))
    # The atom only moves entries about, so applying it to their positions shows where they go.
    positions, count = [], 0
    for arg in node.args:
        positions.append(count + _positions(arg.shape))
        count += arg.size
    return joined(maps).rows(np.ravel(atoms.applied(node, positions), "F").astype(int))


def _product(node: Any, side: int, inner: Map) -> Map:
    """A constant times ``inner``, which is the node's argument on this side."""
    constant, shape = node.args[1 - side].value, node.args[side].shape
    if isinstance(node, cp.multiply | atoms.Quotient):
        factors = _flat(constant, node.shape)
        factors = 1 / factors if isinstance(node, atoms.Quotient) else factors
        return _spread(inner, shape, node.shape).times(sparse.diags_array(factors, format="csr"))
    # vec(C X) = (I ⊗ C) vec(X), and vec(X C) = (C' ⊗ I) vec(X).
    C = constant if side == 1 else constant.T
    C = sparse.csr_array(C.reshape(1, -1) if C.ndim == 1 else C, dtype=float)
    copies = len(inner.c) // C.shape[1]
    if copies == 1:
        return inner.times(C)
    if side == 1:
        return inner.times(repeated(C, copies))
    return inner.times(sparse.kron(C, sparse.eye_array(copies), "csr"))


def repeated(C: sparse.csr_array, copies: int) -> sparse.csr_array:
    """I ⊗ C, at a tenth of the cost of ``sparse.kron``."""
    (rows, columns), k = C.shape, np.arange(copies)[:, None]
    indices, ends = (C.indices + k * columns).ravel(), (C.indptr[1:] + k * C.nnz).ravel()
    stored = np.tile(C.data, copies), indices, np.concatenate([[0], ends])
    return sparse.csr_array(stored, (copies * rows, copies * columns))


def _adder(shape: tuple[int, ...], axis: Any) -> sparse.csr_array:
    """The matrix that sums an array of this shape along an axis."""
    kept = np.zeros(shape).sum(axis, keepdims=True).shape
    target = np.broadcast_to(_positions(kept), shape).ravel("F")
    return sparse.csr_array((np.ones(len(target)), (target, np.arange(len(target)))))


def _spread(inner: Map, shape: tuple[int, ...], full: tuple[int, ...]) -> Map:
    return inner.rows(np.broadcast_to(_positions(shape), full).ravel("F"))


def _positions(shape: tuple[int, ...]) -> Array:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape, order="F")


def _flat(value: Any, shape: tuple[int, ...]) -> Array:
    value = dense(value) if sparse.issparse(value) else value
    return np.broadcast_to(np.asarray(value, float), shape).ravel("F")
