"""The fusion penalty, which pulls effects towards one another."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import arguments
from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties.base import Penalty

MAX_ALL_PAIRS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Penalty):
    """``lam / n * Σ_{i<j} v_ij |α_i - α_j|``: the convex relaxation of grouped effects.

    The sum runs over all pairs, for up to 2,000 individuals, unless a graph is given:

    - ``neighbours=k`` links each individual to the next k in the order of ``initial``;
    - ``edges`` lists pairs of entity labels ``(i, j)``, or triples ``(i, j, v_ij)``, or is a dict
      from pairs to v_ij.

    ``adaptive=γ`` divides v_ij by ``|a_i - a_j|**γ``, where a is ``initial``: a column's name, or a
    Series or dict keyed by entity, and by default the effects of the within regression.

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
            arguments.count("neighbours", self.neighbours)
            if self.edges is not None:
                raise PenaltyError("Give Fused either neighbours= or edges=, not both.")
        if self.on != "effects":
            raise PenaltyError("Fused acts on the effects. Use Custom to fuse slopes.")
        if not self.adaptive >= 0:
            raise PenaltyError(f"adaptive is an exponent, zero or more, not {self.adaptive!r}.")
        if self.initial is not None and not (self.neighbours or self.adaptive):
            raise PenaltyError("initial= has no effect without neighbours= or adaptive=.")
        if self.edges is not None:
            object.__setattr__(self, "edges", _edge_table(self.edges))

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        i, j, v = self.graph(panel)
        if not len(v):
            return 0 * cp.sum(effects)
        differences = sparse.csr_array(
            (np.c_[v, -v].ravel(), np.c_[i, j].ravel(), 2 * np.arange(len(v) + 1)),
            shape=(len(v), panel.n_entities),
        )
        return cp.norm1(differences @ effects) / panel.n_entities

    def graph(self, panel: Panel) -> tuple[Array, Array, Array]:
        """The pairs (i, j) and their weights v."""
        n, v = panel.n_entities, np.ones(1)
        if self.neighbours or self.adaptive:
            a = self.first_step(panel)
        if self.edges is not None:
            i, j, v = self._listed(panel)
        elif self.neighbours:
            order = np.lexsort([panel.origin, np.round(a / typical_size(a - a.mean()), 9)])
            steps = range(1, self.neighbours + 1)
            i = np.concatenate([order[:-k] for k in steps])
            j = np.concatenate([order[k:] for k in steps])
        elif n > MAX_ALL_PAIRS:
            raise PenaltyError(
                f"All-pairs fusion takes up to {MAX_ALL_PAIRS:,} individuals, and there are {n:,}. "
                "Use a sparse graph, such as Fused(lam, neighbours=5)."
            )
        else:
            i, j = np.triu_indices(n, 1)
        if self.adaptive:  # the floor gives tied individuals a huge weight, not an infinite one
            floor = 1e-5 * typical_size(a - a.mean())
            v = v / np.maximum(np.abs(a[i] - a[j]), floor) ** self.adaptive
        return i, j, np.broadcast_to(v, i.shape)

    def first_step(self, panel: Panel) -> Array:
        """The initial effects a, which order the neighbours and set the adaptive weights."""
        if self.initial is None:
            return within_regression(panel)[0]
        return panel.per_entity(self.initial).astype(float)

    def _listed(self, panel: Panel) -> tuple[Array, Array, Array]:
        table, labels = self.edges, panel.source.entity_labels
        i, j = (labels.get_indexer(pd.Index(table.iloc[:, k])) for k in (0, 1))
        if len(unknown := np.flatnonzero((i < 0) | (j < 0))):
            edge = tuple(table.iloc[unknown[0], :2].tolist())
            raise PenaltyError(f"The edge {edge} names an individual who is not in the sample.")
        v = table.iloc[:, 2].to_numpy(float) if table.shape[1] == 3 else np.ones(len(i))
        if not (np.isfinite(v) & (v >= 0)).all():
            raise PenaltyError("Edge weights must be finite numbers, zero or more.")
        pairs = pd.DataFrame({"i": np.minimum(i, j), "j": np.maximum(i, j), "v": v})
        pairs = pairs.drop_duplicates()  # an edge listed in both directions is one edge
        if pairs.duplicated(["i", "j"]).any():
            raise PenaltyError("edges lists the same pair with two different weights.")
        upper = sparse.csr_array((pairs.v, (pairs.i, pairs.j)), shape=(len(labels),) * 2)
        # In a bootstrap draw, every copy of i is linked to every copy of j.
        drawn = sparse.triu((upper + upper.T)[panel.origin][:, panel.origin], 1).tocoo()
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
