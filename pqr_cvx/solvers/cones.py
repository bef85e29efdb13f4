"""The cones that cvxpy compiles to: their layout in the rows of G, and membership tests."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Cones

NONE = Cones(np.zeros(0, np.int64))


class Family(NamedTuple):
    """``number`` cones of one kind and size, one after another.

    - "exponential": y exp(x / y) <= z;
    - "power": Π x_i ** exponents_i >= |z|;
    - "semidefinite": the lower triangle row by row, with √2 times each off-diagonal entry.
    """

    kind: str
    size: int
    number: int
    exponents: tuple[float, ...] = ()

    @property
    def side(self) -> int:
        """The order of a semidefinite cone's matrix."""
        return int(np.sqrt(2 * self.size))

    def centre(self) -> Array:
        """A point well inside one cone."""
        if self.kind == "semidefinite":
            return np.equal(*np.tril_indices(self.side)).astype(float)
        if self.kind == "power":
            return np.r_[np.ones(self.size - 1), 0.0]
        return np.array([-1.0, 1.0, 2.0])

    def from_dual(self) -> Any:
        """The linear map that takes the dual of one cone onto the cone itself."""
        if self.kind == "exponential":
            return sparse.csr_array([[1.0, -1, 0], [-1, 0, 0], [0, 0, 1]])
        if self.kind == "power":
            return sparse.diags_array(1 / np.r_[self.exponents, 1.0])
        return sparse.eye_array(self.size)

    def contains(self, points: Array) -> bool:
        """Whether each row of ``points`` lies in the cone."""
        if self.kind == "semidefinite":
            i, j = np.tril_indices(self.side)
            matrices = np.zeros((len(points), self.side, self.side))
            matrices[:, i, j] = points / np.where(i == j, 1, np.sqrt(2))
            return bool((np.linalg.eigvalsh(matrices) >= 0).all())
        if self.kind == "power":
            x, z = points[:, :-1], points[:, -1]
            return bool((x >= 0).all() and ((x**self.exponents).prod(axis=1) >= abs(z)).all())
        x, y, z = points.T
        return bool((y > 0).all() and (z > 0).all() and (x <= y * np.log(z / y)).all())


def sizes(cones: Cones) -> Array:
    """The number of rows of each cone."""
    other = [np.full(family.number, family.size) for family in cones.other]
    return np.concatenate([cones.second_order, *other])


def largest_semidefinite(cones: Cones) -> int:
    """The order of the largest semidefinite cone, or zero if there is none."""
    return max((family.side for family in cones.other if family.kind == "semidefinite"), default=0)


def totals(cones: Cones, values: Array) -> Array:
    """Each cone's sum of its rows' values."""
    lengths = sizes(cones)
    return np.add.reduceat(values, np.cumsum(lengths) - lengths)


def centre(cones: Cones) -> Array:
    """A point well inside all the cones."""
    point = np.zeros(cones.second_order.sum())
    point[_heads(cones)] = 1
    return np.concatenate([point, *(np.tile(f.centre(), f.number) for f in cones.other)])


def from_dual(cones: Cones) -> Any:
    """The linear map that takes the dual cones onto the cones."""
    other = [sparse.kron(sparse.eye_array(f.number), f.from_dual()) for f in cones.other]
    return sparse.block_diag([sparse.eye_array(cones.second_order.sum()), *other], "csr")


def contain(cones: Cones, point: Array, tolerance: float) -> bool:
    """Whether the point lies in each cone, to a tolerance relative to its entries in that cone."""
    lengths = sizes(cones)
    size = 1 + np.maximum.reduceat(np.abs(point), np.cumsum(lengths) - lengths)
    nudged = point + tolerance * np.repeat(size, lengths) * centre(cones)
    if len(cones.second_order):
        heads, squares = _heads(cones), nudged[: cones.second_order.sum()] ** 2
        squares[heads] = 0
        if (nudged[heads] < np.sqrt(np.add.reduceat(squares, heads))).any():
            return False
    return all(family.contains(points) for family, points in _by_family(cones, nudged))


def _heads(cones: Cones) -> Array:
    """The first row of each second-order cone, which bounds the norm of its other rows."""
    return np.cumsum(cones.second_order) - cones.second_order


def _by_family(cones: Cones, point: Array) -> Iterator[tuple[Family, Array]]:
    start = cones.second_order.sum()
    for family in cones.other:
        yield family, point[start : start + family.number * family.size].reshape(family.number, -1)
        start += family.number * family.size
