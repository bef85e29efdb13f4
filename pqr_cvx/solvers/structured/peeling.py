"""L D L' of a large sparse matrix: peel off unlinked unknowns in rounds, then factorise the core.

Workers are not linked to each other, so one round takes them all, and later rounds take small
firms. What is left is the core.
"""

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import cores
from pqr_cvx.solvers.structured.limits import DENSE_RATE
from pqr_cvx.solvers.structured.skyline import EMPTY, NOISE


class Peeled:
    """``factorise`` and ``solve`` take the unknowns in ``order``."""

    def __init__(self, graph: sparse.csr_array) -> None:
        left, taken = np.arange(graph.shape[0]), []
        graph = sparse.csr_array(graph + sparse.eye_array(len(left))).astype(bool)
        while len(left):
            chosen = _unlinked(graph)
            if not _worth_a_round(graph, chosen):
                break
            taken.append(left[chosen])
            left, rest = left[~chosen], graph[~chosen]
            graph = rest[:, ~chosen] + rest[:, chosen] @ rest[:, chosen].T
        self.order, self.counts = np.concatenate([*taken, left]), [len(part) for part in taken]
        self.core = cores.choose(graph)

    def factorise(self, S: sparse.csr_array, sizes: Array) -> None:
        """sizes is the diagonal of S. Each pivot shares its sign, or is lost in rounding."""
        self.rounds = []
        for count in self.counts:
            size, sizes = sizes[:count], sizes[count:]
            pivots = np.where(size == EMPTY, EMPTY, S.diagonal()[:count])
            inverse = np.divide(1, pivots, out=np.zeros(count), where=pivots / size > NOISE)
            links = S[:count, count:]
            lower = links.T.tocsr()
            lower.data *= inverse[lower.indices]
            self.rounds.append((inverse[:, None], lower, lower.T))
            S = S[count:, count:] - lower @ links
        self.core.factorise(S, sizes)

    def solve(self, g: Array) -> Array:
        """inv(S) g, for a matrix g."""
        x = rest = np.array(g, order="C")
        for inverse, lower, _ in self.rounds:
            own, rest = rest[: len(inverse)], rest[len(inverse) :]
            rest -= lower @ own
            own *= inverse
        at = len(x) - len(rest)
        if rest.size:
            rest[:] = self.core.solve(rest)
        for inverse, _, upper in reversed(self.rounds):
            x[at - len(inverse) : at] -= upper @ x[at:]
            at -= len(inverse)
        return x


def _unlinked(graph: sparse.csr_array) -> Array:
    """Unknowns with few links, and none to each other. The graph has its diagonal."""
    size, degree = graph.shape[0], np.diff(graph.indptr)
    key = degree + np.random.default_rng(0).permutation(size) / size
    key[degree > max(min(size / 16, 2 * np.median(degree)), 4)] = np.inf
    chosen = np.zeros(size, bool)
    for _ in range(4):
        least = np.minimum.reduceat(key[graph.indices], graph.indptr[:-1])
        chosen |= (key == least) & (key < np.inf)
        key[graph @ chosen] = np.inf
    return chosen


def _worth_a_round(graph: sparse.csr_array, chosen: Array) -> bool:
    size, degrees = len(chosen), np.diff(graph.indptr)[chosen].astype(float)
    if chosen.mean() < 0.03:
        return False
    if size > cores.SMALL:  # the core should stay sparse
        return bool(chosen.mean() > 0.3 or degrees @ degrees < 8 * degrees.sum())
    saved = (size**3 - (size - len(degrees)) ** 3) / 6 / DENSE_RATE
    return bool(saved > 3e-4 + 2e-8 * graph.nnz + 1e-8 * degrees @ degrees)
