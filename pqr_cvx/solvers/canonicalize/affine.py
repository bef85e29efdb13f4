"""An affine cvxpy expression as a sparse matrix, without a call to cvxpy's compiler.

A penalty's data (a graph, weights, the design) lie in its affine parts. With those read here, what
is left for cvxpy holds no data, and is compiled once for all draws and folds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.model import cvxpy_internals as internals

PRODUCTS = (cp.multiply, cp.MulExpression, internals.Quotient)
READABLE = (
    *internals.REARRANGEMENTS,
    *PRODUCTS,
    internals.Addition,
    internals.Negation,
    internals.Sum,
)


class AffineMap(NamedTuple):
    """M z + c: an expression's entries, column by column."""

    M: sparse.csr_array
    c: Array

    def rows(self, at: Array) -> "AffineMap":
        if np.array_equal(at, np.arange(len(self.c))):
            return self
        return AffineMap(self.M[at], self.c[at])

    def premultiplied(self, matrix: Any) -> "AffineMap":
        return AffineMap(matrix @ self.M, matrix @ self.c)


def selection(entries: Array, width: int) -> AffineMap:
    """These entries of a z of this width."""
    count = len(entries)
    M = sparse.csr_array((np.ones(count), entries, np.arange(count + 1)), (count, width))
    return AffineMap(M, np.zeros(count))


def stacked(maps: list[AffineMap]) -> AffineMap:
    if len(maps) == 1:
        return maps[0]
    M = sparse.vstack([m.M for m in maps], "csr")
    return AffineMap(M, np.concatenate([m.c for m in maps]))


def is_readable(node: Any) -> bool:
    """Whether ``read`` takes this expression."""
    if isinstance(node, cp.Variable):
        return not internals.attributes(node)  # only cvxpy can honour one, such as nonneg=True
    if node.is_constant() and not node.variables():
        return True
    if not isinstance(node, READABLE) or not node.is_affine():
        return False
    if type(node) is cp.MulExpression and any(arg.ndim not in (1, 2) for arg in node.args):
        return False
    return all(map(is_readable, node.args))


def read(node: Any, starts: Mapping[int, int], width: int) -> AffineMap:
    """The expression, for a z of this width in which each variable, by its id, has its start."""
    if isinstance(node, cp.Variable):
        return selection(starts[node.id] + np.arange(node.size), width)
    if not node.variables():
        return AffineMap(sparse.csr_array((node.size, width)), _flat(node.value, node.shape))
    if isinstance(node, PRODUCTS):
        side = 0 if node.args[0].variables() else 1
        return _product(node, side, read(node.args[side], starts, width))
    maps = [read(arg, starts, width) for arg in node.args]
    if isinstance(node, internals.Negation):
        return AffineMap(-maps[0].M, -maps[0].c)
    if isinstance(node, internals.Addition):
        return _addition(node, maps)
    if isinstance(node, internals.Sum):
        return maps[0].premultiplied(_summation(node.args[0].shape, internals.axis(node)))
    return _rearrangement(node, maps)


def _product(node: Any, side: int, inner: AffineMap) -> AffineMap:
    """A constant times ``inner``, which is the node's argument on this side."""
    constant = node.args[1 - side].value
    if isinstance(node, cp.multiply | internals.Quotient):
        factors = _flat(constant, node.shape)
        factors = 1 / factors if isinstance(node, internals.Quotient) else factors
        inner = _broadcast(inner, node.args[side].shape, node.shape)
        return inner.premultiplied(sparse.diags_array(factors, format="csr"))
    # vec(C X) = (I ⊗ C) vec(X), and vec(X C) = (C' ⊗ I) vec(X).
    C = constant if side == 1 else constant.T
    C = sparse.csr_array(C.reshape(1, -1) if C.ndim == 1 else C, dtype=float)
    copies = len(inner.c) // C.shape[1]
    if copies == 1:
        return inner.premultiplied(C)
    eye = sparse.eye_array(copies)
    return inner.premultiplied(sparse.kron(*((eye, C) if side == 1 else (C, eye)), "csr"))


def _addition(node: Any, maps: list[AffineMap]) -> AffineMap:
    pairs = zip(maps, node.args, strict=True)
    first, *rest = (_broadcast(inner, arg.shape, node.shape) for inner, arg in pairs)
    return AffineMap(sum((m.M for m in rest), first.M), sum((m.c for m in rest), first.c))


def _rearrangement(node: Any, maps: list[AffineMap]) -> AffineMap:
    """An atom that only moves entries. Applied to their positions, it shows where each goes."""
    positions, count = [], 0
    for arg in node.args:
        positions.append(count + _positions(arg.shape))
        count += arg.size
    return stacked(maps).rows(np.ravel(internals.applied(node, positions), "F").astype(int))


def _summation(shape: tuple[int, ...], axis: Any) -> sparse.csr_array:
    """The matrix that sums an array of this shape along an axis."""
    summed_shape = np.zeros(shape).sum(axis, keepdims=True).shape
    target = np.broadcast_to(_positions(summed_shape), shape).ravel("F")
    return sparse.csr_array((np.ones(len(target)), (target, np.arange(len(target)))))


def _broadcast(inner: AffineMap, shape: tuple[int, ...], full: tuple[int, ...]) -> AffineMap:
    return inner.rows(np.broadcast_to(_positions(shape), full).ravel("F"))


def _positions(shape: tuple[int, ...]) -> Array:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape, order="F")


def _flat(value: Any, shape: tuple[int, ...]) -> Array:
    value = dense(value) if sparse.issparse(value) else value
    return np.broadcast_to(np.asarray(value, float), shape).ravel("F")
