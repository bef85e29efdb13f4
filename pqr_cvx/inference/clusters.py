"""The groups of rows that inference takes to be independent of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, Indicators, lies_within, ranges
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError

Cluster = str | Sequence[str] | None  # what a user gives as cluster=
ROW = "row"


@dataclass(frozen=True, eq=False)
class Clusters:
    """Each row's cluster. With ``block``, they are periods in order, and neighbours may be tied."""

    codes: Array
    name: str
    block: int = 1

    @cached_property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def label(self) -> str:
        """Such as ``state (50)``, for a table's row."""
        blocks = f", blocks of {self.block}" if self.block > 1 else ""
        return f"{self.name} ({self.count:,}{blocks})"

    @property
    def unit(self) -> str:
        """What to call one of them."""
        return ROW if self.name == ROW else f"cluster of {self.name}"

    @cached_property
    def independent(self) -> "Clusters":
        """These clusters or, for blocks of periods, as many as fit end to end."""
        if self.block == 1:
            return self
        blocks = self.count // self.block
        return Clusters(self.codes * blocks // self.count, self.name)

    @cached_property
    def _members(self) -> Any:
        return Indicators(pd.factorize(self.codes)[0], self.count).tocsr().T

    @cached_property
    def _runs(self) -> Array:
        """The first row of each run of rows in one cluster."""
        return np.append(0, np.flatnonzero(self.codes[1:] != self.codes[:-1]) + 1)

    def sums(self, rows: Array) -> Array:
        """Each cluster's sum of a dense or sparse matrix's rows, in the order of first rows."""
        if self.count == len(self.codes):
            return rows
        if (
            isinstance(rows, np.ndarray)
            and rows.flags.f_contiguous
            and len(self._runs) == self.count
        ):
            return np.add.reduceat(rows.T, self._runs, axis=-1, dtype=float).T
        return self._members @ rows

    def contain(self, levels: Array) -> bool:
        """Whether each of these levels, given by row, lies within one cluster."""
        return self.block == 1 and lies_within(levels, self.codes)

    def crossed(self, other: "Clusters") -> "Clusters":
        """The cells that two clusterings share."""
        one, two = self.independent, other.independent
        cells = np.unique(one.codes * two.count + two.codes, return_inverse=True)[1]
        return Clusters(cells, f"{self.name}:{other.name}")


def listed(panel: Panel) -> Array:
    """The individuals in the order of their data, so that draws ignore their labels."""
    return np.argsort(panel.y[panel.starts[:-1]], kind="stable")


def individuals(panel: Panel) -> Clusters:
    name = panel.source.entity_labels.name
    places = np.empty(panel.n_entities, int)
    places[listed(panel)] = np.arange(len(places))
    return Clusters(places.repeat(panel.sizes), ROW if name is None else str(name))


def rows(panel: Panel) -> Clusters:
    return Clusters(np.arange(len(panel.y)), ROW)


def stated(panel: Panel, cluster: Cluster, block: int | None = None) -> tuple[Clusters, ...]:
    """One clustering, or two for two-way errors. By default, each individual is a cluster."""
    names = [] if cluster is None else _names(cluster)
    found = [_column(panel, name) for name in names] or [individuals(panel)]
    if block is not None:
        periods = panel.source.period_labels
        timed = periods is not None and periods.name in names
        if not timed and len(names) != 1:
            raise DataError(
                'block= counts periods. Name them, as in cluster="year", block=5. With two '
                "clusters, one must be the model's time=."
            )
        at = names.index(periods.name) if periods is not None and timed else 0
        found[at] = _periods(panel, names[at], validation.count("block", block))
    for clusters in found:
        if clusters.count < 2 * clusters.block:
            raise InferenceError(
                f"Standard errors need at least two individuals, clusters or blocks of periods, "
                f"and there is only {clusters.label}."
            )
    return tuple(found)


def _names(cluster: Cluster) -> list[str]:
    names: list[Any] = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    are_text = all(isinstance(name, str) for name in names)
    if not are_text or len(names) not in (1, 2) or len(set(names)) < len(names):
        raise DataError('cluster= names one column, or two different ones: ["id", "year"].')
    return names


def _column(panel: Panel, name: str) -> Clusters:
    order = listed(panel)
    at = ranges(panel.starts[order], panel.sizes[order])
    codes = np.empty(len(at), np.int64)
    codes[at] = pd.factorize(panel.column(name)[at])[0]
    if missing := int((codes < 0).sum()):
        raise DataError(f"Clustering needs a label on every row, and {name} lacks {missing:,}.")
    return Clusters(codes, name)


def _periods(panel: Panel, name: str, block: int) -> Clusters:
    source = panel.source
    if source.period_labels is not None and source.period_labels.name == name and source.timed:
        values = panel.period
    else:
        values = panel.column(name)
        if source.period_labels is not None or values.dtype.kind not in "iufM":
            raise DataError(
                f"block= joins consecutive periods, so {name} must be the model's time=, held as "
                "numbers, dates or an ordered Categorical."
            )
    return Clusters(np.unique(values, return_inverse=True)[1], name, block)


def only_over_time(panel: Panel) -> Array:
    """By term: whether it is the same for everyone in a period, and is not one period's dummy."""
    if panel.source.period is None or panel.n_entities < 2:
        return np.zeros(len(panel.terms), bool)
    period, X = panel.period, panel.source.X
    example = np.zeros(period.max() + 1, int)  # a row of each period
    example[period] = panel.rows
    present = example[np.bincount(period) > 0]
    timed = np.ravel((X[present] != 0).sum(axis=0)) > 1
    timed[0] &= not panel.source.intercept
    for at in (slice(200), slice(None)):  # the first few rows rule out most terms
        if timed.any():
            left = X[:, timed]
            differs = left[example[period[at]]] != left[panel.rows[at]]
            timed[timed] = np.ravel(differs.sum(axis=0)) == 0
    return timed & (len(present) < len(period))
