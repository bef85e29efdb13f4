"""The fused lasso on a graph (Tibshirani et al. 2005), which shrinks effects towards each other."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array, typical_size, weighted_median
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties.adaptive import Adaptive, Pilot
from pqr_cvx.model.penalties.base import (
    OnLevels,
    Penalty,
    aligned,
    level_positions,
    penalized_terms,
)

MAX_DIFFERENCES = 2_000_000  # edges times quantiles. All pairs of 2,000 levels are just under it
LEAST_GAP = 1e-5  # between initial values, relative to their scale: it caps the adaptive weights


class Graph(NamedTuple):
    """Pairs (i, j) of levels, by position, and their weights v."""

    i: Array
    j: Array
    v: Array

    def expression(self, effects: cp.Expression) -> cp.Expression:
        """(1/n) Σ v_ij |α_i - α_j|."""
        (i, j, v), n = self, effects.shape[0]
        if not len(v):
            return 0 * cp.sum(effects)
        entries, ends = np.column_stack([v, -v]) / n, np.column_stack([i, j])
        stored = entries.ravel(), ends.ravel(), 2 * np.arange(len(v) + 1)
        return cp.norm1(sparse.csr_array(stored, shape=(len(v), n)) @ effects)


@dataclass(frozen=True, eq=False, repr=False)
class OnGraph(OnLevels):
    """Fusion along a graph that was made for one particular panel."""

    graph: Graph = field(kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return self.graph.expression(self.joined(effects, panel))


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Adaptive):
    r"""The fused lasso, over all pairs or a graph: the convex relaxation of grouped effects.

    .. math:: \frac{λ}{n} \sum_{i<j} \frac{v_{ij} |α_i - α_j|}{|a_i - a_j|^γ}

    Parameters
    ----------
    lam, on
        As in ``Penalty``. A block that varies by quantile is fused at each quantile.
    neighbours : int, optional
        Link each individual to this many that follow it in the order of a.
    edges : list or dict, optional
        Pairs of labels ``(i, j)``, triples ``(i, j, v_ij)``, or a dict from pairs to weights.
    adaptive : float
        γ.
    initial : str, Series or dict, optional
        a, as a column's name or keyed by entity. Draws and folds hold it fixed, so it must not come
        from y. The default is the pilot estimate of ``Reweighted``, averaged over the quantiles.

    Notes
    -----
    The limit is 2,000,000 pairs times quantiles, which is all pairs of 2,000 shared effects.

    References
    ----------
    Tibshirani, Saunders, Rosset, Zhu and Knight (2005), Sparsity and smoothness via the fused
    lasso, *J. Royal Statistical Society B* 67.

    Examples
    --------
    >>> pq.Fused(5.0, neighbours=5)
    Fused(5, neighbours=5)
    """

    neighbours: int | None = field(default=None, kw_only=True)
    edges: Any = field(default=None, kw_only=True)
    adaptive: float = field(default=0, kw_only=True)
    initial: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.neighbours is not None:
            validation.count("neighbours", self.neighbours)
            if self.edges is not None:
                raise PenaltyError("Give Fused either neighbours= or edges=, not both.")
        if not isinstance(self.adaptive, Real) or not 0 <= self.adaptive < np.inf:
            raise PenaltyError(f"adaptive is an exponent, zero or more, not {self.adaptive!r}.")
        if self.initial is not None and not (self.neighbours or self.adaptive):
            raise PenaltyError("initial= has no effect without neighbours= or adaptive=.")
        if self.edges is not None:
            object.__setattr__(self, "edges", _edge_table(self.edges))

    @property
    def is_adaptive(self) -> bool:
        """Whether a pilot estimate must order the neighbours or set the weights."""
        return self.initial is None and bool(self.neighbours or self.adaptive)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        """The sum over the graph. If that needs a pilot estimate, only the pilot fit's lasso."""
        effects = self.joined(effects, panel)
        self.check_size(panel, effects.size // effects.shape[0])
        if self.is_adaptive and self.edges is None:
            return cp.norm1(effects)
        a = level_positions(self.on, panel).astype(float)  # any distinct values, if none are given
        if self.initial is not None:
            a = aligned(self.initial, self.on, panel).astype(float)
        return self.graph(panel, a, np.ones(len(a))).expression(effects)

    def given(self, pilot: Pilot) -> Penalty:
        """Fusion along the graph of the pilot estimate, averaged over the quantiles."""
        graph = self.graph(pilot.levels, pilot.values @ pilot.quantile_weights, pilot.counts)
        return OnGraph(self.lam, on=self.on, graph=graph)

    def graph(self, panel: Panel, a: Array, counts: Array) -> Graph:
        """The pairs and their weights, from initial values a. A count of zero omits a level."""
        present, v = np.flatnonzero(counts), np.ones(1)
        size = typical_size(a - weighted_median(a, counts), counts)
        if self.edges is not None:
            i, j, v = self._listed_edges(panel)
        elif self.neighbours:
            # Rounding lets the sample's order, and not the solver's error, break ties in a.
            keys = np.array([level_positions(self.on, panel), np.round(a / size, 6)])
            order = present[np.lexsort(keys[:, present])]
            gaps = range(1, min(self.neighbours, len(a)) + 1)
            i = np.concatenate([order[:-k] for k in gaps])
            j = np.concatenate([order[k:] for k in gaps])
        else:
            i, j = (present[ends] for ends in np.triu_indices(len(present), 1))
        if self.adaptive:
            v = v / np.maximum(np.abs(a[i] - a[j]), LEAST_GAP * size) ** self.adaptive
        return Graph(i, j, np.broadcast_to(v, i.shape))

    def check_size(self, panel: Panel, columns: int) -> None:
        """Refuse more differences than memory can hold."""
        n = len(level_positions(self.on, panel))
        k = min(self.neighbours or n, n - 1)
        edges = k * n - k * (k + 1) // 2 if self.edges is None else len(self.edges)
        if edges * columns > MAX_DIFFERENCES:
            at = f" at each of {columns} quantiles" if columns > 1 else ""
            raise PenaltyError(
                f"{self!r} would fuse {edges:,} pairs{at}, and the limit is {MAX_DIFFERENCES:,} in "
                "all, which is all pairs of 2,000 individuals. Use a sparser graph, such as "
                "Fused(lam, neighbours=5)."
            )

    def _listed_edges(self, panel: Panel) -> tuple[Array, Array, Array]:
        """The user's edges and their weights, by position in this panel."""
        table, labels = self.edges, panel.source.entity_labels
        unknown = "an individual" if self.on == "effects" else f"a level of {self.on}"
        if terms := penalized_terms(self.on, panel):
            labels, unknown = pd.Index(terms), "a slope"
        i, j = (labels.get_indexer(pd.Index(table.iloc[:, k].tolist())) for k in (0, 1))
        if len(missing := np.flatnonzero((i < 0) | (j < 0))):
            edge = tuple(table.iloc[missing[0], :2].tolist())
            raise PenaltyError(f"The edge {edge} names {unknown} that is not in the sample.")
        v = table.iloc[:, 2].to_numpy(float) if table.shape[1] == 3 else np.ones(len(i))
        if not (np.isfinite(v) & (v >= 0)).all():
            raise PenaltyError("Edge weights must be finite numbers, zero or more.")
        pairs = pd.DataFrame({"i": np.minimum(i, j), "j": np.maximum(i, j), "v": v})
        pairs = pairs.drop_duplicates()  # an edge listed in both directions is one edge
        if pairs.duplicated(["i", "j"]).any():
            raise PenaltyError("edges lists the same pair with two different weights.")
        upper = sparse.csr_array((pairs.v, (pairs.i, pairs.j)), shape=(len(labels),) * 2)
        # In a bootstrap draw, every copy of i is linked to every copy of j.
        origin = level_positions(self.on, panel)
        drawn = sparse.triu((upper + upper.T)[origin][:, origin], 1).tocoo()
        return drawn.row, drawn.col, drawn.data


def _edge_table(edges: Any) -> pd.DataFrame:
    """The edges, read once: an iterator would be empty by the second fit."""
    if isinstance(edges, dict) and all(isinstance(pair, tuple) for pair in edges):
        edges = [(*pair, weight) for pair, weight in edges.items()]
    elif isinstance(edges, Iterable) and not isinstance(edges, dict | pd.DataFrame):
        edges = list(edges)
    table = pd.DataFrame(edges, copy=True) if isinstance(edges, Iterable) else pd.DataFrame()
    if table.shape[1] not in (2, 3):
        raise PenaltyError("edges must list pairs (i, j) or triples (i, j, weight).")
    return table
