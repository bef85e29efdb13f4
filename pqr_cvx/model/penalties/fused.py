"""The fusion penalty, which pulls effects towards one another."""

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
from pqr_cvx.model.penalties.base import Penalty
from pqr_cvx.model.penalties.norms import aligned
from pqr_cvx.model.penalties.stepped import Earlier, Stepped, positions

MAX_DIFFERENCES = 2_000_000  # edges times quantiles. All pairs of 2,000 levels are just under it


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
class OnGraph(Penalty):
    """Fusion along a graph that was made for one particular panel."""

    graph: Graph = field(kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return self.graph.expression(effects)


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Stepped):
    """``lam / n * Σ_{i<j} v_ij |α_i - α_j|``: the convex relaxation of grouped effects.

    The sum runs over all pairs, for up to 2,000 individuals, unless a graph is given:

    - ``neighbours=k`` links each individual to the next k in the order of ``initial``;
    - ``edges`` lists pairs of entity labels ``(i, j)``, or triples ``(i, j, v_ij)``, or is a dict
      from pairs to v_ij.

    ``adaptive=γ`` divides v_ij by ``|a_i - a_j|**γ``, where a is ``initial``: a column's name, or a
    Series or dict keyed by entity. By default a is a first fit with next to no penalty, which every
    draw and fold repeats. With ``on=``, read a block's levels, or the slopes, for individuals.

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
    def has_steps(self) -> bool:
        """Whether a first fit must order the neighbours or set the weights."""
        return self.initial is None and bool(self.neighbours or self.adaptive)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        """The sum over the graph. If a first fit is to make the graph, the lasso stands in."""
        self.require_room(panel, effects.size // effects.shape[0])
        if self.has_steps and self.edges is None:
            return cp.norm1(effects)
        a = positions(self.on, panel).astype(float)  # any distinct values, if none are given
        if self.initial is not None:
            a = aligned(self.initial, self.on, panel).astype(float)
        return self.graph(panel, a, np.ones(len(a))).expression(effects)

    def after(self, fit: Earlier) -> Penalty:
        """Fusion along the graph that the first fit gives, averaged over its quantiles."""
        graph = self.graph(fit.levels, fit.values @ fit.weights, fit.copies)
        return OnGraph(self.lam, on=self.on, graph=graph)

    def graph(self, panel: Panel, a: Array, copies: Array) -> Graph:
        """The pairs and their weights, from the initial values a of the levels that have copies."""
        present, v = np.flatnonzero(copies), np.ones(1)
        size = typical_size(a - weighted_median(a, copies), copies)
        if self.edges is not None:
            i, j, v = self._listed(panel)
        elif self.neighbours:
            keys = np.array([positions(self.on, panel), np.round(a / size, 6)])
            order = present[np.lexsort(keys[:, present])]
            gaps = range(1, min(self.neighbours, len(a)) + 1)
            i = np.concatenate([order[:-k] for k in gaps])
            j = np.concatenate([order[k:] for k in gaps])
        else:
            i, j = (present[ends] for ends in np.triu_indices(len(present), 1))
        if self.adaptive:  # the floor gives tied individuals a huge weight, not an infinite one
            v = v / np.maximum(np.abs(a[i] - a[j]), 1e-5 * size) ** self.adaptive
        return Graph(i, j, np.broadcast_to(v, i.shape))

    def require_room(self, panel: Panel, columns: int) -> None:
        """Refuse more differences than memory can hold."""
        n = len(positions(self.on, panel))
        k = min(self.neighbours or n, n - 1)
        edges = k * n - k * (k + 1) // 2 if self.edges is None else len(self.edges)
        if edges * columns > MAX_DIFFERENCES:
            at = f" at each of {columns} quantiles" if columns > 1 else ""
            raise PenaltyError(
                f"{self!r} would fuse {edges:,} pairs{at}, and the limit is {MAX_DIFFERENCES:,} in "
                "all, which is all pairs of 2,000 individuals. Use a sparser graph, such as "
                "Fused(lam, neighbours=5)."
            )

    def _listed(self, panel: Panel) -> tuple[Array, Array, Array]:
        table, labels = self.edges, panel.source.entity_labels
        unknown = "an individual" if self.on == "effects" else f"a level of {self.on}"
        if self.on == "slopes":
            labels, unknown = pd.Index(panel.terms[panel.source.intercept :]), "a slope"
        i, j = (labels.get_indexer(pd.Index(table.iloc[:, k].tolist())) for k in (0, 1))
        if len(strays := np.flatnonzero((i < 0) | (j < 0))):
            edge = tuple(table.iloc[strays[0], :2].tolist())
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
        origin = positions(self.on, panel)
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
